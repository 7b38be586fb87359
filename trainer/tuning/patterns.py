"""Matches the dotted names of parameters and modules against a config's patterns."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.tuning.former_names import former_name_in

Patterns = str | list[str] | None


def matching(model: nn.Module, names: Iterable[str], patterns: Patterns, key: str) -> set[str]:
    """The names of which a pattern is a run of whole parts, such as `encoder` or `layers.[0-3]`.

    A pattern that matches nothing is refused. `key` is the config key, for that message.
    The model's former names go first, so that a stored run's patterns match what they did.
    """
    names, found, former_name = list(names), set(), former_name_in(model)
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        whole = f"*.{pattern.strip('.')}.*"
        own = {name for name in names if fnmatchcase(f".{former_name(name)}.", whole)}
        if not (own := own or {name for name in names if fnmatchcase(f".{name}.", whole)}):
            parts = [part for name in names for part in name.split(".") if not part.isdigit()]
            guess = closest(pattern.strip("*."), parts)
            fix = f"Try {key}={guess}" if guess else "Take a part of such a name"
            examples = " and ".join(dict.fromkeys(names[:1] + names[-1:]))
            raise ShoalError(
                f"{key}={pattern} matches none of the names, such as {examples}.\n{fix}."
            )
        found |= own
    return found


def parameters_matching(model: nn.Module, patterns: Patterns, key: str) -> set[nn.Parameter]:
    """A tied parameter matches by any of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    return {named[name] for name in matching(model, named, patterns, key)}
