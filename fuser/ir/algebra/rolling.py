"""Rolling a fold: its maximum and its sums in one pass over the row.

Each step of the loop merges one tile into what it carries:

    ref' = max(ref, max of this tile of s)
    sum  = sum * exp(ref - ref') + the terms of this tile, with weights exp(s - ref')

With a slack, ref moves only when the weights would pass 2 ** slack, so most steps rescale nothing.
"""

from __future__ import annotations

import math

import torch

from fuser.errors import ScheduleError
from fuser.ir.algebra.folds import Fold, named, weights_from, zero_if_infinite
from fuser.ir.algebra.ranges import MOST_SLACK, Range, range_of, renormalises
from fuser.ir.algebra.rounding import round_before_shifts
from fuser.ir.algebra.separating import Link, Separation, reduced_dim, separate
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import BROADCAST, Dim, Space, split
from fuser.ir.graph.operations import Alias, Carried, Final, Iota, Pointwise, Reduce
from fuser.ir.graph.records import Node, Number, Operation, Use
from fuser.ir.graph.relations import frozen_count

# Beyond this exponent, s * c - ref * c in one fused multiply-add is too far from (s - ref) * c.
_EXACT_SUBTRACTION_ABOVE = 2.0**12


def roll(top: Node, tile: int, slack: float) -> list[Node]:
    graph = top.graph
    if reduced_dim(top) is None:
        raise ScheduleError(f"Cannot roll {top.name}: roll takes a max over one dimension.")
    if not isinstance(slack, int | float) or not 0 <= slack <= MOST_SLACK:
        raise ScheduleError(
            f"The slack is from 0 to {MOST_SLACK}, or float16 would overflow; not {slack!r}."
        )
    if top not in graph.live or not graph.outputs or any(map(frozen_count, graph.live.order)):
        raise ScheduleError(f"Roll {top.name} after marking the outputs, and before inlining.")
    if can_roll(top):
        round_before_shifts(graph)
    if (separation := separate(top)) is None:
        raise ScheduleError(
            f"Cannot roll {top.name}: nothing computes exp({top.producers[0].name} - {top.name})."
        )
    exponentials = ", ".join(tensor.name for tensor in separation.exponents)
    if not separation.is_complete:
        raise ScheduleError(
            f"Cannot roll {top.name}: the exponentials {exponentials} are needed for more than "
            "sums along the row, so the row's maximum must come first."
        )
    if renormalises(separation):
        raise ScheduleError(
            f"Cannot roll {top.name}: {exponentials} is masked or scaled before the sum that "
            "normalises it, so all that is left could underflow. Mask the scores with -inf."
        )
    if (limits := range_of(separation)) is None:
        raise ScheduleError(
            f"Cannot roll {top.name}: {exponentials} times numbers of unknown size is rounded to "
            "float16 or FP8, which could overflow before the row's factors are known. Use bfloat16."
        )
    return _Rolling(top, separation, limits, tile, min(slack, limits.most_slack)).rewrite()


def can_roll(top: Node) -> bool:
    separation = separate(top)
    return separation is not None and separation.is_complete and range_of(separation) is not None


class _Rolling(Fold):
    suffix = "rolled"

    def __init__(
        self, top: Node, separation: Separation, limits: Range, tile: int, slack: float
    ) -> None:
        super().__init__(top, separation, limits)
        self.slack, self.step = slack, split(Dim(self.dim), tile)[0]

    def build(self) -> None:
        """The tensors of one step: the weights, and the factor for what was summed before."""
        masked = self._masked_past_the_end()
        before, reference = self._references(self._tile_maximum(masked))
        # With a score of inf, a plain sum of weights is inf, but a softmax is NaN in any case.
        if self.limits.is_rounded:
            is_infinite = self._per_step("is_empty", "eq", reference, -math.inf)
        else:
            size = self._per_step("size", "abs", reference)
            is_infinite = self._per_step("is_infinite", "eq", size, math.inf)
        origin = self._per_step("origin", "where", is_infinite, 0.0, reference)
        fall = self._per_step("fall", "sub", before, origin)
        shrink = self._per_step(
            "shrink", "exp2", self._per_step("log_shrink", "mul", fall, self.rate)
        )
        self.rescale = self._per_step("rescale", "where", is_infinite, 1.0, shrink)
        self.weights = self._weights(masked, origin)

    def behind(self) -> Node:
        lag = pointwise("sub", self.reference, self.greatest)
        return lag if self.limits.is_rounded else zero_if_infinite(lag, self.greatest)

    def sum_operands(self, link: Link) -> tuple[Use, ...]:
        return (Use(self.rescale, link.dims),)

    def _masked_past_the_end(self) -> Node:
        along = [BROADCAST] * self.raw.ndim
        along[self.dim] = self.raw.visible()[self.dim]
        column = self.graph.add(Iota((), self.dim), along, torch.int32, "column")
        is_inside = pointwise("lt", column, self.length())
        return named(
            pointwise("where", is_inside, self.raw, -math.inf, dtype=torch.float32), "masked"
        )

    def _tile_maximum(self, masked: Node) -> Node:
        dimensions = self.top.space.dimensions
        top = self.graph.add(
            Reduce((masked.as_operand(),), "max"), dimensions, torch.float32, "tile_max"
        )
        top.space, top.step = Space(top.space.dimensions, frozenset([self.step])), self.step
        return self._in_loop(Alias((top.as_operand(),), "broadcast"), "tile_max_b")

    def _references(self, seen: Node) -> tuple[Node, Node]:
        """What the weights were relative to in the step before, and are in this one."""
        before = self._in_loop(Carried((), -math.inf), "old_max")
        reference = self._per_step("new_max", "maximum", before, seen)
        self.greatest = self.reference = self._final(before, reference)
        if self.slack:
            before, rate = self._in_loop(Carried((), -math.inf), "old_reference"), self.rate
            room = (
                pointwise("div", self.slack, rate) if isinstance(rate, Node) else self.slack / rate
            )
            threshold = self._per_step("threshold", "add", before, room)
            has_moved = self._per_step("has_moved", "gt", seen, threshold)
            reference = self._per_step("reference", "where", has_moved, seen, before)
            self.reference = self._final(before, reference)
        return before, reference

    def _weights(self, masked: Node, origin: Node) -> Node:
        """One multiply-add for each score, where a rounding to 16 bits hides its error."""
        if not self.limits.is_rounded:
            return named(weights_from(masked, origin, self.rate, self.lift), "weights")
        lowered = float(-self.lift)
        if self.lift:
            offset = self._per_step("scaled_origin", "multiply_add", origin, self.rate, lowered)
        else:
            offset = self._per_step("scaled_origin", "mul", origin, self.rate)
        magnitude = self._per_step("magnitude", "abs", offset)
        is_huge = self._per_step("is_huge", "gt", magnitude, _EXACT_SUBTRACTION_ABOVE)
        centred = named(
            pointwise("rarely", is_huge, pointwise("sub", masked, origin), masked), "centred"
        )
        offset = self._per_step("offset", "where", is_huge, lowered, offset)
        exponent = pointwise("sub", pointwise("mul", centred, self.rate), offset)
        return named(pointwise("exp2", exponent), "weights")

    def _in_loop(self, operation: Operation, label: str) -> Node:
        tensor = self.graph.add(operation, self.row, torch.float32, label)
        tensor.step = self.step
        return tensor

    def _per_step(self, label: str, function: str, *operands: Node | Number) -> Node:
        uses = tuple(
            x.as_operand(len(self.row) - x.ndim) if isinstance(x, Node) else x for x in operands
        )
        tensor = self._in_loop(Pointwise(uses, function), label)
        tensor.dtype = torch.bool if function in ("gt", "eq") else torch.float32
        return tensor

    def _final(self, carried: Node, successor: Node) -> Node:
        carried.successor = successor
        return self.graph.add(
            Final((carried.as_operand(),), "final"), self.row, torch.float32, "final"
        )
