"""Pointwise operations: torch's broadcasting and type promotion, and Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.axes import Dimension, Kind
from fuser.ir.expr import ONE
from fuser.ir.operations import Number, Pointwise

if TYPE_CHECKING:
    from fuser.ir.fusion import Fusion
    from fuser.ir.tensor import Tensor

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "isnan"})
BITWISE = frozenset({"and", "or", "xor", "not", "shift_left", "shift_right"})
REAL_VALUED = frozenset(
    {"div", "reciprocal", "exp", "exp2", "log", "log2", "log1p", "expm1", "sqrt", "rsqrt"}
    | {"tanh", "sigmoid", "erf", "sin", "cos"}
)
_DEFINED_ON_BOOLEANS = (
    COMPARISONS | BITWISE | {"where", "cast", "mul", "add", "maximum", "minimum"}
) | REAL_VALUED


class _Identity(Enum):
    """What `==` gives. It is no bool, or a mask made of it would silently be one constant."""

    Same = True
    Different = False

    def __bool__(self) -> bool:
        return self is _Identity.Same


def fusion_of(operands: Sequence[object], operation: str) -> Fusion:
    """The one fusion that these tensors and numbers belong to."""
    for operand in operands:
        if isinstance(operand, _Identity):
            raise DefinitionError(
                f"{operation} was given the result of == or !=, which ask whether two tensors are "
                "the same one. Compare elements with ops.eq or ops.ne."
            )
        if not isinstance(operand, Arithmetic | int | float):
            raise DefinitionError(
                f"{operation} takes a fusion's tensors and Python numbers, not "
                f"{type(operand).__name__}. Pass data in through fusion.input."
            )
    tensors: list[Any] = [operand for operand in operands if isinstance(operand, Arithmetic)]
    if not tensors:
        raise DefinitionError(f"{operation} needs a tensor of a fusion among its operands.")
    if any(tensor.fusion is not tensors[0].fusion for tensor in tensors):
        names = " and ".join(tensor.name for tensor in tensors)
        raise DefinitionError(f"The operands of {operation}, {names}, are of different fusions.")
    return tensors[0].fusion


def common_dimensions(tensors: Sequence[Tensor], operation: str) -> list[Dimension]:
    """The shape that the tensors broadcast to, aligned at the last dimension."""
    rank = max(tensor.ndim for tensor in tensors)
    result = [Dimension(ONE, Kind.Broadcast)] * rank
    pairs = []
    for tensor in tensors:
        for place, dimension in enumerate(tensor._visible(), rank - tensor.ndim):
            if result[place].kind is Kind.Broadcast:
                result[place] = dimension
            elif dimension.kind is not Kind.Broadcast and dimension.extent != result[place].extent:
                pairs.append((place, result[place].extent, dimension.extent))
    if pairs:
        fusion, names = tensors[0].fusion, " and ".join(tensor.name for tensor in tensors)
        with fusion._defining():
            for place, a, b in pairs:
                fusion._equate(a, b, f"Dimension {place} in {operation} of {names}")
    return result


def promoted(operands: Sequence[Tensor | Number]) -> torch.dtype:
    """As in torch, numbers and tensors of no dimensions only matter if of a higher category."""

    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype is not torch.bool)

    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, int | float):
            ranks[2].append({bool: torch.bool, int: torch.int64}.get(type(x), torch.float32))
        else:
            ranks[x.ndim == 0].append(x.dtype)
    return max((reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes), key=category)


def pointwise(
    function: str, *operands: Tensor | Number, dtype: torch.dtype | None = None
) -> Tensor:
    fusion = fusion_of(operands, function)
    operands = tuple(float(x) if isinstance(x, float) else x for x in operands)
    if any(isinstance(x, int) and not -(2**63) < x < 2**63 for x in operands):
        raise DefinitionError(f"An integer in {function} does not fit in 64 bits.")
    if function == "pow" and type(operands[1]) in (int, float) and operands[1] in (2, 3):
        base = operands[0]
        if promoted(operands) is promoted([base]) is not torch.bool:  # the usual powers, cheaply
            return reduce(lambda a, b: pointwise("mul", a, b), [base] * int(operands[1]))  # type: ignore[arg-type, return-value]
    selects = function in ("where", "rarely")
    if selects and promoted(operands[:1]) is not torch.bool:
        raise DefinitionError("The condition of where must be boolean. Compare it with 0 first.")
    common = promoted(operands[selects:])
    if function in BITWISE and common.is_floating_point:
        raise DefinitionError(f"{function} takes integers or booleans, not {common}.")
    if common is torch.bool and function not in _DEFINED_ON_BOOLEANS:
        raise DefinitionError(f"{function} is not defined on booleans. Cast them first.")
    if function in COMPARISONS:
        common = torch.bool
    elif function in REAL_VALUED and not common.is_floating_point:
        common = torch.float32
    tensors = [x for x in operands if not isinstance(x, int | float)]
    dimensions = common_dimensions(tensors, function)
    uses = tuple(
        x if isinstance(x, int | float) else x._use(len(dimensions) - x.ndim) for x in operands
    )
    return fusion._add(Pointwise(uses, function), dimensions, dtype or common, function)


def _operator(function: str, swapped: bool = False) -> Callable[..., Tensor]:
    def apply(*operands: Tensor | Number) -> Tensor:
        return pointwise(function, *(operands[::-1] if swapped else operands))

    return apply


class Arithmetic:
    """Python's operators on tensors. `==` stays identity; `ops.eq` compares elements."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return _Identity.Same if self is other else _Identity.Different

    def __ne__(self, other: object) -> Any:
        return _Identity.Different if self is other else _Identity.Same

    def __bool__(self: Any) -> bool:
        if self.dtype is torch.bool:
            raise DefinitionError(
                f"{self.name} has no value until the program runs, so Python's if, and, or, max "
                "and min cannot test it. Use ops.where, &, |, ops.maximum or ops.minimum."
            )
        return True

    def __matmul__(self: Any, other: Tensor) -> Tensor:
        from fuser.ir.ops import matmul  # built on this module

        return matmul(self, other)
