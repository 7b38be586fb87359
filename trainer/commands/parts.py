"""Finds the part of a run's module that a command is for, such as a policy."""

from typing import Any

import torch
from torch import nn

from shoal.strategies.errors import ShoalError, closest
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.model.pretrained import transformers_models
from shoal.trainer.commands.options import Options
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.worker.saved_model import build_saved_model

WHOLE = "."


def is_peft_model(part: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(part).__mro__)


def named(model: nn.Module, name: str) -> str:
    """Checks a name that the user has given. Returns it as torch takes it."""
    names = dict(model.named_modules(remove_duplicate=False))
    if name != WHOLE and name not in names:
        guess = closest(name, names) or next(iter(candidates(model)), None) or WHOLE
        raise ShoalError(f"{type(model).__name__} has no part {name}.\nTry part={guess}.")
    return name.removeprefix(WHOLE)


def candidates(model: nn.Module) -> list[str]:
    """The names of transformers' models in it, or of peft's round them. Frozen ones come second."""
    wrappers = [name for name, part in model.named_modules() if is_peft_model(part)]
    found = [
        next((outer for outer in wrappers if f"{name}.".startswith(f"{outer}.".lstrip("."))), name)
        for name in transformers_models(model)
    ]
    trained = [
        n for n in found if any(p.requires_grad for p in model.get_submodule(n).parameters())
    ]
    return trained or found


def only_one(model: nn.Module, names: list[str]) -> str | None:
    if names[1:]:
        raise ShoalError(
            f"{type(model).__name__} has several models: {', '.join(names)}.\nTry part={names[0]}."
        )
    return next(iter(names), None)


def _has_forward(model: nn.Module) -> bool:
    is_inherited = type(model).forward.__module__.partition(".")[0] in (
        "torch",
        "lightning",
        "pytorch_lightning",
    )
    return not is_inherited or not list(model.children()) or isinstance(model, nn.Sequential)


def load_for_inference(checkpoint: Checkpoint, options: Options) -> nn.Module:
    """Returns the `part`, or else the model, in eval mode and on a GPU if there is one.

    A module that has no `forward` gives the model of transformers' that it trains.
    """
    model: Any = build_saved_model(checkpoint, options)[0]
    if options.part is not None:
        model = model.get_submodule(named(model, options.part))
    elif not _has_forward(model):
        if (name := only_one(model, candidates(model))) is None:
            children = next((name for name, _ in model.named_children()), "NAME")
            raise ShoalError(
                f"{type(model).__name__} has no forward method, so Shoal cannot call it.\n"
                f"Give it one, or name a submodule that has one, as in part={children}."
            )
        model = model.get_submodule(name)
    model = materialize(model.get_base_model() if is_peft_model(model) else model)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
