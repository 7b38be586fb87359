"""Packed and right-padded rows reach attention as lengths, with the result of the dense mask."""

import itertools
from unittest import mock

import cases
import llamas
import pytest
import torch
import torch.nn.functional as F
import transformers
from ranks import run_on
from torch.nn.attention.bias import causal_lower_right
from torch.utils.data import DataLoader

from shoal.strategies.model import attention
from shoal.strategies.model.attention import Lengths
from shoal.strategies.profiling.memory_tracker import MemoryTracker

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MASKS = {
    "packed": ([[0, 0, 0, 1, 2, 3, 3, 3, 3], [0, 0, 0, 0, 0, 0, 0, 1, 1]], False, None),
    "window": ([[0, 0, 0, 1, 2, 3, 3, 3, 3], [0, 0, 0, 0, 0, 0, 0, 1, 1]], False, 3),
    "padded": ([[9], [4]], True, None),
}
TOLERANCE = 1e-6  # transformers' norms and losses are in float32


def lengths(name, device="cpu"):
    rows, is_padded, window = MASKS[name]
    return Lengths(torch.tensor(rows), is_padded, 9, window, torch.device(device))


def assert_as_with_the_mask(mask, dtype, tolerance):
    torch.manual_seed(0)
    parts = [torch.randn(2, heads, 9, 16).to(mask.device, dtype) for heads in (4, 2, 2)]
    exact = [part.double().requires_grad_() for part in parts]
    expected = F.scaled_dot_product_attention(*exact, mask.dense(), scale=0.3, enable_gqa=True)
    output = mask.attend([part.requires_grad_() for part in parts], 0.0, 0.3).transpose(1, 2)
    grad = torch.randn_like(output)
    found = [output, *torch.autograd.grad(output, parts, grad)]
    wanted = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    torch.testing.assert_close([t.double() for t in found], wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", MASKS)
def test_gives_the_outputs_and_gradients_of_the_dense_mask(name, dtype, tolerance, device):
    assert_as_with_the_mask(lengths(name, device), dtype, tolerance)


def documented_varlen(query, key, value, ends_q, ends_k, most_q, most_k, *, scale, window_size):
    """What torch 2.11 says that its kernel computes. A window is aligned to the last key."""
    assert (ends_q.dtype, most_q, most_k) == (torch.int32, ends_q.diff().max(), ends_k.diff().max())
    assert (ends_q[-1], ends_k[-1], query.shape[1:]) == (len(query), len(key), key.shape[1:])
    outputs = []
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (ends_q, ends_k)), strict=True):
        behind = torch.arange(b - a)[:, None] + (d - c) - (b - a) - torch.arange(d - c)
        left, right = (size if size >= 0 else 99 for size in window_size)
        own = [part.transpose(0, 1) for part in (query[a:b], key[c:d], value[c:d])]
        mask = (behind <= left) & (-behind <= right)
        outputs.append(F.scaled_dot_product_attention(*own, mask, scale=scale).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("name", MASKS)
def test_a_device_with_the_flash_kernel_gives_it_the_lengths(name, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda _: True)
    monkeypatch.setattr(attention, "_VARLEN_TAKES_GROUPS", False)
    monkeypatch.setattr(
        attention.varlen, "varlen_attn", kernel := mock.Mock(wraps=documented_varlen)
    )
    assert_as_with_the_mask(lengths(name), torch.bfloat16, 0.1)
    ends = [call.args[3].tolist() for call in kernel.call_args_list]
    assert ends == ([[0, 9, 13], [0, 0, 5]] if name == "padded" else [[0, 3, 4, 5, 9, 16, 18]])


def test_code_that_takes_lengths_for_a_tensor_gets_the_mask():
    mask = lengths("padded")
    dense = torch.ones(9, 9).tril().bool() & (torch.arange(9) < mask.rows[:, None, None])
    assert mask.shape == (2, 1, 9, 9)
    for found in (mask[:], ~~mask, mask & dense, torch.cat([mask]), mask.bool()):
        assert torch.equal(found, dense)


JOBS = [(kind, form) for kind in ("llama", "mistral", "gpt2") for form in ("packed", "right")]
JOBS += [("llama", "left"), ("mistral", "plain")]


def plainly(kind, form):
    return llamas.fit_plainly(llamas.build(kind), [llamas.batch(form, 5, seed=n) for n in range(2)])


@pytest.mark.parametrize(("kind", "form"), JOBS)
@pytest.mark.parametrize("chunks", [1, 2])
def test_a_run_has_the_weights_of_a_plain_loop(kind, form, chunks):
    found = llamas.fit_each([(kind, form, {"chunks": chunks})])
    cases.assert_same_weights(found, plainly(kind, form), TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_so_has_a_run_on_two_ranks(backend):
    splits = [{"chunks": 2}, {"ddp": True, "shard": "all", "chunks": 2, "checkpoint": "selective"}]
    jobs = [("llama", form, split) for form in ("packed", "right") for split in splits]
    for job, *ranks in zip(jobs, *run_on(2, llamas.fit_each, jobs, backend=backend), strict=True):
        cases.assert_same_weights(ranks, plainly(*job[:2]), TOLERANCE)


@pytest.mark.parametrize(
    ("form", "has_mask"), [("packed", False), ("right", False), ("left", True)]
)
def test_only_padding_on_the_left_makes_a_dense_mask(form, has_mask):
    batches = [llamas.batch(form, length=13)] * 2
    calls = llamas.last_step(llamas.Operators, llamas.build(), batches, {"chunks": 2}).calls
    assert any(shape[-2:] == (13, 13) for _, own in calls for _, shape in own) == has_mask


@pytest.mark.slow
def test_the_memory_of_packed_rows_is_linear_in_their_length():
    peaks = []
    for length in (2048, 16384):  # the first step, with its trials, counts too
        batches = [llamas.batch("packed", 2, length, longest=400)]
        run = llamas.last_step(MemoryTracker, llamas.build(), batches, {"chunks": 2})
        peaks.append(run.peak)
    assert peaks[1] <= 8 * peaks[0]


class Pairs(llamas.Module):
    """Calls the model on two batches in one, as DPO does with chosen and rejected texts."""

    def training_step(self, batch):
        both = {key: torch.cat([rows, rows]) for key, rows in batch.items()}
        return super().training_step(both)


@pytest.mark.parametrize("form", ["packed", "right"])
def test_lengths_are_cut_as_their_rows_are(form, monkeypatch):
    monkeypatch.setattr(llamas, "Module", Pairs)
    model, batches = llamas.build(), [llamas.batch(form, length=13)] * 2
    watch = llamas.LastStep(llamas.Operators)
    found = llamas.fit(model, batches, {"chunks": 3}, [watch])
    cases.assert_same_weights([found], llamas.fit_plainly(model, batches), TOLERANCE)
    assert not any(shape[-2:] == (13, 13) for _, own in watch.mode.calls for _, shape in own)


class LowerRight(llamas.Module):
    def training_step(self, batch):
        self.output = F.scaled_dot_product_attention(*self.parts, causal_lower_right(3, 5))
        return super().training_step(batch)


def test_torch_and_transformers_are_left_as_they_are():
    tables = transformers.modeling_utils, transformers.masking_utils
    usual = tables[0].ALL_ATTENTION_FUNCTIONS["sdpa"], tables[1].find_packed_sequence_indices
    module = LowerRight(llamas.build())
    module.parts = [torch.randn(1, 2, length, 8) for length in (3, 5, 5)]
    cases.make_trainer({"chunks": 2}).fit(module, DataLoader([llamas.batch("packed")], None))
    mask = torch.ones(3, 5).tril(2).bool()
    torch.testing.assert_close(module.output, F.scaled_dot_product_attention(*module.parts, mask))
    now = tables[0].ALL_ATTENTION_FUNCTIONS["sdpa"], tables[1].find_packed_sequence_indices
    assert now == usual


@pytest.mark.parametrize(
    ("chosen", "form", "text"),
    [
        ("sdpa", "packed", "transformers' sdpa, on torch's flash kernel with lengths."),
        ("sdpa", "left", "transformers' sdpa, on torch's flash kernel with a dense mask."),
        ("eager", "packed", "transformers' eager."),
    ],
)
def test_the_run_says_which_kernel_it_has_got(chosen, form, text):
    (model := llamas.build()).set_attn_implementation(chosen)
    trainer, said = cases.make_trainer({}), []
    trainer.strategy.inform = said.append
    trainer.fit(llamas.Module(model), DataLoader([llamas.batch(form)] * 2, None))
    assert said == [f"Attention is {text}"]
