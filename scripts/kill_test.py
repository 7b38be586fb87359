"""Kills a job at random moments and in several ways, resumes it each time, and checks what is left.

No checkpoint may be lost or damaged, no process may remain, and the final weights must be those of
an undisturbed run, bit for bit. Further arguments are Shoal's overrides.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from bench import small_convnet
from bench.runs import SCRIPTS, print_table

from shoal.trainer.checkpoints import catalog, load_weights

JOB = (
    "data.batch_size=8 data.num_workers=1 trainer.accumulate_grad_batches=2 resume=auto "
    "trainer.limit_train_batches=30 trainer.limit_val_batches=2 trainer.log_every_n_steps=1 "
    "save_every_n_steps=2 keep_checkpoints=2"
)
LM = "model.layers=2 model.dim=32 model.dropout=0.1 data.seq_len=32 chunks=2"
MODELS = dict.fromkeys(("pipe", "ddp", "ddp_herring", "fsdp", "single"), LM)
MODELS["ddp_syncbn"] = small_convnet.JOB
GONE_WITHIN_S = 15
MOMENTS = {"start-up": 1, "training": 5, "a save": 4}  # and their weights
RANK, LAUNCHER, STOPPED = "a rank", "the launcher", "the launcher, with a rank stopped"
CLOSED, INTERRUPTED = "a rank, with the output closed", "Ctrl-C, with the output closed"
FULL, WAS_FULL = "a rank, on a full disk", "the launcher, after a full disk"
FAULTS = (RANK, WAS_FULL, INTERRUPTED, STOPPED, LAUNCHER, CLOSED, FULL)


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {fault}")


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Attempt:
    """One start of the job."""

    def __init__(self, run: Path, overrides: list[str]) -> None:
        self.run, self.output = run, ""
        command = [sys.executable, SCRIPTS.parent / "train.py", *overrides, f"run_dir={run}"]
        self.launcher = psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
        )
        os.set_blocking(self.launcher.stdout.fileno(), False)

    def wait_until(self, happened: Callable[[], object] = lambda: False) -> None:
        """Or until the job has ended. Reads its output meanwhile."""
        deadline, is_over = time.monotonic() + 300, False
        while not is_over and not happened():
            require(time.monotonic() < deadline, f"the job hangs:\n{self.output}")
            time.sleep(0.005)
            is_over = self.launcher.poll() is not None
            if not self.launcher.stdout.closed and (more := self.launcher.stdout.read()):
                self.output += more.decode(errors="replace")
                deadline = time.monotonic() + 300

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end)

    def reach(self, moment: str, chance: random.Random) -> None:
        mark = "parameters, on" if moment == "start-up" else "\nstep "
        self.wait_until(lambda: mark in self.output)
        self.pause(chance.uniform(0, 0.4))
        if moment == "a save":
            self.wait_until(lambda: catalog.partial_folders(self.run))
            self.pause(chance.uniform(0, 0.02))

    def family(self) -> list[psutil.Process]:
        return [self.launcher, *self.launcher.children(recursive=True)]

    def limit_files(self, size: int) -> None:
        """A limit of 0 bytes fails every write to a file, as a full disk does."""
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    def expect_a_save(self, after: str) -> None:
        before = catalog.list_folders(self.run)[:1]
        self.wait_until(lambda: catalog.list_folders(self.run)[:1] != before)
        require(not self.launcher.poll(), f"{after} has ended the job:\n{self.output}")

    def prepare(self, fault: str, chance: random.Random) -> None:
        """Does what comes before the kill. The job must survive it."""
        if fault in (FULL, WAS_FULL):
            self.limit_files(0)
            self.pause(chance.uniform(0.3, 1.5))
            require(not self.launcher.poll(), f"a full disk has ended the job:\n{self.output}")
        if fault == WAS_FULL:
            self.limit_files(psutil.RLIM_INFINITY)
            self.expect_a_save("a disk that was full")
        if fault in (CLOSED, INTERRUPTED):
            self.launcher.stdout.close()
            self.expect_a_save("closed output")

    def kill(self, fault: str, chance: random.Random) -> float | None:
        """The seconds until all of the job has gone, or None if it had finished."""
        try:
            self.prepare(fault, chance)
            family = self.family()
            ranks = [rank for server in self.launcher.children() for rank in server.children()]
            rank = chance.choice(ranks or self.launcher.children()[-1:])
            if fault == STOPPED:
                rank.suspend()
            if fault == INTERRUPTED:
                os.killpg(self.launcher.pid, signal.SIGINT)
            else:
                (rank if fault in (RANK, CLOSED, FULL) else self.launcher).kill()
        except (psutil.NoSuchProcess, ProcessLookupError, IndexError):
            return None
        start = time.monotonic()
        while (left := list(filter(is_alive, family))) and time.monotonic() - start < GONE_WITHIN_S:
            time.sleep(0.01)
        seconds = time.monotonic() - start
        for process in left:
            process.kill()
        require(not left, f"{left} outlived the job")
        self.wait_until()
        require("Traceback" not in self.output, f"a raw traceback:\n{self.output}")
        return seconds if self.launcher.wait() else None

    def finish(self) -> None:
        self.wait_until()
        require(self.launcher.wait() == 0, f"the job failed:\n{self.output}")


def check_checkpoints(attempt: Attempt, fault: str, before: int) -> int:
    """The newest step, which must be at least any that was there or announced."""
    steps = [catalog.read_verified(folder).step for folder in catalog.list_folders(attempt.run)]
    lines = attempt.output.split("\n")[:-1]
    told = [int(line.split()[-1]) for line in lines if line.startswith("saved step")]
    if fault == INTERRUPTED:
        summary = json.loads((attempt.run / "summary.json").read_text())
        require(summary["status"] == "interrupted", f"Ctrl-C ended with {summary}")
        told.append(summary["steps"])
    require(max(steps, default=0) >= max([before, *told]), f"a checkpoint is lost: {steps}")
    return max(steps, default=0)


def kill_often(
    overrides: list[str], faults: list[str], steps: int, chance: random.Random
) -> list[tuple[str, float]]:
    """Runs the job through each of the faults. Returns each kill's moment and seconds."""
    kills: list[tuple[str, float]] = []
    with tempfile.TemporaryDirectory() as scratch:
        Attempt(calm := Path(scratch, "calm"), overrides).finish()
        expected = load_weights(calm)
        while faults:
            run, step = Path(tempfile.mkdtemp(dir=scratch)), 0
            while faults and step < steps:
                [moment] = chance.choices(list(MOMENTS), list(MOMENTS.values()))
                if faults[0] in (FULL, WAS_FULL) and moment == "start-up":
                    moment = "training"  # a job may refuse to start on a full disk
                # The limit that stands for a full disk would also take a loader's shared memory.
                more = ["data.num_workers=0"] * (faults[0] in (FULL, WAS_FULL))
                (attempt := Attempt(run, [*overrides, *more])).reach(moment, chance)
                if (seconds := attempt.kill(faults[0], chance)) is None:
                    attempt.finish()
                    break
                step = check_checkpoints(attempt, fault := faults.pop(0), step)
                kills.append((moment, seconds))
                print(f"{fault}, in {moment}: gone in {seconds:.2f} s, step {step} saved")
            Attempt(run, overrides).finish()
            weights = load_weights(run)
            differing = [key for key in expected if not torch.equal(weights[key], expected[key])]
            require(not differing, f"{differing} differ from the undisturbed run's")
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--steps", type=int, default=120, help="of a run; then another starts")
    parser.add_argument("--strategies", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    arguments, more = parser.parse_known_args()
    faults = [FAULTS[number % len(FAULTS)] for number in range(arguments.kills)]
    chance, kills, rows = random.Random(arguments.seed), [], []
    os.environ["PYTHONPATH"] = f"{SCRIPTS.parent}{os.pathsep}{SCRIPTS}"  # for the small convnet
    sys.stdout.reconfigure(line_buffering=True)
    for index, strategy in enumerate(arguments.strategies):
        if own := faults[index :: len(arguments.strategies)]:
            print(f"strategy={strategy}")
            line = (
                f"{MODELS[strategy]} {JOB} strategy={strategy} trainer.max_steps={arguments.steps}"
            )
            rows.append([strategy, *map(own.count, FAULTS)])
            kills += kill_often([*line.split(), *more], own, arguments.steps, chance)
    print()
    print_table(
        ["killed", *(row[0] for row in rows)], list(zip(["", *FAULTS], *rows, strict=True))[1:]
    )
    moments = ", ".join(f"{n} in {k}" for k, n in Counter(moment for moment, _ in kills).items())
    print(f"{len(kills)} kills: {moments}. Nothing was lost or left, and the weights agree.")
    print(f"Slowest to go: {max(seconds for _, seconds in kills):.2f} s.")


if __name__ == "__main__":
    main()
