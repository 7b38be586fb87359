"""The means to declare a config key in `schema.py`, and to ask what was declared."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field


class OnResume(Enum):
    """What becomes of a key when a run is resumed. The values are the manual's words."""

    NOTICE = "may change"  # and the terminal says that it has
    QUIET = "may change, without a notice"
    FIXED = "cannot change"  # the saved position, weights or optimizer state depend on it
    SPLIT = "reset by `strategy=`"  # part of how the work is split
    LIMIT = "replaces both limits"  # on the run's length; setting one drops the other
    LAUNCH = "not inherited"  # it belongs to one command, and not to the run


@dataclass(frozen=True)
class Key:
    """All that is declared of one key."""

    description: str
    on_resume: OnResume = OnResume.NOTICE
    per_machine: bool = False  # it may differ between the machines of one job
    default: Any = ...  # if it has one
    is_text: bool = False


def key(
    default: Any,
    description: str,
    on_resume: OnResume = OnResume.NOTICE,
    per_machine: bool = False,
) -> Any:
    """Declares a field of a `Section`. A default of `...` means that the key must be set."""
    rules: dict[str, Any] = {"on_resume": on_resume, "per_machine": per_machine}
    return Field(default, description=description, json_schema_extra=rules)


class Section(BaseModel):
    """A group of keys, such as `trainer`."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class OpenSection(Section):
    """A group that may also hold a `_target_` and that target's arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def node(self) -> dict[str, Any]:
        """The `_target_` and its arguments."""
        assert self.model_extra is not None
        return self.model_extra


def declared_keys(
    section: type[Section], prefix: str = "", of_group: OnResume = OnResume.NOTICE
) -> Iterator[tuple[str, Key]]:
    """Yields each key and group by its dotted name. A group's rule on resuming covers its keys."""
    for name, field in section.model_fields.items():
        rules: Any = field.json_schema_extra
        rule = of_group if rules["on_resume"] is OnResume.NOTICE else rules["on_resume"]
        kind = field.annotation
        is_group = isinstance(kind, type) and issubclass(kind, Section)
        default = ... if field.is_required() or is_group else field.default
        is_text = set(get_args(kind) or [kind]) <= {str, type(None)}
        yield (
            prefix + name,
            Key(str(field.description), rule, rules["per_machine"], default, is_text),
        )
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from declared_keys(kind, f"{prefix}{name}.", rule)
