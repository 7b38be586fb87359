"""What a resumed run takes from its checkpoint, and what from the command line."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from configs import compose, keys_of, parsed

from shoal.strategies import ShoalError
from shoal.trainer.checkpoints import resume_config
from shoal.trainer.config.validation import parse, resolve
from shoal.trainer.config.values import dotted

SAVED = (
    "strategy=pipe strategy.stages=2 chunks=4 checkpoint=always trainer.devices=4 seed=3 "
    "trainer.max_steps=9 timeline=true data.batch_size=8 data.seq_len=16 optimizer.lr=0.5"
)


@pytest.fixture(scope="module")
def checkpoint():
    metadata = SimpleNamespace(
        config=parsed(SAVED).model_dump(),
        stopped_early=True,
        working_folder=None,
        base_checksum=None,
    )
    return SimpleNamespace(folder=Path("run/checkpoints/step_2"), metadata=metadata)


def resumed(checkpoint, line, overlay=resume_config.overlay):
    return parse(overlay(checkpoint.metadata.config, resolve(compose(line)), keys_of(line)))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"chunks": 4, "seed": 3, "optimizer.lr": 0.5, "timeline": False}),
        ("chunks=2", {"chunks": 2, "checkpoint": "always", "strategy.stages": 2}),
        (
            "strategy=ddp",
            {"chunks": None, "checkpoint": "never", "strategy.stages": None, "seed": 3}
            | {"trainer.devices": "auto", "strategy.name": "ddp"},
        ),
        ("trainer.max_epochs=2", {"trainer.max_epochs": 2, "trainer.max_steps": None}),
        ("data=synthetic_tokens", {"data.seq_len": 128, "data.batch_size": 8}),
        ("data._target_=users.points", {"data.seq_len": 128, "data.batch_size": 8}),
        ("experiment=bench_lm", {"chunks": None, "seed": 0, "data.batch_size": 32}),
    ],
)
def test_the_command_line_is_laid_over_the_saved_config(checkpoint, line, expected):
    values = dict(dotted(resumed(checkpoint, line).model_dump()))
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ("seed=1", "seed=3"),
        ("data.batch_size=4", "data.batch_size=8"),
        ("data.shuffle=false", "data.shuffle=true"),
        ("data.drop_last=true", "data.drop_last=false"),
        ("trainer.accumulate_grad_batches=2", "trainer.accumulate_grad_batches=1"),
        ("optimizer=sgd", "optimizer._target_=torch.optim.AdamW"),
        ("model._target_=users.net", "model._target_=shoal.models.TransformerLM"),
    ],
)
def test_what_the_saved_state_depends_on_cannot_change(checkpoint, change, fix):
    with pytest.raises(ShoalError, match="cannot change") as caught:
        resume_config.refuse_changes(checkpoint, resumed(checkpoint, change))
    assert f"Try {fix}," in str(caught.value)
    resume_config.refuse_changes(checkpoint, resumed(checkpoint, fix))


def test_other_changes_get_a_notice_unless_they_leave_the_result_alone(checkpoint):
    quiet = (
        "strategy=ddp_syncbn chunks=2 schedule=zbv trainer.devices=2 data.num_workers=2 plan.top=3 "
        "data.cache_dir=cache memory_limit=1GiB timeline_steps=5 init_from=other objective=step_s"
    )
    config = resumed(checkpoint, f"{quiet} optimizer.lr=0.1 trainer.max_steps=20 model.dropout=0.1")
    resume_config.refuse_changes(checkpoint, config)
    assert list(resume_config.notices(checkpoint, config)) == [
        "model.dropout was 0.0, and is 0.1 from here on.",
        "optimizer.lr was 0.5, and is 0.1 from here on.",
        "trainer.max_steps was 9, and is 20 from here on.",
    ]


@pytest.mark.parametrize(
    ("line", "stays"),
    [("", True), ("callbacks=early_stopping", False), ("trainer.max_time=00:01:00:00", False)],
)
def test_a_run_that_was_stopped_early_stays_so_until_the_cause_changes(checkpoint, line, stays):
    assert resume_config.stays_stopped(checkpoint, resumed(checkpoint, line)) == stays


def test_a_sweeps_job_does_not_continue_another_jobs_checkpoint(checkpoint):
    config = resumed(checkpoint, "optimizer.lr=0.1")
    resume_config.refuse_other_job(checkpoint, config, swept=["chunks"])
    with pytest.raises(ShoalError, match=r"is the job with optimizer\.lr=0\.5, and not 0\.1"):
        resume_config.refuse_other_job(checkpoint, config, swept=["optimizer.lr"])


def test_scoring_is_on_one_device_and_keeps_what_belongs_to_the_model(checkpoint):
    config = resumed(checkpoint, "data=text data.path=other", resume_config.overlay_for_scoring)
    assert (config.strategy.name, config.chunks, config.logger) == ("single", None, {})
    assert (config.data.node["path"], config.data.node["seq_len"]) == ("other", 16)
    with pytest.raises(ShoalError, match="takes the model from the run"):
        resumed(checkpoint, "model=unet", resume_config.overlay_for_scoring)
