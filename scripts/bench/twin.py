"""The built-in transformer's layers, in a model with a `forward` of its own."""

from typing import Any

import lightning as L
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.models import TransformerLM


class OwnForward(nn.Module):
    def __init__(
        self, vocab_size: int, max_len: int, layers: int = 4, dim: int = 128, ffn: int | None = None
    ) -> None:
        super().__init__()
        first, *blocks, last = TransformerLM(vocab_size, max_len, layers, dim, ffn=ffn)
        self.embed, self.blocks, self.head = first, nn.ModuleList(blocks), last

    def forward(self, tokens: Tensor) -> Any:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class OwnStep(L.LightningModule):
    """The same with a step of its own, and so with torch's cross-entropy."""

    def __init__(
        self, vocab_size: int, max_len: int, layers: int = 4, dim: int = 128, ffn: int | None = None
    ) -> None:
        super().__init__()
        self.model = OwnForward(vocab_size, max_len, layers, dim, ffn)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())
        self.log("train_loss", loss)
        return loss
