"""`part`: the way back from a user's own module to a model that transformers opens."""

import os

import chats
import peft
import pytest
import torch
import transformers
from commands import finish, shoal
from safetensors.torch import load_file

from shoal.trainer.checkpoints import load_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]
TOKENS = torch.arange(5)[None]
CODE = """
import lightning as L, peft, torch
from transformers import AutoModelForCausalLM as Auto

class Own(L.LightningModule):
    def __init__(self, trains_both=False, uses_peft=False):
        super().__init__()
        self.policy = Auto.from_pretrained("base").train()
        self.other = Auto.from_pretrained("base").train().requires_grad_(trains_both)
        if uses_peft:
            config = peft.LoraConfig(target_modules=["q_proj"])
            self.policy = peft.get_peft_model(self.policy, config)

    def forward(self, batch):
        return (self.policy(batch[0]).logits - 2 * self.other(batch[0]).logits).square().mean()

    def training_step(self, batch):
        return self(batch)
"""


def trained(more):
    chats.make_model(), chats.write_chats("chats.jsonl")
    with open("own_parts.py", "w") as file:
        file.write(CODE)
    finish(
        "model._target_=own_parts.Own data=chat data.path=chats.jsonl trainer.max_steps=3 "
        f"optimizer.lr=0.01 {more}"
    )


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits


@pytest.mark.parametrize("more", ["lora.rank=2", "+model.uses_peft=true"])
def test_the_one_trained_model_is_found_and_so_is_its_adapter(more):
    trained(more)
    assert [shoal(f"export run {rest}").code for rest in ("out", "adapter adapter=true")] == [0, 0]
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, "adapter")(TOKENS).logits, logits("out")
    )
    assert not torch.allclose(logits("out"), logits("base"), atol=1e-3)
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == chats.CHATML
    assert shoal("generate run prompt=why max_tokens=2").code == 0


def test_one_of_several_is_named():
    trained("+model.trains_both=true")
    for line in ("export run out", "generate run", "export run out part=polcy"):
        assert "Try part=policy" in shoal(line).err
    assert not os.path.exists("out")
    assert "lacks the trained policy." in shoal("export run out part=other").out
    exported, saved = transformers.AutoModelForCausalLM.from_pretrained("out"), load_weights("run")
    torch.testing.assert_close(
        exported.state_dict(), {key: saved[f"other.{key}"] for key in exported.state_dict()}
    )
    assert shoal("export run a.safetensors part=other").code == 0
    exported.load_state_dict(load_file("a.safetensors"))
    assert shoal("predict run data.path=chats.jsonl part=other max_tokens=1").code == 0
