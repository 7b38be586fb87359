"""`data.weights`: several sources, each with its share of the samples and its own validation."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch.utils.data import Dataset, default_collate

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.components import optional_method
from shoal.trainer.data.files import Paths

Weights = list[Annotated[float, Field(gt=0)]]


def _names(paths: Sequence[str]) -> list[str]:
    """The last part of each path that is no pattern, or more parts where two would be alike."""
    parts = [
        [re.sub(r"\W+", "_", part.split(".")[0]).strip("_") for part in PurePath(p).parts]
        for p in paths
    ]
    for count in (1, 2):
        names = ["_".join(list(filter(None, own))[-count:]) for own in parts]
        if len(set(names)) == len(names) and all(names):
            return names
    return [str(number) for number, _ in enumerate(paths, 1)]


class Mixture(Dataset[Any]):
    """The sources' samples, end to end. An epoch has as many, of which `counts` are each one's."""

    def __init__(self, sources: Sequence[Any], weights: Sequence[float], names: list[str]) -> None:
        self.sources, self._names, first = sources, names, sources[0]
        self.sizes = list(map(len, sources))
        self._starts = [0, *itertools.accumulate(self.sizes)]
        ends = np.round(np.cumsum(weights) / sum(weights) * len(self)).astype(np.int64)
        self.counts: list[int] = np.diff(ends, prepend=0).tolist()
        for name in (name for name, count in zip(names, self.counts, strict=True) if not count):
            raise ShoalError(
                f"data.weights leaves {name} none of an epoch's {plural(len(self), 'sample')}.\n"
                "Give it more weight, or leave it out."
            )
        for name in ("modality", "kind", "max_len", "vocab_size", "is_packed"):
            vars(self)[name] = getattr(first, name, None)
        self.collate_fn = getattr(first, "collate_fn", default_collate)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        source = bisect.bisect(self._starts, index) - 1
        return self.sources[source][index - self._starts[source]]

    def assets(self) -> dict[str, str | None]:
        return dict(self.sources[0].assets())

    def notices(self) -> list[str]:
        shares = (
            f"{name} {count / len(self):.0%}, {count / size:.2g} times its {plural(size, 'sample')}"
            for name, size, count in zip(self._names, self.sizes, self.counts, strict=True)
        )
        own: list[Any] = [(optional_method(each, "notices") or list)() for each in self.sources]
        told = [
            f"{name}: {text}"
            for name, texts in zip(self._names, own, strict=True)
            for text in texts
        ]
        return [*told, f"An epoch takes from {'; '.join(shares)}."]

    def largest_token(self) -> int:
        return max(int(source.largest_token()) for source in self.sources)

    def sample_lengths(self) -> NDArray[np.int64] | None:
        lengths = [
            (optional_method(own, "sample_lengths") or (lambda: None))() for own in self.sources
        ]
        return None if lengths[0] is None else np.concatenate(lengths)  # type: ignore[arg-type]

    def fingerprint(self) -> list[Any]:
        return [self.counts, *(source.fingerprint() for source in self.sources)]


def mixed(
    load: Callable[[str, Paths | None], tuple[Any, Any]],
    path: Paths | None,
    val_path: Paths | None,
    weights: Weights,
) -> tuple[Mixture, Any]:
    """Loads each entry of `path`. Returns the mixture, and each validation set by its name."""
    paths = path if isinstance(path, list) else [path] * (path is not None)
    if len(paths) != len(weights) or not paths:
        raise ShoalError(
            f"data.weights has {plural(len(weights), 'weight')}, and data.path "
            f"{plural(len(paths), 'entry', 'entries')}.\n"
            "Give one for each, as in 'data.path=[a.jsonl,b.jsonl]' 'data.weights=[3,1]'."
        )
    is_each = isinstance(val_path, list) and len(val_path) == len(paths)
    val_paths = val_path if is_each and val_path else [val_path] * len(paths)
    sources, vals = zip(*map(load, paths, val_paths), strict=True)  # type: ignore[arg-type]
    mixture = Mixture(sources, weights, names := _names(paths))  # type: ignore[arg-type]
    if val_path and not is_each:
        return mixture, vals[0]
    return mixture, {name: val for name, val in zip(names, vals, strict=True) if len(val)} or None
