"""Trains the transformer in a textbook loop, on one device, and prints its figures as JSON."""

import json
import statistics
import sys
import time

import torch
import torch.nn.functional as F

from shoal.models import TransformerLM
from shoal.trainer.system.memory import peak_memory
from shoal.trainer.worker.callbacks.meters import WARMUP_STEPS


def train(
    accelerator: str, layers: int, dim: int, vocab: int, length: int, batch: int, steps: int
) -> dict[str, object]:
    device = torch.device(accelerator)
    model = TransformerLM(vocab, length, layers, dim, heads=dim // 64).to(device)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(steps):
        start = time.perf_counter()
        tokens = torch.randint(vocab, (batch, length + 1)).to(device)
        optimizer.zero_grad()
        with torch.autocast(accelerator, torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        loss.item()
        seconds.append(time.perf_counter() - start)
    speed = batch * length / statistics.median(seconds[WARMUP_STEPS:])
    return {"tokens_per_s": speed, "peak_memory_bytes": [peak_memory(device)]}


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], *map(int, sys.argv[2:]))))
