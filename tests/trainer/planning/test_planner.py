"""The planner's memory and its choices. Its times are checked by check_planner.py."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from bench.runs import plan, run_counting
from commands import TINY, at_step, finish, shoal, summary_of, train
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies.parallel.layout import Layout, plan_layout
from shoal.strategies.runtime import schedules
from shoal.strategies.runtime.schedules import order_for
from shoal.trainer.parallelism.registry import planned_by_default
from shoal.trainer.planning.gradients import untimed_bytes
from shoal.trainer.planning.messages import GRAD_FREED, with_messages
from shoal.trainer.planning.profile import Optimizer, Profile, Weights
from shoal.trainer.planning.search import STAGES_PER_RANK, candidates
from shoal.trainer.protocol.planning import SearchSpace

pytestmark = pytest.mark.usefixtures("scratch")

QUICK = "plan.seconds=0.1 trainer.limit_val_batches=0"
LM = f"model.layers=2 model.dim=32 data.seq_len=64 data.batch_size=8 {QUICK}"
_WEIGHTY = f"data=synthetic_tokens data.seq_len=8 data.batch_size=8 optimizer=sgd {QUICK}"
TIED = f"{_WEIGHTY} model.layers=2 model.dim=32 data.vocab_size=4000 model.tie_embeddings=true"
BF16 = f"{_WEIGHTY} model.layers=2 model.dim=128 data.vocab_size=50 trainer.precision=bf16-mixed"
# Its linear layers are large enough to defer their weight gradients, whose operands then wait.
DEFERRING = f"model.layers=4 model.dim=128 data.seq_len=96 data.batch_size=4 {QUICK}"
ACCUMULATING = "trainer.accumulate_grad_batches=2"
UNET = f"model=unet model.depth=2 model.width=8 data.image_size=32 data.batch_size=8 {QUICK}"
# Its peak is in the middle, where the skips' gradients are views of their concatenations'.
SKIPS = f"model=unet data.image_size=96 data.batch_size=4 {QUICK}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "ways"),
    [
        (LM, [(None, 2, "except_last"), ("zbv", 4, "except_last"), ("gpipe", 4, "always")]),
        (f"{DEFERRING} strategy.balance=[1,4,4,1] chunks=2", [("zero_bubble", 2, "always")]),
        (f"{UNET} strategy.balance=[6,5]", [("1f1b", 4, "always"), ("gpipe", 2, "never")]),
        (f"{UNET} strategy.balance=[2,6,1,2] chunks=1", [("zbv", 1, "always")]),
        (f"{TIED} strategy=single chunks=2", [(None, 2, "never")]),
        (f"{TIED} {ACCUMULATING} strategy.balance=[5,1] chunks=2", [("1f1b", 2, "never")]),
        (f"{TIED} model.tie_embeddings=false data.seq_len=64 strategy=ddp", [(None, 1, "never")]),
        (f"{SKIPS} strategy=fsdp chunks=2", [(None, 2, "always")]),
        (f"{LM} strategy=fsdp", [(None, 1, "never"), (None, 1, "selective")]),
        (f"{BF16} strategy=fsdp", [(None, 1, "never")]),
        (f"{TIED} strategy=fsdp chunks=2", [(None, 2, "always")]),
        (
            f"{BF16} strategy=ddp strategy.shard=optimizer".replace("sgd", "adamw"),
            [(None, 2, "never")],
        ),
        (f"{BF16} strategy=single chunks=2", [(None, 2, "never")]),
    ],
)
def test_predicted_memory_is_what_a_run_has_and_never_much_less(job, ways):
    found = {
        (p["schedule"], p["chunks"], p["checkpoint"]): p for p in plan(job.split())["predictions"]
    }
    for way in ways:
        run = run_counting([*job.split(), *found[way]["overrides"], "trainer.max_steps=2"])
        predicted = max(found[way]["peak_tensor_bytes"])
        most = 1.2 if job == f"{BF16} strategy=fsdp" else 1.1  # as docs/planner.md says
        assert 0.97 < predicted / max(run["peak_tensor_bytes"]) < most, way


@pytest.mark.parametrize(
    ("schedule", "per_rank"), [(name, n) for name, ns in STAGES_PER_RANK.items() for n in ns]
)
def test_receives_are_expected_where_the_engine_posts_them(schedule, per_rank):
    for ranks, chunks in [(2, 1), (2, 4), (3, 5), (4, 12)]:
        layout = Layout(schedule, ranks, per_rank, 1, chunks)
        posted = schedules.with_messages(order_for(layout, chunks), True)
        for rank, events in enumerate(with_messages(layout)):
            expected = [str(action) for action in posted[rank] if "SEND" not in str(action)]
            assert [str(event) for event in events if event.kind != GRAD_FREED] == expected


@pytest.mark.parametrize(
    ("layers", "chunks", "in_pipeline", "expected"),
    [
        ([0, 1, 2], 1, False, 100 + 100 - 10),  # fills the table's, and adds the head's to it
        ([0, 1, 2], 3, False, 3 * 100 + 5 * 100 - 10),
        ([0, 1], 3, True, 100 - 10),
        ([2], 3, True, 0),
    ],
)
def test_passes_over_gradients_that_the_timings_lack(layers, chunks, in_pipeline, expected):
    weights = {(0, 2): Weights(trained=100), (1,): Weights(trained=10)}
    profile = Profile(weights, [], [], 0, Optimizer(), tables=[100, 0, 0], linears=[0, 0, 100])
    assert untimed_bytes(profile, layers, 1, chunks, in_pipeline) == expected


@pytest.mark.slow
def test_the_printed_command_runs_and_keeps_to_the_limit():
    outcome = shoal(f"plan {LM} memory_limit=1.6MiB trainer.max_steps=2")
    assert (outcome.code, outcome.err, list(Path().glob("runs"))) == (0, "", [])
    assert "Predictions" in outcome.out
    _, _, *words = shlex.split(outcome.out.splitlines()[-1])
    assert "memory_limit=1.6MiB" in words
    assert max(run_counting(words)["peak_tensor_bytes"]) <= 1.6 * 2**20


@pytest.mark.slow
def test_it_plans_for_machines_that_are_not_there_and_a_slow_link_favours_a_pipeline():
    line = "model.layers=3 data.seq_len=8 trainer.devices=2 trainer.num_nodes=8 data.batch_size=64"
    outcome = shoal(f"plan {line} {QUICK} plan.link=10Mbit/s plan.file=plan.json")
    assert "16 CPU ranks" in outcome.out
    assert "10 Mbit/s" in outcome.out
    predictions = json.loads(Path("plan.json").read_text())["predictions"]
    assert {entry["stages"] for entry in predictions} == {1, 2, 4, 8}
    assert predictions[0]["stages"] == 8
    sent = {p["shard"]: p["sent_bytes"] for p in predictions if p["stages"] == p["chunks"] == 1}
    weights = 4 * int(outcome.out.split(", ")[1].split()[0].replace(",", ""))
    assert sent["none"] == pytest.approx(2 * weights * 15 / 16)
    assert sent["optimizer"] == pytest.approx(1.5 * sent["none"])
    assert sent["none"] < sent["all"] <= sent["optimizer"]


@pytest.mark.slow
def test_it_never_holds_the_whole_model():
    line = f"model.layers=16 model.dim=256 data.seq_len=8 data.batch_size=2 {QUICK}"
    outcome = shoal(f"plan {line} model._target_=users.watched_lm")
    assert outcome.code == 0, outcome.err
    whole = 4 * int(outcome.out.split(", ")[1].split()[0].replace(",", ""))
    assert 0 < max(map(int, Path("held.txt").read_text().split())) < whole / 8


@pytest.mark.slow
def test_auto_keeps_to_the_limit_and_a_resumed_run_keeps_the_choice():
    line = f"{LM} strategy=pipe chunks=auto checkpoint=auto memory_limit=1.2MiB trainer.max_steps=4"
    line += f" {at_step(2)} resume=auto run_dir=run"
    outcome = train(line)
    assert (outcome.code, "Chose chunks=" in outcome.out) == (130, True)
    keys = ("chunks", "checkpoint", "schedule")
    first, config = summary_of("run"), yaml.safe_load(Path("run/config.yaml").read_text())
    assert [config[key] for key in keys] == [first[key] for key in keys]
    assert max(first["predicted"]["peak_tensor_bytes"]) <= 1.2 * 2**20
    assert first["chunks"] > 2 or first["checkpoint"] != "never"  # the timings choose which
    outcome = train(line)
    assert (outcome.code, "Chose" in outcome.out) == (0, False)
    assert all(summary_of("run")[key] == first[key] for key in (*keys, "balance"))
    outcome = train("resume=run trainer.max_steps=5 memory_limit=1GiB")
    assert (outcome.code, "Chose chunks=" in outcome.out) == (0, True)


@pytest.mark.slow
def test_strategy_auto_keeps_to_the_limit_and_to_its_choice_and_the_fixed_keys():
    line = "model.layers=6 model.dim=64 data.seq_len=8 data.batch_size=4 trainer.max_steps=3"
    line += f" {QUICK} strategy=auto checkpoint=always memory_limit=4MiB"
    peaks = "+callbacks.live._target_=bench.live_tensors.PeakTensors"
    outcome = train(f"{line} {peaks} {at_step(2)} run_dir=run")
    assert (outcome.code, "Chose strategy=" in outcome.out) == (130, True)
    keys, first = ("strategy", "shard", "chunks", "checkpoint", "balance"), summary_of("run")
    assert (first["strategy"] in ("fsdp", "pipe"), first["checkpoint"]) == (True, "always")
    assert max(int(file.read_text()) for file in Path("run").glob("tensors_*")) <= 4 << 20
    outcome = train("resume=run callbacks=none")
    assert (outcome.code, "Measuring" in outcome.out) == (0, False)
    assert [summary_of("run")[key] for key in keys] == [first[key] for key in keys]
    assert train("resume=run trainer.devices=1 memory_limit=null trainer.max_steps=4").code == 0
    assert [summary_of("run")[key] for key in ("strategy", "checkpoint")] == ["single", "always"]


@pytest.mark.slow
def test_it_offers_no_sharding_that_the_optimizer_rules_out():
    predictions = plan(f"{LM} optimizer=sgd optimizer._target_=torch.optim.Adafactor".split())[
        "predictions"
    ]
    assert {entry["shard"] for entry in predictions} == {"none", "optimizer"}
    outcome = shoal(f"plan {LM} optimizer=sgd optimizer._target_=torch.optim.LBFGS strategy=fsdp")
    assert (outcome.code, "LBFGS needs all the weights" in outcome.err) == (1, True)


@pytest.mark.slow
def test_a_limit_that_nothing_meets_is_refused_with_the_least_that_would_do():
    outcome = train(f"{LM} strategy=ddp memory_limit=100KiB")
    assert outcome.code == 1
    assert "Nothing fits in 100 KiB" in outcome.err
    assert "Try chunks=auto checkpoint=auto, strategy=pipe" in outcome.err
    enough = outcome.err.split()[-1].rstrip(".")
    assert finish(f"{LM} strategy=ddp {enough} trainer.max_steps=1")["status"] == "finished"


@pytest.mark.slow
def test_auto_takes_any_model_and_as_many_chunks_as_the_limit_calls_for():
    line = "model._target_=users.Wide data._target_=users.records task=regression strategy=ddp"
    line += f" data.batch_size=8 trainer.max_steps=2 {QUICK}"
    predictions = plan([*line.split(), "checkpoint=never"])["predictions"]
    needs = {each["chunks"]: max(each["peak_tensor_bytes"]) for each in predictions}
    assert needs[1] > 1.5 * needs[2] > 2 * needs[4]
    limit = (needs[2] + needs[4]) // 2
    assert finish(f"{line} chunks=auto memory_limit={limit}")["chunks"] == 4


def test_auto_says_when_the_data_cannot_be_tried():
    line = "task=regression data.batch_size=8 trainer.max_steps=2 chunks=auto checkpoint=auto"
    outcome = train(f"{line} model._target_=users.net data._target_=users.Once")
    assert (outcome.code, "takes the defaults" in outcome.out) == (0, True)


def test_auto_tells_like_layers_apart_and_leaves_batch_norm_its_samples():
    line = "model._target_=users.with_functions data._target_=users.points task=regression"
    line += f" {QUICK} data.batch_size=16 trainer.max_steps=2 strategy=pipe chunks=auto"
    assert finish(line)["chunks"] <= 2


def test_a_plan_names_settings_that_are_at_odds():
    whole = "strategy.tensor_parallel=1 strategy.context_parallel=1"
    outcome = shoal(f"plan {TINY} trainer.devices=64 strategy=ddp {whole}")
    assert (outcome.code, "cannot split a batch of 8 over 64 ranks" in outcome.err) == (1, True)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 12), st.integers(1, 20), st.integers(1, 50))
def test_every_pipeline_that_it_offers_is_one_that_training_accepts(ranks, layers, batch):
    space = SearchSpace(ranks, ranks, planned_by_default(ranks), checkpoint="never")
    piped = [choice for choice in candidates(space, layers, batch) if choice.balance]
    for choice in piped:
        asked = {key: getattr(choice, key) for key in ("chunks", "schedule", "balance", "stages")}
        layout = plan_layout(world_size=ranks, layers=layers, batch_size=batch, **asked)
        assert layout.stages == len(choice.balance)
    possible = {n for n in range(2, layers + 1) if ranks % n == 0 and batch >= ranks // n}
    assert {choice.stages for choice in piped} == possible


@pytest.mark.slow
def test_selective_checkpointing_keeps_no_last_product_outside_a_pipeline():
    job = f"{DEFERRING} model.layers=8 data.batch_size=16 optimizer=sgd strategy=single chunks=1"
    job = [*job.split(), "checkpoint=selective"]
    (found,) = plan(job)["predictions"]
    run = run_counting([*job, "trainer.max_steps=2"])
    assert found["peak_tensor_bytes"] == pytest.approx(run["peak_tensor_bytes"], rel=0.02)
