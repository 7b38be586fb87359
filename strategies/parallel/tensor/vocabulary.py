"""Finds a language model's embedding and head, which are split by vocabulary."""

from torch import Tensor, nn

from shoal.strategies.parallel.split.cuts import Cut


def vocabulary_cuts(model: nn.Module, ranks: int) -> dict[Tensor, Cut]:
    """A head has an output for each row of a table. Without one, it is the longest table."""
    tables = [
        part
        for part in model.modules()
        if isinstance(part, nn.Embedding)
        and not (part.sparse or part.scale_grad_by_freq or part.max_norm is not None)
    ]
    linears = [part for part in model.modules() if type(part) is nn.Linear]
    named = (
        getattr(type(part), "get_output_embeddings", lambda _: None)(part)
        for part in model.modules()
    )
    heads = {head for head in named if head in linears}
    sizes = {table.num_embeddings for table in tables}
    heads = heads or {last for last in linears[-1:] if last.out_features in sizes}
    size = max(sizes & {head.out_features for head in heads} or sizes, default=0)
    parts = [*(table for table in tables if table.num_embeddings == size), *heads]
    weights = [
        w for part in parts for key, w in part.named_parameters() if key in ("weight", "bias")
    ]
    cuts = {weight: Cut.chunked(0, len(weight), ranks) for weight in weights}
    return {weight: cut for weight, cut in cuts.items() if cut.units(ranks - 1)}
