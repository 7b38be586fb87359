"""What a timeline records. How close its idle share is to theory is for check_timeline.py."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from cases import SCHEDULES, Case
from commands import TINY, finish, train
from PIL import Image
from ranks import run_on
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timeline_jobs import record_all, with_clocks_apart

from shoal.strategies.parallel.layout import Layout
from shoal.strategies.spans import Recorder, Span
from shoal.trainer.timeline import idle

pytestmark = pytest.mark.usefixtures("scratch")


def assert_causal(ranks, slack=0.0):
    """No stage starts on a chunk before its neighbour has finished with it."""
    for kind, way in (("forward", 1), ("backward", -1)):
        spans = {(s.stage, s.chunk): s for spans in ranks for s in spans if s.kind == kind}
        assert len(spans) >= 8
        for (stage, chunk), span in spans.items():
            assert span.end > span.start
            if before := spans.get((stage - way, chunk)):
                assert span.start >= before.end - slack


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_every_piece_of_work_is_recorded_once_with_its_chunk(backend):
    cases = [Case().under(chunks=4, schedule=s, checkpoint="except_last") for s in SCHEDULES]
    cases.append(Case().under(ddp=True, chunks=2, checkpoint="always"))
    *piped, replicas = zip(*run_on(2, record_all, cases, backend=backend), strict=True)
    for schedule, ranks in zip(SCHEDULES, piped, strict=True):
        spans = [span for spans in ranks for span in spans]
        stages = 4 if schedule in ("interleaved", "zbv") else 2
        for kind in ("forward", "backward"):
            done = sorted((span.stage, span.chunk) for span in spans if span.kind == kind)
            assert done == list(itertools.product(range(stages), range(4)))
        kinds = Counter(span.kind for span in spans)
        assert (kinds["recomputation"], kinds["optimizer"]) == (3 * 10, 2)
        assert bool(kinds["weight gradients"]) == (schedule in ("zero_bubble", "zbv"))
        passes = {(span.stage, span.chunk): span for span in spans if span.kind == "backward"}
        for span in (span for span in spans if span.kind == "recomputation"):
            assert passes[span.stage, span.chunk].start < span.start < span.end
            assert span.end < passes[span.stage, span.chunk].end
        assert_causal(ranks, slack=0.02)
    for spans in replicas:
        assert [s.kind for s in spans].count("gradient exchange") == 1
        assert Counter(s.chunk for s in spans if s.kind == "recomputation") == {0: 10, 1: 10}


def test_clocks_that_are_hours_apart_are_lined_up():
    assert_causal(run_on(3, with_clocks_apart, Case().under(chunks=4, schedule="1f1b")), slack=0.02)


@pytest.mark.gpu
def test_a_span_covers_the_devices_work_and_not_its_launch():
    recorder = Recorder()
    recorder.device, recorder.step = torch.device("cuda", 0), 1
    for cycles in (10**8, 10**9):
        with recorder.span("forward"):
            torch.cuda._sleep(cycles)
    short, long = recorder.take()
    assert short.end <= long.start + 1e-4
    assert long.end - long.start > 5 * (short.end - short.start)


def test_idle_shares_of_a_drawn_step():
    def spans(rank, *works):
        kinds = {"F": "forward", "B": "backward"}
        return [
            Span(kinds[kind], start, start + 1 + (kind == "B"), 1, int(chunk), rank)
            for (kind, chunk), start in works
        ]

    ranks = [
        spans(0, ("F0", 0), ("F1", 1), ("B1", 5), ("B0", 7)),
        spans(1, ("F0", 1), ("F1", 2), ("B1", 3), ("B0", 5)),
    ]
    assert idle.idle_shares(ranks) == pytest.approx([1 / 3, 1 / 3])
    assert idle.bubble_share(ranks, Layout("gpipe", 2, 1, 1, 2)) == pytest.approx(1 / 3)
    gaps = [[s[1:3] for s in own if s.kind == "waiting"] for own in idle.with_waiting(ranks)]
    assert gaps == [[(2, 5)], [(0, 1), (7, 9)]]


@pytest.mark.slow
def test_a_run_leaves_a_trace_a_picture_and_its_idle_shares():
    line = (
        f"{TINY} strategy=pipe chunks=4 schedule=1f1b trainer.max_steps=7 model.tie_embeddings=true"
    )
    summary = finish(f"{line} timeline=true trainer.val_check_interval=4")
    assert all(0 < share < 1 for share in summary["idle_share"])
    assert (len(summary["idle_share"]), summary["idle_share_in_theory"]) == (2, pytest.approx(0.2))
    events = [
        e for e in json.loads(Path("run/timeline.json").read_text())["traceEvents"] if "ts" in e
    ]
    assert {event["args"]["step"] for event in events} == {3, 4, 5}
    kinds = Counter(event["cat"] for event in events)
    assert kinds.pop("waiting")
    assert kinds == {
        "forward": 24,
        "backward": 24,
        "data": 6,
        "recording": 6,
        "gradient exchange": 6,
        "optimizer": 6,
    }
    with Image.open("run/timeline.png") as picture:
        assert EventAccumulator("run").Reload().Images("timeline")[0].width == picture.width


@pytest.mark.slow
def test_a_short_run_is_recorded_too_and_the_profiler_writes_into_its_folder():
    outcome = train(
        f"{TINY} trainer.max_steps=2 timeline=true trainer.profiler=pytorch run_dir=run"
    )
    assert (outcome.code, outcome.err) == (0, "")
    assert "run/timeline.png" in outcome.out
    assert any("aten::" in file.read_text() for file in Path("run/profile").glob("*.txt"))
