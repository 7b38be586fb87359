"""Parses the settings of the commands that do not go through Hydra."""

from collections.abc import Sequence
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.config.validation import wrong_value


class Options(BaseModel):
    """The settings that all such commands take. A command adds its own in a subclass."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    trust_checkpoint: bool = False


OptionsT = TypeVar("OptionsT", bound=Options)


def parse_options(kind: type[OptionsT], args: Sequence[str]) -> OptionsT:
    """Parses `key=value` arguments into `kind`. Values are literal, without Hydra's grammar."""
    values = {}
    for key, sign, value in (arg.partition("=") for arg in args):
        if not sign or key not in kind.model_fields:
            cleaned = key.lstrip("-").replace("-", "_")
            longer = (name for name in kind.model_fields if sign and cleaned and cleaned in name)
            guess = closest(cleaned, kind.model_fields) or next(longer, None)
            known = ", ".join(f"{name}=" for name in kind.model_fields)
            fix = f"Try {guess}={value or 'VALUE'}." if guess else "Put quotes round a text."
            raise ShoalError(f"{key} is not one of the settings {known}.\n{fix}")
        values[key] = value
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        key = str((error := failure.errors()[0])["loc"][0])
        error["type"] = error["type"].replace("_parsing", "_type")
        raise wrong_value(key, values[key], [error], kind.model_fields[key].default) from None
