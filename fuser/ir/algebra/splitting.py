"""Splitting reductions into parts that different blocks can compute, and merging the parts.

    sum_k f(x[k])   =   sum_p (sum_j f(x[p, j]))

The axis is dealt out to the parts in runs, so nothing has to divide, and whatever a mask hides is
hidden from all parts alike. Past the axis's end, each term is its reduction's identity. A fold's
parts have their own maxima, and merge as folds.py says. The order of every sum is fixed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fuser.ir.algebra.folds import Fold, named, relative_weights
from fuser.ir.algebra.ranges import range_of
from fuser.ir.algebra.reindexing.prefixes import is_prefix
from fuser.ir.algebra.rounding import round_before_shifts
from fuser.ir.algebra.separating import separate
from fuser.ir.graph.arguments import add_extent
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import BROADCAST, Dimension, Kind
from fuser.ir.graph.editing import become
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.operations import Alias, Dealt, Extent, Iota, Pointwise, Reduce, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of
from fuser.ir.graph.sameness import is_real, paired_dims
from fuser.ir.index.expr import ONE, Expr

MOST_PARTS = 256
LONGEST_PART = 2**22  # so that an index is known to fit in 32 bits

Along = tuple[Node, int | None]  # a tensor, and its logical dimension that is split, if any


class Split(NamedTuple):
    graph: Graph  # the same maths, with two more extents: the parts, and any runs in each
    parts: list[Node]  # the partial results, whose first dimension is the part


def split(graph: Graph, names: Sequence[str], run: int, has_one_run: bool = False) -> Split:
    """Split the named reductions, which are all those along one axis."""
    round_before_shifts(graph := graph.copy())
    reductions = [graph.by_name[name] for name in names]
    folds = whole_folds(reductions)
    reductions += [tensor for fold in folds for tensor in (fold.own_top, *fold.sums)]
    reductions = [t for t in reductions if t in graph.live and isinstance(t.operation, Reduce)]
    count = _bounded_extent(graph, "parts", MOST_PARTS)
    runs = ONE if has_one_run else _bounded_extent(graph, "runs", LONGEST_PART // run)
    dealer = _Dealer(reductions, folds, run, count, runs)
    merge_parts(folds, dealer.parts)
    graph.drop_unused(list(graph.by_name.values()))
    return Split(graph, [dealer.parts[tensor] for tensor in reductions])


def whole_folds(reductions: Sequence[Node]) -> list[_Whole]:
    """Rewrite as a fold each maximum among these that only sums wait for."""
    folds = []
    for top in [tensor for tensor in reductions if function_of(tensor) == "max"]:
        separation = separate(top)
        if separation and separation.is_complete and (limits := range_of(separation)):
            fold = _Whole(top, separation, limits)
            fold.sums = fold.rewrite()
            folds.append(fold)
    return folds


def merge_parts(folds: Sequence[_Whole], parts: dict[Node, Node]) -> None:
    """Redefine each reduction in terms of its parts, which lie along their first dimension."""
    for fold in folds:
        _merge_fold(fold, parts)
    folded = {tensor for fold in folds for tensor in (fold.own_top, *fold.sums)}
    for tensor in (tensor for tensor in parts if tensor not in folded):
        _merge(tensor, "max" if function_of(tensor) == "max" else "sum", parts[tensor])


class _Whole(Fold):
    """A fold over the whole row at once. Each of its parts is a fold again."""

    suffix = "weighted"
    sums: list[Node]

    def build(self) -> None:
        self.own_top = named(reduction("max", [self.raw], [self.dim], torch.float32), "top")
        self.greatest = broadcast_of(self.own_top, [d == self.dim for d in range(self.raw.ndim)])
        self.weights = relative_weights(self.raw, self.greatest, self.rate, self.lift)


def _merge(tensor: Node, function: str, parts: Node) -> None:
    merged = named(reduction(function, [parts], [0], tensor.dtype), f"{tensor.name}_merged")
    become(tensor, Alias((merged.as_operand(),), "merged"))


def _merge_fold(fold: _Whole, parts: dict[Node, Node]) -> None:
    graph, tops = fold.graph, parts[fold.own_top]
    _merge(fold.own_top, "max", tops)
    others = tuple(1 + dim for dim in range(fold.raw.ndim) if dim != fold.dim)
    as_rows = Pointwise((Use(tops, (0, *others)),), "cast")
    own = graph.add(
        as_rows, [tops.visible()[0], *fold.greatest.visible()], torch.float32, "own_top"
    )
    shares = relative_weights(own, fold.greatest, fold.rate)
    for old, tensor in zip(fold.separation.sums, fold.sums, strict=True):
        dims = fold.separation.links[old].dims
        kept = [dim for dim in range(len(tensor.space.dimensions)) if dim != dims[fold.dim]]
        share = Use(shares, (0, *(1 + kept.index(dim) if dim in kept else None for dim in dims)))
        operation = Pointwise((parts[tensor].as_operand(), share), "mul")
        _merge(
            tensor, "sum", graph.add(operation, parts[tensor].visible(), torch.float32, "shared")
        )


def _moved_up(use: Use) -> Use:
    """The use, once its user has the part as its first dimension."""
    return Use(use.tensor, tuple(None if dim is None else dim + 1 for dim in use.dims))


class _Dealer:
    """Gives each reduction, and all that it reads along the axis, a twin with parts."""

    def __init__(
        self, reductions: list[Node], folds: list[_Whole], run: int, count: Expr, runs: Expr
    ) -> None:
        self.graph = graph = reductions[0].graph
        self.run, self.count, self.share = run, count, runs * run
        first, order = reductions[0], list(graph.live.order)
        self.length = first.space.dimensions[_summed(first)].extent
        self.of_parts = graph.live.reached_from(fold.own_top for fold in folds)
        self.scores = {(fold.raw, fold.dim) for fold in folds}
        self.zeros: set[Node] = set()  # twins that are 0 past the axis's end
        self.weights = {fold.weights for fold in folds}
        self.twins: dict[Along, Node] = {}
        wanted = self._wanted(order, reductions)
        for tensor in order:
            for dim in wanted.get(tensor, ()):
                self.twins[tensor, dim] = self._twin(tensor, dim)
        self.parts = {tensor: self.twins[tensor, _summed(tensor)] for tensor in reductions}

    def _wanted(
        self, order: list[Node], reductions: list[Node]
    ) -> dict[Node, dict[int | None, None]]:
        wanted: dict[Node, dict[int | None, None]] = {t: {_summed(t): None} for t in reductions}
        for tensor in reversed(order):
            for dim in wanted.get(tensor, ()):
                for use in () if _is_read_in_place(tensor, dim) else tensor.operation.uses:
                    if along := self._along(use, dim):
                        wanted.setdefault(use.tensor, {})[along[1]] = None
        return wanted

    def _along(self, use: Use, dim: int | None) -> Along | None:
        """Which twin of an operand its user's twin reads, if the operand differs among parts."""
        tensor = use.tensor
        for mine, theirs in paired_dims(use):
            if theirs == dim and is_real(tensor, mine):
                return tensor, mine
        if tensor in self.of_parts:  # a fold's maximum, or a row's value made of it
            return tensor, _summed(tensor) if tensor.reduces else None
        return None

    def _dimensions(self, tensor: Node, dim: int | None) -> list[Dimension]:
        own = enumerate(tensor.space.dimensions)
        return [
            Dimension(self.count),
            *(replace(x, extent=self.share) if d == dim else x for d, x in own),
        ]

    def _twin(self, tensor: Node, dim: int | None) -> Node:
        operation, label = tensor.operation, f"{tensor.name}_part"
        if isinstance(operation, Iota) and dim is not None:
            operation = Iota((), dim + 1, self.run)
        elif _is_read_in_place(tensor, dim):
            dims = tuple(None if d == dim else d + 1 for d in range(tensor.ndim))
            operation = Dealt((Use(tensor, dims),), "dealt", self.run)
        else:
            operands = [self._operand(tensor, x, dim) for x in operation.operands]
            operation = replace(operation, operands=tuple(operands))
        twin = self.graph.add(operation, self._dimensions(tensor, dim), tensor.dtype, label)
        twin.origin = tensor.origin
        if tensor in self.weights or self._keeps_zero(twin):
            self.zeros.add(twin)
        if dim is not None and (tensor, dim) in self.scores:
            return self._masked(twin, dim + 1, -math.inf)
        return twin

    def _operand(self, tensor: Node, operand: Use | Number, dim: int | None) -> Use | Number:
        if not isinstance(operand, Use):
            return operand
        if (along := self._along(operand, dim)) is None:
            return _moved_up(operand)
        twin, operation = self.twins[along], tensor.operation
        is_masked = along in self.scores and function_of(tensor) == "max"
        if isinstance(operation, Reduce) and along[1] is not None and not is_masked:
            twin = self._with_identity(
                twin, 1 + operand.tensor.visible_dims().index(along[1]), operation
            )
        return Use(twin, (0, *_moved_up(operand).dims))

    def _keeps_zero(self, twin: Node) -> bool:
        operation, function = twin.operation, function_of(twin)
        zero = [
            x.tensor in self.zeros if isinstance(x, Use) else x == 0 for x in operation.operands
        ]
        if isinstance(operation, Dealt):
            return True
        if is_prefix(twin):
            return zero[0]
        if function == "where":
            return all(zero[1:])
        is_unary = isinstance(operation, Pointwise) and FUNCTIONS[function].at_zero == 0
        return (is_unary or type(operation) is Alias or function == "mul") and all(zero)

    def _with_identity(self, term: Node, dim: int, operation: Reduce) -> Node:
        if operation.function != "max" and term in self.zeros:
            return term
        if type(term.operation) is Alias:  # mask what a product's factor is broadcast from
            (use,) = term.operation.uses
            source = self._with_identity(use.tensor, use.dims.index(dim), operation)
            aliased = term.operation.reading({use.tensor: source})
            return self.graph.add(aliased, term.visible(), term.dtype, term.name)
        return self._masked(term, dim, _identity(operation, term.dtype))

    def _masked(self, twin: Node, dim: int, identity: Number) -> Node:
        dimensions = [
            d if place in (0, dim) else BROADCAST for place, d in enumerate(twin.visible())
        ]
        index = self.graph.add(Iota((), dim, self.run), dimensions, torch.int32, "index")
        length = self.graph.add(Extent((), self.length), [], torch.int32, "length")
        is_inside = pointwise("lt", index, length)
        return named(pointwise("where", is_inside, twin, identity), f"{twin.name}_inside")


def _bounded_extent(graph: Graph, name: str, most: int) -> Expr:
    extent = add_extent(graph, graph.free_name(name))
    graph.limits |= dict.fromkeys(extent.variables, most)
    return extent


def _identity(operation: Reduce, dtype: torch.dtype) -> Number:
    if dtype.is_floating_point:
        return operation.identity
    if dtype is torch.bool:
        return False
    return max(torch.iinfo(dtype).min, 1 - 2**63) if operation.function == "max" else 0


def _summed(tensor: Node) -> int:
    (dim,) = (d for d, x in enumerate(tensor.space.dimensions) if x.kind is Kind.Reduction)
    return dim


def _is_read_in_place(tensor: Node, dim: int | None) -> bool:
    """An input, or an alias whose dimensions are not simply its operand's."""
    if is_prefix(tensor) and dim in tensor.operation.uses[0].dims:  # it stays one of its operand
        return False
    is_alias = isinstance(tensor.operation, Alias)
    return tensor.is_input or (is_alias and type(tensor.operation) is not Alias)
