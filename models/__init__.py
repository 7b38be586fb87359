"""The built-in models: plain `nn.Module`s, with no code for any kind of parallelism."""

from shoal.models.huggingface.auto import AutoCausalLM, AutoImageClassifier
from shoal.models.huggingface.causal_lm import HFCausalLM
from shoal.models.huggingface.text import AutoEmbedding, AutoSeq2SeqLM, AutoTextClassifier
from shoal.models.mobile import EfficientNet, MobileNetV2
from shoal.models.transformer import TransformerLM
from shoal.models.unet import UNet

__all__ = [
    "AutoCausalLM",
    "AutoEmbedding",
    "AutoImageClassifier",
    "AutoSeq2SeqLM",
    "AutoTextClassifier",
    "EfficientNet",
    "HFCausalLM",
    "MobileNetV2",
    "TransformerLM",
    "UNet",
]
