"""Factors as matrices: viewed with one depth in place of several, or copied before their view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir.algebra.rearranging import aligned, arranged, looked_through
from fuser.ir.graph.axes import Dimension, Kind, Space
from fuser.ir.graph.operations import Copy, View, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import product_of


def has_several_depths(tensor: Node) -> bool:
    """Whether it is such a product, with both rows and columns, and no scales."""
    if function_of(tensor) != "product":
        return False
    depths, (a, b, *scales) = tensor.reduced_dims(), map(varying_dims, tensor.operation.uses)
    return len(depths) > 1 and depths <= a & b and bool(a - b and b - a) and not scales


def give_one_depth(product: Node) -> None:
    visible, uses = product.visible_dims(), [looked_through(x) for x in product.operation.uses]
    _, depths = min(_depths_in(use, product) for use in uses)
    extent = product_of(product.space.dimensions[dim].extent for dim in depths)
    factors = []
    for use in uses:
        own = [dim for dim in use.dims if dim is not None]
        others = [dim for dim in own if dim in visible]
        place = len(others) - (own[-1] in visible)  # neighbours stay neighbours
        source = arranged(use, [*others[:place], *depths, *others[place:]])
        view = _merged(source, range(place, place + len(depths)), Dimension(extent))
        dims = [visible.index(dim) for dim in others]
        dims.insert(place, len(visible))
        factors.append(aligned(Use(view, tuple(dims)), len(visible) + 1))
    product.space = Space((*product.visible(), Dimension(extent, Kind.Reduction)))
    product.set_axes(product.axes[: len(visible) + 1])
    product.graph.redefine(product, replace(product.operation, operands=tuple(factors)))


def _depths_in(use: Use, product: Node) -> tuple[int, list[int]]:
    """How far apart the first and the last of them lie in a factor, and their order there."""
    own = [dim for dim in use.dims if dim is not None]
    depths = [dim for dim in own if dim in product.reduced_dims()]
    return own.index(depths[-1]) - own.index(depths[0]), depths


def _merged(source: Node, dims: range, merged: Dimension) -> Node:
    before, after = range(dims.start), range(dims.stop, source.ndim)
    olds = [*((dim,) for dim in before), tuple(dims), *((dim,) for dim in after)]
    groups = tuple((old, (new,)) for new, old in enumerate(olds))
    dimensions = list(source.visible())
    dimensions[dims.start : dims.stop] = [merged]
    view = View((Use(source, (None,) * source.ndim),), "view", groups)
    return source.graph.add(view, dimensions, source.dtype, f"{source.name}_view")


def copy_before(view: Node, stored: Sequence[int]) -> None:
    """In an order that the view has strides for, and near that in which its source is `stored`."""
    operation, source = view.operation, view.producers[0]
    assert isinstance(operation, View)
    groups = ([dim for dim in old if source.shape[dim] != 1] for old, _ in operation.groups)
    in_order = sorted(groups, key=lambda old: max(map(stored.index, old), default=0))
    order = [dim for old in in_order for dim in old]
    moved = arranged(source.as_operand(), order)
    copy = view.graph.add(Copy((moved.as_operand(),)), moved.visible(), moved.dtype, "matrices")
    back = arranged(Use(copy, tuple(order)), range(source.ndim))
    view.graph.redefine(view, operation.reading({source: back}))
