"""Describes the data that the user's own code makes, for a sweep to see whether it has changed."""

import io
import sys

from shoal.trainer.config.schema import Config
from shoal.trainer.data.fingerprint import Fingerprint
from shoal.trainer.protocol.events import Send
from shoal.trainer.worker import log_capture
from shoal.trainer.worker.data_checks import check_data

_SAMPLES = 256


def describe(config: Config, keys: set[str], send: Send) -> str:
    """`keys` are those that the command line sets."""
    log_capture.forward_warnings(send, keep_others=False)
    sys.stdout = io.StringIO()  # the job itself shows what the data prints
    data = check_data(config, keys, None, [])
    return ", and ".join(Fingerprint(each).describe(_SAMPLES) for each in (data.train, data.val))
