"""How long a tensor stays constant along a dimension, as scale[k // 128] does for 128 elements."""

from __future__ import annotations

from fuser.ir.algebra.rearranging import looked_through, rearranges
from fuser.ir.graph.operations import (
    Copy,
    Dealt,
    Gather,
    Iota,
    Pointwise,
    View,
    Window,
    function_of,
)
from fuser.ir.graph.records import Use
from fuser.ir.graph.sameness import varying_dims

ALWAYS = 2**31


def constant_run(use: Use, dim: int) -> int:
    """A power of two: along its user's `dim`, the operand changes only at multiples of that."""
    run, pending, seen = ALWAYS, [(use, dim)], set[tuple[Use, int]]()
    while pending and run > 1:
        use, dim = step = pending.pop()
        if step in seen or dim not in varying_dims(use):
            continue
        seen.add(step)
        if own := _own_run(use, dim):
            run = min(run, own)
        else:
            pending += [(operand, use.dims.index(dim)) for operand in use.tensor.operation.uses]
    return run


def _own_run(use: Use, dim: int) -> int | None:
    """None if it is the least of its operands'."""
    tensor, operation, own = use.tensor, use.tensor.operation, use.dims.index(dim)
    match function_of(tensor), operation.operands:
        case "floor_divide", (Use() as index, int(divisor)) if _counts(index):
            return max(divisor & -divisor, 1)
        case "shift_right", (Use() as index, int(bits)) if _counts(index):
            return 1 << bits if 0 <= bits < 31 else 1
    if isinstance(operation, View):
        return _through_view(operation, own)
    if isinstance(operation, Dealt):
        (whole,) = operation.uses
        if own == (dealt := whole.dims.index(None)) + 1:
            return min(
                constant_run(whole.tensor.as_operand(), dealt), operation.run & -operation.run
            )
        return constant_run(whole, own) if own else 1
    is_plain = (
        rearranges(tensor) or isinstance(operation, Pointwise | Copy) or type(operation) is Gather
    )
    is_across_window = isinstance(operation, Window) and own in operation.uses[0].dims
    return None if is_plain or is_across_window else 1


def _counts(index: Use) -> bool:
    return isinstance(looked_through(index).tensor.operation, Iota)


def _through_view(view: View, dim: int) -> int:
    """Of a dimension that is merged from several, the last of which only repeats."""
    viewed = view.uses[0].tensor
    for sources, results in view.groups:
        if results == (dim,) and sources:
            inner = constant_run(viewed.as_operand(), sources[-1])
            length = viewed.visible()[sources[-1]].extent.value or 1
            return inner if len(sources) == 1 else min(inner, length & -length)
    return 1
