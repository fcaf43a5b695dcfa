"""Rolling reductions: a maximum and the sums of exponentials that depend on it, in one pass.

With e = exp(s - r), where the row value r depends on m = max(s), a sum over e must wait for the
whole row. But exp(s - r) = exp(s - ref) * exp(ref - r) for any ref, and a row's factor moves out
of a sum. So each step of the loop over the row does

    ref' = max(ref, max of this tile of s)
    sum  = sum * exp(ref - ref') + the terms of this tile, with exp(s - ref') for e

and after the loop the sum is multiplied by exp(ref - r) and by whatever other row values scaled
its terms, such as softmax's 1 / l. The sums may be products, and casts are taken as identities.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from fuser.errors import ScheduleError
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import Dim, Dimension, Kind, Space, split
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import (
    Alias,
    Carried,
    Extent,
    Final,
    Iota,
    Pointwise,
    Reduce,
    function_of,
)
from fuser.ir.graph.records import Node, Number, Operation, Use
from fuser.ir.graph.relations import frozen_count
from fuser.ir.index.expr import ONE

# Beyond this exponent, s * c - ref * c in one fused multiply-add is too far from (s - ref) * c.
_EXACT_SUBTRACTION_ABOVE = 2.0**12
_ROW = Dimension(ONE, Kind.Broadcast)


@dataclass(frozen=True)
class _Scaled:
    """A tensor of the old graph as `core` times (or over) row values that are known only later.

    `dims` says where each dimension of the scores lies in it.
    """

    core: Node
    dims: tuple[int, ...]
    factors: tuple[tuple[str, Use], ...] = ()


def is_positive(x: Use | Number) -> bool:
    def holds(operand: Use | Number) -> bool:
        return of_tensor(operand.tensor) if isinstance(operand, Use) else 0 < operand < math.inf

    @cache
    def of_tensor(tensor: Node) -> bool:
        every = {"maximum": any, "mul": all}.get(function_of(tensor))
        return every is not None and every(map(holds, tensor.operation.operands))

    return holds(x)


def _without_scale(scores: Node) -> tuple[Node, Node | float]:
    """Scores as raw * scale with a positive scalar scale, which then joins the exponent's."""
    operands, function = scores.operation.operands, function_of(scores)
    if len(scores.consumers) > 2 or scores.is_output or not scores.dtype.is_floating_point:
        return scores, 1.0
    if function in ("mul", "div"):
        for raw, scale in (operands, operands[::-1])[: 2 if function == "mul" else 1]:
            if not (isinstance(raw, Use) and raw.tensor.shape == scores.shape):
                continue
            if not isinstance(scale, Use) and is_positive(scale):
                return raw.tensor, float(scale if function == "mul" else 1 / scale)
            if function == "mul" and is_positive(scale) and not scale.tensor.ndim:  # type: ignore[union-attr]
                return raw.tensor, scale.tensor  # type: ignore[union-attr]
    if function == "where" and -math.inf in operands[1:]:
        place = 1 if operands[2] == -math.inf else 2
        if isinstance(inner := operands[place], Use):
            unscaled, factor = _without_scale(inner.tensor)
            if unscaled is not inner.tensor:
                arguments = [x.tensor if isinstance(x, Use) else x for x in operands]
                arguments[place] = unscaled
                return pointwise("where", *arguments), factor
    return scores, 1.0


def _times(a: Any, b: Any) -> Any:
    return pointwise("mul", a, b) if isinstance(a, Node) else a * b


class _Roller:
    def __init__(self, top: Node, tile: int, slack: float) -> None:
        self.graph, self.top, self.tile, self.slack = top.graph, top, tile, slack
        self.scores = top.producers[0]
        (self.dim,) = set(range(self.scores.ndim)) - set(top.visible_dims())
        self.order = list(self.graph.live.order)
        self.late = self.graph.live.descendants(top) | {top}  # what needs the whole row
        self.row = [_ROW if d == self.dim else x for d, x in enumerate(self.scores.visible())]
        self.step = split(Dim(self.dim), tile)[0]
        self.identity = tuple(range(self.scores.ndim))

    def add(self, operation: Operation, dimensions: list[Dimension], label: str) -> Node:
        return self.graph.add(operation, dimensions, torch.float32, label)

    def per_step(self, label: str, function: str, *operands: Node | Number) -> Node:
        uses = tuple(x if isinstance(x, int | float) else x.as_operand() for x in operands)
        tensor = self.add(Pointwise(uses, function), self.row, label)
        tensor.dtype = torch.bool if function in ("gt", "eq") else torch.float32
        tensor.step = self.step
        return tensor

    def carried(self, label: str) -> Node:
        tensor = self.add(Carried((), -math.inf), self.row, label)
        tensor.step = self.step
        return tensor

    def final(self, carried: Node, following: Node) -> Node:
        carried.successor = following
        return self.add(Final((carried.as_operand(),), "final"), self.row, "final")

    def shift_of(self, tensor: Node) -> Node | None:
        """r, if the tensor is exp(s - r) for a row value r that depends on the maximum."""
        if function_of(tensor) == "exp" and function_of(inner := tensor.producers[0]) == "sub":
            left, right = inner.operation.operands
            if isinstance(left, Use) and left.tensor is self.scores and isinstance(right, Use):
                is_row = inner.shape == self.scores.shape and self.is_row(right, self.dim)
                return right.tensor if is_row and right.tensor in self.late else None
        return None

    def is_maximum_of(self, tensor: Node, raw: Node) -> bool:
        """Whether it is another maximum along the row, which the loop finds anyway."""
        is_other = function_of(tensor) == "max" and tensor is not self.top
        return is_other and tensor.producers == [raw] and tensor.space == self.top.space

    def is_row(self, use: Use, dim: int) -> bool:
        return dim not in use.dims or use.tensor.visible()[use.dims.index(dim)] == _ROW

    def build_loop(self) -> None:
        """The tensors of one step: the weights, and the factor for what was summed before."""
        raw, self.scale = _without_scale(self.scores)
        self.raw_tops = [tensor for tensor in self.order if self.is_maximum_of(tensor, raw)]
        rate = _times(self.scale, math.log2(math.e))
        along = [_ROW] * raw.ndim
        along[self.dim] = raw.visible()[self.dim]
        column = self.graph.add(Iota((), self.dim), along, torch.int32, "column")
        length = self.graph.add(Extent((), along[self.dim].extent), [], torch.int32, "length")
        masked = pointwise(
            "where", pointwise("lt", column, length), raw, -math.inf, dtype=torch.float32
        )
        self.masked = masked = self.rename(masked, "masked")

        tile_top = self.add(
            Reduce((masked.as_operand(),), "max"), list(self.top.space.dimensions), "tile_max"
        )
        tile_top.space = Space(tile_top.space.dimensions, frozenset([self.step]))
        seen = self.add(Alias((tile_top.as_operand(),), "broadcast"), self.row, "tile_max_b")
        tile_top.step = seen.step = self.step

        before = self.carried("old_max")
        reference = self.per_step("new_max", "maximum", before, seen)
        self.greatest = self.reference = self.final(before, reference)
        if self.slack:
            before = self.carried("old_reference")
            limit = self.per_step(
                "threshold",
                "add",
                before,
                pointwise("div", self.slack, rate) if isinstance(rate, Node) else self.slack / rate,
            )
            moved = self.per_step("has_moved", "gt", seen, limit)
            reference = self.per_step("reference", "where", moved, seen, before)
            self.reference = self.final(before, reference)
        empty = self.per_step("is_empty", "eq", reference, -math.inf)
        finite = self.per_step("origin", "where", empty, 0.0, reference)
        drop = self.per_step(
            "log_shrink", "mul", self.per_step("fall", "sub", before, finite), rate
        )
        shrink = self.per_step("shrink", "exp2", drop)
        self.rescale = self.per_step("rescale", "where", empty, 1.0, shrink)

        offset = self.per_step("scaled_origin", "mul", finite, rate)
        size = self.per_step("magnitude", "abs", offset)
        huge = self.per_step("is_huge", "gt", size, _EXACT_SUBTRACTION_ABOVE)
        centred = self.rename(
            pointwise("rarely", huge, pointwise("sub", masked, finite), masked), "centred"
        )
        bias = self.per_step("offset", "where", huge, 0.0, offset)
        self.weights = self.rename(
            pointwise("exp2", pointwise("sub", _times(centred, rate), bias)), "weights"
        )

    def rename(self, tensor: Node, label: str) -> Node:
        self.graph.rename(tensor, self.graph.free_name(label))
        return tensor

    def redefine_maximum(self) -> Node:
        self.maximum = self.rename(pointwise("rounded_mul", self.greatest, self.scale), "row_max")
        dims = tuple(None if d == self.dim else d - (d > self.dim) for d in self.identity)
        become(self.top, Alias((Use(self.maximum, dims),), "squeeze"))
        for tensor in self.raw_tops:
            become(tensor, Alias((Use(self.greatest, dims),), "squeeze"))
        return self.maximum

    def correction(self, shift: Node) -> Use:
        """exp(ref - r), computed so that it is exactly 1 when ref is the maximum and so is r."""
        lag = _times(pointwise("sub", self.reference, self.greatest), self.scale)
        behind = pointwise("add", lag, pointwise("sub", self.maximum, shift))
        empty = pointwise("eq", self.greatest, -math.inf)
        return self.rename(
            pointwise("where", empty, 0.0, pointwise("exp", behind)), "correction"
        ).as_operand()

    def follow(self, tensor: Node, scaled: dict[Node, _Scaled]) -> _Scaled | None:
        """The tensor in terms of the rolled weights, if it is linear in one scaled operand."""
        operation, function = tensor.operation, function_of(tensor)
        sources = [use for use in operation.uses if use.tensor in scaled]
        if len(sources) != 1 or None in sources[0].dims:
            return None
        use, source = sources[0], scaled[sources[0].tensor]
        place = operation.operands.index(use)
        others = [x for x in operation.operands if x is not use]
        linear = (
            type(operation) is Alias
            or function in ("mul", "neg", "sum", "product")
            or (function == "cast" and tensor.dtype.is_floating_point)
            or (function == "div" and place == 0)
            or (function == "where" and place > 0 and others[1] == 0)
        )
        if not linear:
            return None

        def moved(dims: tuple[int | None, ...]) -> tuple[int, ...]:
            return tuple(use.dims[dim] for dim in dims)  # type: ignore[index, misc]

        dims = moved(source.dims)
        factors = tuple((f, Use(row.tensor, moved(row.dims))) for f, row in source.factors)
        core = Use(source.core, use.dims)
        operands = tuple(core if x is use else x for x in operation.operands)
        if late := [x for x in others if isinstance(x, Use) and x.tensor in self.late]:
            if function not in ("mul", "div") or not self.is_row(late[0], dims[self.dim]):
                return None
            factors = (*factors, (function, late[0]))
            if use.tensor.shape == tensor.shape and use.tensor.dtype == tensor.dtype:
                return _Scaled(source.core, dims, factors)
            operation = Pointwise((), "mul")
            operands = (core, 1.0)
        dimensions, label = tensor.space.dimensions, f"{tensor.name}_rolled"
        if isinstance(operation, Reduce):
            reduced = set(range(len(dimensions))) - set(tensor.visible_dims())
            if reduced != {dims[self.dim]}:
                return None
            operands = (*operands, Use(self.rescale, dims))
        rolled = replace(operation, operands=operands)
        return _Scaled(self.graph.add(rolled, dimensions, tensor.dtype, label), dims, factors)

    def finish(self, tensor: Node, rolled: _Scaled) -> None:
        """Redefine a sum as its rolling form times the row values that were moved out."""
        dim = rolled.dims[self.dim]
        dimensions = [_ROW] * tensor.ndim
        factor: Use | Number = 1.0
        for function, row in rolled.factors:
            dims = tuple(None if d is None or d == dim else d - (d > dim) for d in row.dims)
            for place, dimension in zip(dims, row.tensor.visible(), strict=True):
                if place is not None and dimension != _ROW:
                    dimensions[place] = dimension
            operation = Pointwise((factor, Use(row.tensor, dims)), function)
            factor = self.graph.add(operation, dimensions, torch.float32, "factor").as_operand()
        become(tensor, Pointwise((rolled.core.as_operand(), factor), "mul"))


def roll(top: Node, tile: int, slack: float) -> list[Node]:
    operation, graph = top.operation, top.graph
    is_maximum = isinstance(operation, Reduce) and operation.function == "max"
    if not is_maximum or top.step or top.absent or len(top.space.dimensions) != top.ndim + 1:
        raise ScheduleError(f"Cannot roll {top.name}: roll takes a max over one dimension.")
    if not isinstance(slack, int | float) or not 0 <= slack <= 8:
        raise ScheduleError(f"The slack is from 0 to 8, or float16 would overflow; not {slack!r}.")
    if not graph.outputs or any(frozen_count(tensor) for tensor in graph.live.order):
        raise ScheduleError(f"Roll {top.name} after marking the outputs, and before inlining.")
    roller = _Roller(top, tile, slack)
    shifts = {tensor: shift for tensor in roller.order if (shift := roller.shift_of(tensor))}
    if not shifts:
        raise ScheduleError(
            f"Cannot roll {top.name}: nothing computes exp({roller.scores.name} - {top.name})."
        )
    old = set(graph.by_name.values())
    roller.build_loop()
    roller.redefine_maximum()
    scaled: dict[Node, _Scaled] = {}
    sums: dict[Node, _Scaled] = {}
    for tensor in roller.order:
        if tensor in shifts:
            factors = (("mul", roller.correction(shifts[tensor])),)
            scaled[tensor] = _Scaled(roller.weights, roller.identity, factors)
        elif found := roller.follow(tensor, scaled):
            (sums if isinstance(tensor.operation, Reduce) else scaled)[tensor] = found
    for tensor, rolled in sums.items():
        roller.finish(tensor, rolled)
    if not sums or any(tensor in graph.live for tensor in shifts):
        raise ScheduleError(
            f"Cannot roll {top.name}: the exponentials {', '.join(t.name for t in shifts)} are "
            "needed for more than sums along the row, so the row's maximum must come first."
        )
    graph.drop_unused([*roller.order, *(set(graph.by_name.values()) - old)])
    return [rolled.core for rolled in sums.values()]
