"""`bf16-true`, without rounding what a pretrained model needs in float32."""

from lightning.pytorch.plugins import HalfPrecision
from torch import nn

from shoal.strategies.model.pretrained import float32_tensors


class KeepingFloat32(HalfPrecision):
    """Rounded rotary frequencies, for one, would turn late positions by whole radians."""

    def convert_module(self, module: nn.Module) -> nn.Module:
        kept = float32_tensors(module)
        for part, name, _ in kept:
            setattr(part, name, None)
        super().convert_module(module)
        for part, name, tensor in kept:
            setattr(part, name, tensor)
        return module
