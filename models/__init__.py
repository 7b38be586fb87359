"""The built-in models: plain `nn.Sequential`s, with no code for any kind of parallelism."""

from shoal.models.hf_causal_lm import HFCausalLM
from shoal.models.mobile import EfficientNet, MobileNetV2
from shoal.models.transformer import TransformerLM
from shoal.models.unet import UNet

__all__ = ["EfficientNet", "HFCausalLM", "MobileNetV2", "TransformerLM", "UNet"]
