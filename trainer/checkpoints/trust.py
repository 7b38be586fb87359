"""Restricts the code that a checkpoint's or a run's config may name.

A `_target_` is any callable, so someone else's config could run anything. One is accepted if the
command line names it too, if it is a known part of Shoal, torch or Lightning, or if it is defined
in the user's own code. Nothing is imported to find out.
"""

import ast
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints.catalog import FOLDER
from shoal.trainer.config.built_in import CONF_DIR, FORMER_TARGETS
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system.tracebacks import is_user_code

_SAFE_TARGETS = re.compile(
    r"torch\.(nn|optim|optim\.lr_scheduler)\.[A-Z]\w+|torch\.nn\.functional\.\w+_(loss|entropy)"
    r"|(lightning\.pytorch|pytorch_lightning)\.callbacks\.[A-Z]\w+"
)


def _targets(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, Mapping):
        if "_target_" in node:
            yield f"{key}_target_", str(node["_target_"])
        for name, value in node.items():
            yield from _targets(value, f"{key}{name}.")
    elif isinstance(node, list):
        for index, value in enumerate(node):
            yield from _targets(value, f"{key}{index}.")


def _defines(file: Path, name: str) -> bool:
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    return any(isinstance(n, ast.ClassDef | ast.FunctionDef) and n.name == name for n in body)


def _is_user_code(target: str, run: Path) -> bool:
    """Whether the target is defined in the user's own code, outside the folder `run`.

    A package without an __init__.py does not count: it may have come with the checkpoint.
    """
    if not re.fullmatch(r"\w+(\.\w+)+", target):
        return False
    *packages, module, name = target.split(".")
    for root in (Path(entry).resolve() for entry in (".", *sys.path)):
        folders = [root.joinpath(*packages[: i + 1]) for i in range(len(packages))]
        if not is_user_code(str(root)) or not all((f / "__init__.py").is_file() for f in folders):
            continue
        home = root.joinpath(*packages)
        for file in (home / module / "__init__.py", home / f"{module}.py"):
            if not file.is_relative_to(run) and _defines(file, name):
                return True
    return False


def check_targets(
    config: Any, source: Path, run: Path, named: Collection[str], replaced: Collection[str] = ()
) -> None:
    """Refuses a `_target_` in `config` that is not trusted. `source` is where it was read.

    The command line has `named` some targets itself, and has `replaced` those of some keys.
    """
    built_in = [yaml.safe_load(file.read_text()) for file in CONF_DIR.glob("*/*.yaml")]
    known = {target for _, target in _targets(built_in)} | {*FORMER_TARGETS.values(), *named}
    for key, target in _targets(config):
        is_known = target in known or key in replaced or _SAFE_TARGETS.fullmatch(target)
        if not is_known and not _is_user_code(target, run):
            raise ShoalError(
                f"{source} wants to call {target} ({key}), which is neither Shoal's nor "
                "defined in your working folder, outside the run's.\nRun from a folder of your own "
                "that has that code, with an __init__.py in each package. Or, if you trust whoever "
                "made the run, add trust_checkpoint=true."
            )


def check(config: Mapping[str, Any], checkpoint: Checkpoint, given: Any = None) -> None:
    """`config` is derived from the checkpoint's, and `given` from the command line alone."""
    folder = checkpoint.folder.resolve()
    run = folder.parents[1] if folder.parent.name == FOLDER else folder
    check_targets(config, checkpoint.folder, run, {target for _, target in _targets(given)})
