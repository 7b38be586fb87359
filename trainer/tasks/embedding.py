"""`task=embedding`: each source must pick its own target from all those of the batch."""

import math
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.errors import ShoalError
from shoal.trainer.outputs import embedding_of
from shoal.trainer.tasks.standard import at_least_float32

_RANKED_TOGETHER = 1 << 22  # similarities
_PRIME = 2**31 - 1


class Texts(NamedTuple):
    """Something of each column of a batch."""

    sources: Any
    targets: Any
    negatives: Any = None


def _hashes(tokens: Tensor, mask: Tensor) -> Tensor:
    """A number for each text, which is the same for its copies, however they are padded."""
    draws = torch.Generator().manual_seed(0)
    factors = torch.randint(_PRIME, (tokens.shape[1],), generator=draws, device="cpu")
    return ((tokens + 1) * mask * factors.to(tokens.device)).sum(1)


class Retrieval(Metric):
    """The mean reciprocal rank of a source's best target, among all the distinct targets and
    negatives. With `at_1`, the share of the sources for which that rank is 1."""

    higher_is_better, full_state_update = True, False
    _STATES = ("sources", "source_ids", "target_ids", "candidates", "candidate_ids")

    def __init__(self, at_1: bool = False) -> None:
        super().__init__()
        self._at_1 = at_1
        for name in self._STATES:
            self.add_state(name, [], "cat")

    def update(self, vectors: Texts, ids: Texts) -> None:
        found = vectors[0], ids[0], ids[1], _candidates(vectors), _candidates(ids)
        for name, tensor in zip(self._STATES, found, strict=True):
            getattr(self, name).append(tensor)

    def compute(self) -> Tensor:
        sources, source_ids, target_ids, candidates, ids = (
            dim_zero_cat(getattr(self, name)) for name in self._STATES
        )
        distinct, place = ids.unique(return_inverse=True)
        candidates = candidates.new_zeros(len(distinct), sources.shape[1]).index_copy_(
            0, place, candidates
        )
        own, ranks = torch.searchsorted(distinct, target_ids), []
        for rows in torch.arange(len(own)).split(_RANKED_TOGETHER // len(distinct) + 1):
            scores = sources[rows] @ candidates.T
            ranks.append((scores >= scores.gather(1, own[rows, None])).sum(1))
        queries, place = source_ids.unique(return_inverse=True)
        best = torch.zeros_like(queries).scatter_reduce_(
            0, place, torch.cat(ranks), "amin", include_self=False
        )
        return (best == 1 if self._at_1 else 1 / best.double()).double().mean()


def _candidates(texts: Texts) -> Tensor:
    return texts[1] if texts[2] is None else torch.cat(texts[1:])


class Embedding:
    """Cross-entropy over cosine similarities, which are divided by `temperature`.

    A text that the batch has as a target of a source is no negative for that source.
    """

    data_kinds = ("text_pairs",)

    def __init__(self, temperature: Annotated[float, Field(gt=0)] = 0.05) -> None:
        self.temperature = temperature
        self.recall_at_1, self.mrr = Retrieval(at_1=True), Retrieval()

    def config_defaults(self) -> dict[str, Any]:
        return {"data.negative_field": "negative"}

    def fit_to(self, model: nn.Module, data: Any) -> None:
        if not hasattr(model, "embed") and hasattr(model, "get_output_embeddings"):
            raise ShoalError(
                f"{type(model).__name__} does not give one vector for each text.\n"
                "Try model=hf_embedding, with a model.name."
            )

    def fine_tuning_defaults(self, model: nn.Module, data: Any) -> dict[str, Any]:
        return {"optimizer.lr": 2e-5, "monitor": "val_mrr"}

    def split_batch(self, batch: dict[str, Tensor]) -> tuple[list[Any], Texts]:
        others = (batch[key] for key in ("labels", "negatives") if key in batch)
        texts = [(batch["input_ids"], batch["attention_mask"])]
        texts += [(tokens.clamp(min=0), (tokens != IGNORED).long()) for tokens in others]
        return texts, Texts(*(_hashes(*text) for text in texts))

    def run_model(self, model: nn.Module, texts: list[Any]) -> Texts:
        vectors = (embedding_of(model, input_ids=ids, attention_mask=mask) for ids, mask in texts)
        return Texts(*(F.normalize(at_least_float32(each), dim=-1) for each in vectors))

    def loss(self, vectors: Texts, ids: Texts) -> tuple[Tensor, int]:
        with torch.autocast(vectors.sources.device.type, enabled=False):
            scores = vectors.sources @ _candidates(vectors).T / self.temperature
        count = len(scores)
        pairs = ids.sources * _PRIME + ids.targets
        is_left_out = torch.isin(ids.sources[:, None] * _PRIME + _candidates(ids), pairs)
        if ids.negatives is not None:  # a record without one repeats its target
            is_left_out = is_left_out | F.pad(ids.negatives == ids.targets, (count, 0))
        is_own = torch.eye(*scores.shape, dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(is_left_out & ~is_own, -math.inf)
        return F.cross_entropy(
            scores, torch.arange(count, device=scores.device), reduction="sum"
        ), count

    def metrics(self, vectors: Texts, ids: Texts) -> dict[str, Metric]:
        for metric in (found := {"recall_at_1": self.recall_at_1, "mrr": self.mrr}).values():
            metric.update(vectors, ids)
        return dict(found)
