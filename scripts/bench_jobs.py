"""Each fine-tuning job beside its usual library, on the same records. It downloads the models.

All contenders take turns step by step. Each batches the records in its own way, so what is compared
is the time of whole epochs. For DPO that is two, and any pass that scores the reference.
"""

import argparse
import contextlib
import importlib.metadata
import re
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench import job_peers
from bench.jobs import JOBS, SMALL_MODEL, write_records
from bench.runs import describe_cpu, mib, print_table
from bench.step_turns import UNTIMED_STEPS, Contender, step_seconds, train_in_turns

_OWN = {
    "`single`": ("strategy=single", 1),
    "`ddp`": ("strategy=ddp", 2),
    "`pipe`": ("strategy=pipe chunks=4", 2),
}
_WITHOUT = {  # what each gain of DPO is worth
    "no shared prompt": ("task.share_prompt=false", 1),
    "and all the logits": ("task.share_prompt=false task.fuse_head=false", 1),
    "and the file's order": ("task.share_prompt=false task.fuse_head=false data.shuffle=false", 1),
}

Peers = dict[str, tuple[dict[str, Any], int]]  # the settings, and the ranks
Own = dict[str, tuple[str, int]]  # the overrides, and the ranks


def _contests(name: str) -> Iterator[tuple[Peers, Own]]:
    """All of a contest are alive at once, so each is kept to what 20 GiB hold."""
    tuned: dict[str, Any] = dict(job_peers.EXACT)  # its AdamW is fused by default
    if name == "DPO":
        yield {"peer's defaults": ({}, 1)}, {"`single`": _OWN["`single`"], **_WITHOUT}
        tuned["precompute_ref_log_probs"] = True
    if name != "embeddings":  # where that would change the negatives
        tuned["train_sampling_strategy"] = "group_by_length"
    unused = {"ddp_find_unused_parameters": name == "embeddings"}  # BERT's pooler is
    is_large = JOBS[name].model == SMALL_MODEL
    yield (
        {"peer, tuned": (tuned, 1), "peer, tuned, torchrun": (tuned | unused, 2)},
        {key: own for key, own in _OWN.items() if not (is_large and key == "`ddp`")},
    )


def _shoal(words: list[str], address: str) -> dict[str, Any]:
    summary = train_in_turns(words, address)
    scored = re.search(r"scored .* in ([\d.]+) s", Path(f"{address}.run", "train.log").read_text())
    return summary | {"scoring_s": float(scored[1]) if scored else 0.0}


def compare(name: str, peers: Peers, own: Own, batches: int) -> list[list[str]]:
    job, skipped = JOBS[name], -UNTIMED_STEPS % batches  # so that timing starts with an epoch
    rounds = skipped + batches * (2 if name == "DPO" else 1)
    write_records(name, slice(batches * job.batch_size), "records.jsonl")
    words = [
        *job.line.split(),
        f"model.name={job.model}",
        "data.path=records.jsonl",
        "data.val_fraction=0",
    ]
    words += [f"data.batch_size={job.batch_size}", f"trainer.max_steps={rounds + UNTIMED_STEPS}"]
    jobs: dict[str, Contender] = {}
    for key, (settings, ranks) in peers.items():
        size = {"per_device_train_batch_size": job.batch_size // ranks}
        size["max_steps"] = rounds + UNTIMED_STEPS
        jobs[key] = partial(job_peers.run, name, "records.jsonl", settings | size, ranks)
    jobs |= {key: partial(_shoal, [*words, *more.split()]) for key, (more, _) in own.items()}
    found: dict[str, Any] = {}
    steps = step_seconds(
        jobs, {key: ranks for key, (_, ranks) in (peers | own).items()}, rounds, found
    )
    seconds = {key: sum(steps[key][skipped:]) + found[key]["scoring_s"] for key in jobs}
    best = min(seconds[key] for key in peers)
    return [
        [
            name * (not i),
            key,
            f"{seconds[key]:.1f}",
            f"{best / seconds[key]:.2f}",
            mib(found[key]["peak_memory_bytes"]),
        ]
        for i, key in enumerate(jobs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--batches", type=int, default=8, help="in an epoch")
    arguments = parser.parse_args()
    job_peers.install()
    rows = []
    for name in arguments.jobs:
        for peers, own in _contests(name):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                rows += (new := compare(name, peers, own, arguments.batches))
            print(*new, sep="\n", file=sys.stderr, flush=True)
    versions = (
        f"{each} {importlib.metadata.version(each)}"
        for each in ("trl", "transformers", "sentence-transformers")
    )
    print(f"{describe_cpu()}; {', '.join(versions)}.\n")
    print_table(["job", "", "seconds", "speed over the best peer", "peak MiB by rank"], rows)


if __name__ == "__main__":
    main()
