"""Meetings: before ranks exchange anything, they check that all have come to the same place.

Every meeting is one message of the same size over the same group. So a rank that uses the model
by itself meets whatever the others do next, and all get an error where they would have hung.
"""

import zlib
from collections.abc import Sequence
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.strategies.messages.objects import all_gather_object, start_gathering

_MOST_NUMBERS = 7
_FIX = (
    "Each rank has only a part of the weights, so every rank must make that call. If a package "
    'makes it, as to log weights, turn that off, or try DataParallelStrategy(shard="optimizer").'
)


def meet(
    group: Any, place: str, numbers: Sequence[float] = (), is_optional: bool = False
) -> list[list[float]]:
    """Returns each rank's numbers. `place` completes "The rank has come to".

    A rank for which the meeting `is_optional` gets no rows if the others are elsewhere.
    """
    own = [zlib.crc32(place.encode()), is_optional, *numbers]
    while True:
        rows = start_gathering(own + [0] * (2 + _MOST_NUMBERS - len(own)), group)()
        if all(row[0] == own[0] for row in rows):
            return [row[2 : len(own)] for row in rows]
        if is_optional:
            return []
        if not any(row[1] for row in rows):
            break
    places = all_gather_object(place, group)
    rank = next(rank for rank, other in enumerate(places) if other != places[0])
    raise ShoalError(f"Rank 0 has come to {places[0]}, and rank {rank} to {places[rank]}.\n{_FIX}")


def meet_for_weight(group: Any, name: str, is_optional: bool = False) -> bool:
    """Returns whether all ranks have come to this use of a weight outside a step."""
    try:
        return bool(meet(group, f"a use of {name}", (), is_optional))
    except RuntimeError as error:
        if is_optional:
            return False
        raise ShoalError(f"This rank uses {name}, and another has ended.\n{_FIX}") from error
