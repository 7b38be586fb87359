"""A loss in which the samples meet, so that each micro-batch goes forward twice."""

import torch
import torch.nn.functional as F
from torch import Tensor


def contrastive(logits: Tensor, targets: Tensor) -> Tensor:
    """Each sample's first position must pick out its own last one, among all the samples'."""
    similarities = logits[:, 0] @ logits[:, -1].T
    return F.cross_entropy(similarities, torch.arange(len(targets), device=targets.device))
