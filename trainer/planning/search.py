"""Lists the ways to split the work, finds a balance for each, and ranks them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from shoal.strategies.options import CheckpointMode
from shoal.strategies.pipeline.balance import improve, level_balance
from shoal.strategies.pipeline.layout import even_balance
from shoal.trainer.planning.choices import Choice, Prediction, Question
from shoal.trainer.planning.predictor import Predictor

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


def _balances(question: Question, ranks: int, schedule: str, layers: int) -> list[tuple[int, ...]]:
    counts = STAGES_PER_RANK[schedule]
    if question.balance is None:
        return [tuple(even_balance(layers, ranks * n)) for n in counts if ranks * n <= layers]
    per_rank, left_over = divmod(len(question.balance), ranks)
    takes_more = schedule in ("interleaved", "zero_bubble") and per_rank > 2
    return [question.balance] if not left_over and (per_rank in counts or takes_more) else []


def candidates(question: Question, layers: int, batch: int, can_cut: bool) -> Iterator[Choice]:
    """Each pipeline has an even balance, unless the question fixes one."""
    whole = question.strategy or ("ddp" if question.ranks > 1 else "single")
    is_piped = question.stages or question.schedules or question.balance
    depths: list[int | None] = []  # None is the whole model on each rank
    if whole != "pipe" and (question.strategy or not is_piped):
        depths.append(None)
    if can_cut and question.strategy in (None, "pipe"):
        divisors = [n for n in range(2, question.ranks + 1) if question.ranks % n == 0]
        depths += [question.stages] if question.stages else divisors or ([] if depths else [1])
    for ranks in depths:
        samples = batch * (ranks or 1) // question.ranks
        if question.ranks % (ranks or 1) or samples < (question.chunks or 1):
            continue
        for chunks, mode in itertools.product(
            [question.chunks] if question.chunks else _chunk_counts(samples, ranks or 1),
            [question.checkpoint] if question.checkpoint else get_args(CheckpointMode)[::-1],
        ):
            if chunks == 1 and mode == "except_last" != question.checkpoint:  # the same as never
                continue
            if ranks is None:
                yield Choice(whole, chunks, mode)
                continue
            for schedule in question.schedules or STAGES_PER_RANK:
                for balance in _balances(question, ranks, schedule, layers):
                    yield Choice("pipe", chunks, mode, ranks, schedule, balance)


def _badness(predictor: Predictor, choice: Choice) -> float:
    """The time of one that fits, and for any other, a greater figure that grows with its memory."""
    fullness = predictor.fullness(predictor.memory(choice))
    return 1e12 * fullness if fullness > 1 else predictor.step_s(choice)


def _levelled(predictor: Predictor, choice: Choice) -> Choice:
    if choice.balance is None or predictor.question.balance:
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
        is_open = predictor.question.chunks is None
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
        if choice.balance is not None and not predictor.question.balance:
            stages = len(choice.balance)
            work = 3 * stages * choice.chunks + 10 * sum(choice.balance)
            tries = min(effort // 4 // work, 5 * stages**2)
            found[i] = predictor.predict(_refined(predictor, choice, tries)) if tries else found[i]
            effort -= tries * work
    return _ranked(predictor, found)
