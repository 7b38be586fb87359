"""A save goes on beside training, and its ranks share the writing."""

from pathlib import Path

import pytest
import torch
from cases import assert_same_weights
from commands import TINY, finish, steps_in, train

from shoal.trainer.checkpoints import catalog, load_weights
from shoal.trainer.checkpoints.staging import Staging

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

JOB = f"{TINY} strategy=ddp scheduler=constant save_every_n_steps=2 trainer.val_check_interval=2"
HELD_UP = "+callbacks.slow._target_=users.SlowDisk"


def test_steps_go_on_meanwhile_and_the_checkpoint_has_its_own_steps_state():
    finish(f"{JOB} trainer.max_steps=5 {HELD_UP}")
    assert steps_in("run") == [2, 4, 5]
    expected = finish(f"{JOB} trainer.max_steps=2", "in_place")
    saved = catalog.find("run/checkpoints/step_2")
    assert_same_weights([load_weights(saved.folder)], load_weights("in_place"), tolerance=0)
    assert saved.metadata.val_loss == expected["val_loss"]  # which came before it was written
    first, second = (file.stat().st_size for file in saved.folder.glob("tensors/*.distcp"))
    assert 0.7 < first / second < 1.4


def test_copies_reuse_their_memory_and_follow_a_change_of_shape():
    staging, weight = Staging(), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = {"weight": weight, "view": torch.arange(9)[2:4], "sparse": torch.eye(2).to_sparse()}
    staging.reserve(state)
    assert staging.missing_bytes({"weight": weight, "new": torch.ones(3)}) == 12
    first, before = staging.copies_of(state), weight.clone()
    weight.add_(1)
    torch.testing.assert_close(first, state | {"weight": before}, rtol=0, atol=0)
    assert first["view"].untyped_storage().nbytes() == 16  # all of which would be written
    second = staging.copies_of(state := state | {"view": torch.arange(3)})
    torch.testing.assert_close(second, state, rtol=0, atol=0)
    assert second["weight"].data_ptr() == first["weight"].data_ptr()


def test_a_failure_waits_for_the_save_before_it():
    outcome = train(f"{JOB} trainer.max_steps=5 {HELD_UP} +callbacks.slow.fails=true run_dir=run")
    assert (outcome.code, "step_2 is whole" in outcome.err) == (1, True)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_2"]


def test_it_saves_in_place_where_a_copy_would_pass_the_memory_limit():
    outcome = train(f"{JOB} trainer.max_steps=3 memory_limit=10MiB plan.seconds=0.1 run_dir=run")
    assert (outcome.code, steps_in("run")) == (0, [2, 3])
    assert outcome.out.index("Memory is too short") < outcome.out.index("saved step 2")
