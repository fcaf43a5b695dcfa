"""Giving an exponential a maximum of its own, where the user's cannot serve a fold.

    exp(min(d) - d),   exp(s) / sum(exp(s)),   exp((s - max(s)) / temperature)

have no maximum of what they rise with. Each b ** f(s) becomes 2 ** (rate * (t - r)) * b ** f(r'),
where t is s with the slope's sign (or -inf, if a mask follows), r is its maximum,
and r' is the score that gave it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from fuser.ir.algebra.exponents import Exponent, exponents_of, log2_of_base
from fuser.ir.algebra.folds import Value, relative_weights
from fuser.ir.algebra.ranges import renormalises
from fuser.ir.algebra.rounding import round_before_shifts
from fuser.ir.algebra.separating import late_tensors, separate, separation_of
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of
from fuser.ir.graph.sameness import is_real

_LEAST_RATE = 1e-30  # a rate of 0 would turn the -inf of a hidden score into NaN


def anchored(graph: Graph) -> Graph:
    """The same graph, or a copy in which every sum that could be a fold has a maximum for it."""
    names = [(exponent.exponential.name, exponent.dim) for exponent in _adrift(graph)]
    if not names:
        return graph
    round_before_shifts(graph := graph.copy())
    for name, dim in names:
        if exponent := _separable(graph.by_name[name], dim):
            _anchor(exponent)
    return graph


def _adrift(graph: Graph) -> Iterator[Exponent]:
    live = graph.live
    exponentials = [t for t in live.order if log2_of_base(t) and t in live.before_reductions]
    tops = [tensor for tensor in live.order if function_of(tensor) == "max"] if exponentials else []
    separations = [x for x in map(separate, tops) if x and not renormalises(x)]
    served = {tensor for separation in separations for tensor in separation.exponents}
    for tensor in exponentials:
        dims = [] if tensor in served else [d for d in range(tensor.ndim) if is_real(tensor, d)]
        yield from next(([x] for dim in reversed(dims) if (x := _separable(tensor, dim))), [])


def _separable(exponential: Node, dim: int) -> Exponent | None:
    """The exponent in terms of early scores, if only sums need it and they wait for the row."""
    late = late_tensors(exponential, dim)
    exponent = next((x for x in exponents_of(exponential, dim) if x.scores not in late), None)
    if exponent is None or any(use.tensor in late for _, use in exponent.scales):
        return None
    separation = separation_of({exponential: exponent}, late)
    terms = [exponential, *(t for t in separation.links if t not in separation.sums)]
    can_fold = separation.is_complete and not renormalises(separation, _mask_of(exponential, dim))
    return exponent if can_fold and not late.isdisjoint(terms) else None


def _mask_of(exponential: Node, dim: int) -> Node | None:
    """Its only reader, if that sets some of it to 0. Those scores must not give the maximum."""
    reader, *others = exponential.consumers
    if others or function_of(reader) != "where" or 0 not in reader.operation.operands:
        return None
    uses = reader.operation.uses
    is_lined_up = all(x.dims == x.tensor.as_operand(reader.ndim - x.tensor.ndim).dims for x in uses)
    is_early = uses[0].tensor not in late_tensors(exponential, dim)
    return reader if is_lined_up and is_early and reader.shape == exponential.shape else None


def _anchor(exponent: Exponent) -> None:
    exponential, dim = exponent.exponential, exponent.dim
    slope: Value = exponent.rate
    for function, use in exponent.scales:
        slope = pointwise(function, slope, use.tensor, dtype=torch.float32)
    if isinstance(slope, Node):
        sign: Value = pointwise("where", pointwise("lt", slope, 0.0), -1.0, 1.0)
        rate: Value = pointwise("maximum", pointwise("abs", slope), _LEAST_RATE)
    else:
        sign, rate = math.copysign(1.0, slope), max(abs(slope), _LEAST_RATE)
    rising = exponent.scores if sign == 1 else pointwise("mul", exponent.scores, sign)
    if mask := _mask_of(exponential, dim):
        test, *choices = mask.operation.uses[0].tensor, *mask.operation.operands[1:]
        rising = pointwise("where", test, *(-math.inf if x == 0 else rising for x in choices))
    top = reduction("max", [rising], [dim], rising.dtype)
    top = broadcast_of(top, [d == dim for d in range(rising.ndim)])
    weights = relative_weights(rising, top, rate)
    is_empty = pointwise("eq", top, -math.inf)
    at_top = exponent.raised(exponent.at(top if sign == 1 else pointwise("mul", top, sign)))
    factor = pointwise("where", is_empty, 0.0, at_top)
    become(mask or exponential, Pointwise((weights.as_operand(), factor.as_operand()), "mul"))
