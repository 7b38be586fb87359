import errno
import fcntl
import resource
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from shoal.strategies.errors import ShoalWarning
from shoal.trainer.checkpoints import catalog
from shoal.trainer.launcher.run_folder import RunFolder
from shoal.trainer.system.files import partial_file
from shoal.trainer.system.output import PatientFile

pytestmark = pytest.mark.usefixtures("scratch")


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_no_two_writes_share_a_partial_name():
    with partial_file(Path("a")) as first, partial_file(Path("a")) as second:
        first.write_text("first")
        second.write_text("second")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a", "first")]
    assert catalog.new_partial_name() != catalog.new_partial_name()


def test_what_a_full_disk_did_not_take_is_written_later():
    file = PatientFile(Path("events"), "the events")
    with pytest.warns(ShoalWarning, match="Cannot write the events for now"), room_for(3):
        file.write(b"first ")
    file.write(b"second")
    assert Path("events").read_bytes() == b"first second"


def test_a_file_system_without_locks_is_told_and_never_blocks_a_run():
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "no flock")):
        killed = RunFolder(Path("run"), may_rename=False, may_continue=True).__enter__()
        with RunFolder(Path("run"), may_rename=False, may_continue=True) as resumed:
            assert resumed.notices == killed.notices
    assert "has no file locks" in killed.notices[0]
