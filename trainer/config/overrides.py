"""Prepares a command line for Hydra, whose grammar rejects or changes ordinary file names."""

import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.built_in import CONF_DIR
from shoal.trainer.config.schema import KEYS
from shoal.trainer.config.values import PATH_SUFFIXES, as_text, dotted
from shoal.trainer.system import own_files

_FOLDER_FLAGS = ("--config-dir", "-cd")
_PRIMARY_FLAGS = ("--config-path", "-cp")
_FLAGS_WITH_VALUES = (
    *_FOLDER_FLAGS,
    *("--cfg", "-c", "--package", "-p", "--config-path", "-cp", "--config-name", "-cn"),
    *("--info", "-i", "--experimental-rerun"),
)
_PLAIN_FLAGS = (
    "--help",
    "--hydra-help",
    "--version",
    "--resolve",
    "--run",
    "--multirun",
    "--shell-completion",
)
# What conf/config.yaml sets, for a config that stands in for it, such as an earlier run's.
_OWN_HYDRA_SETTINGS = (
    *("hydra.run.dir='${shoal.path:${run_dir}}'", "hydra.sweep.dir='${shoal.path:${run_dir}}'"),
    "hydra.output_subdir=null",
    *("hydra/job_logging=none", "hydra/hydra_logging=none"),
    "++hydra.callbacks.shoal._target_=shoal.trainer.sweeps.jobs.NoteFolder",
)
_PARSER = OverridesParser.create()
_OVERRIDE = re.compile(r"([+~]*[\w.@/]+)=(.*)", re.DOTALL)


def quote(value: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"


def _is_text(key: str, value: str) -> bool:
    """Whether a value that looks like a number is to stay as it was typed.

    The schema knows its own keys' types. A component's are not known until it is imported, so
    here its argument's name decides, and `components.check` has the last word. A model's
    arguments are seldom files, as `drop_path` shows, so there the file must also exist.
    """
    if key in KEYS:
        return KEYS[key].is_text
    return key.endswith(PATH_SUFFIXES) and (not key.startswith("model.") or Path(value).exists())


def _readable(override: str, sweeping: bool) -> str:
    """The override, with its value quoted if Hydra would not take it as the text that it is."""
    match = _OVERRIDE.fullmatch(override)
    try:
        [parsed] = _PARSER.parse_overrides([override])
    except (OverrideParseException, HydraException):
        if match is None:
            raise ShoalError(
                f"Cannot read '{override}' as a setting.\n"
                "Write key=value with no spaces round the sign, as in chunks=8."
            ) from None
        if match[2].startswith("[") and match[2].count("[") > match[2].count("]"):
            raise ShoalError(
                f"The list in {override} is not closed.\nWrite it without spaces, as in [6,4]."
            ) from None
        return f"{match[1]}={quote(match[2])}"
    if match and parsed.is_sweep_override() and not sweeping and Path(match[2]).exists():
        return f"{match[1]}={quote(match[2])}"  # a name with a comma in it
    is_number = not parsed.is_sweep_override() and isinstance(parsed.value(), int | float)
    if match and is_number and _is_text(match[1].lstrip("+"), match[2]):
        return f"{match[1]}={quote(match[2])}"  # or a folder called 1.10 would become 1.1
    return override


def value_of(override: str) -> str:
    """As text, without the quotes that Hydra needs."""
    [parsed] = _PARSER.parse_overrides([override])
    value = parsed.value()
    return "removed" if parsed.is_delete() else as_text(getattr(value, "text", value))


def _flag(words: Sequence[str], flags: Sequence[str]) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if flag in flags:
            return value or following
    return None


def folder_flag(words: Sequence[str], flags: Sequence[str] = _FOLDER_FLAGS) -> Path | None:
    return None if (value := _flag(words, flags)) is None else Path(value).resolve()


def is_run(folder: Path) -> bool:
    """Whether a folder of configs is a run's, which may be someone else's, and not the user's."""
    has_runs_config = folder.name != "conf" and own_files.is_own(folder / "config.yaml")
    return has_runs_config or own_files.holds_run(folder)


def is_in_run() -> bool:
    """Whether the working folder is a run's, or a part of a checkpoint."""
    here = Path.cwd()
    is_within = any((folder / "checkpoint.json").exists() for folder in (here, here.parent))
    return is_within or any(here.glob("checkpoints/step_*/checkpoint.json"))


def run_config_in(words: Sequence[str]) -> Path | None:
    """The primary config that the command line names, if that is in a run's folder."""
    if (folder := folder_flag(words, _PRIMARY_FLAGS)) is None:
        return None
    name = _flag(words, ("--config-name", "-cn")) or "config"
    file = folder / f"{name.removesuffix('.yaml')}.yaml"
    return file if is_run(folder) or is_run(file.parent) else None


def prepare(words: Sequence[str], scratch: str | None = None) -> list[str]:
    """Overrides, then flags, as Hydra needs them. `./conf` is added to the search path.

    Given a `scratch` folder, Hydra writes there instead of in `run_dir`.
    """
    sweeping = "-m" in words or "--multirun" in words
    # The keys of a run that is named are its own, and need not be in the default config.
    names_run = any(re.fullmatch(r"resume=(?!auto$|null$).+", word, re.DOTALL) for word in words)
    flags: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        name, _, value = word.partition("=")
        if word.startswith("--") and name not in (*_FLAGS_WITH_VALUES, *_PLAIN_FLAGS):
            raise ShoalError(
                f"{name} is not a flag. Settings are written as key=value.\n"
                f"Try {name[2:].replace('-', '_')}={value or 'VALUE'}, or --help."
            )
        is_value = previous in _FLAGS_WITH_VALUES and not _OVERRIDE.fullmatch(word)
        if word.startswith("-") or is_value:
            flags.append(word)
        else:
            is_key = names_run and re.match(r"(?!hydra\.)\w+\.[\w.]+=", word)
            # Hydra refuses to add a key that exists, as one may since a release has added it.
            is_added = re.match(r"\+(?!hydra\.)\w+\.[\w.]+=(?!\{)", word)
            overrides.append(
                ("++" if is_key else "+" if is_added else "") + _readable(word, sweeping)
            )
    local, file = Path("conf").resolve(), run_config_in(flags)
    is_primary_here = file is not None and local.is_relative_to(file.parent)
    if (
        folder_flag(flags) is None
        and local.is_dir()
        and not (local / "hydra/help/shoal.yaml").exists()
        and not (is_in_run() or is_primary_here)
    ):
        flags += ["--config-dir", str(local)]
    if (primary := folder_flag(flags, _PRIMARY_FLAGS)) is not None:
        flags += ["--config-path", str(primary)]  # Hydra would look for it beside Shoal's code
        overrides = [*_OWN_HYDRA_SETTINGS, *overrides]
    if scratch is not None:
        elsewhere = [f"hydra.{mode}.dir={quote(scratch)}" for mode in ("run", "sweep")]
        return [*overrides, *elsewhere, *flags]
    return [*overrides, *flags]


def replaces_config(job: Any) -> bool:
    """Whether the job's primary config is another than Shoal's."""
    return bool(job.job.config_name != "config" or job.runtime.config_sources[1].schema != "pkg")


def shadowed_files(job: Any, keys: Collection[str]) -> list[str]:
    """Notices for the user's config files that lose to a built-in one of the same name.

    Raises if the command line, which sets `keys`, has asked for such a file by its name.
    """
    folders = [Path(s.path) for s in job.runtime.config_sources if s.provider == "command-line"]
    names = [f"{group}/{option}.yaml" for group, option in job.runtime.choices.items()]
    primaries = [
        f"{folder / 'config.yaml'} is not used. To start from it, pass --config-path {folder}."
        for folder in folders
        if (folder / "config.yaml").exists() and not replaces_config(job)
    ]
    shadowed = {
        name.rpartition("/")[0]: f"{folder / name} is not used, because Shoal has one of that name."
        for folder in folders
        for name in names
        if (folder / name).exists() and (CONF_DIR / name).exists() and folder.resolve() != CONF_DIR
    }
    for group in shadowed.keys() & keys:
        raise ShoalError(f"{shadowed[group]}\nRename yours, and give {group}= the new name.")
    return [*primaries, *(f"{text} Rename yours." for text in shadowed.values())]


def stated_keys(job: Any) -> set[str]:
    """The keys that the user's own config files set, as opposed to Shoal's.

    A file's keys count both from the top and within its group, whatever its package.
    """
    files = [(job.job.config_name.removesuffix(".yaml"), "")] * replaces_config(job)
    for group, option in job.runtime.choices.items():
        if (
            not (CONF_DIR / (name := f"{group.partition('@')[0]}/{option}"))
            .with_suffix(".yaml")
            .exists()
        ):
            files.append((name, group.rpartition("@")[2].replace("/", ".")))
    folders = [Path(s.path) for s in job.runtime.config_sources if s.schema == "file"]
    return {
        f"{prefix}{key}"
        for folder, (name, package) in itertools.product(folders, files)
        if (file := folder / f"{name}.yaml").is_file()
        for key, _ in dotted(yaml.safe_load(file.read_bytes()) or {})
        for prefix in ("", f"{package}.")
    }
