"""Lightning strategies. Each works with a stock `Trainer`, without the rest of Shoal.

The names below load on first use, so that a config can be checked without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.strategies.errors import ShoalError

if TYPE_CHECKING:
    from shoal.strategies.batchnorm.convert import (
        SyncBatchNormPlugin,
        convert_sync_batchnorm,
        revert_sync_batchnorm,
    )
    from shoal.strategies.ddp.strategy import DataParallelStrategy
    from shoal.strategies.herring.dedicated import HerringServers
    from shoal.strategies.herring.hook import Herring, herring_hook
    from shoal.strategies.model.deferred_init import build_deferred
    from shoal.strategies.pipeline.strategy import PipelineStrategy
    from shoal.strategies.single import SingleStrategy
    from shoal.strategies.verification.script import verify

__all__ = [
    "DataParallelStrategy",
    "Herring",
    "HerringServers",
    "PipelineStrategy",
    "ShoalError",
    "SingleStrategy",
    "SyncBatchNormPlugin",
    "build_deferred",
    "convert_sync_batchnorm",
    "herring_hook",
    "revert_sync_batchnorm",
    "verify",
]

_MODULES = {
    "DataParallelStrategy": "ddp.strategy",
    "Herring": "herring.hook",
    "HerringServers": "herring.dedicated",
    "PipelineStrategy": "pipeline.strategy",
    "SingleStrategy": "single",
    "SyncBatchNormPlugin": "batchnorm.convert",
    "build_deferred": "model.deferred_init",
    "convert_sync_batchnorm": "batchnorm.convert",
    "herring_hook": "herring.hook",
    "revert_sync_batchnorm": "batchnorm.convert",
    "verify": "verification.script",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
