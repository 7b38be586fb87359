"""Checks a `_target_` and its arguments against the callable's own signature, and builds it.

The signature is the schema, so a user's class gets the same checks as a built-in one.
"""

import functools
import importlib
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.config import built_in, import_path
from shoal.trainer.config.built_in import CONF_DIR
from shoal.trainer.config.schema import Node
from shoal.trainer.config.validation import wrong_value
from shoal.trainer.config.values import PATH_SUFFIXES, as_text
from shoal.trainer.system.tracebacks import format_user_traceback

Target = TypeVar("Target", bound=Callable[..., Any])

_SPECIAL = ("_target_", "_args_", "_partial_")


def locate(name: object, key: str) -> Callable[..., Any]:
    import_path.add_folder_of(str(name))
    try:
        target = pkgutil.resolve_name(str(name))
    except Exception as error:
        raise _not_found(str(name), key, error) from error
    if not callable(target):
        raise ShoalError(
            f"{key}._target_={name} is not a class or a function.\n"
            f"Name one, as in {key}._target_={name}.Name."
        )
    return target


def _not_found(name: str, key: str, error: Exception) -> ShoalError:
    home, _, attribute = name.rpartition(".")
    start = f"{key}._target_={name}"
    try:
        names = dir(importlib.import_module(home)) if home else []
    except ModuleNotFoundError as missing:
        if not f"{home}.".startswith(f"{missing.name}."):
            return ShoalError(f"{start} needs {missing.name}, which is missing.\nInstall it.")
        return ShoalError(
            f"{start}: there is no module {missing.name}.\n"
            f"Install it, or run from the folder with {str(missing.name).replace('.', '/')}.py."
        )
    except Exception as fault:
        return ShoalError(f"{start}: importing {home} failed.\n{format_user_traceback(fault)}")
    if not home:
        return ShoalError(f"{start} names no module.\nWrite module.Name, as in models.{name}.")
    guess = closest(attribute, {n.lower() for n in names})
    fix = next((f"Try {key}._target_={home}.{n}." for n in names if n.lower() == guess), None)
    return ShoalError(f"{start}: {home} has no {attribute}.\n{fix or 'Check the spelling.'}")


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target, eval_str=True).parameters
    except (
        NameError,
        AttributeError,
        TypeError,
    ):  # an annotation that only a type checker can read
        return inspect.signature(target).parameters
    except ValueError:  # written in C
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def _is_plain(annotation: Any) -> bool:
    """Whether the type is one that a config can spell. Others are the callable's own business."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, list):
        return all(map(_is_plain, parts))
    if origin is Annotated:
        return _is_plain(parts[0])
    return origin is Literal or annotation in (int, float, bool, str, NoneType)


def _wants_number(parameter: inspect.Parameter) -> bool:
    """Whether the parameter's type, or failing that its default, is a number and not text."""

    def types(annotation: Any) -> set[Any]:
        origin, parts = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return types(parts[0])
        return set().union(*map(types, parts)) if origin in (Union, UnionType) else {annotation}

    is_typed = parameter.annotation is not parameter.empty
    found = types(parameter.annotation) if is_typed else {type(parameter.default)}
    return bool(found & {int, float}) and str not in found


def _checked(key: str, value: Any, parameter: inspect.Parameter) -> Any:
    if isinstance(value, str) and key.endswith(PATH_SUFFIXES) and _wants_number(parameter):
        with suppress(ValueError):  # it was quoted in case it named a file
            value = int(value) if value.lstrip("+-").isdecimal() else float(value)
    if not _is_plain(parameter.annotation) or (value is None and parameter.default is None):
        return value
    adapter: TypeAdapter[Any] = TypeAdapter(parameter.annotation)
    try:
        return adapter.validate_python(value, strict=True)
    except ValidationError as failure:
        errors = failure.errors()
    if type(value) in (int, float) and any(error["type"] == "string_type" for error in errors):
        return _checked(key, str(value), parameter)  # a folder called 2024, say
    default = None if parameter.default is parameter.empty else parameter.default
    raise wrong_value(key, value, errors, default)


def inherited(key: str, node: Node, overridden: Collection[str]) -> set[str]:
    """Keys left over from a built-in option whose `_target_` the user has replaced.

    If the new target is another option's, they are only the nulls that are not null there too.
    """
    options = built_in.options(key).values()
    if own := [option for option in options if option.get("_target_") == node.get("_target_")]:
        if f"{key}._target_" not in overridden:
            return set()
        nulls = {name for name in node if node[name] is None and f"{key}.{name}" not in overridden}
        return nulls - {name for option in own for name in option if option[name] is None}
    return {
        name
        for name, value in node.items()
        if f"{key}.{name}" not in overridden
        and any(name in option and option[name] == value for option in options)
    }


def check(
    key: str,
    node: Node,
    overridden: Collection[str],
    offered: Mapping[str, Any] = {},
    supplied: Collection[str] = (),
) -> Node:
    """The node as its target will take it.

    `offered` values fill the arguments that are null or absent. `supplied` names those that Shoal
    passes when it builds the target.
    """
    if "_target_" not in node:
        raise ShoalError(f"{key} has no _target_.\nSet {key}._target_ to a class or a function.")
    name = node["_target_"]
    parameters = parameters_of(locate(name, key))
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    left_over = inherited(key, node, overridden)

    result = {n: node[n] for n in _SPECIAL if n in node}
    filled = {n: value for n, value in offered.items() if n in named and node.get(n) is None}
    for argument, value in (node | filled).items():
        where = f"{key}.{argument}"
        if argument in left_over and argument not in filled:
            own = named[argument].default if argument in named else None
            if value is None or own not in (value, inspect.Parameter.empty):
                continue  # the target has no such argument, or a default of its own
        if argument in named:
            result[argument] = _checked(where, value, named[argument])
        elif takes_any or argument in _SPECIAL:
            result[argument] = value
        else:
            guess = closest(argument, named)
            plus = "" if guess in node else "+"  # which Hydra needs to add a key
            fix = f"Try {plus}{key}.{guess}={as_text(value)}." if guess else "Leave it out."
            takes = ", ".join(n for n in named if n not in supplied) or "nothing"
            raise ShoalError(f"{where} is not an argument of {name}, which takes {takes}.\n{fix}")

    required = [n for n, p in named.items() if p.default is p.empty][len(node.get("_args_", ())) :]
    for argument in required:
        if argument not in result and argument not in supplied and not node.get("_partial_"):
            raise ShoalError(f"{name} needs {argument}.\nTry ++{key}.{argument}=VALUE.")
    return result


def factory(node: Any, key: str, call: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Returns a function that builds the node, nested targets included, with `call` if given.

    All imports happen now, and none while a model is being built on the meta device.
    `hydra.utils.instantiate` would resolve `${...}` in the values a second time, and so in a
    checkpoint's config could reach a `_target_` that the trust check has not seen.
    """
    if isinstance(node, list):
        items = [factory(item, key) for item in node]
        return lambda: [item() for item in items]
    if not isinstance(node, dict):
        return lambda: node
    parts = {n: factory(item, f"{key}.{n}") for n, item in node.items() if n not in _SPECIAL}
    if "_target_" not in node:
        return lambda: {name: part() for name, part in parts.items()}
    target, leading = call or locate(node["_target_"], key), factory(node.get("_args_", []), key)
    if node.get("_partial_"):
        target = functools.partial(functools.partial, target)

    def build(*args: Any, **kwargs: Any) -> Any:
        return target(*args, *leading(), **{name: part() for name, part in parts.items()}, **kwargs)

    return build


@contextmanager
def wrap_build_errors(
    key: str, node: Node, passing: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Turns a failure to build a component into a message, unless it is one of `passing`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (ShoalError, *passing)):
            raise
        origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename).resolve()
        if isinstance(error, ValueError) and origin.is_relative_to(CONF_DIR.parent / "models"):
            raise ShoalError(str(error).replace(". Try", ".\nTry")) from error
        raise ShoalError(
            f"Building the {key}, {node['_target_']}, failed. Check its {key}.* settings.\n"
            f"{format_user_traceback(error)}"
        ) from error


def optional_method(owner: object, name: str) -> Callable[..., Any] | None:
    """Returns the method, or None. A layer or a value that has the same name is no method."""
    found = getattr(owner, name, None)
    return found if inspect.isroutine(found) else None


def with_attributes(**attributes: Any) -> Callable[[Target], Target]:
    """A decorator that gives a function what a class would have as class attributes."""

    def decorate(function: Target) -> Target:
        vars(function).update(attributes)
        return function

    return decorate
