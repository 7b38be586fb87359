"""The slow imports, done once in the server that workers are forked from. Nothing else uses it."""

import gc
import importlib
import signal
import warnings

from shoal.trainer.system.signals import STOPS

_MODULES = (
    "shoal.trainer.cli",
    "shoal.trainer.worker.preflight",
    "shoal.trainer.worker.rank",
    "torch._dynamo",  # the first optimizer imports it
    "torch.utils.tensorboard",
)

for _number in STOPS:  # if this server ended, its workers would be taken for dead
    signal.signal(_number, signal.SIG_IGN)
gc.disable()  # collecting would take a third of the time
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _name in _MODULES:
            importlib.import_module(_name)
finally:
    gc.freeze()  # so that collections leave these pages shared between the workers
    gc.enable()
