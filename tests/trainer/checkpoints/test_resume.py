"""A run that stops and goes on ends where one that never stopped does."""

from pathlib import Path

import pytest
from cases import assert_same_weights
from commands import TINY, at_step, finish, make_photos, scalars, steps_in, summary_of, train

from shoal.trainer.checkpoints import catalog, json_codec, load_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

RANDOM = (
    "model._target_=users.convnet task=classification data=image_folder data.path=photos "
    "data.image_size=8 data.batch_size=6 data.num_workers=1 trainer.accumulate_grad_batches=2 "
    "trainer.max_steps=8 trainer.gradient_clip_val=0.1 chunks=2"
)
EXACT = f"{TINY} model.tie_embeddings=true trainer.precision=64-true trainer.log_every_n_steps=1"
SPLITS = [f"pipe trainer.devices={n}" for n in (2, 3)]
SPLITS += ["ddp", "ddp_syncbn trainer.devices=3", "fsdp trainer.devices=3"]
SPLITS += ["ddp_herring trainer.devices=3 strategy.ranks_per_machine=1 strategy.shard=optimizer"]


def stop(line, step):
    outcome = train(f"{line} {at_step(step)}")
    assert (outcome.code, outcome.err) == (130, "")


@pytest.mark.parametrize("split", ["single", *SPLITS])
def test_a_run_stopped_in_mid_epoch_ends_with_the_same_bits(split):
    make_photos("photos", count=36)
    stop(f"{RANDOM} strategy={split} run_dir=run", 4)
    metadata = catalog.find("run").metadata
    assert (metadata.position.epoch, metadata.position.batch) == (1, 2)
    outcome = train("resume=run")
    assert (outcome.code, outcome.err, "cost per chunk" in outcome.out) == (0, "", False)
    assert summary_of("run")["balance"] == metadata.balance
    balance = f"strategy.balance={metadata.balance}".replace(" ", "") if metadata.balance else ""
    expected = finish(f"{RANDOM} strategy={split} {balance}", "whole")
    assert_same_weights([load_weights("run")], load_weights("whole"), tolerance=0)
    assert summary_of("run")["val_loss"] == expected["val_loss"]


@pytest.mark.parametrize(
    "data",
    ["users.Points", "users.Noise", "users.Noise data.num_workers=1"],
)
def test_a_users_own_shuffling_and_streams_go_on_where_they_were(data):
    line = "model._target_=users.net task=regression data.batch_size=8 trainer.max_steps=16"
    line += f" data._target_={data} trainer.val_check_interval=3 resume=auto"
    finish(line, "whole")
    stop(f"{line} run_dir=run", 5)
    stop(f"{line} run_dir=run", 9)
    finish(line)
    assert_same_weights([load_weights("run")], load_weights("whole"), tolerance=0)


def test_a_run_moves_between_strategies_and_keeps_its_curves():
    line = f"{EXACT} trainer.max_steps=9 trainer.limit_train_batches=4 trainer.gradient_clip_val=1"
    expected = finish(line, "whole")
    stop(f"{line} strategy=fsdp trainer.devices=3 run_dir=run", 2)
    stop("resume=run strategy=pipe trainer.devices=4 strategy.stages=2 strategy.shard=optimizer", 3)
    stop("resume=run strategy=pipe trainer.devices=3 schedule=zbv", 5)
    stop("resume=run strategy=ddp", 7)
    assert train("resume=run strategy=single").code == 0
    assert_same_weights([load_weights("run")], load_weights("whole"))
    assert summary_of("run")["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-9)
    for tag in ("train/loss", "train/lr", "train/grad_norm", "val/loss"):
        assert scalars("run")[tag] == pytest.approx(scalars("whole")[tag], rel=1e-6)
    assert [path.name for path in Path().glob("runs/*")] == []


def test_a_damaged_checkpoint_is_named_and_auto_falls_back():
    line = f"{EXACT} trainer.max_steps=6 save_every_n_steps=2"
    finish(line)
    weights, curves = load_weights("run"), scalars("run")
    shard = Path("run/checkpoints/step_6/tensors/__0_0.distcp")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    Path("run/checkpoints/step_4/checkpoint.json").write_text("")

    refused = train("resume=run")
    assert refused.code == 1
    assert "step_6 is damaged: tensors/__0_0.distcp has the wrong checksum" in refused.err
    assert "run/checkpoints/step_2 instead, the newest that is whole" in refused.err
    outcome = train(f"{line} resume=auto run_dir=run")
    assert (outcome.code, outcome.out.count("is damaged")) == (0, 2)
    assert "Resuming from run/checkpoints/step_2" in outcome.out
    assert_same_weights([load_weights("run")], weights, tolerance=0)
    assert scalars("run")["train/loss"] == curves["train/loss"]
    assert len(list(Path().glob("run/checkpoints/damaged_*"))) == 2

    for metadata in Path().glob("run/checkpoints/step_*/checkpoint.json"):
        metadata.unlink()
    assert "No whole one is left" in train(f"{line} resume=auto run_dir=run").err


def test_the_newest_and_the_best_are_kept():
    line = f"{TINY} trainer.max_steps=12 trainer.val_check_interval=1 save_every_n_steps=5"
    finish(f"{line} keep_checkpoints=2 optimizer.lr=3 scheduler=constant scheduler.warmup_steps=12")
    losses = scalars("run")["val/loss"]
    best = min(losses, key=losses.get)
    assert best < 10
    assert steps_in("run") == [best, 10, 12]
    assert catalog.find("run/checkpoints/best").step == best


def test_what_may_change_is_noted_and_takes_effect_and_the_rest_is_refused():
    finish(f"{EXACT} trainer.max_steps=2 scheduler=constant")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}
    for change in ("seed=1", "model.dim=32"):
        outcome = train(f"resume=run {change}")
        assert outcome.code == 1
        assert ("do not fit" if "model" in change else "cannot change") in outcome.err
    outcome = train("resume=run optimizer.lr=0.5 trainer.max_steps=3 run_dir=branch")
    assert "optimizer.lr was 0.003, and is 0.5 from here on" in outcome.out
    assert scalars("branch")["train/lr"] == pytest.approx({1: 0.003, 2: 0.003, 3: 0.5})
    assert all(path.read_bytes() == content for path, content in before.items() if path.exists())
    assert steps_in("run") == [2]
    again = train("resume=run")
    assert (again.code, "has had its 2 steps" in again.out) == (0, True)
    assert summary_of("run")["status"] == "finished"


def test_early_stopping_ends_a_resumed_run_where_it_would_have_and_for_good():
    line = f"{TINY} callbacks=early_stopping trainer.val_check_interval=2 trainer.max_steps=40"
    line += " ++callbacks.early_stopping.min_delta=5 callbacks.early_stopping.patience=1"
    stop(f"{line} run_dir=run", 4)
    for _ in range(2):
        assert train("resume=run").code == 0
        assert (summary_of("run")["steps"], list(scalars("run")["train/loss"])) == (4, [1])
    # The last validation was outside `fit`, in inference mode, where torch may round differently.
    saved = catalog.find("run").metadata.val_loss
    assert saved == pytest.approx(summary_of("run")["val_loss"], rel=1e-6)


def test_a_step_is_saved_before_a_validation_that_fails():
    line = "model._target_=users.net +model.fault=greed data._target_=users.points task=regression"
    outcome = train(f"{line} data.batch_size=6 trainer.max_steps=4 run_dir=run")
    assert (outcome.code, steps_in("run")) == (1, [4])


def test_no_run_takes_over_anothers_checkpoints():
    sweep = f"-m {TINY} trainer.max_steps=1 resume=auto run_dir=sweep"
    assert train(f"{sweep} optimizer.lr=0.1,0.2").code == 0
    Path("sweep/1/job.json").unlink()  # as in a sweep from before there were any
    outcome = train(f"{sweep} optimizer.lr=0.1,0.3")
    assert "is the job with optimizer.lr=0.2, and not 0.3" in outcome.err
    assert summary_of("sweep/0")["step_s"] > 0
    Path("sweep/0/config.yaml").unlink()
    assert "never overwrites" in train(f"{TINY} run_dir=sweep/0").err


def test_the_loss_scale_is_saved_and_goes_on_under_another_split():
    line = f"{TINY} trainer.precision=16-mixed trainer.max_steps=6 chunks=2"
    line += " optimizer=sgd"  # Adam would magnify the rounding of a gradient that is really 0
    line += " +callbacks.overflow._target_=overflow_jobs.Overflow +callbacks.overflow.layer=0"
    finish(line, "whole")
    stop(f"{line} strategy=pipe run_dir=run", 3)
    assert train("resume=run strategy=single").code == 0
    ours, whole = (catalog.find(run).metadata.values["loss_scale"] for run in ("run", "whole"))
    assert ours == whole
    assert json_codec.unpack(ours)["scale"] == 2**16 / 2  # after one overflow
    assert_same_weights([load_weights("run")], load_weights("whole"), tolerance=2e-5)
