"""What Shoal makes of the variables that SLURM and torchrun set."""

import os
import signal
import subprocess
from unittest import mock

import pytest
from commands import TINY, finish, shoal

from shoal.trainer.launcher import restarts
from shoal.trainer.launcher.cluster.rendezvous import Rendezvous
from shoal.trainer.launcher.launch_env import LaunchEnv, detect_launch_env
from shoal.trainer.system import signals

JOB = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TASK = JOB | {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}


def setting(*variables):
    return mock.patch.dict(os.environ, {k: v for each in variables for k, v in each.items()})


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_one_device_trains_and_evaluates_in_the_script_of_a_job_with_several_tasks():
    with setting(JOB, {"ENVIRONMENT": "BATCH", "SLURM_JOB_NAME": "job", "SLURM_NODEID": "0"}):
        assert finish(f"{TINY} trainer.max_steps=2")["status"] == "finished"
        assert shoal("eval run").code == 0


def test_the_tasks_of_an_srun_in_an_interactive_shell_are_one_job():
    with setting(TASK, {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(os.getpid())}):
        assert detect_launch_env() == LaunchEnv("srun", 2, 4)


@pytest.mark.parametrize(("terminal", "is_alone"), [("/dev/pts/3", True), (None, False)])
def test_a_command_of_the_shell_itself_is_alone_and_one_in_a_tasks_script_is_not(
    terminal, is_alone
):
    with (
        setting(TASK, {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(os.getppid())}),
        mock.patch("psutil.Process.terminal", return_value=terminal),
    ):
        assert (detect_launch_env() is None) == is_alone


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[07-09],gpu12", "gpu07"), ("b1,c[2-3]", "b1"), ("r[1,4]n[02-08]", "r1n02")],
)
def test_the_tasks_meet_on_the_steps_first_node_at_a_port_of_its_own(nodes, first):
    def address(step):
        with setting(TASK, {"SLURM_STEP_NODELIST": nodes, "SLURM_STEP_ID": step}):
            return Rendezvous(LaunchEnv("srun", 2, 4), 1, print).address

    assert address("0")[0] == first
    assert address("0")[1] != address("1")[1]


def test_an_element_of_an_array_requeues_only_itself():
    with (
        setting(JOB, {"SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3"}),
        mock.patch.object(subprocess, "run", return_value=mock.Mock(returncode=0)) as run,
    ):
        restarts.requeue()
    assert run.call_args.args == (["scontrol", "requeue", "77_3"],)


@pytest.mark.parametrize(("handled", "notices"), [("SIGTERM,SIGINT", 1), ("SIGTERM,SIGUSR1", 0)])
def test_a_torchrun_that_would_die_of_the_time_limits_signal_is_pointed_out(handled, notices):
    with setting(JOB, {"TORCHELASTIC_SIGNALS_TO_HANDLE": handled}):
        assert len(restarts.torchrun_notices()) == notices


def test_submitits_handler_gets_its_signal_after_the_save(request):
    order = []
    before = signal.signal(signal.SIGUSR2, lambda *_: order.append("requeued"))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, before))
    request.addfinalizer(lambda: setattr(signals.stop_request, "signal", None))

    def job():
        with signals.saving_first():
            signals.stop_request.can_defer = True
            signal.raise_signal(signal.SIGUSR2)
            order.append("saved")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job()
    assert order == ["saved", "requeued"]
