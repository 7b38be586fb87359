"""Sorts parameters into an optimizer's groups, by `param_groups` and `decay_norms_and_biases`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.config.schema import Config
from shoal.trainer.tuning.patterns import parameters_matching


def grouped(config: Config, model: nn.Module, parameters: Iterable[nn.Parameter]) -> list[Any]:
    """Returns what the optimizer takes. A parameter gets the first rule that matches it.

    Those that match none come first, since the meters show the first group's learning rate.
    """
    rules = config.param_groups or []
    if not rules and config.decay_norms_and_biases:
        return list(parameters)
    matches = [parameters_matching(model, rule["match"], "match") for rule in rules]
    members = defaultdict(list)
    for parameter in parameters:
        index = next((i for i, own in enumerate(matches) if parameter in own), -1)
        members[index, parameter.dim() < 2 and not config.decay_norms_and_biases].append(parameter)
    for index in set(range(len(rules))) - {index for index, _ in members}:
        raise ShoalError(
            f"In param_groups, earlier rules take all that {rules[index]['match']} matches.\n"
            "Put the narrower rule first."
        )
    groups = []
    for (index, is_exempt), own in sorted(members.items()):
        settings = {k: v for k, v in rules[index].items() if k != "match"} if index >= 0 else {}
        groups.append({"params": own} | settings | ({"weight_decay": 0.0} if is_exempt else {}))
    return groups


def check_settings(config: Config, optimizer: Optimizer) -> None:
    """Refuses what a rule sets and the optimizer would not read."""
    for name in {name for rule in config.param_groups or () for name in rule} - {"match"}:
        if name not in optimizer.defaults:
            raise ShoalError(
                f"param_groups sets {name}, which {type(optimizer).__name__} does not have.\n"
                f"Write {closest(name, optimizer.defaults) or 'lr'} in its place."
            )
