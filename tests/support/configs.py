"""Takes a command line through the config's checks in this process, and starts no run."""

import functools
import shlex
import warnings

import hydra
from omegaconf import OmegaConf

from shoal.trainer.config import components, overrides
from shoal.trainer.config.validation import parse, resolve
from shoal.trainer.config.values import dotted
from shoal.trainer.data.loaders import MODEL_ARGUMENTS
from shoal.trainer.protocol.run_spec import JobRequest
from shoal.trainer.worker.builders import check_scheduler
from shoal.trainer.worker.preflight import preflight


def _words(line):
    return shlex.split(line) if isinstance(line, str) else list(line)


def keys_of(line):
    return {word.partition("=")[0].lstrip("+~") for word in _words(line)}


def compose(line=""):
    """What Hydra makes of the overrides, after Shoal has prepared them."""
    with hydra.initialize_config_module("shoal.conf", version_base="1.3"):
        words = overrides.prepare(_words(line))
        if "--config-dir" in words:
            *words, _, folder = words
            words.append(f"hydra.searchpath=[{overrides.quote(f'file://{folder}')}]")
        return hydra.compose("config", words)


@functools.cache
def composed_keys(line=""):
    return dict(dotted(OmegaConf.to_container(compose(line))))


def parsed(line=""):
    return parse(resolve(compose(line)))


def checked(line=""):
    """The config with each component's arguments checked too. Nothing is built."""
    config, keys = parsed(line := _words(line)), keys_of(line)
    supplied = ["params", "optimizer", "total_steps", "save_dir", *MODEL_ARGUMENTS]
    config.model = {k: v for k, v in config.model.items() if k not in supplied or v is not None}
    nodes = {name: getattr(config, name) for name in ("model", "task", "optimizer")}
    config.scheduler = check_scheduler(config.scheduler, keys)
    nodes |= {f"callbacks.{name}": node for name, node in config.callbacks.items()}
    nodes |= {f"logger.{name}": node for name, node in config.logger.items()}
    for key, node in (nodes | {"data": config.data.node}).items():
        accepted = components.check(key, node, keys, supplied=supplied)
        node.clear()
        node.update(accepted)
    return config


def run_spec(line="", notices=None):
    """The result of the preflight check, which opens the data and builds the model."""

    def send(event):
        ([] if notices is None else notices).append(event.text)

    with warnings.catch_warnings():
        return preflight(JobRequest(parsed(line), frozenset(keys_of(line))), send)
