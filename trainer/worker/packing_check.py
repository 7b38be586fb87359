"""The preflight check that a model keeps the conversations of a packed row apart."""

import torch
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.trainer.outputs import predictions_in
from shoal.trainer.worker.model_inputs import trial_output

_FIRST, _SECOND = 3, 4  # the lengths of two texts


def check_packing(model: nn.Module, vocab_size: int) -> None:
    """Packs two texts in either order. Each must get the same logits in both rows."""
    tokens = torch.arange(1, 1 + _FIRST + _SECOND) % vocab_size
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])
    rows = (torch.stack([row, row.roll(_SECOND)]) for row in (tokens, positions))
    modes = {part: part.training for part in model.modules()}
    try:
        output = trial_output(
            model.eval(), dict(zip(("input_ids", "position_ids"), rows, strict=True))
        )
        first, second = predictions_in(output).detach().float()
        keeps_apart = bool(
            (first.roll(_SECOND, 0) - second).abs().max() <= 1e-4 * first.abs().max()
        )
    except Exception:  # it takes no positions
        keeps_apart = False
    finally:
        for part, mode in modes.items():
            part.training = mode
    if not keeps_apart:
        raise ShoalError(
            f"{type(model).__name__} does not keep the conversations of a packed row apart by "
            "their position_ids.\nTry data.pack=false, which batches those of similar lengths."
        )
