"""Compiles blocks that run on split tensors, which torch's compiler cannot follow.

A call is first traced on tensors without values. That leaves a graph of ordinary operators and
collectives on this rank's parts, and torch compiles the graph. A call that no such graph can stand
for runs as it is: one that reads values, draws dropout masks or has an autograd function.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_items
from shoal.strategies.containers import leaves_of, map_tensors, tensors_in
from shoal.strategies.graph.calls import BlockCall, container_filler
from shoal.strategies.parallel.split.tensor import Wrapping, innermost, wrapped, wrapping_of
from shoal.strategies.rules.operators import SLOT

_SHAPES = 8  # for each block: every new one takes seconds, so further ones run as they are


class _SameGradMode(compat.TorchDispatchMode):
    """A graph has no `no_grad`, nor the backward pass of an autograd function."""

    def __init__(self) -> None:
        super().__init__()
        self._has_grad = torch.is_grad_enabled()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = op.namespace in ("shoal", "prim") or op is torch.ops.aten.detach.default
        if torch.is_grad_enabled() != self._has_grad and not is_ours:
            raise RuntimeError("it turns gradients off or on")
        return op(*args, **kwargs or {})


class _Graph(NamedTuple):
    run: Callable[..., list[Tensor]]
    template: Any
    outputs: list[Wrapping]


class SplitGraphs:
    """`left_out` has the name of each block that has run as it is."""

    def __init__(self) -> None:
        self._graphs: dict[Any, dict[Hashable, _Graph | None]] = {}  # by block
        self._compiled: dict[Hashable, Callable[..., Any]] = {}  # by the code, which blocks share
        self.left_out: dict[str, None] = {}

    def call(self, call: BlockCall, compiler: Any, args: Any, kwargs: Any) -> Any:
        """`compiler` is the block's, or None."""
        graph = None
        if compiler is not None and not (call.draws_in_python or call.state.norms):
            places = [place[:2] for place in call.state.tensors]
            tensors = [*tensors_in((args, kwargs)), *(table[key] for table, key in places)]
            parts, graphs = list(map(innermost, tensors)), self._graphs.setdefault(call.block, {})
            others = repr([x for x in leaves_of((args, kwargs)) if not isinstance(x, Tensor)])
            forms = tuple((x.shape, x.stride(), x.dtype, x.requires_grad) for x in parts)
            key = call.state.kind, call.state.sizes, call.autocast, torch.is_grad_enabled(), others
            key += forms, *map(wrapping_of, tensors)  # type: ignore[assignment]
            if key not in graphs and len(graphs) < _SHAPES:
                graphs[key] = self._trace(
                    call, compiler, container_filler(args, kwargs), tensors, forms
                )
            graph = graphs.get(key)
        if graph is None:
            self.left_out |= {call.name: None} if compiler else {}
            with torch.compiler.set_stance("force_eager"):
                return call.block.forward(*args, **kwargs)
        with compat.without_autocast(parts[0].device):  # the graph has the casts
            outputs = iter(map(wrapped, graph.run(*parts), graph.outputs))
        return map_tensors(lambda _: next(outputs), graph.template)

    def _trace(
        self, call: BlockCall, compiler: Any, fill: Any, tensors: list[Tensor], forms: Hashable
    ) -> _Graph | None:
        places, found = call.state.tensors, {}

        def run(*parts: Tensor) -> list[Tensor]:
            given = list(map(wrapped, parts, map(wrapping_of, tensors)))
            count = len(given) - len(places)
            args, kwargs = fill(given[:count])
            own = ((*place[:2], x) for place, x in zip(places, given[count:], strict=True))
            with replaced_items(own), _SameGradMode():
                result = call.block.forward(*args, **kwargs)
            found["template"] = map_tensors(lambda _: SLOT, result)
            found["outputs"] = list(map(wrapping_of, tensors_in(result)))
            return list(map(innermost, tensors_in(result)))

        parts = [innermost(x).detach().requires_grad_(x.requires_grad) for x in tensors]
        try:
            with (
                compat.without_modes(),
                torch.compiler.set_stance("force_eager"),
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
            ):
                module = make_fx(run, tracing_mode="fake")(*parts)
        except Exception:
            return None
        key: Hashable = module.code, forms, torch.is_grad_enabled()
        key = module if module.graph.find_nodes(op="get_attr") else key  # constants of its own
        if key not in self._compiled:
            self._compiled[key] = compiler(module.forward)
        return _Graph(self._compiled[key], **found)
