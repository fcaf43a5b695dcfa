"""Tensors with torch's dimensions, which become a fusion's tensors once all factors are known.

The fusion's tensor has one dimension for each factor, of extent 1 where the value was expanded.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuser.frontend.backend.factors import (
    Dim,
    Factor,
    Untranslatable,
    Varying,
    cut_alike,
    dim_of,
    join_neighbours,
    leaves,
    size_of,
)
from fuser.frontend.batches import View
from fuser.ir.graph.dtypes import FLOAT_TYPES
from fuser.ir.graph.operations import Iota
from fuser.ir.graph.records import Number
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor, graph_of, node_of, tensor_of
from fuser.scheduler.call import dense_strides

SHORT = 2**24  # the unit of a value's reach


@dataclass(frozen=True, eq=False)
class Value:
    """With `choices`, it is the first number where its tensor is true and else the second.

    A constant has equal choices and no tensor. Masks are mostly spelled with both kinds.
    """

    dims: tuple[Dim, ...]
    dtype: torch.dtype  # as torch has it; the tensor may be wider
    tensor: Callable[[], Tensor]
    choices: tuple[Number, Number] | None = None
    reach: int = 0  # if not 0, it is at most so many times SHORT, and its tensor is int32

    @property
    def shape(self) -> list[int]:
        return [size_of(dim) for dim in self.dims]

    @property
    def is_constant(self) -> bool:
        """By their text, since 0.0 == -0.0 but nan != nan."""
        return self.choices is not None and repr(self.choices[0]) == repr(self.choices[1])


class Builder:
    def __init__(self, name: str) -> None:
        self.fusion = Fusion(name)
        self.values: list[Value] = []
        self.inputs: list[tuple[Value, View]] = []
        self.input_names: list[str] = []
        self.scalars: list[int] = []
        self.outputs: list[Value] = []
        self.pieces: dict[Dim, tuple[Sequence[Value], int]] = {}  # of each joined dimension
        self._given: dict[object, Tensor] = {}  # the fusion's inputs, by their place

    def add(self, value: Value) -> Value:
        self.values.append(replace(value, tensor=functools.cache(value.tensor)))
        return self.values[-1]

    def named(self, x: Value, name: str) -> Value:
        """The same value. Its tensor takes the name, unless it has one."""
        return replace(x, tensor=lambda: self._named(x.tensor(), name))

    def _named(self, tensor: Tensor, name: str) -> Tensor:
        is_settled = node_of(tensor).is_named or tensor.name == name
        return tensor if is_settled else tensor.named(graph_of(self.fusion).free_name(name))

    # ---- Sources ----

    def input(self, view: View, dtype: torch.dtype, name: str) -> Value:
        place = len(self.inputs)
        self.input_names.append(name)
        value = self.add(Value(tuple(map(dim_of, view.shape)), dtype, lambda: self._given[place]))
        self.inputs.append((value, view))
        return value

    def scalar(self, number: int, dtype: torch.dtype = torch.int64) -> Value:
        place = "scalar", len(self.scalars)
        self.scalars.append(int(number))
        return self.add(Value((), dtype, lambda: self._given[place], reach=_reach_of(number)))

    def constant(self, shape: Sequence[int], number: Number, dtype: torch.dtype) -> Value:
        return self.add(Value(tuple(map(dim_of, shape)), dtype, _no_tensor, (number, number)))

    def iota(self, dim: Dim) -> Value:
        def build() -> Tensor:
            graph, factors, total = graph_of(self.fusion), leaves(dim), None
            for place, factor in enumerate(factors):
                source, axis = self._holder_of(factor)
                dimension = node_of(source).visible()[axis]
                along = tensor_of(graph.add(Iota((), 0), [dimension], torch.int32, "i"))
                index = ops.broadcast(along, [other != place for other in range(len(factors))])
                total = index if total is None else total * ops.size(source, axis) + index
            assert total is not None
            return total

        if not dim:
            return self.constant([1], 0, torch.int32)
        return self.add(Value((dim,), torch.int32, build, reach=_reach_of(size_of(dim))))

    def _holder_of(self, factor: Factor) -> tuple[Tensor, int]:
        for value, _ in self.inputs:
            if factor in (factors := leaves(*value.dims)):
                return value.tensor(), factors.index(factor)
        raise Untranslatable("an index runs along a dimension that no input has")

    # ---- Views ----

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        known = [dim_of(size) if size != -1 else () for size in shape]
        whole = size_of(leaves(*x.dims))
        rest = whole // size_of(leaves(*known))
        rest = Varying(rest) if isinstance(whole, Varying) else rest
        dims = tuple(dim_of(rest) if n == -1 else dim for n, dim in zip(shape, known, strict=True))
        cut_alike(leaves(*x.dims), leaves(*dims))
        return self.add(replace(x, dims=dims))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        def build() -> Tensor:
            places = _places(x.dims)
            moved = [place for dim in order for place in places[dim]]
            return x.tensor() if moved == sorted(moved) else ops.permute(x.tensor(), moved)

        return self.add(replace(x, dims=tuple(x.dims[dim] for dim in order), tensor=build))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        padded = _padded(x.dims, len(shape))
        dims = tuple(
            dim if dim or size == -1 else dim_of(size)
            for dim, size in zip(padded, shape, strict=True)
        )
        return self.add(replace(x, dims=dims, tensor=lambda: _spread(x.tensor(), x.dims, dims)))

    # ---- Arithmetic ----

    def pointwise(self, function: Callable[..., Any], dtype: torch.dtype, *operands: Any) -> Value:
        dims = common_dims([x.dims for x in operands if isinstance(x, Value)])

        def build() -> Tensor:
            result = function(*(as_operand(x, dims) for x in operands))
            if not isinstance(result, Tensor):
                raise Untranslatable("a result does not depend on any tensor")
            if dtype in FLOAT_TYPES:  # these are rounded only at products and outputs
                is_wide_enough = result.dtype in (dtype, torch.float32)
                return result if is_wide_enough else ops.cast(result, torch.float32)
            return result if result.dtype is dtype else ops.cast(result, dtype)

        return self.add(Value(dims, dtype, build))

    def short_sum(self, function: Callable[..., Any], reach: int, *operands: Any) -> Value:
        """An int64 that is computed in 32 bits, so that the lowering can solve a mask for it."""
        narrow = [replace(x, dtype=torch.int32) if isinstance(x, Value) else x for x in operands]
        value = self.pointwise(function, torch.int32, *narrow)
        return self.add(replace(value, dtype=torch.int64, reach=reach))

    def choice(self, x: Value, choices: Any, dtype: torch.dtype, others: Sequence[Value]) -> Value:
        """Other numbers for the condition of x, in the shape that it and the others make."""
        dims = common_dims([x.dims, *(other.dims for other in others)])
        return self.add(Value(dims, dtype, lambda: _spread(x.tensor(), x.dims, dims), choices))

    def reduce(self, function: Callable[..., Tensor], x: Value, axes: Sequence[int]) -> Value:
        """The reduced dimensions stay, with size 1."""
        axes = [axis % len(x.dims) for axis in axes]

        def build() -> Tensor:
            places = [place for axis in axes for place in _places(x.dims)[axis]]
            tensor = unexpanded(as_operand(x, x.dims), places)
            return function(tensor, places) if places else tensor

        dims = tuple(() if axis in axes else dim for axis, dim in enumerate(x.dims))
        return self.add(Value(dims, x.dtype, build))

    def product(self, a: Value, b: Value, dtype: torch.dtype | None = None) -> Value:
        """[..., M, K] times [..., K, N]."""
        rank = len(b.dims)
        b = self.permute(b, [*range(rank - 2), rank - 1, rank - 2])
        left, right = (*a.dims[:-1], (), a.dims[-1]), (*b.dims[:-2], (), *b.dims[-2:])
        dims = common_dims([left, right])

        def build() -> Tensor:
            terms = [_spread(_rounded(x), own, dims) for x, own in ((a, left), (b, right))]
            if not (depth := _places(dims)[-1]):
                raise Untranslatable("it sums over one element")
            return ops.fused_multiply_sum(unexpanded(terms[0], depth), terms[1], depth)

        return self.add(Value(dims[:-1], dtype or a.dtype, build))

    def in_blocks(self, scale: Value, x: Value, blocks: Sequence[int]) -> Value:
        """A matrix with each element repeated over a block of another."""
        for factor in leaves(scale.dims[1]):
            factor.varies = False
        places = [self.iota(dim) for dim in x.dims]
        places[0] = self.reshape(places[0], [-1, 1])

        def build() -> Tensor:
            table = ops.view(as_operand(scale, scale.dims), [-1, int(scale.shape[1])])
            zero = 0 * as_operand(places[1 if x.dims[1] else 0], x.dims)
            indices = [as_operand(place, x.dims) for place in places]
            indices = [i // n if n > 1 else i for i, n in zip(indices, blocks, strict=True)]
            return ops.gather(table, [i if isinstance(i, Tensor) else zero for i in indices])

        return self.add(Value(x.dims, scale.dtype, build))

    def rounded(self, x: Value) -> Value:
        """With the value that it has in memory."""
        return self.pointwise(lambda tensor: ops.cast(tensor, x.dtype), x.dtype, x)

    # ---- The fusion ----

    def output(self, x: Value, order: Sequence[int]) -> View:
        """Store a value with its dimensions in this order. Gives how to view the result as x."""
        stored = self.permute(x, order)
        self.outputs.append(stored)
        strides = dict(zip(order, dense_strides(stored.shape), strict=True))
        return View(tuple(map(int, x.shape)), tuple(strides[dim] for dim in range(len(order))))

    def settle(self) -> tuple[Hashable, list[View]]:
        """Fix the factors. Gives all that the fusion depends on, and how to view each input."""
        strides = [_steps(value, view) for value, view in self.inputs]
        pairs = [pair for steps in strides for pair in itertools.pairwise(steps)]
        apart = {inner for (_, gap), (inner, step) in pairs if gap != step * inner.size}
        join_neighbours([leaves(*value.dims) for value in self.values], apart)
        views = [View(*_joined(steps)) for steps in strides]
        return self._key(), views

    def _key(self) -> Hashable:
        numbers: dict[Factor, int] = {}  # in order of appearance

        def numbered(dim: Dim) -> tuple[int, ...]:
            return tuple(numbers.setdefault(factor, len(numbers)) for factor in leaves(dim))

        values = tuple(
            (tuple(map(numbered, x.dims)), repr(x.choices), x.reach) for x in self.values
        )
        return values, tuple(None if factor.varies else factor.size for factor in numbers)

    def define(self) -> Fusion:
        for place, (value, _) in enumerate(self.inputs):
            shape = [None if factor.varies else factor.size for factor in leaves(*value.dims)]
            name = graph_of(self.fusion).free_name(self.input_names[place])
            self._given[place] = self.fusion.input(shape, value.dtype, name)
        for place in range(len(self.scalars)):
            self._given["scalar", place] = self._named(self.fusion.scalar(torch.int32), "size")
        for value in self.outputs:
            tensor = self._named(_rounded(value), "out")
            self.fusion.output(unexpanded(tensor, range(tensor.ndim)))
        return self.fusion


def _no_tensor() -> Tensor:
    raise Untranslatable("a constant stands where a tensor is needed")


def _reach_of(number: int) -> int:
    return 1 if abs(number) <= SHORT else 0


def _steps(value: Value, view: View) -> list[tuple[Factor, int]]:
    """Each factor of an input, with its stride."""
    return [
        (factor, stride * math.prod(inner.size for inner in factors[place + 1 :]))
        for factors, stride in zip(map(leaves, value.dims), view.strides, strict=True)
        for place, factor in enumerate(factors)
    ]


def _joined(steps: list[tuple[Factor, int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides, now that some factors are part of the one before them."""
    shape, strides = [], []
    for factor, stride in steps:
        if factor.parts is None:
            shape.append(factor.size)
            strides.append(stride)
        strides[-1] = stride
    return tuple(shape), tuple(strides)


def _padded(dims: tuple[Dim, ...], rank: int) -> tuple[Dim, ...]:
    return ((),) * (rank - len(dims)) + dims


def common_dims(shapes: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    rank, dims = max(map(len, shapes)), []
    for column in zip(*(_padded(shape, rank) for shape in shapes), strict=True):
        first, *others = [dim for dim in column if dim] or [()]
        for other in others:
            cut_alike(first, other)
        dims.append(first)
    return tuple(dims)


def _places(dims: Sequence[Dim]) -> list[list[int]]:
    """The dimensions of the fusion's tensor that make up each of torch's."""
    count = itertools.count()
    return [[next(count) for _ in leaves(dim)] for dim in dims]


def _spread(tensor: Tensor, own: tuple[Dim, ...], dims: tuple[Dim, ...]) -> Tensor:
    pairs = zip(_padded(own, len(dims)), dims, strict=True)
    flags = [not mine for mine, dim in pairs for _ in leaves(dim)]
    return ops.broadcast(tensor, flags) if any(flags) else tensor


def as_operand(x: Any, dims: tuple[Dim, ...]) -> Any:
    if not isinstance(x, Value):
        return x
    if x.choices and x.is_constant:
        return x.choices[0]
    tensor = _spread(x.tensor(), x.dims, dims)
    if x.choices and x.dtype is torch.bool:
        return tensor if x.choices[0] else ~tensor
    if x.choices:
        return ops.where(tensor, *x.choices)
    is_narrow = x.dtype is torch.int64 and tensor.dtype is torch.int32
    return ops.cast(tensor, torch.int64) if is_narrow else tensor


def _rounded(x: Value) -> Tensor:
    tensor = _no_tensor() if x.is_constant else as_operand(x, x.dims)
    return tensor if tensor.dtype is x.dtype else ops.cast(tensor, x.dtype)


def unexpanded(tensor: Tensor | Number, places: Sequence[int]) -> Tensor:
    if not isinstance(tensor, Tensor) or any(tensor.shape[place] == 1 for place in places):
        raise Untranslatable("an expanded dimension is summed or stored")
    return tensor
