"""Python's operators on a fusion's tensors, and the check of what they are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Self

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.records import Node, Number
from fuser.ir.graph.reductions import matrix_product


class _Identity(Enum):
    """What `==` gives. It is no bool, or a mask made of it would silently be one constant."""

    Same = True
    Different = False

    def __bool__(self) -> bool:
        return self is _Identity.Same


def operands_of(operands: Sequence[object], operation: str) -> list[Node | Number]:
    """The nodes and numbers behind an operation's arguments, which must be of one fusion."""
    found: list[Node | Number] = []
    for operand in operands:
        if isinstance(operand, _Identity):
            raise DefinitionError(
                f"{operation} was given the result of == or !=, which ask whether two tensors are "
                "the same one. Compare elements with ops.eq or ops.ne."
            )
        if not isinstance(operand, Operators | int | float):
            raise DefinitionError(
                f"{operation} takes a fusion's tensors and Python numbers, not "
                f"{type(operand).__name__}. Pass data in through fusion.input."
            )
        found.append(operand._node if isinstance(operand, Operators) else operand)
    nodes = [x for x in found if isinstance(x, Node)]
    if not nodes:
        raise DefinitionError(f"{operation} needs a tensor of a fusion among its operands.")
    if any(node.graph is not nodes[0].graph for node in nodes):
        names = " and ".join(node.name for node in nodes)
        raise DefinitionError(f"The operands of {operation}, {names}, are of different fusions.")
    return found


def nodes_of(operands: Sequence[object], operation: str) -> list[Node]:
    """Likewise, for an operation that takes no numbers."""
    nodes = [x for x in operands_of(operands, operation) if isinstance(x, Node)]
    if len(nodes) < len(operands):
        raise DefinitionError(f"{operation} takes tensors, not numbers.")
    return nodes


def _operator(function: str, swapped: bool = False) -> Callable[..., Any]:
    def apply(self: Operators, *others: object) -> Any:
        operands = (*others, self) if swapped else (self, *others)
        return self._of(pointwise(function, *operands_of(operands, function)))

    return apply


class Operators:
    """`==` stays identity; `ops.eq` compares elements."""

    _node: Node

    def _of(self, node: Node) -> Self:
        """The handle of a result."""
        raise NotImplementedError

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

    def __bool__(self) -> bool:
        if self._node.dtype is torch.bool:
            raise DefinitionError(
                f"{self._node.name} has no value until the program runs, so Python's if, and, or, "
                "max and min cannot test it. Use ops.where, &, |, ops.maximum or ops.minimum."
            )
        return True

    def __matmul__(self, other: Self) -> Self:
        return self._of(matrix_product(*nodes_of((self, other), "matmul")))
