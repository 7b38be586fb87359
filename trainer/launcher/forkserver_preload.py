"""Does the slow imports once, in the fork server that starts the workers. Only it imports this."""

import gc
import importlib
import signal
import warnings

from shoal.trainer.system.signals import STOP_SIGNALS

_MODULES = (
    "shoal.trainer.cli",
    "shoal.trainer.worker.preflight",
    "shoal.trainer.worker.rank",
    "torch._dynamo",  # the first optimizer imports it
    "torch.utils.tensorboard",
)

for _number in STOP_SIGNALS:  # if the server exited, its workers would appear dead
    signal.signal(_number, signal.SIG_IGN)
gc.disable()  # garbage collection would take a third of the import time
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _name in _MODULES:
            importlib.import_module(_name)
finally:
    gc.freeze()  # so that collections leave these pages shared between the workers
    gc.enable()
