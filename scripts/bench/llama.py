"""transformers' Llama with random weights, in bfloat16 mixed precision: for Shoal, and without it.

`python -m bench.llama TRAINER SIZES DEVICE STEPS` trains it on one device, and prints JSON.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from shoal.trainer.system.memory import peak_memory
from shoal.trainer.worker.callbacks.meters import WARMUP_STEPS

Tick = Callable[[], None]  # called after each step


class Sizes(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    length: int
    batch: int
    is_tied: bool = False

    def config(self) -> Any:
        """The proportions of Llama 3: four query heads for each key, and a feed-forward of 3.5."""
        heads = max(4, self.width // 64)
        return transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.width * 7 // 2,
            num_hidden_layers=self.layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            max_position_embeddings=self.length,
            tie_word_embeddings=self.is_tied,
            use_cache=False,
        )

    def overrides(self, folder: Path) -> list[str]:
        """For `shoal train`. The config is written to `folder`."""
        self.config().save_pretrained(folder)
        line = (
            "model=hf_causal_lm model.pretrained=false data=synthetic_tokens "
            f"data.vocab_size={self.vocabulary} data.seq_len={self.length} "
            f"data.batch_size={self.batch} trainer.precision=bf16-mixed trainer.limit_val_batches=0"
        )
        return [*line.split(), f"model.name='{folder}'"]


def _batches(sizes: Sizes, samples: int, steps: int, device: torch.device) -> Iterator[Tensor]:
    for _ in range(steps):
        tokens = torch.randint(sizes.vocabulary, (samples, sizes.length + 1))
        yield tokens.pin_memory().to(device, non_blocking=True) if device.type != "cpu" else tokens


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _is_split(weight: Tensor) -> bool:
    return isinstance(weight, DTensor)


def _loop(model: Any, batches: Iterator[Tensor], compiles: bool, casts: bool, tick: Tick) -> None:
    kinds = itertools.groupby(sorted(model.parameters(), key=_is_split), _is_split)
    optimizer = torch.optim.AdamW([{"params": list(own)} for _, own in kinds], fused=True)
    loss_of = torch.compile(_loss) if compiles else _loss
    for tokens in batches:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, casts):
            loss = loss_of(model(tokens[:, :-1]).logits, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        tick()


def _model(sizes: Sizes, device: torch.device, compiles: bool) -> Any:
    with device:
        model = transformers.LlamaForCausalLM(sizes.config())
    for layer in model.model.layers if compiles else ():
        layer.compile()
    return model


def sharded(sizes: Sizes, device: torch.device, steps: int, compiles: bool, tick: Tick) -> None:
    """As torchtitan does it: all in bfloat16 but the reduction, and the head is gathered once."""
    model, ranks = _model(sizes, device, compiles), dist.get_world_size()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (ranks,)), "mp_policy": policy}
    first, last = [model.model.embed_tokens], [model.model.norm, model.lm_head]
    for module in [*first * (not sizes.is_tied), *model.model.layers]:
        fully_shard(module, **options)
    fully_shard(first * sizes.is_tied + last, reshard_after_forward=False, **options)
    fully_shard(model, **options)
    _loop(model, _batches(sizes, sizes.batch // ranks, steps, device), compiles, False, tick)


def parallelized(sizes: Sizes, device: torch.device, steps: int, tick: Tick) -> None:
    """torch's tensor parallelism with Megatron's plan, and its loss over the split vocabulary."""
    model = _model(sizes, device, compiles=False)
    columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
    plan: dict[str, Any] = {f"model.layers.*.{n}": ColwiseParallel() for n in columns.split()}
    plan |= {
        f"model.layers.*.{n}": RowwiseParallel() for n in ("self_attn.o_proj", "mlp.down_proj")
    }
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(use_local_output=False)
    parallelize_module(model, init_device_mesh(device.type, (dist.get_world_size(),)), plan)
    torch.manual_seed(0)  # every rank needs the same batches
    with loss_parallel():
        _loop(model, _batches(sizes, sizes.batch, steps, device), False, False, tick)


def loop(sizes: Sizes, device: torch.device, steps: int, tick: Tick) -> None:
    """Autocast, fused AdamW, and compiled blocks and loss."""
    batches = _batches(sizes, sizes.batch, steps, device)
    _loop(_model(sizes, device, compiles=True), batches, True, True, tick)


def trainer(sizes: Sizes, device: torch.device, steps: int, tick: Tick) -> None:
    """transformers' `Trainer`, with bfloat16, fused AdamW and no clipping."""

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    rows = torch.randint(sizes.vocabulary, (steps * sizes.batch, sizes.length))
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=sizes.batch,
            max_steps=steps,
            bf16=True,
            optim="adamw_torch_fused",
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=device.type == "cpu",
        )
        samples = [{"input_ids": row, "labels": row} for row in rows]
        model = _model(sizes, device, compiles=False)
        transformers.Trainer(model, settings, train_dataset=samples, callbacks=[Ticks()]).train()


def main(name: str, given: str, accelerator: str, steps: str) -> None:
    """The clock is CUDA's own, so that timing does not make the host wait."""
    sizes, device = Sizes(*json.loads(given)), torch.device(accelerator)
    marks: list[Any] = []

    def tick() -> None:
        if device.type == "cpu":
            return marks.append(time.perf_counter())
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    {"loop": loop, "trainer": trainer}[name](sizes, device, int(steps), tick)
    if device.type != "cpu":
        torch.cuda.synchronize()
        marks = [marks[0].elapsed_time(mark) / 1000 for mark in marks]
    seconds = statistics.median(end - start for start, end in pairwise(marks[WARMUP_STEPS:]))
    speed = sizes.batch * sizes.length / seconds
    print(json.dumps({"tokens_per_s": speed, "peak_memory_bytes": [peak_memory(device)]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
