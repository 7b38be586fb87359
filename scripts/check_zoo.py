"""Trains each of transformers' architectures in a two-stage pipeline, and holds it to a plain loop.

Each is tiny, and takes two steps in float64 with uneven micro-batches and padded labels. The loop
has the whole batch at once. Mixtures of experts run again with their balancing loss. The schedules
and the modes of activation checkpointing take turns. It fails if any model is wrong, crashes or
hangs. With `--axis`, the two ranks split each causal language model's weights or tokens instead.
"""

import argparse
import multiprocessing
import os
import queue
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from bench import zoo
from bench.runs import print_table

from shoal.strategies.profiling import layer_timing

SCHEDULES = ("1f1b", "zero_bubble", "gpipe", "zbv", "interleaved")
MODES = ("never", "always", "except_last", "selective")
VERDICTS = ("exact", "one pass", "two passes", "rounding", "refused", "random", "wrong", "crashed")
RANKS, PATIENCE_S = 2, 180
Job = tuple[str, str, str, str]  # the arguments of `zoo.compare`


def work(rank: int, store: str, jobs: list[Job], results: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    layer_timing.MAX_ROUNDS = 1  # any balance will do
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    for job in jobs:
        try:
            result = zoo.compare(*job)
        except Exception:
            result = {"verdict": "crashed", "reason": traceback.format_exc(-6)}
        results.put((job[0], result))
        dist.barrier()


def results_of(jobs: list[Job]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each job's result. After one that leaves the ranks out of step, it starts new ones."""
    context = multiprocessing.get_context("fork")
    while jobs:
        with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
            # Its `put` returns once the result is in the queue, so none overtakes an earlier job's.
            results = manager.Queue()
            arguments = (f"{folder}/store", jobs, results)
            ranks = [context.Process(target=work, args=(r, *arguments)) for r in range(RANKS)]
            for process in ranks:
                process.start()
            in_step = True
            while jobs and in_step:
                (name, *_), *jobs = jobs
                result, in_step = _next_result(results)
                yield name, result
            for process in ranks:
                process.kill()
                process.join()


def _next_result(results: Any) -> tuple[dict[str, Any], bool]:
    """Returns the ranks' verdict on one model, and whether they can go on."""
    result = None
    try:
        _, result = results.get(timeout=PATIENCE_S)
        if result["verdict"] == "crashed":
            return result, False
        _, other = results.get(timeout=5 if result["verdict"] == "refused" else PATIENCE_S)
    except queue.Empty:
        if result and result["verdict"] == "refused":  # in a step, so a launcher ends the others
            return result, False
        return {"verdict": "crashed", "reason": f"A rank did not finish. {result}"}, False
    return other, other["verdict"] != "crashed"


def check_axis(axis: str, jobs: list[Job]) -> None:
    """Counts what is split among the models that have the plain loop's result."""
    counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    verdicts, others = Counter[str](), []
    for name, result in results_of(jobs):
        print(name, result, file=sys.stderr, flush=True)
        verdicts[verdict := result["verdict"]] += 1
        if verdict in ("exact", "rounding"):
            kind = ("neither", "one of them", "attention and feed-forward")[len(result["split"])]
            by_tokens = "some gathered" if result["gathers"] else "only attention exchanges"
            counts[result["has_plan"]][kind if axis == "tensor" else by_tokens] += 1
        if verdict not in ("exact", "rounding", "unbuilt"):
            others.append(f"`{name}` ({verdict})")
    every = counts[True] + counts[False]
    print(f"transformers {transformers.__version__}; torch {torch.__version__}.\n")
    header = "split" if axis == "tensor" else "tokens", "models", "with no `tp_plan`"
    print_table(header, [(kind, count, counts[False][kind]) for kind, count in every.most_common()])
    exact, near = verdicts["exact"], verdicts["rounding"]
    print(f"{exact} are within 1e-9, and {near} more within 1e-6.", end=" ")
    print(f"The others: {', '.join(others) or 'none'}.")
    sys.exit(bool(verdicts["wrong"] + verdicts["crashed"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as causal_lm/llama; by default, all")
    parser.add_argument("--axis", choices=("tensor", "context"), default="")
    arguments, names = parser.parse_args(), zoo.names()
    turns = enumerate([*names, *(n + zoo.BALANCED for n in names if zoo.has_balancing_loss(n))])
    causal = [name for name in names if name.startswith("causal_lm/")]
    chosen = arguments.names or (causal if arguments.axis else None)
    jobs = [
        (name, SCHEDULES[i % 5], MODES[i % 4], arguments.axis)
        for i, name in turns
        if name in (chosen or [name])
    ]
    if arguments.axis:
        return check_axis(arguments.axis, jobs)
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in zoo.KINDS}
    balanced: Counter[str] = Counter()
    others, worst = [], 0.0
    for name, result in results_of(jobs):
        print(name, result, file=sys.stderr, flush=True)
        own = balanced if name.endswith(zoo.BALANCED) else counts[name.partition("/")[0]]
        own[verdict := result["verdict"]] += 1
        if verdict == "exact":
            own[{1: "one pass", 2: "two passes"}.get(result["passes"], "more passes")] += 1
            worst = max(worst, result["error"])
        elif verdict != "unbuilt":
            others.append(f"`{name}` ({verdict})")
    counts["all"] = sum(counts.values(), Counter())
    counts["experts, with a balancing loss"] = balanced
    print(f"transformers {transformers.__version__}; torch {torch.__version__}.\n")
    rows = [[kind, *(str(own[verdict]) for verdict in VERDICTS)] for kind, own in counts.items()]
    print_table(["", "within 1e-9", *VERDICTS[1:]], rows)
    print(
        f"The largest difference among the exact is {worst:.0e}. "
        f"Not exact: {', '.join(others) or 'none'}."
    )
    print(
        f"Another {counts['all']['unbuilt']} do not build or train at these sizes in plain PyTorch."
    )
    sys.exit(any(own["wrong"] + own["crashed"] for own in counts.values()))


if __name__ == "__main__":
    main()
