"""Separating the sums that wait for a row's maximum into an early part and a late factor.

    sum_j cast(exp(s[j] - m) / l) * v[j]   =   (exp(r - m) / l)  *  sum_j cast(exp(s[j] - r)) * v[j]

*Late* values need the whole row, as m and l do. For any r of the row, the *weights* exp(s - r) do
not. This module only finds which tensors are the weights times factors; folds.py rewrites them.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from fuser.ir.algebra.exponents import Exponent, exponents_of
from fuser.ir.algebra.linearity import SCALINGS, is_constant_along, is_linear_in, is_positive
from fuser.ir.graph.operations import Reduce, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import Axes, paired_dims

_RATES = 1e-30, 1e30  # beyond these, the rate times a difference of scores could be NaN


@dataclass(frozen=True)
class Link:
    """A tensor is linear in its operand `through`, and so in the weights."""

    through: Use
    dims: tuple[int, ...]  # where each dimension of the scores lies in it
    moves_factor: bool  # its other operand is constant along the row, and can follow the sum


@dataclass(frozen=True)
class Separation:
    scores: Node
    dim: int
    exponents: dict[Node, Exponent]  # by exponential; all have one slope
    links: dict[Node, Link]  # producers first
    sums: list[Node]  # among the links

    @property
    def exponent(self) -> Exponent:
        return next(iter(self.exponents.values()))

    @property
    def is_complete(self) -> bool:
        """Whether the exponentials are needed only for sums along the row."""
        terms = {*self.exponents, *self.links}.difference(self.sums)
        return bool(self.sums) and not any(
            tensor.is_output or any(reader not in self.links for reader in tensor.consumers)
            for tensor in terms
        )


def reduced_dim(top: Node) -> int | None:
    """Of a plain maximum over one dimension."""
    is_plain = function_of(top) == "max" and not (top.step or top.absent or top.space.unreduced)
    reduced = top.reduced_dims()
    return reduced.pop() if is_plain and len(reduced) == 1 else None


def late_tensors(scores: Node, dim: int) -> set[Node]:
    """The reductions along this dimension of the scores, and all that depends on them."""
    live = scores.graph.live
    axes = Axes(tensor for tensor in live.order if tensor is scores or not tensor.is_input)
    axis = axes.of[scores][scores.visible_dims()[dim]]
    return live.reached_from(tensor for tensor in axes.of if axis in axes.reduced_by(tensor))


def separate(top: Node) -> Separation | None:
    """Of the exponentials of the scores whose maximum this is, and that wait for the row."""
    if (dim := reduced_dim(top)) is None:
        return None
    scores, live = top.producers[0], top.graph.live
    shifted = live.reached_from([top])
    late = (late_tensors(scores, dim) - live.leading_to([scores])) | shifted
    exponents: dict[Node, Exponent] = {}
    for tensor in sorted(late, key=lambda x: (x not in shifted, live.place[x])):  # its own first
        found = next((x for x in exponents_of(tensor, dim) if x.scores is scores), None)
        if found and rises(found, late) and _same_slope(found, exponents.values()):
            exponents[tensor] = found
    return separation_of(exponents, late) if exponents else None


def rises(exponent: Exponent, late: Collection[Node]) -> bool:
    """Whether the greatest score is known to have the greatest weight, at a rate known early."""
    scales = (use for _, use in exponent.scales)
    is_moderate = _RATES[0] < exponent.rate < _RATES[1]
    return is_moderate and all(is_positive(use) and use.tensor not in late for use in scales)


def _same_slope(exponent: Exponent, others: Collection[Exponent]) -> bool:
    def slope(x: Exponent) -> object:
        return x.rate, [(function, use.tensor) for function, use in x.scales]

    return all(slope(exponent) == slope(other) for other in others)


def separation_of(exponents: dict[Node, Exponent], late: Collection[Node]) -> Separation:
    first = next(iter(exponents.values()))
    scores, dim = first.scores, first.dim
    terms = dict.fromkeys(exponents, tuple(range(scores.ndim)))
    links: dict[Node, Link] = {}
    for tensor in scores.graph.live.order:
        if tensor not in terms and (link := _link(tensor, terms, dim, late)):
            links[tensor] = link
            if not isinstance(tensor.operation, Reduce):
                terms[tensor] = link.dims
    return Separation(scores, dim, exponents, links, [t for t in links if t not in terms])


def _link(
    tensor: Node, terms: dict[Node, tuple[int, ...]], dim: int, late: Collection[Node]
) -> Link | None:
    operation, function = tensor.operation, function_of(tensor)
    sources = [use for use in operation.uses if use.tensor in terms]
    # Whether a cast to FP8 saturates is for ranges.py to say.
    if len(sources) != 1 or None in sources[0].dims or not is_linear_in(tensor, sources[0], True):
        return None
    (through,) = sources
    mine = dict(paired_dims(through))
    dims = tuple(mine[source_dim] for source_dim in terms[through.tensor])
    others = [x for x in operation.operands if x is not through]
    waits = any(isinstance(x, Use) and x.tensor in late for x in others)
    is_of_row = all(is_constant_along(x, dims[dim]) for x in others)
    if isinstance(operation, Reduce):
        is_along_row = tensor.reduced_dims() == {dims[dim]}
        return Link(through, dims, False) if is_along_row and not waits else None
    moves_factor = is_of_row and (function in SCALINGS or (function == "where" and waits))
    return Link(through, dims, moves_factor) if moves_factor or not waits else None
