"""Under LoRA and mixed precision, frozen matrices stay in the 16 bits of their files."""

import llamas
import pytest
import torch
from configs import run_spec

from shoal.strategies.model.deferred_init import materialize
from shoal.trainer.worker.lightning_module import build_module

pytestmark = pytest.mark.usefixtures("scratch")

JOB = "model=hf_causal_lm model.name=base data=synthetic_tokens data.vocab_size=160 lora.rank=2"


def model_for(precision):
    return materialize(build_module(run_spec(f"{JOB} trainer.precision={precision}"))[1])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_the_matrices_are_held_once_and_give_the_same_logits(kind):
    llamas.build(kind).bfloat16().save_pretrained("base")
    narrow, wide, tokens = model_for("bf16-mixed"), model_for("32-true"), torch.arange(9)[None]
    in_float32 = [name for name, p in narrow.named_parameters() if p.dim() > 1 and p.itemsize > 2]
    assert [name for name in in_float32 if "lora_" not in name and ".gate." not in name] == []
    with torch.autocast("cpu"), llamas.Operators() as seen:
        logits = narrow(tokens).logits
    large = {p.shape for p in narrow.parameters() if p.itemsize == 2}
    assert not [own for name, own in seen.calls if name == "aten::_to_copy" and own[0][1] in large]
    tolerance = 0.5 if kind == "mixtral" else 0  # whose experts only a step casts
    with torch.autocast("cpu"):
        torch.testing.assert_close(logits, wide(tokens).logits, rtol=0, atol=tolerance)
    torch.testing.assert_close(narrow(tokens).logits, wide(tokens).logits, rtol=0, atol=tolerance)


def test_weights_that_16_bits_would_round_stay_in_float32():
    llamas.build().save_pretrained("base")
    assert {p.dtype for p in model_for("bf16-mixed").parameters()} == {torch.float32}
