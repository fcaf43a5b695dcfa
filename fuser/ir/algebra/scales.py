"""Moving scales off the factors of a product, so that tensor cores multiply the narrow values.

    sum_k (a[m, k] * r[m]) * (b[n, k] * s[n, k // 128])

becomes r[m] times a product of a and b alone. That has s as one of its `scales`, which multiply
the sum of each run of 128. No factor passes a cast that rounds.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch

from fuser.arch.mma import Mma, sums_type
from fuser.ir.algebra.constancy import ALWAYS, constant_run
from fuser.ir.algebra.rearranging import arranged, cast_operand, composed, looked_through
from fuser.ir.algebra.summing import behind_views, is_rounded
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import BROADCAST
from fuser.ir.graph.dtypes import E8M0, FLOAT8_TYPES, HALF_TYPES, promote_types
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Alias, Gather, Pointwise, Reduce, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.reductions import are_a_pair
from fuser.ir.graph.sameness import varying_dims

SHORTEST_RUN = 32  # one instruction's depth
_RUN_OF_NVFP4 = 16  # only an MMA that takes scales can keep these apart
_SCALE_TYPES = E8M0, torch.float8_e4m3fn  # of such MMAs
_RUN_LIKE_FLOAT32 = 128  # tensor cores cut so few sums off that they stay as good as float32's
_DEEPEST_IN_INT32 = 2**16  # no sum of so many products of int8 wraps


class _Scale(NamedTuple):
    by: Use | Number
    divides: bool
    run: int  # for which it stays constant along the depth
    is_magnitude: bool = False  # it is abs(by)


def move_scales(graph: Graph) -> None:
    for product in [t for t in graph.live.order if function_of(t) == "product"]:
        without_scales(product)


def depth_of(product: Node) -> int | None:
    """Its summed dimension, if it has just one."""
    depths = product.reduced_dims()
    return depths.pop() if len(depths) == 1 else None


def has_scales_for(mma: Mma, product: Node) -> bool:
    """Whether each factor has one scale, and the MMA takes their types and their blocks."""
    operation = product.operation
    assert isinstance(operation, Reduce)
    if not mma.scale_block or len(operation.scales) != 2 or operation.run % mma.scale_block:
        return False
    if mma.scale_format is torch.float8_e4m3fn and not operation.drops_signs:
        return False  # the instruction would drop them
    depth = depth_of(product)
    return depth is not None and all(
        factor.tensor.dtype in mma.formats
        and scale.tensor.dtype is mma.scale_format
        and varying_dims(scale) == varying_dims(factor)
        and constant_run(scale, depth) % mma.scale_block == 0
        for factor, scale in zip(operation.terms, operation.scales, strict=True)
    )


def without_scales(product: Node) -> Node | None:
    """The product of the narrow values, which this one is now made from."""
    if (depth := depth_of(product)) is None or len(product.operation.uses) > 2:
        return None
    (a, of_a), (b, of_b) = (_peeled(use, depth) for use in product.operation.uses)
    scales, dimensions = [*of_a, *of_b], product.space.dimensions
    has_short_runs = any(x.run < SHORTEST_RUN for x in scales)
    if has_short_runs and not (_is_nvfp4(a, of_a) and _is_nvfp4(b, of_b)):
        return None
    magnitudes = sum(x.is_magnitude for x in scales)
    if magnitudes and not (has_short_runs and magnitudes == 2):
        return None
    written, types = product.producers[0].dtype, (a.tensor.dtype, b.tensor.dtype)
    common = types[0] if are_a_pair(*types) else promote_types(*types)
    is_narrow = is_rounded(a.tensor) and is_rounded(b.tensor) and are_a_pair(common, common)
    if not (is_narrow and common.itemsize < written.itemsize and (scales or written.itemsize == 4)):
        return None
    if common in FLOAT8_TYPES and not scales:  # who only widens wants more than FP8's short sums
        common = torch.float16
    if common in HALF_TYPES:
        a, b = (_cast(use, common) for use in (a, b))
    on_runs = [x.by for x in scales if isinstance(x.by, Use) and x.run < ALWAYS]
    runs = [x.run for x in scales if x.run < ALWAYS]
    if common in HALF_TYPES:
        runs.append(_RUN_LIKE_FLOAT32)
    elif common is torch.int8 and dimensions[depth].extent.high > _DEEPEST_IN_INT32:
        runs.append(_DEEPEST_IN_INT32)
    factors = (arranged(use, range(len(dimensions))).as_operand() for use in (a, b))
    operation = Reduce(
        (*factors, *on_runs),
        "product",
        scale_count=len(on_runs),
        run=min(runs, default=0),
        drops_signs=magnitudes > 0,
    )
    dtype = torch.float32 if runs else sums_type(common)
    sums = product.graph.add(operation, dimensions, dtype, f"{product.name}_unscaled")
    behind = [_behind(x, product) for x in scales if x.run == ALWAYS]
    if not behind:
        become(product, Pointwise((sums.as_operand(),), "cast"))
        return sums
    # Together first, since one scale may be huge and the other tiny.
    number = math.prod(x for x in behind if not isinstance(x, Node))
    tensors = [x for x in behind if isinstance(x, Node)]
    terms = tensors if tensors and number == 1 else [*tensors, number]
    whole = reduce(partial(pointwise, "mul", dtype=torch.float32), terms)
    operand = whole.as_operand() if isinstance(whole, Node) else whole
    become(product, Pointwise((sums.as_operand(), operand), "mul"))
    return sums


def _is_nvfp4(factor: Use, scales: list[_Scale]) -> bool:
    types = [x.by.tensor.dtype for x in scales if isinstance(x.by, Use) and x.run < ALWAYS]
    return types == [torch.float8_e4m3fn] and function_of(behind_views(factor.tensor)) == "unpack"


def _cast(use: Use, dtype: torch.dtype) -> Use:
    if use.tensor.dtype is dtype:
        return use
    return Use(pointwise("cast", use.tensor, dtype=dtype), use.dims)


def _behind(scale: _Scale, product: Node) -> Node | float:
    if not isinstance(scale.by, Use):
        return 1 / scale.by if scale.divides else scale.by
    factor = arranged(scale.by, product.visible_dims())
    return pointwise("reciprocal", factor, dtype=torch.float32) if scale.divides else factor


def _peeled(use: Use, depth: int) -> tuple[Use, list[_Scale]]:
    """What a factor is made from by widening and scaling, and the scales."""
    use = _unwidened(use)
    tensor, function = use.tensor, function_of(use.tensor)
    if isinstance(tensor.operation, Gather):
        return _peeled_table(use, depth) or (use, [])
    if function not in ("mul", "div") or not tensor.dtype.is_floating_point:
        return use, []
    x, y = (composed(x, use.dims) if isinstance(x, Use) else x for x in tensor.operation.operands)
    for values, by in [(x, y), (y, x)] if function == "mul" else [(x, y)]:
        is_whole = isinstance(values, Use) and varying_dims(values) == varying_dims(use)
        if is_whole and (scales := _as_scales(by, function == "div", depth)):
            assert isinstance(values, Use)
            core, earlier = _peeled(values, depth)
            return core, [*earlier, *scales]
    return use, []


def _peeled_table(use: Use, depth: int) -> tuple[Use, list[_Scale]] | None:
    """gather(x * s) is gather(x) * gather(s), as for the rows and the weights of a group."""
    gather, (table, *indices) = use.tensor, use.tensor.operation.uses
    if depth not in use.dims or (own := use.dims.index(depth)) not in table.dims:
        return None
    core, scales = _peeled(table.tensor.as_operand(), table.dims.index(own))
    picked = {dim for dim, to in enumerate(table.dims) if to is None}
    tensors = [x for x in (core, *(scale.by for scale in scales)) if isinstance(x, Use)]
    is_partly_picked = any(set() < picked & varying_dims(x) < picked for x in tensors)
    if core.tensor.dtype is gather.dtype or is_partly_picked or any(x.divides for x in scales):
        return None

    def gathered(x: Use) -> Use:
        if picked.isdisjoint(varying_dims(x)):
            return composed(composed(x, table.dims), use.dims)
        whole = Use(arranged(x, range(table.tensor.ndim)), table.dims)
        varying = set().union(*map(varying_dims, (whole, *indices)))
        kept = enumerate(gather.visible())
        dimensions = [d if n in varying or n not in table.dims else BROADCAST for n, d in kept]
        operation = replace(gather.operation, operands=(whole, *indices))
        node = gather.graph.add(operation, dimensions, x.tensor.dtype, f"{x.tensor.name}_at")
        return Use(node, use.dims)

    moved = [x._replace(by=gathered(x.by)) if isinstance(x.by, Use) else x for x in scales]
    return gathered(core), moved


def _unwidened(use: Use) -> Use:
    use = looked_through(use)
    narrow = cast_operand(use)
    is_exact = use.tensor.dtype is torch.float32 or (
        narrow and use.tensor.dtype in HALF_TYPES and narrow.tensor.dtype.itemsize == 1
    )
    overflows = narrow and (narrow.tensor.dtype, use.tensor.dtype) == (E8M0, torch.float16)
    return _unwidened(narrow) if narrow and is_exact and not overflows else use


def _as_scales(by: Use | Number, divides: bool, depth: int) -> list[_Scale]:
    """None, unless all its factors can move."""
    if not isinstance(by, Use):
        return [_Scale(by, divides, ALWAYS)] if by else []
    by = looked_through(by)
    if depth not in varying_dims(by):
        return [_Scale(by, divides, ALWAYS)]
    by = _unwidened(by)
    source = behind_views(by.tensor)
    if function_of(source) == "abs":
        signed = _spread_like(by, source.operation.uses[0])
        found = _as_scales(signed, divides, depth) if isinstance(signed, Use) else []
        is_of_blocks = len(found) == 1 and found[0].run < ALWAYS
        return [found[0]._replace(is_magnitude=True)] if is_of_blocks else []
    if function_of(source) == "mul" and source.dtype is torch.float32:
        parts = [_spread_like(by, x) for x in source.operation.operands]
        first, second = ([] if x is None else _as_scales(x, divides, depth) for x in parts)
        if first and second and ALWAYS in (first[-1].run, second[-1].run):
            return first + second
    if (narrow := cast_operand(source.as_operand())) and narrow.tensor.dtype in _SCALE_TYPES:
        is_exact = source.dtype in (torch.float32, torch.bfloat16)
        spread = _spread_like(by, narrow) if is_exact else None
        by = looked_through(spread) if isinstance(spread, Use) else by
    run = min(constant_run(by, depth), ALWAYS // 2)
    is_read_in_place = isinstance(by.tensor.operation, Alias) and not divides
    return [_Scale(by, False, run)] if is_read_in_place and run >= _RUN_OF_NVFP4 else []


def _spread_like(view: Use, operand: Use | Number) -> Use | Number | None:
    """The same view of an operand of what is viewed, if that has the same shape or one value."""
    if not isinstance(operand, Use):
        return operand
    tensor, operation = view.tensor, view.tensor.operation
    if not varying_dims(operand):
        return Use(operand.tensor, (None,) * operand.tensor.ndim)
    if not isinstance(operation, Alias):
        is_whole = varying_dims(operand) == varying_dims(tensor.as_operand())
        return Use(arranged(operand, range(tensor.ndim)), view.dims) if is_whole else None
    table, *indices = operation.uses
    if not isinstance(found := _spread_like(table, operand), Use):
        return None
    operation = replace(operation, operands=(found, *indices))
    name = f"{found.tensor.name}_at"
    return Use(tensor.graph.add(operation, tensor.visible(), found.tensor.dtype, name), view.dims)
