"""Following a constant through pointwise work: exp(-inf - m) is 0, whatever m is."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuser.ir.algebra.linearity import is_positive
from fuser.ir.graph.dtypes import E8M0
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.operations import Alias, Copy, Pointwise
from fuser.ir.graph.records import Node, Use

Known = float | None


def follow(tensor: Node, known: Callable[[Use], Known], strict: bool) -> Known:
    """The constant that a pointwise operation or a copy makes of constant operands.

    Unless strict, zero times anything is zero.
    """
    operation = tensor.operation
    if isinstance(operation, Alias | Copy):
        return known(operation.uses[0])
    if not isinstance(operation, Pointwise) or any(x.dtype is E8M0 for x in tensor.producers):
        return None
    function, operands = operation.function, operation.operands
    values = [known(x) if isinstance(x, Use) else float(x) for x in operands]
    first, last = values[0], values[-1]
    if function == "unpack":
        return 0.0 if first == 0 else None
    row = FUNCTIONS[function]
    if row.selects:
        return last if values[1] == last else None
    if len(values) == 1:
        if first == -math.inf and tensor.dtype.is_floating_point:
            return row.at_minus_infinity if row.at_minus_infinity in (0, -math.inf) else None
        return 0.0 if first == 0 and row.at_zero == 0 else None
    if function in ("mul", "rounded_mul"):
        for value, other in ((first, 1), (last, 0)):
            if value == -math.inf and is_positive(operands[other]):
                return value
            if value == 0 and (not strict or _is_finite(values[other])):
                return 0.0
    if function in ("add", "sub") and first == -math.inf and last is None:
        return first
    return 0.0 if function in ("add", "sub") and first == last == 0 else None


def _is_finite(value: Known) -> bool:
    return value is not None and math.isfinite(value)
