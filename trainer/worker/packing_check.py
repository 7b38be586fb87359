"""The preflight check that a model keeps the conversations of a packed row apart."""

import torch
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.profiling.trace import output_of
from shoal.trainer.outputs import predictions_in

_FIRST, _SECOND = 3, 4  # the lengths of two texts


def _logits(model: nn.Module, **input: Tensor) -> Tensor:
    return output_of(model, lambda: predictions_in(model(**input))).float()


def check_packing(model: nn.Module) -> None:
    """Packs two texts. The second must get the logits that it gets alone, with no positions."""
    tokens = torch.arange(3, 3 + _FIRST + _SECOND)[None]
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None]
    modes = {part: part.training for part in model.modules()}
    try:
        packed = _logits(model.eval(), input_ids=tokens, position_ids=positions)[:, _FIRST:]
        alone = _logits(model, input_ids=tokens[:, _FIRST:])
        keeps_apart = bool((packed - alone).abs().max() <= 1e-4 * alone.abs().max())
    except Exception:  # it takes no positions
        keeps_apart = False
    finally:
        for part, mode in modes.items():
            part.training = mode
    if not keeps_apart:
        raise ShoalError(
            f"{type(model).__name__} does not treat each conversation of a packed row as if it "
            "were alone.\nTry data.pack=false, which batches those of similar lengths."
        )
