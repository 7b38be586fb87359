"""What a step of transformers' models costs beyond its result."""

from unittest import mock

import llamas
import pytest
import torch

from shoal.strategies import ShoalError
from shoal.strategies.model import shared_casts
from shoal.strategies.model.compiling import check_no_cuda_graphs


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("32-true", torch.float32)]
)
def test_experts_multiply_in_the_type_of_autocast(precision, dtype):
    model, batches = llamas.build("mixtral"), [llamas.batch()] * 2
    calls = llamas.last_step(llamas.Operators, model, batches, precision=precision).calls
    assert {own[1][0] for name, own in calls if name == "aten::_grouped_mm"} == {dtype}


def test_projections_share_one_copy_of_their_input_for_the_same_bits():
    model, batches = llamas.build(), [llamas.batch(length=64)] * 2

    def run():
        watch = llamas.LastStep(llamas.Kept)
        return llamas.fit(model, batches, {}, [watch], precision="bf16-mixed"), watch.mode.kept

    weights, kept = run()
    with mock.patch.object(shared_casts, "as_autocast", lambda input: input):
        expected, kept_by_torch = run()
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert kept_by_torch - kept == 3 * 2 * (4 * 64 * 32 * 2)  # three copies in each of two blocks


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), [("llama", "plain"), ("qwen3", "packed")])
def test_more_blocks_are_no_more_to_compile(kind, form):
    def backend(graph, inputs):
        counts[-1] += 1
        return graph

    counts = []
    for layers in (2, 4):
        torch.compiler.reset()
        counts.append(0)
        batches = [llamas.batch(form, seed=seed) for seed in range(layers)]
        split = {"chunks": 2, "compile": {"backend": backend}}
        llamas.fit(llamas.build(kind, num_hidden_layers=layers), batches, split)
    assert counts[0] == counts[1] > 0


def test_the_compiled_loss_has_the_same_result():
    model, batches = llamas.build(num_hidden_layers=2), [llamas.batch("right")] * 2
    found = llamas.fit(model, batches, {"chunks": 2, "compile": {"backend": "eager"}})
    torch.testing.assert_close(found, llamas.fit_plainly(model, batches), rtol=0, atol=1e-6)


def test_a_kernel_that_asks_for_writable_weights_gets_no_copy(monkeypatch):
    """Triton's kernels do. A copy-on-write clone that outlived a trial would then become real."""
    usual, addresses = torch.nn.Linear.forward, []

    def forward(layer, input):
        before = torch._C._data_address(layer.weight)
        addresses.append(layer.weight.data_ptr() == before)
        return usual(layer, input)

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    llamas.fit(llamas.build(), [llamas.batch()] * 2, {"chunks": 2})
    assert addresses[-2 * 2 * 2 * 7 :] == [True] * 56  # steps, micro-batches, blocks and layers


def test_cuda_graphs_are_refused_with_a_mode_that_has_none():
    with pytest.raises(ShoalError, match="max-autotune-no-cudagraphs"):
        check_no_cuda_graphs({"mode": "max-autotune"})
    check_no_cuda_graphs({"mode": "max-autotune-no-cudagraphs"})
