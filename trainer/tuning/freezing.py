"""`freeze`: keeps parts of a model as they are."""

from collections.abc import Iterable

from torch import nn

from shoal.strategies.parallel.batchnorm.patching import batch_norms_in


def freeze(model: nn.Module, parameters: Iterable[nn.Parameter]) -> None:
    """A BatchNorm among them keeps its statistics too, so that it gives the same outputs.

    One with no parameters goes by the nearest module round it that has some.
    """
    for parameter in (frozen := set(parameters)):
        parameter.requires_grad_(False)
    norms = set(batch_norms_in(model))
    for name, norm in ((name, m) for name, m in model.named_modules() if frozen and m in norms):
        while not (own := set(model.get_submodule(name).parameters())):
            name = name.rpartition(".")[0]
        if own <= frozen:
            norm.eval()
