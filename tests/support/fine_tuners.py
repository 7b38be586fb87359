"""Users' modules that call `from_pretrained` in their constructors."""

from pathlib import Path

import lightning
import torch
import transformers
from torch import nn


class FineTuner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("base").train()

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch[0], labels=batch[0]).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


class WithLoader(FineTuner):
    def train_dataloader(self):
        return [[torch.arange(8)[None]]]


class WithHead(nn.Module):
    def __init__(self, name: str = "base"):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(name).train()
        self.head = nn.Linear(32, 7)

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state)


def frozen_body():
    (model := WithHead()).body.requires_grad_(False)
    return model


class Peeking(WithHead):
    """It sees through deferred initialisation, which stands for a fault in that."""

    def __init__(self):
        super().__init__()
        nn.init.constant_(self.head.bias, torch._C._len_torch_function_stack())


def _note_dtype(module, _):
    tensor = getattr(module, "inv_freq", None)
    Path(f"{module.title}.dtype").write_text(
        str((module.weight if tensor is None else tensor).dtype)
    )


class Particular(WithHead):
    """Its model keeps a norm in float32. Three layers write down their types when they run."""

    def __init__(self):
        super().__init__()
        body = self.body
        body._keep_in_fp32_modules_strict = ["^norm"]
        parts = {
            "inv_freq": body.rotary_emb,
            "norm": body.norm,
            "up_proj": body.layers[0].mlp.up_proj,
        }
        for title, part in parts.items():
            part.title = title
            part.register_forward_pre_hook(_note_dtype)

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state.bfloat16())
