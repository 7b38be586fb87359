"""Jobs over several hosts give one machine's result, in one folder."""

import os
import sys
from pathlib import Path

import pytest
from cases import assert_same_weights
from commands import ROOT, TINY, at_step, finish, shell, summary_of, train
from hosts import TRAIN, free_port, has_testbed, run_all

from shoal.trainer.checkpoints import load_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

EXACT = f"{TINY} model.tie_embeddings=true trainer.precision=64-true trainer.max_steps=4"
# Two tasks on one machine, which see what they would in a job of two.
SRUN = """#!/bin/sh
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def apart():
    """Words before a command that hide the first host's folder from it, on test hosts."""
    return ["sh", "-c", 'mount -t tmpfs none ../host0 && exec "$@"', "sh"] * has_testbed()


def assert_same_run(folder, reference):
    assert_same_weights([load_weights(folder)], load_weights(reference))
    for key in ("status", "steps", "train_loss", "val_loss", "val_samples"):
        assert summary_of(folder)[key] == pytest.approx(summary_of(reference)[key], abs=1e-9)


def test_the_docs_commands_run_a_pipeline_over_two_hosts():
    lines = (ROOT / "docs/cluster.md").read_text().splitlines()
    recipe = [line.replace("train.py", str(ROOT / "train.py")) for line in lines]
    commands = [f"{line} {EXACT}".split() for line in recipe if line.startswith("    torchrun")]
    first, second = run_all(*commands)
    assert (first.code, second.code, second.out) == (0, 0, "")
    [folder] = Path("host0/runs").iterdir()
    assert not any(Path("host1").iterdir())
    assert first.out == (folder / "train.log").read_text()
    assert sorted(log.name for log in folder.glob("logs/*")) == ["rank0.log", "rank1.log"]
    finish(f"{EXACT} strategy=pipe chunks=8", "one")
    assert_same_run(folder, "one")


def test_every_strategy_runs_on_unequal_hosts_that_share_no_folder():
    names = ["single", "pipe", "fsdp", "ddp_herring", "auto"]
    line = f"-m {EXACT} trainer.num_nodes=2 strategy={','.join(names)} run_dir=runs".split()
    line += ["save_every_n_steps=3", "plan.seconds=0.1"]
    first, second = run_all(
        [*TRAIN, *line, "trainer.devices=2"], [*apart(), *TRAIN, *line, "trainer.devices=1"]
    )
    assert (first.code, first.err, second.code, second.err) == (0, "", 0, "")
    assert second.out.count("\n") == second.out.count("The display is on") == len(names)
    finish(EXACT, "one")
    for job, name in enumerate(names):
        assert_same_run(folder := Path(f"host0/runs/{job}"), "one")
        ranks = 1 if name == "single" else 3
        assert len(summary_of(folder)["peak_memory_bytes"]) == ranks
        assert len(list(folder.glob("logs/*"))) == ranks


def test_a_job_resumes_on_a_host_that_cannot_see_the_checkpoint():
    assert train(f"{EXACT} {at_step(2)} run_dir=host0/run").code == 130
    line = ["resume=run", "strategy=pipe", "trainer.num_nodes=2", "callbacks=none"]
    first, second = run_all([*TRAIN, *line], [*apart(), *TRAIN, *line])
    assert (first.code, first.err, second.code, second.err) == (0, "", 0, "")
    finish(EXACT, "one")
    assert_same_run("host0/run", "one")


def test_torchrun_restarts_heal_a_job():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    job = f"{EXACT} strategy=ddp resume=auto save_every_n_steps=2 {at_step(4, 'die_once')}"
    words = [*torchrun.split(), "--max-restarts", 1, ROOT / "train.py", *job.split()]
    outcome = shell(
        sys.executable, *words, env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/support"}
    )
    assert outcome.code == 0, outcome.err
    [run] = Path("runs").iterdir()
    assert f"Resuming from {run}/checkpoints/step_2" in outcome.out
    finish(EXACT, "one")
    assert_same_run(run, "one")


def test_the_slurm_example_runs_under_slurms_variables():
    Path("scripts").mkdir()
    for path, text in {"scripts/srun": SRUN, "scripts/run": '#!/bin/sh\nexec "$@"\n'}.items():
        Path(path).write_text(text)
        Path(path).chmod(0o755)
    Path("train.py").symlink_to(ROOT / "train.py")
    job = {"SLURM_JOB_ID": "77", "SLURM_CPUS_PER_TASK": "1", "MASTER_PORT": str(free_port())}
    job["PATH"] = os.pathsep.join(["scripts", str(Path(sys.executable).parent), os.environ["PATH"]])
    script = ROOT / "scripts/slurm_example.sh"
    outcome = shell(script, *EXACT.split(), "strategy=ddp_herring", env=os.environ | job)
    assert (outcome.code, outcome.err) == (0, "")
    assert len(summary_of("runs/job_77")["peak_memory_bytes"]) == 2
    finish(EXACT, "one")
    assert_same_run("runs/job_77", "one")


def test_a_plan_measures_the_link_between_real_hosts():
    line = [sys.executable, "-c", "import shoal.trainer.cli as cli; cli.main()", "plan"]
    line += f"{TINY} trainer.num_nodes=2 plan.seconds=0.1".split()
    first, second = run_all(line, line)
    assert (first.code, first.err, second.code, second.err) == (0, "", 0, "")
    assert ("Between machines" if has_testbed() else "Between ranks") in first.out
    assert ("(measured)" in first.out, "strategy=" in first.out.splitlines()[-1]) == (True, True)
    assert not any(Path("host0").iterdir())
