"""Settings of a rank on a GPU."""

import torch


def set_float32_precision(precision: str) -> None:
    """Applies `matmul_precision` to convolutions too, for which cuDNN takes TF32 unless told."""
    torch.backends.cudnn.allow_tf32 = precision != "highest"
    if precision != "highest":
        torch.set_float32_matmul_precision(precision)
