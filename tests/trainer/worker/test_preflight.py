import hydra
import pytest

from shoal.trainer.config.validation import parse, resolve
from shoal.trainer.launcher.processes import launch
from shoal.trainer.protocol.run_spec import JobRequest

pytestmark = pytest.mark.usefixtures("scratch")


def plan_of(*overrides):
    with hydra.initialize_config_module("shoal.conf", version_base="1.3"):
        config = hydra.compose("config", [*overrides, "run_dir=run"])
    parsed = parse(resolve(config))
    return launch("shoal.trainer.worker.preflight:preflight", [[JobRequest(parsed)]], print)[0]


def test_pipe_293m_has_the_published_size():
    assert plan_of("experiment=pipe_293m").parameters == 292_833_040


def test_bench_lm():
    plan = plan_of("experiment=bench_lm")
    block = 4 * 256 * 257 + 1024 * 257 + 256 * 1025 + 4 * 256
    assert plan.parameters == (10_000 + 128) * 256 + 8 * block + 2 * 256 + 10_000 * 257
    assert (plan.config.data.batch_size, plan.config.trainer.limit_val_batches) == (32, 0)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ([], 150),
        (["trainer.max_epochs=3"], 60),
        (["trainer.max_epochs=3", "trainer.max_steps=7"], 7),
        (["trainer.max_epochs=2", "trainer.accumulate_grad_batches=3"], 14),
        (["trainer.max_epochs=2", "trainer.limit_train_batches=0.25"], 10),
    ],
)
def test_the_length_of_a_run(overrides, steps):
    assert plan_of("experiment=bench_lm", *overrides).total_steps == steps
