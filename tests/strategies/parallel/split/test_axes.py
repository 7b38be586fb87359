"""Tensor and context parallelism on real ranks, tensor by tensor against stock Lightning.

On four ranks the models and the splits take turns. `SHOAL_ALL_CASES=1` gives each of the core
models every split.
"""

import functools
import itertools

import pytest
import split_jobs
import torch
from cases import ALL_CASES, SCHEDULES, assert_same_weights
from ranks import run_on

pytestmark = pytest.mark.slow

TENSOR, CONTEXT = "tensor_parallel", "context_parallel"
CORE = ("shoal", "nanogpt", "llama", "lora")
OTHERS = ("shifted", "packed", "padded", "left_padded", "window", "experts", "vit", "contrastive")
OTHERS += ("own_backward", "gradients", "unusual", "side_effects")
IN_FLOAT32 = ("llama", "lora", "packed", "padded", "left_padded", "window", "experts", "routed")
MODES = ("never", "always", "selective", "except_last")
DDP, FSDP = {"ddp": True}, {"ddp": True, "shard": "all"}


def splits_on(world):
    """Each axis alone, and on four ranks with each other kind of parallelism."""
    found = {axis: DDP | {axis: world} for axis in (TENSOR, CONTEXT)}
    if world == 4:
        found["both"] = DDP | {TENSOR: 2, CONTEXT: 2}
        for axis in (TENSOR, CONTEXT):
            found |= {f"{axis}-pipe": {axis: 2}, f"{axis}-fsdp": FSDP | {axis: 2}}
    return found


def jobs_on(world):
    """By their names: a module, a strategy's arguments and a Trainer's."""
    splits, jobs = splits_on(world), {}
    core, others = (list(itertools.product(names, splits)) for names in (CORE, OTHERS))
    on_four = (core if ALL_CASES else core[::3]) + others[::30]
    pairs = {2: core + others, 3: core[:2], 4: on_four}[world]
    for turn, (name, split) in enumerate(pairs):
        more = {"chunks": 1 + turn % 3, "checkpoint": MODES[turn // 2 % 4]}
        more |= {"schedule": SCHEDULES[turn % 5]} if split.endswith("pipe") else {}
        jobs[f"{name}-{split}"] = name, splits[split] | more, ()
    hooks, accumulates = (("has_hooks", True),), (("accumulate_grad_batches", 2),)
    once = ("limit_train_batches", 1), ("limit_val_batches", 1)  # each shape is compiled anew
    if world == 2:
        jobs["hooks"] = "nanogpt", splits[TENSOR], hooks + accumulates
        jobs["resumed"] = "nanogpt", splits[TENSOR], (("resumes", tuple(splits[CONTEXT].items())),)
        jobs["context-shards"] = "shoal", FSDP | {CONTEXT: 2}, accumulates
        jobs["compiled"] = "llama", splits[TENSOR] | {"compile": {"backend": "aot_eager"}}, once
    if world == 4:
        sharded, piped = splits[f"{TENSOR}-fsdp"], splits[f"{TENSOR}-pipe"]
        replicas = DDP | {TENSOR: 2, "shard": "optimizer"}
        jobs["hooks-pipe"] = "nanogpt", piped, hooks
        jobs["hooks-fsdp"] = "nanogpt", sharded, hooks + accumulates
        jobs["resumed-pipe"] = "nanogpt", piped, (("resumes", tuple(sharded.items())),)
        jobs["resumed-replicas"] = "nanogpt", replicas, (("resumes", tuple(piped.items())),)
        jobs["experts-both"] = "experts", splits["both"] | {"checkpoint": "selective"}, ()
        jobs["experts-fsdp"] = "routed", splits[f"{CONTEXT}-fsdp"], ()
        jobs["herring"] = "shoal", DDP | {TENSOR: 2, "reduce": "herring", "chunks": 2}, ()
        jobs["groups"] = "shoal", FSDP | {CONTEXT: 2, "shard_group_size": 1}, ()
        jobs["both-fsdp"] = "llama", FSDP | {TENSOR: 2, CONTEXT: 2, "checkpoint": "always"}, ()
        compiled = {"compile": {"backend": "eager"}, "checkpoint": "always"}
        jobs["compiled"] = "shoal", splits["both"] | compiled, once
    return jobs


UNEQUAL = {
    **{f"dropout-{axis}": ("dropout", split, ()) for axis, split in splits_on(2).items()},
    **{
        f"mixed-{axis}": ("llama", split, (("precision", "bf16-mixed"),))
        for axis, split in splits_on(2).items()
    },
    "dropout-recomputed": ("dropout", DDP | {TENSOR: 2, "checkpoint": "always"}, ()),
}
REFUSALS = {
    ("muon", TENSOR): "Muon needs whole tensors for its update, and under tensor_parallel=2",
    ("numpy", CONTEXT): "has written to a tensor through NumPy",
    ("penalty", CONTEXT): "a rank has only a term of that gradient",
    ("convolutions", TENSOR): "tensor_parallel=2 can split no weight of Images",
    ("convolutions", CONTEXT): "context_parallel=2 splits a sample's tokens, but no block",
}
AXES = {2: (2, 1), 3: (1, 3), 4: (2, 2)}


@functools.cache
def results_on(world):
    jobs = jobs_on(world) | (UNEQUAL if world == 2 else {})
    refused = {key: (key[0], DDP | {key[1]: 2}) for key in REFUSALS if world == 2}
    return run_on(world, split_jobs.run_all, jobs, refused, AXES[world], timeout=500)


def job_on(world, key):
    return [rank["jobs"][key] for rank in results_on(world)]


@pytest.mark.parametrize(("world", "key"), [(n, key) for n in AXES for key in jobs_on(n)])
def test_the_weights_are_those_of_one_process(world, key):
    name, strategy, options = jobs_on(world)[key]
    expected, found = split_jobs.train_plainly(name, options), job_on(world, key)
    tolerance = 1e-6 if name in IN_FLOAT32 else 1e-9
    assert_same_weights([own["weights"] for own in found], expected["weights"], tolerance)
    for own in found:
        assert own["val_loss"] == pytest.approx(expected["val_loss"], abs=10 * tolerance)
        assert not any("not compiled" in text for text in own["said"])
    assert any(own["split"] for own in found) or TENSOR not in strategy or "resumed" in key


def test_a_fused_matrix_and_the_vocabulary_are_split_with_no_plan():
    first, last = (own["split"] for own in job_on(2, f"nanogpt-{TENSOR}"))
    for block in ("model.h.0.", "model.h.1."):
        assert {key.removeprefix(block): own for key, own in first.items() if block in key} == {
            "attn.c_attn.weight": (24, 16),
            "attn.c_attn.bias": (24,),
            "attn.c_proj.weight": (16, 8),
            "c_fc.weight": (32, 16),
            "c_fc.bias": (32,),
            "c_proj.weight": (16, 32),
        }
    assert (first["model.wte.weight"], last["model.wte.weight"]) == ((19, 16), (18, 16))


@pytest.mark.parametrize(
    ("name", "split", "whole"),
    [
        (
            "llama",
            "q_proj.weight o_proj.weight up_proj.weight lm_head.weight",
            "k_proj v_proj norm",
        ),
        ("lora", "q_proj.lora_B o_proj.lora_A down_proj.base_layer", "q_proj.lora_A o_proj.lora_B"),
        ("experts", "experts.gate_up_proj experts.down_proj o_proj", "mlp.gate."),
        ("dropout", "h.0.attn.c_attn h.0.c_fc", "wpe"),
        ("side_effects", "h.0.attn.c_attn h.0.c_fc h.0.c_proj", "wpe"),
        ("vit", "in_proj_weight out_proj.weight linear1.bias linear2.weight", "patches head"),
    ],
)
def test_which_weights_are_split(name, split, whole):
    found = " ".join(job_on(2, f"{name}-{TENSOR}")[0]["split"])
    assert [part for part in (*split.split(), *whole.split()) if part in found] == split.split()


@pytest.mark.parametrize("axis", [TENSOR, CONTEXT])
def test_with_dropout_whole_weights_stay_identical(axis):
    first, second = (own["weights"] for own in job_on(2, f"dropout-{axis}"))
    assert_same_weights([first], second, tolerance=0)


def test_a_recomputation_draws_the_same_masks():
    found = [job_on(2, f"dropout-{key}")[0]["weights"] for key in (TENSOR, "recomputed")]
    assert_same_weights(found[:1], found[1])


def test_masks_differ_within_a_split_tensor_and_agree_after_it():
    split, whole = zip(*(rank["masks"] for rank in results_on(3)), strict=True)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(split, 2))
    assert all(torch.equal(whole[0], other) for other in whole)


@pytest.mark.parametrize("axis", [TENSOR, CONTEXT])
def test_mixed_precision_stays_near_one_process(axis):
    expected = split_jobs.train_plainly("llama", UNEQUAL[f"mixed-{axis}"][2])
    assert_same_weights([job_on(2, f"mixed-{axis}")[0]["weights"]], expected["weights"], 1e-2)


@pytest.mark.parametrize("key", REFUSALS)
def test_what_cannot_be_split_is_refused_before_a_weight_changes(key):
    for rank in results_on(2):
        text, has_changed = rank["refusals"][key]
        assert REFUSALS[key] in text
        assert not has_changed


@pytest.mark.parametrize("world", AXES)
def test_every_operator_gives_the_whole_result_and_gradient(world):
    assert [rank["faults"] for rank in results_on(world)] == [{}] * world
