import pytest
from configs import run_spec

pytestmark = pytest.mark.usefixtures("scratch")


def test_pipe_293m_has_the_published_size():
    assert run_spec("experiment=pipe_293m").parameters == 292_833_040


def test_bench_lm():
    spec = run_spec("experiment=bench_lm")
    block = 4 * 256 * 257 + 1024 * 257 + 256 * 1025 + 4 * 256
    assert spec.parameters == (10_000 + 128) * 256 + 8 * block + 2 * 256 + 10_000 * 257
    assert (spec.config.data.batch_size, spec.config.trainer.limit_val_batches) == (32, 0)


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
    assert run_spec(["experiment=bench_lm", *overrides]).total_steps == steps
