"""Fine-tuning beside transformers' `Trainer`, on one process and on two. It downloads the models.

All take turns step by step, on the same samples. The conversations are check_finetuning.py's.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
from functools import partial
from typing import Any

import torch
from bench import hf_trainer
from bench.peers import Job
from bench.runs import mib, print_table, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds, train_in_turns
from check_finetuning import CHAT, write_questions

from shoal.strategies.data.batches import IGNORED
from shoal.trainer.data.loaders import open_data

MODELS = {
    "distilgpt2": "model=hf_causal_lm model.name=distilbert/distilgpt2 data=synthetic_tokens "
    "data.vocab_size=50257 data.seq_len=128",
    "smollm2": f"{CHAT} trainer.gradient_clip_val=0",  # as the Trainer here
}
_TRAINERS = {"`Trainer`": 1, "`Trainer` under torchrun": 2}
_OWN = {
    "strategy=single": 1,
    "strategy=ddp strategy.shard=optimizer": 2,
    "strategy=pipe chunks=4": 2,
}


def _task(job: Job, steps: int) -> hf_trainer.Task:
    config, samples = job.spec.config, []
    for batch in itertools.islice(open_data(config).train, steps):
        for tokens, targets in zip(*batch, strict=True):
            length = min(len(tokens), int((targets != IGNORED).nonzero().max()) + 2)
            labels = torch.cat([torch.tensor([IGNORED]), targets])
            samples.append((tokens[:length].clone(), labels[:length]))
    return hf_trainer.Task(config.model["name"], config.lora.rank, config.data.batch_size, samples)


def compare(name: str, overrides: list[str], rounds: int) -> str:
    steps = rounds + UNTIMED_STEPS
    words = [*MODELS[name].split(), "data.batch_size=8", "data.shuffle=false"]
    words += ["trainer.limit_val_batches=0", f"trainer.max_steps={steps}", *overrides]
    task = _task(job := Job.of([*words, "strategy=single"]), steps)
    jobs = {key: partial(hf_trainer.run, task, ranks) for key, ranks in _TRAINERS.items()}
    for split, ranks in _OWN.items():
        own = [*words, *split.split(), f"trainer.devices={ranks}"]
        jobs[f"`{split}`"] = partial(train_in_turns, own)
    summaries: dict[str, Any] = {}
    ranks_of = _TRAINERS | {f"`{split}`": ranks for split, ranks in _OWN.items()}
    seconds = step_seconds(jobs, ranks_of, rounds, summaries)
    best = min(_TRAINERS, key=lambda key: statistics.median(seconds[key]))
    peaks = {key: summary["peak_memory_bytes"] for key, summary in summaries.items()}
    rows = [
        [
            key,
            with_interval(own),
            speed_ratio(own, seconds[best]),
            mib(peaks[key]) if key not in _TRAINERS or ranks_of[key] == 1 else "",
            f"{peaks[key][0] / peaks['`Trainer`'][0]:.2f}" if ranks_of[key] == 1 else "",
        ]
        for key, own in seconds.items()
    ]
    header = ["s a step", "speed over the best `Trainer`", "peak MiB by rank", "over `Trainer`'s"]
    print_table([name, *header], rows)
    return job.machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for Shoal's jobs, such as data.batch_size=16")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_questions()
        for name in arguments.models:
            machine = compare(name, arguments.overrides, arguments.rounds)
    print(f"{machine}. {arguments.rounds} rounds.")


if __name__ == "__main__":
    main()
