"""Plain networks. None of them knows that it may be split."""

from shoal.models.transformer import TransformerLM

__all__ = ["TransformerLM"]
