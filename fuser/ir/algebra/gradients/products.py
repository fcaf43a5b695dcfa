"""The gradient of a product's factor: another product, of the gradient and the other factor."""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.ir.algebra.gradients.indexing import filled, is_of_scores
from fuser.ir.algebra.gradients.responses import real_dims
from fuser.ir.algebra.gradients.terms import Mask, Term, Value
from fuser.ir.algebra.rearranging import arranged, composed, looked_through
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.dtypes import FLOAT_TYPES
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.sources import constant
from fuser.ir.index.expr import ONE, Expr, product_of


def of_factor(product: Node, term: Term, use: Use, partner: Node) -> tuple[Term, list[Expr]]:
    """The term and the partner have all the product's dimensions, and so has the result.

    Also gives its extents, which are 1 along the dimensions that have been summed.
    """
    extents = [dimension.extent for dimension in product.space.dimensions]
    dims = [dim for dim, extent in enumerate(extents) if dim not in use.dims and extent != ONE]
    if not dims or not set(dims) <= set(real_dims(partner)):  # it is not shaped like a matmul
        return term * partner, extents
    gradient = in_type(term.core.as_operand(), partner.dtype, len(extents))
    gradient = filled(gradient, extents, product.visible_dims())
    # Batches that share the factor are summed afterwards, unless they are just more rows.
    may_be_rows = use.tensor.ndim <= 2 or all(
        _outgrows(extents, x, [gradient, partner]) for x in dims
    )
    are_rows = may_be_rows and _are_alike(gradient, set(dims))
    for scores in filter(is_of_scores, (gradient, partner)):  # whose tiles have their last two
        order = looked_through(scores.as_operand()).dims
        dims = dims if are_rows else sorted(dims, key=lambda dim: dim in order[-2:])
    later, summed = ([], dims) if are_rows else (dims[:-1], dims[-1:])
    kept = [*later, *(dim for dim in use.dims if dim is not None)]
    if use.tensor.ndim > 2:  # it keeps its batch, also where that has extent 1
        kept = [*(dim for dim in range(len(extents)) if dim not in (*kept, *summed)), *kept]
    factors = [arranged(x.as_operand(), [*kept, *summed]) for x in (gradient, partner)]
    if kept[-2:-1] and kept[-2] not in real_dims(gradient):
        factors.reverse()
    total = reduction("product", factors, range(len(kept), factors[0].ndim), torch.float32)
    core = arranged(Use(total, tuple(kept)), range(len(extents)))
    remaining = [ONE if dim in summed else extent for dim, extent in enumerate(extents)]
    return replace(term.with_core(core), masks=term.masks), remaining


def as_multiplied(product: Node, use: Use, value: Value) -> Node:
    """A factor as the product has rounded it, or else in a type that a gradient can take."""
    dtype = use.tensor.dtype if use.tensor.dtype in FLOAT_TYPES else torch.bfloat16
    factor = value if isinstance(value, Node) else constant(product.graph, value, dtype)
    rank = len(product.space.dimensions)
    return in_type(factor.as_operand(rank - factor.ndim), dtype, rank)


def in_type(use: Use, dtype: torch.dtype, rank: int) -> Node:
    root, dims = (use := looked_through(use)).tensor, use.dims
    root = root if root.dtype is dtype else pointwise("cast", root, dtype=dtype)
    return arranged(Use(root, dims), range(rank))


def masks_of_batch(product: Node, term: Term) -> dict[Mask, Mask]:
    """Those that hide whole matrices can follow the next products. Each in all dimensions."""
    if function_of(product) != "product":
        return {}
    batch = set.intersection(*map(varying_dims, product.operation.uses))
    rank, found = len(product.space.dimensions), {}
    for test, side in term.masks:
        use = Use(test, tuple(product.visible_dims()[product.ndim - test.ndim :]))
        if varying_dims(use) <= batch:
            found[test, side] = arranged(use, range(rank)), side
    return found


def _outgrows(extents: list[Expr], depth: int, factors: list[Node]) -> bool:
    """Whether a product along that dimension alone is known to be far larger than its factors."""
    size = product_of(extent for dim, extent in enumerate(extents) if dim != depth).value
    sizes = [product_of(extents[dim] for dim in real_dims(x)).value for x in factors]
    return None not in (size, *sizes) and (size or 0) > 2 * sum(filter(None, sizes))


def _are_alike(gradient: Node, dims: set[int]) -> bool:
    """Whether all that it is pointwise in has every one of these dimensions, or none."""
    pending, seen = [gradient.as_operand()], set()
    while pending:
        use = looked_through(pending.pop())
        if 0 < len(dims & varying_dims(use)) < len(dims):
            return False
        if isinstance(use.tensor.operation, Pointwise) and (use.tensor, use.dims) not in seen:
            seen.add((use.tensor, use.dims))
            pending += [composed(x, use.dims) for x in use.tensor.operation.uses]
    return True
