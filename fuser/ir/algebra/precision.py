"""Products in the formats that a target's tensor cores have, as accurately as the call asks.

A format that they lack is widened to float16, which holds it exactly. Scales on short blocks that
no MMA takes go into such factors too. An exact float32 product is three of TF32:
with a = head + tail, and b likewise,

    a b  =  (tail head + head tail)  +  head head

The last is summed in short runs, since tensor cores cut their sums off where cuBLAS rounds them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.arch.mma import MMAS, Issuer
from fuser.arch.targets import Target
from fuser.ir.algebra.float4 import of_pairs, take_place_of
from fuser.ir.algebra.rearranging import arranged, looked_through
from fuser.ir.algebra.scales import SHORTEST_RUN, has_scales_for
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Gather, Pointwise, Reduce, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import part_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import ZERO

_RUN_OF_HEADS = 32
_EXACT_RUN_OF_INT8 = 1024  # its sums stay below 2 ** 24
_SHORT = 256  # a product with such a side gains too little from pieces in memory


def has_float32_products(graph: Graph) -> bool:
    return any(_format(product) is torch.float32 for product in _products(graph))


def forms_in_formats(graph: Graph, target: Target, allows_tf32: bool) -> list[Graph]:
    """The graph itself, if it needs no change."""
    graphs = [graph]
    if any(map(_has_byte_scales, _products(graph))):
        graphs = _with_byte_scales(graph, target)
    return [form for each in graphs for form in _forms(each, target, allows_tf32)]


def _has_byte_scales(product: Node) -> bool:
    return {use.tensor.dtype.itemsize for use in _operation(product).scales} == {1}


def _exact_type(product: Node, target: Target) -> torch.dtype | None:
    """The 16-bit type that holds its factors times their scales, if those are on short blocks."""
    operation = _operation(product)
    if 0 < operation.run < SHORTEST_RUN:  # NVFP4
        return torch.float16
    is_mx = operation.run == SHORTEST_RUN and any(has_scales_for(x, product) for x in MMAS)
    return torch.bfloat16 if is_mx and target.has_bfloat16 else None


def _with_byte_scales(graph: Graph, target: Target) -> list[Graph]:
    """With the scales left to the target's MMAs, if they take some, and with none."""
    native, widened, found = graph.copy(), graph.copy(), False
    for product in _products(native):
        sums = of_pairs(product) or product
        if any(has_scales_for(mma, sums) for mma in target.mmas):
            found = True
            if sums is not product:
                take_place_of(product, sums)
        else:
            _scale_factors(product, target)
    for product in _products(widened):
        _scale_factors(product, target)
    return [native, widened] if found else [widened]


def _scale_factors(product: Node, target: Target) -> None:
    operation, dims = _operation(product), range(len(product.space.dimensions))
    if (dtype := _exact_type(product, target)) is None:
        return
    factors = []
    for factor, scale in zip(operation.terms, operation.scales, strict=True):
        own = sorted(varying_dims(factor))
        numbers, by = (arranged(looked_through(x), own) for x in (factor, scale))
        scaled = pointwise("mul", numbers, pointwise("abs", by) if operation.drops_signs else by)
        rounded = pointwise("cast", scaled, dtype=dtype)
        factors.append(arranged(Use(rounded, tuple(own)), dims).as_operand())
    product.graph.redefine(product, Reduce(tuple(factors), "product"))


def _forms(graph: Graph, target: Target, allows_tf32: bool) -> list[Graph]:
    formats = {dtype for mma in target.mmas for dtype in mma.formats}
    lacking = {_format(x) for x in _products(graph) if _format(x).itemsize == 1} - formats
    rounds = allows_tf32 and has_float32_products(graph)
    graph = graph.copy() if lacking or rounds else graph
    for product in _products(graph):
        if _format(product) in lacking:
            _widen(product)
        elif rounds and _format(product) is torch.float32:
            graph.redefine(product, replace(_operation(product), takes_tf32=True))
    # Warps part their fragments in registers. Only a warpgroup's MMA needs the pieces in memory.
    has_warpgroups = any(mma.issuer is Issuer.Warpgroup for mma in target.mmas)
    if rounds or not has_warpgroups or not any(map(_gains_by_pieces, _products(graph))):
        return [graph]
    in_pieces = graph.copy()
    for product in filter(_gains_by_pieces, _products(in_pieces)):
        _multiply_pieces(product)
    return [graph, in_pieces]


def _products(graph: Graph) -> list[Node]:
    return [tensor for tensor in graph.live.order if function_of(tensor) == "product"]


def _operation(product: Node) -> Reduce:
    assert isinstance(product.operation, Reduce)
    return product.operation


def _format(product: Node) -> torch.dtype:
    return product.producers[0].dtype


def _widen(product: Node) -> None:
    operation, rank = _operation(product), len(product.space.dimensions)
    factors = []
    for use in map(looked_through, operation.terms):
        wide = Use(pointwise("cast", use.tensor, dtype=torch.float16), use.dims)
        factors.append(arranged(wide, range(rank)).as_operand())
    run = operation.run
    if _format(product) is torch.int8:
        run = min(run or _EXACT_RUN_OF_INT8, _EXACT_RUN_OF_INT8)
    product.graph.redefine(
        product, replace(operation, operands=(*factors, *operation.scales), run=run)
    )


def _gains_by_pieces(product: Node) -> bool:
    if _format(product) is not torch.float32:
        return False
    uses = [*map(looked_through, _operation(product).terms)]
    a, b = map(varying_dims, uses)
    depths = product.reduced_dims()
    return (
        len(depths) == 1
        and not any(isinstance(use.tensor.operation, Gather) for use in uses)
        and all(
            any(product.space.dimensions[dim].extent.high > _SHORT for dim in side)
            for side in (a - b, b - a, a & b & depths)
        )
    )


def _multiply_pieces(product: Node) -> None:
    graph, dimensions = product.graph, product.space.dimensions
    (a_head, a_tail), (b_head, b_tail) = (_pieces(use, product) for use in product.operation.uses)

    def multiplied(a: Use, b: Use, run: int = 0) -> Node:
        uses = tuple(arranged(_own_view(x), range(len(dimensions))).as_operand() for x in (a, b))
        operation = Reduce(uses, "product", run=run, takes_tf32=True)
        return graph.add(operation, dimensions, torch.float32, f"{product.name}_piece")

    small = pointwise("add", multiplied(a_tail, b_head), multiplied(a_head, b_tail))
    large = multiplied(a_head, b_head, _RUN_OF_HEADS)
    become(product, Pointwise((small.as_operand(), large.as_operand()), "add"))


def _pieces(use: Use, product: Node) -> tuple[Use, Use]:
    """Each with the depth last, as the MMA wants it."""
    use, visible = looked_through(use), product.visible_dims()
    dims = tuple(sorted(varying_dims(use), key=lambda dim: dim not in visible))
    whole = arranged(use, dims)
    head = pointwise("tf32_head", whole)
    return Use(head, dims), Use(pointwise("sub", whole, head), dims)


def _own_view(use: Use) -> Use:
    """With tiles of its own, a product can run after the one before, in the same accumulator."""
    return Use(part_of(use.tensor, 0, ZERO, use.tensor.visible()[0].extent), use.dims)
