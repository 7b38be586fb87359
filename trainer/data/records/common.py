"""What the readers of all formats share."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.reading import Reading, Unreadable

MAX_RECORD = 1 << 27  # characters

Record = tuple[str, Any]  # where it is, such as "Line 3", and its value


@dataclass
class Fields:
    """A record's names and values. Unlike a dict, it can have a name twice."""

    pairs: list[tuple[str, Any]]


class NoColumn(Unreadable):
    """A table has none of the wanted columns. `example` is its first row."""

    def __init__(self, path: Path, example: dict[str, Any]) -> None:
        self.example = example
        names = ", ".join(repr(name[:30])[1:-1] for name in list(example)[:20])
        super().__init__(f"{path} has the columns {names}")


def plain_name(name: str) -> str:
    return name.strip(' \t\ufeff"\xa0').lower()


@dataclass
class Source:
    path: Path
    wanted: Collection[str]
    reading: Reading
    limit: int
    lists: Collection[str] = ()

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.wanted}

    def spelt(self, name: str) -> str:
        """The wanted name from which this one differs only in case or spaces, or else itself."""
        return self._spellings.get(plain_name(name), name)

    def too_long(self, where: str) -> ShoalError:
        return ShoalError(
            f"{where} of {self.path} begins a record of more than {self.limit:,} characters, which "
            "is the limit.\nClose any open quotation, or split it into several records."
        )
