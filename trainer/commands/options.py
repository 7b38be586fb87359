"""Parses the settings of the commands that do not go through Hydra."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import ConfigDict, Field, ValidationError

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.config.validation import wrong_value
from shoal.trainer.protocol.checkpoint import LoadOptions


class Options(LoadOptions):
    """The settings that all such commands take. A command adds its own in a subclass."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    part: str | None = None  # a submodule, by its name


class SamplingOptions(Options):
    max_tokens: Annotated[int, Field(ge=1)] = 200
    temperature: Annotated[float, Field(ge=0)] = 0.8
    top_k: Annotated[int, Field(ge=0)] = 50
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


OptionsT = TypeVar("OptionsT", bound=Options)


def parse_options(kind: type[OptionsT], args: Sequence[str]) -> OptionsT:
    """Parses `key=value` arguments into `kind`. Values are literal, without Hydra's grammar."""
    values, fields = {}, {own.alias or name: own for name, own in kind.model_fields.items()}
    for key, sign, value in (arg.partition("=") for arg in args):
        if not sign or key not in fields:
            cleaned = key.lstrip("-").replace("-", "_")
            longer = (name for name in fields if sign and cleaned and cleaned in name)
            guess = next(longer, None) or closest(cleaned, fields)
            known = ", ".join(f"{name}=" for name in fields)
            fix = f"Try {guess}={value or 'VALUE'}." if guess else "Put quotes round a text."
            raise ShoalError(f"{key} is not one of the settings {known}.\n{fix}")
        values[key] = value
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        key = str((error := failure.errors()[0])["loc"][0])
        error["type"] = error["type"].replace("_parsing", "_type")
        raise wrong_value(key, values[key], [error], fields[key].default) from None
