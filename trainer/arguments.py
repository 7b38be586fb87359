"""The command line on its way into Hydra, and Hydra's errors on their way out.

Hydra's grammar rejects ordinary file names, and it answers a misspelt key by offering to add it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import shoal.conf
from shoal.strategies.errors import ShoalError, closest, not_a_choice
from shoal.trainer.schema import as_text, unsupported

BUILT_IN = Path(shoal.conf.__file__).resolve().parent
_FOLDER_FLAGS = ("--config-dir", "-cd")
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
    *("hydra.run.dir=${run_dir}", "hydra.sweep.dir=${run_dir}", "hydra.output_subdir=null"),
    *("hydra/job_logging=none", "hydra/hydra_logging=none"),
    "++hydra.callbacks.shoal._target_=shoal.trainer.sweeps.jobs.NoteFolder",
)
_OVERRIDE = re.compile(r"([+~]*[\w.@/]+)=(.*)", re.DOTALL)


def quote(value: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"


def _readable(override: str, sweeping: bool) -> str:
    """The override, with its value quoted if Hydra would not take it as the text that it is."""
    match = _OVERRIDE.fullmatch(override)
    try:
        [parsed] = OverridesParser.create().parse_overrides([override])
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
    if match and is_number and match[1].endswith(("path", "_dir", "resume", "init_from")):
        return f"{match[1]}={quote(match[2])}"  # a folder called 1.10
    return override


def value_of(override: str) -> str:
    """As text, without the quotes that Hydra needs."""
    [parsed] = OverridesParser.create().parse_overrides([override])
    value = parsed.value()
    return "removed" if parsed.is_delete() else as_text(getattr(value, "text", value))


def _user_folder(words: Sequence[str], flags: Sequence[str] = _FOLDER_FLAGS) -> Path | None:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if flag in flags:
            return Path(value or following).resolve()
    return None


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
            overrides.append(("++" if is_key else "") + _readable(word, sweeping))
    local = Path("conf").resolve()
    if (
        _user_folder(flags) is None
        and local.is_dir()
        and not (local / "hydra/help/shoal.yaml").exists()
    ):
        flags += ["--config-dir", str(local)]
    if (primary := _user_folder(flags, ("--config-path", "-cp"))) is not None:
        flags += ["--config-path", str(primary)]  # Hydra would look for it beside Shoal's code
        overrides = [*_OWN_HYDRA_SETTINGS, *overrides]
    if scratch is not None:
        elsewhere = [f"hydra.{mode}.dir={quote(scratch)}" for mode in ("run", "sweep")]
        return [*overrides, *elsewhere, *flags]
    return [*overrides, *flags]


def shadowed_files(job: Any) -> list[str]:
    """Notices for the user's config files that lose to a built-in one of the same name."""
    folders = [Path(s.path) for s in job.runtime.config_sources if s.provider == "command-line"]
    names = [f"{group}/{option}.yaml" for group, option in job.runtime.choices.items()]
    primaries = [
        f"{folder / 'config.yaml'} is not used. To start from it, pass --config-path {folder}."
        for folder in folders
        if (folder / "config.yaml").exists() and job.runtime.config_sources[1].schema == "pkg"
    ]
    return primaries + [
        f"{folder / name} is not used, because Shoal has a file of that name. Rename yours."
        for folder in folders
        for name in names
        if (folder / name).exists() and (BUILT_IN / name).exists() and folder.resolve() != BUILT_IN
    ]


def dotted(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _known_keys(words: Sequence[str]) -> list[str]:
    folders = [folder for folder in (BUILT_IN, _user_folder(words)) if folder and folder.is_dir()]
    groups = {path.name for folder in folders for path in folder.iterdir() if path.is_dir()}
    groups -= {"__pycache__", "hydra"}
    choices = [word.split(",")[0] for word in words if word.partition("=")[0] in groups]
    choices += [f"hydra.searchpath=[{quote(f'file://{folder}')}]" for folder in folders[1:]]
    with hydra.initialize_config_module("shoal.conf", version_base="1.3"):
        config: Any = OmegaConf.to_container(hydra.compose("config", choices))
    return [*sorted(groups), *(key for key, _ in dotted(config))]


def _unknown_key(key: str, words: Sequence[str]) -> str:
    value = next((w.partition("=")[2] for w in words if w.partition("=")[0] == key), "VALUE")
    if message := unsupported(key):
        return message
    known = _known_keys(words)
    group, _, name = key.rpartition(".")
    siblings = {k.rpartition(".")[2]: k for k in known if k.rpartition(".")[0] == group}
    # The right name in the wrong place, such as a bare batch_size, is as common as a typo.
    elsewhere = {k.rpartition(".")[2]: k for k in reversed(known)}
    guess = (
        elsewhere.get(name)
        or siblings.get(closest(name, siblings) or "")
        or elsewhere.get(closest(name, elsewhere) or "")
    )
    fixes = [f"{guess}={value}"] if guess else []
    if any(word.startswith(f"{group}._target_=") for word in words):
        fixes = [f"+{key}={value} to pass it to your own {group}"]
    return (
        f"{key} is not a config key.\nTry {', or '.join([*fixes, '--help for the list of keys'])}."
    )


def explain(error: Exception, words: Sequence[str]) -> str | None:
    """A short message if the error is a mistake in the command line or a config file."""
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return str(not_a_choice(group, option, error.options))
    if match := re.match(r"Could not override '([\w.]+)'\.\s+To append", text):
        return _unknown_key(match[1], words)
    if match := re.match(r"Ambiguous value for argument '(.*?)=(.*)'", text):
        return (
            f"{match[1]}={match[2]} has several values.\n"
            f"Add -m to run them one after another, or write {match[1]}=[{match[2]}] for a list."
        )
    if isinstance(error, yaml.YAMLError | UnicodeDecodeError):
        return f"A config file is not valid YAML in UTF-8:\n{text}"
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}.\nTry another run_dir."
    if isinstance(error, ShoalError | HydraException | OmegaConfBaseException):
        return text.split("\n\nConfig search path")[0].strip()
    return None
