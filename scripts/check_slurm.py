"""Runs Shoal's jobs on a one-node SLURM cluster of its own, in a new network namespace.

It needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2. Name checks to run only
those. Each job must end with the weights of one process.
"""

import os
import pty
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from bench.runs import SCRIPTS, print_table
from bench.slurm_cluster import cluster
from check_gpu import attempt, require, summary_of, weight_gap
from lightning.pytorch import Callback, Trainer

from shoal.trainer.checkpoints import catalog

JOB = (
    "model.layers=2 model.dim=16 data.seq_len=16 data.batch_size=8 trainer.max_steps=6 "
    "trainer.limit_val_batches=2 trainer.precision=64-true"
)
TRAIN = shlex.join([sys.executable, str(SCRIPTS.parent / "train.py")])
TORCHRUN = TRAIN.replace(
    " ",
    " -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
    "--signals-to-handle SIGTERM,SIGINT,SIGUSR1 ",
    1,
)
EXAMPLE = f"sbatch --nodes=1 --ntasks-per-node=2 --cpus-per-task=1 --chdir={SCRIPTS.parent}"
SLOWED = "+callbacks.slow._target_=check_slurm.Slow +callbacks.slow.only="


class Slow(Callback):
    """Stretches the second step of a job's first attempt until it is told to stop."""

    def __init__(self, only: int) -> None:
        self.only = only  # of an array's elements

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        is_chosen = int(os.environ.get("SLURM_ARRAY_TASK_ID", self.only)) == self.only
        if trainer.global_step == 1 and is_chosen and "SLURM_RESTART_COUNT" not in os.environ:
            while not trainer.strategy.wants_to_stop():
                time.sleep(0.1)


def shell(line: str) -> str:
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=400)
    require(not done.returncode, done.stderr[-300:])
    return done.stdout


def submit(line: str) -> str:
    """Returns the job's number, once it has left the queue."""
    number, deadline = shell(line).split()[-1], time.monotonic() + 400
    while shell(f"squeue -h -j {number}"):
        require(time.monotonic() < deadline, f"job {number} does not end")
        time.sleep(1)
    return number


def ended(name: str, ranks: int, resumed: bool = False) -> str:
    summary = summary_of(run := Path(name))
    require(len(summary["peak_memory_bytes"]) == ranks, f"{name} has the wrong world size")
    require(bool(summary["resumed_from"]) == resumed, f"{name}: {summary['resumed_from']=}")
    how = (
        f"resumed from step {catalog.read(Path(summary['resumed_from'])).step}, " if resumed else ""
    )
    return how + weight_gap(run, Path("one"))


def example(name: str, options: str = "", more: str = "") -> None:
    here = Path.cwd()
    script = f"{SCRIPTS}/slurm_example.sh {JOB} {more} run_dir={here / name}"
    submit(f"{EXAMPLE} --output={here / name}.out {options} {script}")


def sbatch() -> str:
    example("sbatch")
    return ended("sbatch", 2)


def srun() -> str:
    shell(f"srun -n 3 {TRAIN} {JOB} strategy=pipe run_dir=srun")
    return ended("srun", 3)


def srun_torchrun() -> str:
    shell(f"srun -c 2 {TORCHRUN} {JOB} strategy=ddp run_dir=torchrun")
    return ended("torchrun", 2)


def srun_in_a_shell() -> str:
    """In the shell of `srun --pty`, a plain command is alone, and an srun's tasks are one job."""
    inner = (
        f"{TRAIN} {JOB} run_dir=alone; srun --overlap -n 2 {TRAIN} {JOB} strategy=ddp run_dir=in"
    )
    ours, theirs = pty.openpty()
    os.write(ours, f"({inner}) >shell.out 2>&1; exit\n".encode())
    subprocess.run(["srun", "-n2", "--pty", "bash"], stdin=theirs, stdout=theirs, timeout=300)
    os.close(ours), os.close(theirs)
    return ended("alone", 1) and ended("in", 2)


def one_device_in_a_job_of_four_tasks() -> str:
    shoal = Path(sys.executable).with_name("shoal")
    line = f"{TRAIN} {JOB} run_dir=single && {shoal} eval single run_dir=scored"
    submit(f"sbatch --ntasks=4 --wrap {shlex.quote(line)}")
    summary_of(Path("scored"))
    return ended("single", 1)


def time_limit() -> str:
    example("limit", "--time=2 --signal=USR1@60", f"{SLOWED}0")
    return ended("limit", 2, resumed=True)


def time_limit_under_torchrun() -> str:
    line = f"srun {TORCHRUN} {JOB} {SLOWED}0 strategy=pipe run_dir=both"
    submit(f"sbatch -c 2 --time=2 --signal=USR1@60 --wrap {shlex.quote(line)}")
    return ended("both", 2, resumed=True)


def job_array() -> str:
    """The last element has the array's own number. Only it is requeued."""
    line = f"srun {TRAIN} {JOB} {SLOWED}1 run_dir=array$SLURM_ARRAY_TASK_ID"
    submit(f"sbatch --array=0-1 --time=2 --signal=USR1@60 --wrap {shlex.quote(line)}")
    return ended("array0", 1) and ended("array1", 1, resumed=True)


def submitit() -> str:
    """The second job reaches its time limit."""
    options = {"timeout_min": 2, "signal_delay_s": 60, "max_num_timeout": 1, "cpus_per_task": 2}
    launcher = " ".join(f"hydra.launcher.{key}={value}" for key, value in options.items())
    line = f"-m hydra/launcher=submitit_slurm {launcher} {JOB} {SLOWED}1 strategy=ddp,pipe"
    shell(f"{TRAIN} {line} run_dir=sweep")
    return ended("sweep/0", 2) and ended("sweep/1", 2, resumed=True)


CHECKS: list[Callable[[], str]] = [
    *(sbatch, srun, srun_torchrun, srun_in_a_shell, one_device_in_a_job_of_four_tasks),
    *(time_limit, time_limit_under_torchrun, job_array, submitit),
]


def main() -> None:
    if os.environ.get("SHOAL_IN_NAMESPACE") is None:
        os.environ |= {"SHOAL_IN_NAMESPACE": "1", "OMP_NUM_THREADS": "1"}
        os.environ["PYTHONPATH"] = str(SCRIPTS)
        os.execvp("unshare", ["unshare", "--net", "--uts", sys.executable, *sys.argv])
    if set(psutil.net_if_addrs()) - {"lo"}:
        sys.exit("This is no network namespace of its own.\nUnset SHOAL_IN_NAMESPACE.")
    shell("hostname localhost && ip link set lo up && ip address add 10.0.0.1/32 dev lo")
    os.chdir(folder := Path(tempfile.mkdtemp(prefix="shoal-slurm-")))
    print(f"The runs and their output go to {folder}.", file=sys.stderr, flush=True)
    shell(f"{TRAIN} {JOB} run_dir=one")
    with cluster(folder / "slurm"):
        chosen = [check for check in CHECKS if check.__name__ in sys.argv or not sys.argv[1:]]
        results = {}
        for check in chosen:
            results[check.__name__] = result = attempt(check)
            print(f"{check.__name__}: {result[1]}", file=sys.stderr, flush=True)
        print_table([shell("sinfo -V").strip(), "result"], [(k, r[1]) for k, r in results.items()])
    sys.exit(0 if all(passed for passed, _ in results.values()) else 1)


if __name__ == "__main__":
    main()
