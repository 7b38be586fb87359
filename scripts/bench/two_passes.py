"""A loss in which the samples meet, so that each micro-batch goes forward twice."""

import torch
import torch.nn.functional as F
from torch import Tensor


def contrastive(logits: Tensor, targets: Tensor) -> Tensor:
    """Each sample's first position must pick out its own last one, among all the samples'."""
    first, last = (F.normalize(logits[:, place]) for place in (0, -1))
    similarities = first @ last.T
    return F.cross_entropy(similarities, torch.arange(len(targets), device=targets.device))
