"""Pruning keeps the best of each search, and all that is the user's."""

import shutil
from pathlib import Path

import pytest
from commands import TINY, finish, steps_in, train

from shoal.trainer.checkpoints import catalog
from shoal.trainer.protocol.checkpoint import Position, Score

pytestmark = pytest.mark.usefixtures("scratch")

STORED, RUN = Path(__file__).with_name("stored_v1") / "checkpoints" / "step_2", Path("run")


def save(step, value, data="a", limit=None, **score):
    folder = Path(shutil.copytree(STORED, catalog.folder_for(RUN, step)))
    metadata = catalog.read(folder).metadata
    metadata.position, metadata.score = Position(step=step), Score(value=value, **score)
    metadata.val_fingerprint, metadata.config["trainer"]["limit_val_batches"] = data, limit
    catalog.write_metadata(folder, metadata)
    return folder


@pytest.mark.parametrize(
    "change", [{"data": "b"}, {"limit": 2}, {"name": "val_error"}, {"mode": "max"}], ids=str
)
def test_the_best_of_an_earlier_search_stays(change):
    for step, value in enumerate([3, 1, 2], 1):
        save(step, value)
    for step in (4, 5, 6):
        save(step, 7, **change)
    catalog.prune(RUN, 1)
    assert (steps_in(RUN), catalog.best(RUN).step) == ([2, 4, 6], 4)


def test_what_the_user_has_put_among_the_checkpoints_stays():
    (save(1, 9) / "notes.txt").write_text("mine")
    shutil.move(save(2, 8), "elsewhere")
    catalog.folder_for(RUN, 2).symlink_to(Path("elsewhere").absolute())
    for name in ("step_3", "step_99", ".partial_results"):
        (RUN / "checkpoints" / name).mkdir()
    save(4, 7), save(5, 6), save(6, 7)
    catalog.prune(RUN, 1)
    catalog.clear_leftovers(RUN)
    assert steps_in(RUN) == [1, 2, 3, 5, 6, 99]
    assert (RUN / "checkpoints/.partial_results").exists()


@pytest.mark.slow
def test_validating_the_last_step_on_other_data_leaves_its_score():
    best = finish(f"{TINY} trainer.max_steps=1 keep_checkpoints=1")["best"]
    Path("other.txt").write_text("Other words. " * 200)
    assert "step_1, is kept" in train("resume=run data.path=other.txt").out
    assert train("resume=run data.path=other.txt trainer.max_steps=2").code == 0
    assert catalog.read(catalog.folder_for(RUN, 1)).metadata.score.value == best["value"]
    assert (steps_in(RUN), catalog.best(RUN).step) == ([1, 2], 2)
