"""Products of several depths, and their factors viewed with one, or copied before that view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir.algebra.rearranging import alias_for, aligned, arranged, looked_through
from fuser.ir.graph.axes import Dimension, Kind, Space
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Copy, View, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import product_of


def summed_product(total: Node) -> Use | None:
    """The product of which this is the only reader, if it sums nothing but that one's batch."""
    if function_of(total) != "sum":
        return None
    use, alias = looked_through(total.operation.uses[0]), total.producers[0]
    product = use.tensor
    if function_of(product) != "product" or product.dtype is not total.dtype:
        return None
    while alias is not product and len(alias.consumers) == 1 and not alias.is_output:
        alias = alias.producers[0]
    is_alone = len(alias.consumers) == 1 and not alias.is_output
    a, b, *scales = map(varying_dims, product.operation.uses)
    batch = {to for dim, to in zip(product.visible_dims(), use.dims, strict=True) if dim in a & b}
    return use if is_alone and not scales and total.reduced_dims() <= batch else None


def sum_in_the_product(total: Node) -> None:
    """The summed axes become depths."""
    use = summed_product(total)
    assert use is not None
    product, kept = use.tensor, total.visible_dims()
    places = dict(zip(product.visible_dims(), use.dims, strict=True))
    summed = [dim for dim, to in places.items() if to in total.reduced_dims()]
    order = [
        *(dim for dim in places if dim not in summed),
        *summed,
        *sorted(product.reduced_dims()),
    ]
    factors = [arranged(looked_through(x), order) for x in product.operation.uses]
    dimensions = [product.space.dimensions[dim] for dim in order]
    count = len(places) - len(summed)
    dimensions[count:] = [replace(x, kind=Kind.Reduction) for x in dimensions[count:]]
    operation = replace(product.operation, operands=tuple(x.as_operand() for x in factors))
    deeper = product.graph.add(operation, dimensions, product.dtype, f"{product.name}_summed")
    dims = (places[dim] for dim in order[:count])
    become(total, alias_for(Use(deeper, tuple(x if x is None else kept.index(x) for x in dims))))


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
