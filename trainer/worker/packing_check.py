"""The preflight check that a model keeps the conversations of a packed row apart."""

import torch
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.trainer.outputs import gives_the_same_logits

_FIRST, _SECOND = 3, 4  # the lengths of two texts


def check_packing(model: nn.Module) -> None:
    """Packs two texts. The second must get the logits that it gets alone, with no positions."""
    tokens = torch.arange(3, 3 + _FIRST + _SECOND)[None]
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None]
    packed = {"input_ids": tokens, "position_ids": positions}
    alone = {"input_ids": tokens[:, _FIRST:]}
    if not gives_the_same_logits(model, lambda: model(**packed), alone, _SECOND):
        raise ShoalError(
            f"{type(model).__name__} does not treat each conversation of a packed row as if it "
            "were alone.\nTry data.pack=false, which batches those of similar lengths."
        )
