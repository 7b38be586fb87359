"""Lists the ways to split the work, finds a balance for each, and ranks them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from shoal.strategies.options import CheckpointMode
from shoal.strategies.pipeline.balance import improve, level_balance
from shoal.strategies.pipeline.layout import even_balance
from shoal.trainer.planning.predictor import Predictor
from shoal.trainer.protocol.planning import Choice, Prediction, SearchSpace

STAGES_PER_RANK = {
    "zero_bubble": (1, 2),
    "zbv": (2,),
    "interleaved": (2,),
    "1f1b": (1,),
    "gpipe": (1,),
}
_CHUNKS_PER_RANK = 64  # at most: by then the pipeline idles for less than 2% of a step
_EFFORT = 2_500_000  # pieces of simulated work for all the balances together: some seconds
_ALIKE = 1.02  # times that differ by less are told apart by memory


def _chunk_counts(samples: int, ranks: int) -> list[int]:
    """Those that cut evenly; and where they are far apart, the powers of two between them."""
    most = min(samples, _CHUNKS_PER_RANK * ranks)
    even = [n for n in range(1, most + 1) if samples % n == 0]
    powers = (1 << k for k in range(most.bit_length()))
    return sorted({*even, *(n for n in powers if not any(n / 1.5 < e < n * 1.5 for e in even))})


def _balances(space: SearchSpace, ranks: int, schedule: str, layers: int) -> list[tuple[int, ...]]:
    counts = STAGES_PER_RANK[schedule]
    if space.balance is None:
        return [tuple(even_balance(layers, ranks * n)) for n in counts if ranks * n <= layers]
    per_rank, left_over = divmod(len(space.balance), ranks)
    takes_more = schedule in ("interleaved", "zero_bubble") and per_rank > 2
    return [space.balance] if not left_over and (per_rank in counts or takes_more) else []


def _depths(space: SearchSpace, can_cut: bool) -> list[tuple[str, int | None]]:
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
    pipelines = [model.strategy for model in space.strategies if model.pipelined and can_cut]
    return [*found, *itertools.product(pipelines, depths)]


def candidates(space: SearchSpace, layers: int, batch: int, can_cut: bool) -> Iterator[Choice]:
    """Each pipeline has an even balance, unless the question fixes one."""
    for name, ranks in _depths(space, can_cut):
        samples = batch * (ranks or 1) // space.ranks
        if space.ranks % (ranks or 1) or samples < (space.chunks or 1):
            continue
        for chunks, mode in itertools.product(
            [space.chunks] if space.chunks else _chunk_counts(samples, ranks or 1),
            [space.checkpoint] if space.checkpoint else get_args(CheckpointMode)[::-1],
        ):
            if chunks == 1 and mode == "except_last" != space.checkpoint:  # the same as never
                continue
            if ranks is None:
                yield Choice(name, chunks, mode)
                continue
            for schedule in space.schedules or STAGES_PER_RANK:
                for balance in _balances(space, ranks, schedule, layers):
                    yield Choice(name, chunks, mode, ranks, schedule, balance)


def _badness(predictor: Predictor, choice: Choice) -> float:
    """The time of one that fits, and for any other, a greater figure that grows with its memory."""
    fullness = predictor.fullness(predictor.memory(choice))
    return 1e12 * fullness if fullness > 1 else predictor.step_s(choice)


def _levelled(predictor: Predictor, choice: Choice) -> Choice:
    if choice.balance is None or predictor.space.balance:
        return choice
    seconds = [cost.seconds for cost in predictor.costs(choice)]
    level = replace(choice, balance=tuple(level_balance(seconds, len(choice.balance))))
    return min(level, choice, key=lambda each: _badness(predictor, each))


def _refined(predictor: Predictor, choice: Choice, tries: int) -> Choice:
    def score(balance: list[int]) -> float:
        return _badness(predictor, replace(choice, balance=tuple(balance)))

    return replace(choice, balance=tuple(improve(list(choice.balance or ()), score, tries)))


def _ranked(predictor: Predictor, predictions: list[Prediction]) -> list[Prediction]:
    """Those that fit, by speed, unless they would cost accuracy; then the others, by memory."""

    def harm(p: Prediction) -> float:
        is_open = predictor.space.chunks is None
        return p.choice.chunks / p.choice.stages * (is_open and predictor.starves_norms(p.choice))

    fitting = sorted((p for p in predictions if p.fits), key=lambda p: (harm(p), p.step_s))
    alike = [
        p for p in fitting if harm(p) == harm(fitting[0]) and p.step_s <= fitting[0].step_s * _ALIKE
    ]
    first = sorted(alike, key=lambda p: max(p.memory))[:1]
    others = sorted((p for p in predictions if not p.fits), key=lambda p: max(p.memory))
    return [*first, *(p for p in fitting if p is not first[0]), *others]


def search(predictor: Predictor, choices: list[Choice]) -> list[Prediction]:
    """The balances of the most promising get the most care."""
    found = [predictor.predict(_levelled(predictor, choice)) for choice in choices]
    effort = _EFFORT

    def promise(p: Prediction) -> float:
        return p.step_s * max(1, predictor.fullness(p.memory)) ** 2

    found.sort(key=promise)
    for i, choice in enumerate(prediction.choice for prediction in list(found)):
        if choice.balance is not None and not predictor.space.balance:
            stages = len(choice.balance)
            work = 3 * stages * choice.chunks + 10 * sum(choice.balance)
            tries = min(effort // 4 // work, 5 * stages**2)
            found[i] = predictor.predict(_refined(predictor, choice, tries)) if tries else found[i]
            effort -= tries * work
    return _ranked(predictor, found)
