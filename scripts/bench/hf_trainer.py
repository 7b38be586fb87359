"""Fine-tunes with transformers' `Trainer`, taking turns step by step. torchrun may start it too.

It gets the samples of Shoal's batches, pads them no further than it must, and uses fused AdamW,
no clipping, no attention mask and no key-value cache.
"""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from bench.step_turns import wait_for_turn
from shoal.trainer.system.memory import peak_memory


class Task(NamedTuple):
    model: str
    lora_rank: int | None
    batch_size: int
    samples: list[tuple[torch.Tensor, torch.Tensor]]  # tokens, and labels as transformers has them


def run(task: Task, ranks: int, address: str) -> dict[str, Any]:
    """A contender of `step_seconds`. Returns the first rank's peak memory, as a summary has it."""
    Path(f"{address}.task").write_bytes(pickle.dumps(task))
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", __name__, address]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    if ranks == 1 and torch.cuda.is_available():  # or it would use them all, by DataParallel
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(
            ","
        )[0]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return {"peak_memory_bytes": [int(Path(f"{address}.peak").read_text())]}


def _collate(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens, labels = map(list, zip(*samples, strict=True))
    return {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}


def _train(address: str) -> None:
    import transformers

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            wait_for_turn(address)

    task: Task = pickle.loads(Path(f"{address}.task").read_bytes())
    ranks, on_cpu = int(os.environ.get("WORLD_SIZE", 1)), not torch.cuda.is_available()
    model = transformers.AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32)
    model.config.use_cache = False
    if task.lora_rank:
        import peft

        lora = peft.LoraConfig(r=task.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    settings = transformers.TrainingArguments(
        f"{address}.run",
        per_device_train_batch_size=task.batch_size // ranks,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        max_grad_norm=0,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and ranks > 1 else None,
        ddp_find_unused_parameters=False,
    )
    trainer = transformers.Trainer(model, settings, _collate, task.samples, callbacks=[Turns()])
    trainer.train()
    if trainer.is_world_process_zero():
        Path(f"{address}.peak").write_text(str(peak_memory(settings.device)))


if __name__ == "__main__":
    _train(sys.argv[1])
