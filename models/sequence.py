"""The base class of the built-in models."""

from collections import OrderedDict

from torch import nn


class NamedSequence(nn.Sequential):
    """An `nn.Sequential` that can be sliced although its constructor takes settings, not layers."""

    def __getitem__(self, index: slice | int) -> nn.Module:
        # nn.Sequential would build a slice by calling the subclass with a dict of layers.
        return nn.Sequential(OrderedDict(self.named_children()))[index]
