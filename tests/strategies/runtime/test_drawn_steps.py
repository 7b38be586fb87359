"""Seeded draws of steps, on 1 to 4 ranks, against stock Lightning on the whole batch.

`SHOAL_DRAWS=500` draws that many for each split.
"""

import os

import pytest
import torch
from drawn_steps import run, run_all
from ranks import run_on

DRAWS = int(os.environ.get("SHOAL_DRAWS", 25))
SPLITS = {
    1: [
        {"chunks": 3},
        {"chunks": 1, "checkpoint": "always"},
        {"chunks": 8, "checkpoint": "always"},
    ],
    2: [
        {"chunks": 3},
        {"chunks": 2, "schedule": "zbv"},
        {"ddp": True, "chunks": 2, "shard": "all"},
    ],
    3: [{"chunks": 4, "schedule": "zero_bubble", "checkpoint": "always"}, {"ddp": True}],
    4: [{"chunks": 2, "stages": 2, "schedule": "gpipe"}, {"ddp": True, "chunks": 2}],
}


@pytest.mark.timeout(20 * DRAWS)
@pytest.mark.parametrize(
    "world", [1, *(pytest.param(w, marks=pytest.mark.slow) for w in (2, 3, 4))]
)
def test_a_drawn_step_is_that_of_one_process(world):
    starts = (10_000 * (10 * world + i) for i in range(10))
    jobs = [(range(s, s + DRAWS), split) for s, split in zip(starts, SPLITS[world], strict=False)]
    by_rank = [run_all(jobs)] if world == 1 else run_on(world, run_all, jobs, timeout=10 * DRAWS)
    for (seeds, split), *ranks in zip(jobs, *by_rank, strict=True):
        for seed, expected, *found in zip(seeds, run(seeds), *ranks, strict=True):
            assert set().union(*found) == expected.keys()
            for own in found:
                torch.testing.assert_close(
                    own,
                    {key: expected[key] for key in own},
                    rtol=1e-9,
                    atol=1e-9,
                    msg=lambda text, case=(seed, split): f"{case}: {text}",
                )
