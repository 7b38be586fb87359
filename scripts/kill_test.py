"""Kills a rank or the launcher at random moments, resumes each time, and checks what is left.

No checkpoint may be lost or damaged, no process may remain, and the final weights must be those of
an undisturbed run, bit for bit. Further arguments are Shoal's overrides.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from bench.runs import SCRIPTS

from shoal.trainer.checkpoints import catalog, load_weights

JOB = (
    "model.layers=2 model.dim=32 model.dropout=0.1 data.seq_len=32 data.batch_size=8 "
    "data.num_workers=1 trainer.accumulate_grad_batches=2 trainer.limit_train_batches=30 "
    "trainer.limit_val_batches=2 strategy=pipe save_every_n_steps=2 keep_checkpoints=2 resume=auto"
)
GONE_WITHIN_S = 15
MOMENTS = {"start-up": 1, "training": 5, "a save": 4}  # and their weights


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {fault}")


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Attempt:
    def __init__(self, run: Path, overrides: list[str]) -> None:
        self.run, self.output = run, run.with_suffix(".out")
        command = [sys.executable, SCRIPTS.parent / "train.py", *overrides, f"run_dir={run}"]
        with self.output.open("w") as output:
            self.launcher = psutil.Popen(command, stdout=output, stderr=output)

    def wait_until(self, happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while self.launcher.poll() is None and not happened():
            require(time.monotonic() < deadline, f"the job hangs:\n{self.output.read_text()}")
            time.sleep(0.001)

    def reach(self, moment: str, chance: random.Random) -> None:
        mark = "parameters, on" if moment == "start-up" else "\nstage "
        self.wait_until(lambda: mark in self.output.read_text())
        time.sleep(chance.uniform(0, 0.6))
        if moment == "a save":
            self.wait_until(lambda: bool(catalog.partial_folders(self.run)))
            time.sleep(chance.uniform(0, 0.02))

    def kill(self, victim: str, chance: random.Random) -> float | None:
        """The seconds until all of the job has gone, or None if it had finished."""
        try:
            family = [self.launcher, *self.launcher.children(recursive=True)]
            ranks = [rank for server in self.launcher.children() for rank in server.children()]
            ranks = ranks or self.launcher.children()[-2:]
            (self.launcher if victim == "launcher" else chance.choice(ranks)).kill()
        except (psutil.NoSuchProcess, IndexError):
            return None
        start = time.monotonic()
        while (left := list(filter(is_alive, family))) and time.monotonic() - start < GONE_WITHIN_S:
            time.sleep(0.01)
        for process in left:
            process.kill()
        require(not left, f"{left} outlived the job")
        return None if self.launcher.wait() == 0 else time.monotonic() - start

    def finish(self) -> None:
        require(self.launcher.wait(600) == 0, f"the job failed:\n{self.output.read_text()}")


def check_checkpoints(run: Path, output: str, before: int) -> int:
    """The newest step, which must be at least any that was there or announced."""
    steps = [catalog.read_verified(folder).step for folder in catalog.list_folders(run)]
    told = [int(line.split()[-1]) for line in output.splitlines() if line.startswith("saved step")]
    require(max(steps, default=0) >= max([before, *told]), f"a checkpoint is lost: {steps}")
    return max(steps, default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=300, help="of a run; then another starts")
    parser.add_argument("--seed", type=int, default=0)
    arguments, more = parser.parse_known_args()
    overrides = [*JOB.split(), f"trainer.max_steps={arguments.steps}", *more]
    chance, kills, slowest = random.Random(arguments.seed), Counter[str](), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        Attempt(calm := Path(scratch, "calm"), overrides).finish()
        expected = load_weights(calm)
        while kills.total() < arguments.kills:
            run, step = Path(scratch, f"after_{kills.total()}"), 0
            while kills.total() < arguments.kills and step < arguments.steps:
                [moment] = chance.choices(list(MOMENTS), list(MOMENTS.values()))
                victim = chance.choice(["rank", "rank", "launcher"])
                (attempt := Attempt(run, overrides)).reach(moment, chance)
                if (seconds := attempt.kill(victim, chance)) is None:
                    attempt.finish()
                    break
                step = check_checkpoints(run, attempt.output.read_text(), step)
                kills[f"{victim} in {moment}"] += 1
                slowest = max(slowest, seconds)
                print(
                    f"{victim} in {moment}: gone in {seconds:.2f} s, step {step} saved", flush=True
                )
            Attempt(run, overrides).finish()
            weights = load_weights(run)
            differing = [key for key in expected if not torch.equal(weights[key], expected[key])]
            require(not differing, f"{differing} differ from the undisturbed run's")
    print(f"\n{kills.total()} kills: {', '.join(f'{n} {k}' for k, n in sorted(kills.items()))}.")
    print(f"Nothing was lost or left, and the weights agree. Slowest to go: {slowest:.2f} s.")


if __name__ == "__main__":
    main()
