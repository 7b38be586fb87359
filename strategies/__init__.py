"""Lightning strategies. Each works with a stock `Trainer`, without the rest of Shoal.

The names below load on first use, so that a config can be checked without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.strategies.errors import ShoalError

if TYPE_CHECKING:
    from shoal.strategies.lightning.data_parallel import DataParallelStrategy
    from shoal.strategies.lightning.pipeline import PipelineStrategy
    from shoal.strategies.lightning.single import SingleStrategy
    from shoal.strategies.model.deferred_init import build_deferred
    from shoal.strategies.model.row_losses import row_losses
    from shoal.strategies.parallel.batchnorm.convert import (
        SyncBatchNormPlugin,
        convert_sync_batchnorm,
        revert_sync_batchnorm,
    )
    from shoal.strategies.parallel.herring.dedicated import HerringServers
    from shoal.strategies.parallel.herring.hook import Herring, herring_hook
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
    "row_losses",
    "verify",
]

_MODULES = {
    "DataParallelStrategy": "lightning.data_parallel",
    "Herring": "parallel.herring.hook",
    "HerringServers": "parallel.herring.dedicated",
    "PipelineStrategy": "lightning.pipeline",
    "SingleStrategy": "lightning.single",
    "SyncBatchNormPlugin": "parallel.batchnorm.convert",
    "build_deferred": "model.deferred_init",
    "convert_sync_batchnorm": "parallel.batchnorm.convert",
    "herring_hook": "parallel.herring.hook",
    "revert_sync_batchnorm": "parallel.batchnorm.convert",
    "row_losses": "model.row_losses",
    "verify": "verification.script",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
