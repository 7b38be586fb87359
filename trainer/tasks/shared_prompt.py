"""Puts a prompt and both of its answers into one row, so that the prompt is computed once."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.values import dotted
from shoal.trainer.outputs import gives_the_same_logits

_WORTH_SHARING = 0.85  # of the tokens: one row needs a mask, and so a slower attention kernel
_LONGEST = 4096  # tokens, since that mask is square
_BY_DISTANCE = re.compile(r"window|chunk")  # settings of attention that such a mask would replace

Run = Callable[[nn.Module, Tensor], Any]  # a model on rows of tokens, positions and parts


def arguments(rows: Tensor) -> dict[str, Tensor]:
    """The model's. Part 0 of a row is the prompt, and 1 and 2 must not see each other."""
    tokens, positions, parts = rows[:, :3].unbind(1)
    order = torch.arange(tokens.shape[1], device=tokens.device)
    is_seen = (parts[:, None, :] == 0) | (parts[:, None, :] == parts[:, :, None])
    mask = (is_seen & (order <= order[:, None]))[:, None].to(torch.get_default_dtype()).log()
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}


def _can_share(model: nn.Module, longest: int, run: Run, outputs: int) -> bool:
    """Tries it: the second answer must get the logits that it gets straight after the prompt."""
    settings = dict(dotted(getattr(getattr(model, "config", None), "to_dict", dict)()))
    reaches = (v for k, v in settings.items() if _BY_DISTANCE.search(k) and type(v) is int and v)
    if min(reaches, default=longest) < longest or settings.get("output_router_logits"):
        return False
    limit = settings.get("max_position_embeddings") or settings.get("n_positions") or longest
    if longest > limit:  # some have a causal mask of that size
        return False
    tokens, parts = torch.arange(3, 12), torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2])
    rows = torch.stack([tokens, torch.tensor([0, 1, 2, 3, 4, 5, 3, 4, 5]), parts])[None]
    alone = {"input_ids": tokens[parts != 1][None]}
    return gives_the_same_logits(model, lambda: run(model, rows), alone, outputs)


def decide(wanted: bool | None, model: nn.Module, data: Any, run: Run, outputs: int) -> bool:
    """Where it is exact and saves work. `run` gives `outputs` for an answer of three tokens."""
    prompts, *answers = data.column_lengths().T
    shared, apart = prompts + sum(answers), 2 * (prompts + np.maximum(*answers))
    longest = data.longest_row()
    saves = shared.sum() <= _WORTH_SHARING * apart.sum() and longest <= _LONGEST
    shares = bool(saves if wanted is None else wanted) and _can_share(model, longest, run, outputs)
    if wanted and not shares:
        raise ShoalError(
            f"{type(model).__name__} cannot keep two answers apart in a row of {longest:,} "
            "tokens.\nTry task.share_prompt=false."
        )
    return shares
