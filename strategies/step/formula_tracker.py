"""Finds the formulas of a step's values, by watching its reductions and its arithmetic."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import operands as glue
from shoal.strategies.containers import map_leaves
from shoal.strategies.step import formulas, sample_ops
from shoal.strategies.step.formulas import OPAQUE, Call, Formula, Part
from shoal.strategies.step.sizes import Sizes
from shoal.strategies.step.tracked_numbers import Tracked, tracked, untracked

# What a tensor is, if it has no formula.
_ROWS = Formula("rows")  # a row for each sample
_COLUMNS = Formula("columns")  # the samples are along a later dimension
_SINGLE = Formula("one sample")  # from one sample, as in a loop over them
_FIXED = Formula("fixed")  # not from the samples, as far as is known

_ALIASES = {"true_divide": "div", "divide": "div", "clip": "clamp", "__radd__": "add"}
_ALIASES |= {"__matmul__": "matmul", "__iadd__": "add", "__imul__": "mul", "__pow__": "pow"}
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "__rsub__", "__rdiv__"})
_COPIES = frozenset(
    {"float", "double", "to", "type_as", "detach", "clone", "cpu", "cuda", "data", "contiguous"}
)
_VIEWS = frozenset({"__getitem__", "view", "narrow", "squeeze", "unsqueeze", "flatten", "reshape"})
_LISTINGS = frozenset({"tolist", "numpy", "__array__", "unbind", "__iter__", "split"})
_CPU = torch.device("cpu")


def _nonzero(count: Any) -> Any:
    """Replaces 0 with 1, so that a micro-batch with nothing to count gives 0 instead of NaN."""
    count = untracked(count)
    return count + (count == 0)


def _frozen(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64 if tensor.is_floating_point() else None, copy=True)


def _couples(name: str, statistic: Formula) -> bool:
    """Whether an operation between the samples and this ties each sample to the others.

    Adding a mean to each does not, and nor does taking off the largest, as a stable softmax does.
    """
    if name == "div" or not statistic.over_samples:
        return statistic.over_samples
    is_loss = name.endswith("_loss") or "cross_entropy" in name  # with weights from the batch
    return (is_loss or name in ("sub", "mul", "__getitem__")) and statistic.has("total")


class FormulaTracker(glue.GlueMode):
    """Follows one micro-batch of `samples` through a step.

    A tensor of unknown origin is taken to have a row for each sample, unless it is a parameter or
    its id is in `state`. If `guards`, a mean over nothing gives 0 instead of NaN.
    """

    def __init__(self, samples: int, state: Container[int], guards: bool = True) -> None:
        super().__init__()
        self.numbers: dict[int, tuple[Any, Formula]] = {}  # from `item`, by their ids
        self.has_columns = False  # whether any tensor has had its samples along a later dimension
        self._samples, self._state, self._guards = samples, state, guards
        self._tags: glue.TensorMap[Formula] = glue.TensorMap()
        self._bases: glue.TensorMap[tuple[Tensor, bool]] = glue.TensorMap()  # and if it is whole
        self._recent: tuple[Any, Formula] | None = None  # a plain number that the last op gave
        self._mixed: set[Formula] = set()  # what was pooled, and then combined with the samples
        self.written: set[int] = set()  # the ids of the state that was written to
        self.sizes = Sizes(samples)

    def _is_state(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._state

    def _tag(self, tensor: Tensor) -> Formula:
        base, is_whole = self._bases.get(tensor) or (tensor, False)
        if tag := self._tags.get(tensor := base if is_whole else tensor):
            return tag
        return _FIXED if self._is_state(tensor) or not tensor.dim() else _ROWS

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether the micro-batches' values of the tensor are to be joined."""
        return tensor.dim() > 0 and self._tag(tensor) in (_ROWS, _COLUMNS, _SINGLE, OPAQUE)

    def is_coupled(self, tensor: Tensor) -> bool:
        """Whether each sample's values in the tensor depend on the other samples."""
        return self._tags.get(tensor) is OPAQUE and tensor.dim() > 0 and tensor.is_floating_point()

    def has_made(self, tensor: Tensor) -> bool:
        return self._tags.get(tensor) is not None

    def assign(self, tensor: Tensor, formula: Formula) -> None:
        self._tags[tensor] = formula

    def known_formula(self, tensor: Tensor) -> Formula | None:
        """The formula of a tensor that was seen to be made from the samples."""
        tag = self._tag(tensor)
        return None if tag is _FIXED else OPAQUE if tag in (_ROWS, _COLUMNS, _SINGLE) else tag

    def reaches_samples(self, formula: Formula | None) -> bool:
        """Whether a sum or an extreme in the formula has been combined with single samples."""
        mixed = {node for each in self._mixed for node in each.nodes() if node.over_samples}
        return formula is not None and not mixed.isdisjoint(formula.nodes())

    def formula_of(self, value: Any) -> Formula:
        if isinstance(value, Tensor):
            return self.known_formula(value) or Formula("average", value=_frozen(value))
        return self._formula_of_number(value) or Formula("constant", value=untracked(value))

    def _formula_of_number(self, value: Any) -> Formula | None:
        if id(value) in self.numbers:
            return self.numbers[id(value)][1]
        is_recent = type(value) in (int, float) and self._recent and self._recent[0] == value
        return self._recent[1] if self._recent and is_recent else None

    def note_floor(self, number: Tracked, floor: Any) -> None:
        self._recent = (floor, self.formula_of(number)) if number == 0 else self._recent

    def on_numbers(self, name: str, function: Callable[..., Any], left: Any, right: Any) -> Any:
        parts, right = self._as_count(name, [left, right])
        formula = formulas.operation(name, function, *parts)
        return tracked(function(untracked(left), untracked(right)), formula, self)

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in glue.READS_TYPE or name == "requires_grad":
            return func(*args, **kwargs)
        if name in glue.READS_SHAPE:
            return self._note_size(func(*args, **kwargs), name, args)
        written = args[:1] if name == "__set__" else glue.written_by(name, args, kwargs)
        name = name if name.endswith("__") else name.removesuffix("_")
        name, operands = _ALIASES.get(name, name), glue.operands(args, kwargs)
        read = operands[:1] if name in _COPIES else operands[name.startswith("new_") :]
        tags = [self._tag(tensor) for tensor in read]
        result, tag = self._run(name, Call(func, args, kwargs, bool(written)), tags)
        self.sizes.has_length |= name in _LISTINGS and _ROWS in tags
        if name not in _COPIES:
            self._recent, self.sizes.was_just_read = None, False
        if isinstance(result, int | float) and not isinstance(result, bool):
            return result if tag is _FIXED else self._note_number(name, result, args[0])
        for tensor in written:
            self._note_write(tensor, tag)
        for tensor in () if written else glue.operands([result]):
            if all(tensor is not operand for operand in operands):
                self._note_result(name, tensor, tag, operands)
        return result

    def _note_size(self, size: Any, name: str, args: Any) -> Any:
        first = size[0] if isinstance(size, tuple) and size else size
        is_first = isinstance(first, int) and not (name == "size" and args[1:] and args[1])
        if not (is_first and self._tag(args[0]) is _ROWS and self.sizes.grows(first)):
            lengths = size if isinstance(size, tuple) else [size]
            self.sizes.has_length |= self.has_columns and any(map(self.sizes.grows, lengths))
            return size
        self.sizes.note_read(by_len=name == "__len__")
        formula = Formula("total", value=first)
        if name == "__len__":  # which must give a plain number
            self._recent = first, formula
            return size
        first = tracked(first, formula, self)
        return torch.Size((first, *size[1:])) if isinstance(size, tuple) else first

    def _note_number(self, name: str, number: Any, tensor: Any) -> Any:
        if name not in ("item", "tolist", "__float__", "__int__"):
            return number
        formula = self.formula_of(tensor)
        if name in ("item", "tolist"):
            return tracked(number, formula, self)
        if name == "__float__":  # these two must give plain numbers, and small integers are shared
            self.numbers[id(number)] = number, formula
        self._recent = number, formula
        return number

    def _note_result(self, name: str, tensor: Tensor, tag: Formula, operands: list[Tensor]) -> None:
        self._tags[tensor] = tag
        if (is_whole := name in ("data", "detach")) or name in _VIEWS:
            base, was_whole = self._bases.get(operands[0]) or (operands[0], True)
            if self._is_state(base):
                self._bases[tensor] = base, is_whole and was_whole

    def _note_write(self, tensor: Tensor, tag: Formula) -> None:
        self._tags[tensor] = tag
        base, is_whole = self._bases.get(tensor) or (tensor, True)
        if not self._is_state(base):
            return
        self.written.add(id(base))
        if tag is not _FIXED:
            self._tags[base] = tag if is_whole else OPAQUE
            touch(tag)

    def _run(self, name: str, call: Call, tags: list[Formula]) -> tuple[Any, Formula]:
        """Runs an operation on tensors with these tags. Returns its result, and that one's tag."""
        func, args, kwargs, _ = call
        tags = tags[:1] if name in sample_ops.LOOKUPS and tags[0] in (_ROWS, _COLUMNS) else tags
        if name in _COPIES or name in ("item", "tolist", "__float__", "__int__", "__set__"):
            result = func(*args, **kwargs)
            is_cast = isinstance(result, Tensor) and bool(tags) and tags[0].over_samples
            if is_cast and result.is_floating_point() > args[0].is_floating_point():
                return result, formulas.operation("view", Tensor.double, tags[0])
            return result, tags[-1] if tags else _FIXED
        if _ROWS in tags or _COLUMNS in tags:
            if name in ("div", "mul") and (factor := self._formula_of_number(args[-1])):
                tags = [*tags, factor]
            self._mixed.update(tag for tag in tags if tag.over_samples)
            if OPAQUE in tags or any(_couples(name, tag) for tag in tags):
                return func(*args, **kwargs), OPAQUE
            return self._on_samples(name, call, _COLUMNS in tags)
        if _SINGLE not in tags:
            return self._calculate(name, call, tags)
        size = self._formula_of_number(args[1]) if name == "div" and args[1:] else None
        result = func(*args, **kwargs)
        if size is not None and size.degree == 1 and not result.dim():
            return result, formulas.mean(_frozen(result) * args[1], untracked(args[1]))
        return result, _ROWS if name in ("stack", "cat") else _SINGLE

    def _on_samples(self, name: str, call: Call, in_columns: bool) -> tuple[Any, Formula]:
        func, args, kwargs, _ = call
        first: Any = args[0] if args else None
        reduction = kwargs.get("reduction", name)
        if name in ("cross_entropy", "nll_loss") and reduction == "mean" and self._guards:
            total = func(*args, **kwargs | {"reduction": "sum"})
            count = sample_ops.targets_that_count(args[0], args[1], kwargs)
            return total / _nonzero(count), formulas.mean(_frozen(total), count)
        if name in sample_ops.SCATTERS and not self.has_rows(first) and len(first) != self._samples:
            formula, before = self.formula_of(first), _frozen(first)
            added = Formula("total", value=_frozen(result := func(*args, **kwargs)) - before)
            return result, formulas.operation("add", torch.add, formula, added)
        result = func(*args, **kwargs)
        if sample_ops.moves_first(name, args, kwargs):
            self.has_columns = True
            return result, _ROWS if in_columns else _COLUMNS
        if name == "einsum" and not result.dim():
            return result, Formula("total", value=_frozen(result))
        if not isinstance(first, Tensor):
            return result, _COLUMNS if in_columns else _ROWS
        if name == "__getitem__" and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            self.sizes.selected.add(len(result))
        if name == "instance_norm":
            self._note_instance_norm(args, kwargs)
        if tag := self._pooled(name, reduction, call, result, in_columns):
            is_empty = reduction == "mean" and not first.numel() and self._guards
            return first.sum() if is_empty and not result.dim() else result, tag
        if sample_ops.takes_rows_apart(name, args, kwargs):
            return result, _SINGLE if not in_columns and len(first) == self._samples else _ROWS
        if isinstance(result, Tensor) and not result.dim():
            return result, OPAQUE
        keeps_shape = in_columns and isinstance(result, Tensor) and result.dim() >= first.dim()
        return result, _COLUMNS if keeps_shape and name not in _VIEWS else _ROWS

    def _note_instance_norm(self, args: Any, kwargs: Any) -> None:
        for statistic in (kwargs.get("running_mean"), kwargs.get("running_var")):
            if statistic is not None and kwargs.get("use_input_stats", True):
                samples = len(args[0])
                self._tags[statistic] = formulas.mean(_frozen(statistic) * samples, samples)

    def _pooled(
        self, name: str, reduction: str, call: Call, result: Any, in_columns: bool
    ) -> Formula | None:
        """The formula of a result in which the samples are pooled, and None for any other."""
        first, (_, args, kwargs, _) = call.args[0], call
        if name in sample_ops.PRODUCTS or name == "cdist":
            return self._product(name, args, result)
        is_sum = reduction in sample_ops.SUMS or name in sample_ops.HISTOGRAMS
        is_mean = reduction in ("mean", "batchmean")
        if not (is_sum or is_mean or name in sample_ops.EXTREMES or name in sample_ops.STATISTICS):
            return None
        value = result[0] if isinstance(result, tuple) else result
        if value.dim() and name not in sample_ops.HISTOGRAMS:
            may_be_later = self.has_columns or not self.sizes.grows(len(first))
            is_other = in_columns or (may_be_later and self._samples in value.shape)
            if is_other or not sample_ops.is_along_first(name, args, kwargs):
                return None
        if is_sum:
            self.sizes.note_sum(first.shape)
            return Formula("total", value=_frozen(value))
        if is_mean:
            count = (
                len(first) if reduction == "batchmean" else first.numel() // max(1, value.numel())
            )
            return formulas.mean(_frozen(value) * count if count else _frozen(value).zero_(), count)
        is_extreme = name in sample_ops.EXTREMES and result is value
        return Formula(sample_ops.EXTREMES[name], value=_frozen(value)) if is_extreme else OPAQUE

    def _product(self, name: str, args: Any, result: Tensor) -> Formula | None:
        tags = [self._tag(tensor) for tensor in glue.operands(args[:2])]
        if not result.dim() or (tags == [_COLUMNS, _ROWS] and args[1].dim() == 2 == result.dim()):
            return Formula("total", value=_frozen(result))
        pairs_samples = tags == [_ROWS, _ROWS if name == "cdist" else _COLUMNS]
        is_square = result.dim() == 2 and len(result) == result.shape[1]
        return OPAQUE if pairs_samples and is_square else None

    def _as_count(self, name: str, given: list[Any]) -> tuple[list[Formula], Any]:
        """The formulas of two operands, and the second again, guarded if it is a count."""
        parts, divisor = [self.formula_of(item) for item in given], given[1]
        for part in parts:
            if part.kind == "constant":
                self.sizes.note_operand(part.value)
        if name == "div" and parts[0].degree == 1:
            if parts[1].kind == "constant":
                parts[1] = replace(parts[1], kind="divisor")
            is_scalar = not isinstance(divisor, Tensor) or not divisor.dim()
            if parts[1].degree == 1 and is_scalar and self._guards:
                divisor = _nonzero(divisor)
        return parts, divisor

    def _calculate(self, name: str, call: Call, tags: list[Formula]) -> tuple[Any, Formula]:
        """Runs an operation that involves no single samples, and extends any formulas."""
        func, args, kwargs, in_place = call
        is_binary = name in _ARITHMETIC and len(args) == 2
        if name in ("tensor", "as_tensor") and isinstance(args[0], Tracked):
            return func(*args, **kwargs), self.formula_of(args[0])
        has_number = is_binary and any(map(self._formula_of_number, args))
        if all(tag is _FIXED for tag in tags) and not has_number:
            return func(*args, **kwargs), _FIXED
        if all(tag in (OPAQUE, _FIXED) for tag in tags) and OPAQUE in tags:
            return func(*args, **kwargs), OPAQUE
        if not is_binary:
            formula = self._as_formula(name, call)
            result = func(*args, **kwargs)
            return result, formula if in_place or isinstance(result, Tensor) else OPAQUE
        parts, right = self._as_count(name, list(args))
        # What depends on the weights, or is one number for each class, is no count.
        is_tensor = name == "div" and isinstance(right, Tensor) and parts[1].degree == 1
        kind = "ratio" if is_tensor and (right.dim() or right.requires_grad) else name
        formula = Formula(kind, tuple(parts), Call(func, (Part(0), Part(1)), kwargs, in_place))
        return func(args[0], right, **kwargs), _shortened(formula)

    def _as_formula(self, name: str, call: Call) -> Formula:
        parts: list[Formula] = []

        def stand_in(item: Any) -> Any:
            if isinstance(item, Tensor | Tracked):
                parts.append(self.formula_of(item))
                return Part(len(parts) - 1)
            return _CPU if isinstance(item, torch.device) else item

        args, kwargs = map_leaves(stand_in, (call.args, call.kwargs))
        kind = f"{name} with keywords" if name in _ARITHMETIC else name
        return Formula(kind, tuple(parts), call._replace(args=args, kwargs=kwargs))


def _shortened(formula: Formula) -> Formula:
    """Joins the terms of a long sum that have no formulas, as a penalty on each weight has none."""
    left, right = formula.parts
    if not all(each.kind == "add" and not each.value.kwargs for each in (formula, left)):
        return formula
    if not left.parts[1].kind == right.kind == "average":
        return formula
    joined = Formula("average", value=left.parts[1].value + right.value)
    return formulas.operation("add", torch.add, left.parts[0], joined)


def touch(formula: Formula) -> None:
    """Uses the formula's tensors. In a pipeline, only what is used is sent on from a stage."""
    for node in formula.nodes():
        if isinstance(node.value, Tensor):
            node.value.detach()
