"""Output that cannot be written, and a disk that is full for a while, never cost a save."""

import csv
import itertools
import os
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
from commands import ROOT, TINY, at_step, finish, scalars, shell, started, steps_in, summary_of
from configs import parsed

from shoal.trainer.worker.loggers import build_loggers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

TRAIN = [sys.executable, ROOT / "train.py", *TINY.split(), "run_dir=run"]


def test_a_run_goes_on_when_its_reader_has_left():
    line = "set -o pipefail; $@ +callbacks.talk._target_=users.Talker 2>&1 | head -1"
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/support"}
    outcome = shell("bash", "-c", line, "-", *TRAIN, "trainer.max_steps=20", env=environment)
    assert (outcome.code, summary_of("run")["status"], steps_in("run")) == (0, "finished", [20])
    assert "step 20/20" in Path("run/train.log").read_text()


def test_ctrl_c_saves_although_it_ends_the_reader_too():
    with started(*TRAIN, "strategy=pipe", "trainer.max_steps=99999") as process:
        next(line for line in process.stdout if line.startswith("step 10/"))
        process.stdout.close()
        process.stderr.close()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert summary_of("run")["status"] == "interrupted"
    assert steps_in("run") == [summary_of("run")["steps"]]


@pytest.mark.parametrize("more", ["", "logger=[tensorboard,csv] save_every_n_steps=4"])
def test_a_disk_that_is_full_for_a_while_loses_no_save_and_no_point(more):
    line = f"{TINY} trainer.max_steps=8 trainer.log_every_n_steps=1 {more}"
    assert finish(f"{line} {at_step(3, 'fill_disk_briefly')}")["saved_step"] == 8
    assert steps_in("run") == ([4, 8] if more else [8])
    assert list(scalars("run")["train/loss"]) == list(range(1, 9))
    assert "The run goes on" in Path("run/train.log").read_text()


def test_the_csv_logger_loses_no_row_wherever_a_write_is_cut_short():
    [logger] = build_loggers(parsed("logger=csv run_dir=run"))
    logger.experiment  # noqa: B018 (it makes the folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(40):
        logger.log_metrics({"a": step} | ({"b": 1} if step > 20 else {}), step)
        room = limits[0] if step % 3 == 2 else 4 * step
        with warnings.catch_warnings(action="ignore"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                logger.save()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logger.finalize("success")
    rows = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert [(row["a"], row["b"]) for row in rows] == [(str(n), "1" * (n > 20)) for n in range(40)]


def test_resuming_on_a_full_disk_says_so():
    finish(f"{TINY} trainer.max_steps=2")
    outcome = shell(
        *TRAIN,
        "resume=run",
        "trainer.max_steps=4",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert (outcome.code, "Traceback" in outcome.err, steps_in("run")) == (1, False, [2])
    assert "Make room on that disk" in outcome.err


def test_ctrl_c_while_tokenising_leaves_no_partial_cache():
    os.mkdir("books")
    Path("books/0.txt").write_text("some words and more of them\n" * 1_000_000)
    for number in range(1, 60):
        os.link("books/0.txt", f"books/{number}.txt")
    with started(*TRAIN, "data.path=books", "data.cache_dir=cache") as process:
        for _ in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
            if list(Path().glob("cache/tokens-v2/.*")):
                break
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert list(Path("cache/tokens-v2").iterdir()) == []
