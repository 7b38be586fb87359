"""An ordinary Lightning script round a Hugging Face model: python examples/hugging_face.py [NAME]

Only the Trainer's `strategy` is Shoal's.
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.strategies import PipelineStrategy


class FineTuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    L.seed_everything(0)  # every rank must read the same batches
    name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(topics.values())).input_ids
    windows = torch.tensor(tokens).unfold(0, 32, 32)
    trainer = L.Trainer(strategy=PipelineStrategy(chunks=8), devices=2, max_steps=10)
    trainer.fit(FineTuner(name), DataLoader(windows, batch_size=8, shuffle=True))
    trainer.print(f"loss {trainer.callback_metrics['train_loss']:.3f}")
