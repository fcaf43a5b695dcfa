"""A fold: a row's maximum r, and sums of weights that are relative to it.

A pair (r, a) stands for a * 2 ** (rate * r). Two pairs merge into

    (r, a1 * 2 ** (rate * (r1 - r)) + a2 * 2 ** (rate * (r2 - r))),   r = max(r1, r2)

and (-inf, 0) merges into anything without changing it. rolling.py merges the steps of a loop that
way, and splitting.py the parts of a row. Both start from the rewrite here, which leaves each of the
user's sums as a sum of weights times the factors that separating.py found.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fuser.ir.algebra.exponents import Exponent
from fuser.ir.algebra.linearity import DIVISIONS, SCALINGS, is_positive
from fuser.ir.algebra.ranges import Range
from fuser.ir.algebra.rearranging import looked_through
from fuser.ir.algebra.separating import Link, Separation, separate
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import BROADCAST
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Alias, Extent, Pointwise, Reduce, function_of
from fuser.ir.graph.records import Node, Number, Use

Value = Node | float


def times(a: Value, b: Value) -> Value:
    if isinstance(a, Node) or isinstance(b, Node):
        return pointwise("mul", a, b)
    return a * b


def named(tensor: Node, label: str) -> Node:
    tensor.graph.rename(tensor, tensor.graph.free_name(label))
    return tensor


def weights_from(scores: Node, origin: Node, rate: Value, lift: float = 0) -> Node:
    """2 ** (rate * (scores - origin) + lift), as exactly as float32 allows."""
    weights = pointwise("exp2", times(pointwise("sub", scores, origin, dtype=torch.float32), rate))
    return pointwise("mul", weights, 2.0**lift) if lift else weights


def relative_weights(scores: Node, top: Node, rate: Value, lift: float = 0) -> Node:
    """The same from a maximum. Where that is infinite, they are 0 or inf and not NaN."""
    return weights_from(scores, zero_if_infinite(top, top), rate, lift)


def rate_of(exponent: Exponent, scale: Value) -> Value:
    """Of the weights' exponent of 2, for each unit of a raw score."""
    rate = times(scale, exponent.rate)
    for function, use in exponent.scales:
        rate = pointwise(function, rate, use.tensor, dtype=torch.float32)
    return rate


def zero_if_infinite(value: Node, top: Node) -> Node:
    return pointwise("where", pointwise("eq", pointwise("abs", top), math.inf), 0.0, value)


@dataclass(frozen=True)
class _Term:
    """A tensor of the user's as `core` and the operations that will follow its sum."""

    core: Node
    factors: tuple[Pointwise, ...]  # in each, the operand 1.0 stands for the factor so far
    is_masked: bool = False


class Fold:
    """A subclass says how the maximum and the weights are computed."""

    suffix = ""  # of the new sums' names

    # Set by `build`. Row values have the scores' dimensions, with extent 1 along the row.
    greatest: Node  # of the raw scores
    weights: Node

    def __init__(self, top: Node, separation: Separation, limits: Range) -> None:
        self.graph, self.top, self.separation, self.limits = top.graph, top, separation, limits
        self.dim, self.lift = separation.dim, limits.lift
        self.row = [
            BROADCAST if d == self.dim else x for d, x in enumerate(separation.scores.visible())
        ]

    def build(self) -> None:
        raise NotImplementedError

    def behind(self) -> Node | None:
        """By how much the score that the weights are relative to differs from the greatest."""
        return None

    def sum_operands(self, link: Link) -> tuple[Use, ...]:
        """What each sum gets besides its terms."""
        return ()

    def length(self) -> Node:
        extent = self.separation.scores.visible()[self.dim].extent
        return self.graph.add(Extent((), extent), [], torch.int32, "length")

    def rewrite(self) -> list[Node]:
        """Gives the sums of weights."""
        graph, separation = self.graph, self.separation
        before, old = list(graph.live.order), set(graph.by_name.values())
        self.raw, self.scale = without_scale(separation.scores)
        self.rate = rate_of(separation.exponent, self.scale)
        self.build()
        self._redefine_maxima(before)
        terms: dict[Node, _Term] = {}
        for tensor in before:
            if exponent := separation.exponents.get(tensor):
                correction = Pointwise((1.0, self._correction(exponent).as_operand()), "mul")
                terms[tensor] = _Term(self.weights, (correction,))
            elif link := separation.links.get(tensor):
                terms[tensor] = self._term(tensor, link, terms[link.through.tensor])
        sums = separation.sums
        for tensor in sums:
            self._finish(tensor, terms[tensor])
        graph.drop_unused([*before, *(set(graph.by_name.values()) - old)])
        return [terms[tensor].core for tensor in sums]

    def _redefine_maxima(self, tensors: list[Node]) -> None:
        """The user's maximum, and any of the raw scores, follow from the fold's."""
        top = self.top
        self.maximum = named(pointwise("rounded_mul", self.greatest, self.scale), "row_max")
        dims = tuple(None if d == self.dim else d - (d > self.dim) for d in range(len(self.row)))
        alike = [t for t in tensors if function_of(t) == "max" and t.space == top.space]
        others = [t for t in alike if t is not top and t.producers == [self.raw]]
        for tensor in [t for t in others if not self._is_of_another_fold(t)]:
            become(tensor, Alias((Use(self.greatest, dims),), "squeeze"))
        become(top, Alias((Use(self.maximum, dims),), "squeeze"))

    def _is_of_another_fold(self, top: Node) -> bool:
        found = separate(top)
        return found is not None and not found.exponents.keys() <= self.separation.exponents.keys()

    def _correction(self, exponent: Exponent) -> Node:
        """The user's exponential over the weight. It is exactly 1 where it should be."""
        if (behind := self.behind()) is None:
            power = exponent.at(self.maximum)
        else:
            lag = times(behind, self.scale)
            lag = lag if exponent.slope == 1 else times(lag, exponent.slope)
            for function, use in exponent.scales:
                lag = pointwise(function, lag, use.tensor)
            power = pointwise("add", lag, exponent.at(self.maximum))
        is_empty = pointwise("eq", self.greatest, -math.inf)
        return named(pointwise("where", is_empty, 0.0, exponent.raised(power)), "correction")

    def _term(self, tensor: Node, link: Link, source: _Term) -> _Term:
        operation, through = tensor.operation, link.through

        def seen_from_here(x: Use | Number) -> Use | Number:
            if not isinstance(x, Use):
                return x
            return Use(x.tensor, tuple(None if d is None else through.dims[d] for d in x.dims))

        factors = tuple(
            replace(factor, operands=tuple(map(seen_from_here, factor.operands)))
            for factor in source.factors
        )
        is_masked = source.is_masked or function_of(tensor) == "where"
        core = Use(source.core, through.dims)
        if link.moves_factor:
            factors = (*factors, _as_factor(tensor, through))
            if through.tensor.shape == tensor.shape and through.tensor.dtype == tensor.dtype:
                return _Term(source.core, factors, is_masked)
            operation = Pointwise((core, 1.0), "mul")
        else:
            operands = tuple(core if x is through else x for x in operation.operands)
            extra = self.sum_operands(link) if isinstance(operation, Reduce) else ()
            operation = replace(operation, operands=(*operands, *extra))
        label = f"{tensor.name}_{self.suffix}"
        return _Term(
            self.graph.add(operation, tensor.space.dimensions, tensor.dtype, label),
            factors,
            is_masked,
        )

    def _finish(self, tensor: Node, term: _Term) -> None:
        """Redefine a sum as that of the weights, times the factors that were moved out."""
        summed = self.separation.links[tensor].dims[self.dim]
        dimensions = [BROADCAST] * tensor.ndim

        def after_the_sum(use: Use) -> Use:
            dims = tuple(None if d is None or d == summed else d - (d > summed) for d in use.dims)
            for place, dimension in zip(dims, use.tensor.visible(), strict=True):
                if place is not None and dimension != BROADCAST:
                    dimensions[place] = dimension
            return Use(use.tensor, dims)

        unlift, is_apart = 2.0**-self.lift, tensor in self.limits.immoderate
        product: Use | Number = 1.0 if is_apart else unlift
        for factor in self._zero_without_terms(term.factors):
            operands = [after_the_sum(x) if isinstance(x, Use) else x for x in factor.operands]
            operands[_place_of_product(factor)] = product
            operation = Pointwise(tuple(operands), factor.function)
            product = self.graph.add(operation, dimensions, torch.float32, "factor").as_operand()
        # A mask gives 0 whatever the factors are, and those of a row that sees nothing may be NaN.
        function = "mul_unless_zero" if term.is_masked else "mul"
        operation = Pointwise((term.core.as_operand(), product), function)
        if is_apart:
            lifted = self.graph.add(operation, tensor.visible(), torch.float32, "lifted")
            operation = Pointwise((lifted.as_operand(), unlift), "mul")
        become(tensor, operation)

    def _zero_without_terms(self, factors: tuple[Pointwise, ...]) -> tuple[Pointwise, ...]:
        """A sum of no terms is 0, although its factors may then be 0 / 0."""
        has_terms = self.separation.scores.visible()[self.dim].extent.value
        if has_terms or all(_may_be_zero(use) for factor in factors for use in factor.uses):
            return factors
        is_filled = pointwise("gt", self.length(), 0)
        return (*factors, Pointwise((is_filled.as_operand(), 1.0, 0.0), "where"))


def _may_be_zero(factor: Use) -> bool:
    """Whether it chooses 0 for some rows, as a softmax's does for those whose sum is 0."""
    tensor = looked_through(factor).tensor
    return function_of(tensor) == "where" and 0 in tensor.operation.operands


def _as_factor(tensor: Node, through: Use) -> Pointwise:
    """The tensor's operation, on the factor so far in the place of the term."""
    function, operands = function_of(tensor), tensor.operation.operands
    if function == "where":
        return Pointwise(tuple(1.0 if x is through else x for x in operands), function)
    (other,) = (x for x in operands if x is not through)
    return Pointwise((1.0, other), "div" if function in DIVISIONS else "mul")


def _place_of_product(factor: Pointwise) -> int:
    return factor.operands.index(1.0)


def without_scale(scores: Node) -> tuple[Node, Value]:
    """Scores as raw * scale, with a positive scalar scale that can join the exponent's rate."""
    operands, function = scores.operation.operands, function_of(scores)
    if not scores.dtype.is_floating_point:
        return scores, 1.0
    if function == "where" and -math.inf in operands[1:]:
        place = 1 if operands[2] == -math.inf else 2
        if isinstance(inner := operands[place], Use):
            unscaled, scale = without_scale(inner.tensor)
            if unscaled is not inner.tensor:
                arguments = [x.tensor if isinstance(x, Use) else x for x in operands]
                arguments[place] = unscaled
                return pointwise("where", *arguments), scale
    orders = [operands] if function in DIVISIONS else [operands, operands[::-1]]
    for raw, factor in orders if function in SCALINGS else ():
        is_scalar = not isinstance(factor, Use) or not factor.tensor.ndim
        if (
            isinstance(raw, Use)
            and raw.tensor.shape == scores.shape
            and is_scalar
            and is_positive(factor)
        ):
            value = factor.tensor if isinstance(factor, Use) else float(factor)
            if function in DIVISIONS:
                value = pointwise("reciprocal", value) if isinstance(value, Node) else 1 / value
            return raw.tensor, value
    return scores, 1.0
