"""Lists the choices in a search space, balances each pipeline, and ranks the results."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from shoal.strategies.options import CheckpointMode
from shoal.strategies.parallel.layout import even_balance
from shoal.strategies.profiling.balance import equal_cost_balance, local_search
from shoal.trainer.planning.predictor import Predictor
from shoal.trainer.protocol.planning import Choice, Prediction, SearchSpace

STAGES_PER_RANK = {
    "zero_bubble": (1, 2),
    "zbv": (2,),
    "interleaved": (2,),
    "1f1b": (1,),
    "gpipe": (1,),
}
_MAX_CHUNKS_PER_RANK = 64  # by then the pipeline bubble is less than 2% of a step
_SIMULATION_BUDGET = 2_500_000  # simulated actions, for all the balances together: some seconds
_TIE_RATIO = 1.02  # step times within this ratio of the best are ranked by memory


def _chunk_counts(samples: int, ranks: int) -> list[int]:
    """Returns the micro-batch counts to try: divisors of `samples`, and powers of two in gaps."""
    most = min(samples, _MAX_CHUNKS_PER_RANK * ranks)
    even = [n for n in range(1, most + 1) if samples % n == 0]
    powers = (1 << k for k in range(most.bit_length()))
    return sorted({*even, *(n for n in powers if not any(n / 1.5 < e < n * 1.5 for e in even))})


def _balances(space: SearchSpace, ranks: int, schedule: str, layers: int) -> list[tuple[int, ...]]:
    counts = STAGES_PER_RANK[schedule]
    if space.balance is None:
        stages = [ranks * n for n in counts if ranks * n <= layers]
        return [tuple(even_balance(layers, n)) for n in stages]
    per_rank, left_over = divmod(len(space.balance), ranks)
    takes_more = schedule in ("interleaved", "zero_bubble") and per_rank > 2
    return [space.balance] if not left_over and (per_rank in counts or takes_more) else []


def _pipeline_depths(space: SearchSpace) -> list[tuple[str, int | None]]:
    """Pairs each strategy with the ranks in one pipeline, or None if it has no pipelines."""
    asks_for_pipeline = len(space.strategies) > 1 and bool(
        space.stages or space.schedules or space.balance
    )
    found: list[tuple[str, int | None]] = [
        (model.strategy, None)
        for model in space.strategies
        if not model.pipelined and not asks_for_pipeline
    ]
    divisors = [n for n in range(2, space.ranks + 1) if space.ranks % n == 0]
    depths = [space.stages] if space.stages else divisors or ([] if found else [1])
    pipelines = [model.strategy for model in space.strategies if model.pipelined]
    return [*found, *itertools.product(pipelines, depths)]


def candidates(space: SearchSpace, layers: int, batch: int) -> Iterator[Choice]:
    """Yields every choice in the search space, with an even balance unless the space fixes one."""
    for name, ranks in _pipeline_depths(space):
        samples = batch * (ranks or 1) // space.ranks
        if space.ranks % (ranks or 1) or samples < (space.chunks or 1):
            continue
        shards = space.cost_model(name).shards
        sizes = space.tensor_parallel or 1, space.context_parallel or 1
        has_copies = space.ranks * sizes[1] > (ranks or 1)
        if shards == ("all",) and not has_copies and space.strategies[1:]:
            continue
        for shard, chunks, mode in itertools.product(
            shards if has_copies else shards[:1],
            [space.chunks] if space.chunks else _chunk_counts(samples, ranks or 1),
            [space.checkpoint] if space.checkpoint else get_args(CheckpointMode)[::-1],
        ):
            if chunks == 1 and mode == "except_last" != space.checkpoint:  # the same as never
                continue
            if ranks is None:
                yield Choice(name, chunks, mode, 1, None, None, shard, *sizes)
                continue
            for schedule in space.schedules or STAGES_PER_RANK:
                for balance in _balances(space, ranks, schedule, layers):
                    yield Choice(name, chunks, mode, ranks, schedule, balance, shard, *sizes)


def _score(predictor: Predictor, choice: Choice) -> float:
    """Returns the score to minimise: the step time if the choice fits in memory.

    If it does not, the score is larger than any time, and grows with the memory.
    """
    memory_ratio = predictor.memory_ratio(predictor.memory(choice))
    return 1e12 * memory_ratio if memory_ratio > 1 else predictor.step_s(choice)


def _equalised(predictor: Predictor, choice: Choice) -> Choice:
    """Returns the choice with stages of about equal time, unless its own balance is better."""
    if choice.balance is None or predictor.space.balance:
        return choice
    seconds = [cost.seconds for cost in predictor.costs(choice)]
    equal = replace(
        choice,
        balance=tuple(equal_cost_balance(seconds, len(choice.balance))),
    )
    return min(equal, choice, key=lambda each: _score(predictor, each))


def _refined(predictor: Predictor, choice: Choice, tries: int) -> Choice:
    """Improves the choice's balance by a local search of up to `tries` simulations."""

    def score(balance: list[int]) -> float:
        return _score(predictor, replace(choice, balance=tuple(balance)))

    return replace(
        choice,
        balance=tuple(local_search(list(choice.balance or ()), score, tries)),
    )


def ranked(predictor: Predictor, predictions: list[Prediction]) -> list[Prediction]:
    """Sorts the predictions: those that fit in memory by speed, then the others by memory.

    Among those that fit, choices that leave BatchNorm too few samples come last, as they would cost
    accuracy. Of those about as fast as the best, the one with the least memory comes first.
    """

    def norm_penalty(p: Prediction) -> float:
        is_open = predictor.space.chunks is None
        return (
            p.choice.chunks
            / p.choice.stages
            * (is_open and predictor.has_small_norm_batches(p.choice))
        )

    fitting = sorted((p for p in predictions if p.fits), key=lambda p: (norm_penalty(p), p.step_s))
    tied = [
        p
        for p in fitting
        if norm_penalty(p) == norm_penalty(fitting[0])
        and p.step_s <= fitting[0].step_s * _TIE_RATIO
    ]
    first = sorted(tied, key=lambda p: max(p.memory))[:1]
    others = sorted((p for p in predictions if not p.fits), key=lambda p: max(p.memory))
    return [*first, *(p for p in fitting if p is not first[0]), *others]


def search(predictor: Predictor, choices: list[Choice]) -> list[Prediction]:
    """Balances and predicts every choice, and returns the predictions, the best first.

    The most promising choices get most of the budget for refining balances.
    """
    found = [predictor.predict(_equalised(predictor, choice)) for choice in choices]
    budget = _SIMULATION_BUDGET

    def priority(p: Prediction) -> float:
        return p.step_s * max(1, predictor.memory_ratio(p.memory)) ** 2

    found.sort(key=priority)
    for i, choice in enumerate(prediction.choice for prediction in list(found)):
        if choice.balance is not None and not predictor.space.balance:
            stages = len(choice.balance)
            work = 3 * stages * choice.chunks + 10 * sum(choice.balance)
            tries = min(budget // 4 // work, 5 * stages**2)
            found[i] = predictor.predict(_refined(predictor, choice, tries)) if tries else found[i]
            budget -= tries * work
    return ranked(predictor, found)
