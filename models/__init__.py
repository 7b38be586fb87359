"""The built-in models: plain `nn.Module`s, with no code for any kind of parallelism."""

from shoal.models.huggingface.auto import AutoCausalLM, AutoImageClassifier
from shoal.models.huggingface.causal_lm import HFCausalLM
from shoal.models.mobile import EfficientNet, MobileNetV2
from shoal.models.transformer import TransformerLM
from shoal.models.unet import UNet

__all__ = [
    "AutoCausalLM",
    "AutoImageClassifier",
    "EfficientNet",
    "HFCausalLM",
    "MobileNetV2",
    "TransformerLM",
    "UNet",
]
