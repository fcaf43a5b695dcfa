"""Python's operators and torch's methods on a fusion's tensors, and the check of their operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any, Self

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.arithmetic import pointwise, promoted
from fuser.ir.graph.operations import is_scalar
from fuser.ir.graph.records import Node, Number
from fuser.ir.graph.sources import extent_value
from fuser.ir.index.expr import Expr
from fuser.language.detaching import detached, loses_gradient
from fuser.language.overwriting import check_not_overwritten, overwrite
from fuser.language.sizes import Size
from fuser.language.translations import (
    OPERATORS,
    PROPERTIES,
    TRACINGS,
    as_entry,
    translation_of,
    users_line,
    why_unknown,
)


class _Identity(Enum):
    """What `==` gives. It is no bool, or a mask made of it would silently be one constant."""

    Same = True
    Different = False

    def __bool__(self) -> bool:
        return self is _Identity.Same


def operands_of(operands: Sequence[object], operation: str) -> list[Node | Number]:
    """The nodes and numbers behind an operation's arguments, which must be of one fusion."""
    for operand in operands:
        if isinstance(operand, _Identity):
            raise DefinitionError(
                f"{operation} was given the result of == or !=, which ask whether two tensors are "
                "the same one. Compare elements with ops.eq or ops.ne."
            )
        if not isinstance(operand, Operators | int | float | Expr | Size):
            raise DefinitionError(
                f"{operation} takes a fusion's tensors and Python numbers, not "
                f"{type(operand).__name__}. Pass data in through fusion.input, or as an argument "
                "of a fused function."
            )
    nodes = [x._node for x in operands if isinstance(x, Operators)]
    if not nodes:
        raise DefinitionError(f"{operation} needs a tensor of a fusion among its operands.")
    if any(node.graph is not nodes[0].graph for node in nodes):
        names = " and ".join(node.name for node in nodes)
        raise DefinitionError(f"The operands of {operation}, {names}, are of different fusions.")

    for node in nodes:
        check_not_overwritten(node)

    def behind(x: Any) -> Node | Number:
        if isinstance(x, Size):
            return _as_python_int(extent_value(nodes[0].graph, x.extent), nodes)
        if isinstance(x, Expr):
            return extent_value(nodes[0].graph, x)
        if not isinstance(x, Operators):
            return x
        return detached(x._node) if loses_gradient(x._node) else x._node

    return [behind(x) for x in operands]


def _as_python_int(size: Node, others: Sequence[Node]) -> Node:
    """Beside booleans that is an int64, and beside any other tensor it has no type of its own."""
    dtype = promoted([*others, 0])
    return size if promoted([*others, size]) is dtype else pointwise("cast", size, dtype=dtype)


def nodes_of(operands: Sequence[object], operation: str) -> list[Node]:
    """Likewise, for an operation that takes no numbers."""
    nodes = [x for x in operands_of(operands, operation) if isinstance(x, Node)]
    if len(nodes) < len(operands):
        raise DefinitionError(f"{operation} takes tensors, not numbers.")
    return nodes


def _operator(name: str, function: str = "", swapped: bool = False) -> Callable[..., Any]:
    """In a Fusion it adds exactly one tensor, which a schedule may count on."""
    function = function or name

    def apply(self: Operators, *others: object) -> Any:
        operands = (*others, self) if swapped else (self, *others)
        if self._is_traced:
            return translation_of(OPERATORS[name])(*operands)
        return self._of(pointwise(function, *operands_of(operands, function)))

    return apply


def _both_ways(name: str, function: str = "") -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name, function), _operator(name, function, swapped=True)


def _in_place(name: str) -> Callable[..., Any]:
    def apply(self: Operators, other: object) -> Any:
        result = getattr(self, f"__{name}__")(other)
        if not self._is_traced or is_scalar(self._node):  # which was a Python number
            return result
        result = translation_of("__assign__")(self, result)
        if result._node is not self._node:
            overwrite(self._node)
        return result

    return apply


class Operators:
    """`==` is identity, but in a function that is being traced it compares elements."""

    _node: Node

    def _of(self, node: Node) -> Self:
        """The handle of a result."""
        raise NotImplementedError

    @property
    def _is_traced(self) -> bool:
        return self._node.graph in TRACINGS

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv", "div")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv", "floor_divide")
    __mod__, __rmod__ = _both_ways("mod", "remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("lshift", "shift_left")
    __rshift__, __rrshift__ = _both_ways("rshift", "shift_right")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert", "not")

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "sub", "mul", "truediv"))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, ("floordiv", "mod", "pow"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("and", "or", "xor"))
    __ilshift__, __irshift__ = map(_in_place, ("lshift", "rshift"))

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so numpy's numbers leave their operators to ours

    def __pos__(self) -> Self:
        return self

    def __matmul__(self, other: Self) -> Self:
        return translation_of("matmul")(self, other)

    def __eq__(self, other: object) -> Any:
        if self._is_traced and other is not None:
            return translation_of("eq")(self, other)
        return _Identity.Same if self is other else _Identity.Different

    def __ne__(self, other: object) -> Any:
        if self._is_traced and other is not None:
            return translation_of("ne")(self, other)
        return _Identity.Different if self is other else _Identity.Same

    def __bool__(self) -> bool:
        if self._is_traced or self._node.dtype is torch.bool:
            raise DefinitionError(
                f"{users_line()}: {self._node.name} has no value until the program runs, so "
                "Python's if, and, or, max and min cannot test it. Use ops.where, &, |, "
                "ops.maximum or ops.minimum."
            )
        return True

    def __float__(self) -> float:
        raise DefinitionError(
            f"{users_line()}: {self._node.name} has no value until the program runs, so it cannot "
            "become a Python number. Use torch's functions for math's."
        )

    __int__ = __float__

    # ---- Torch's spelling ----

    def __getitem__(self, index: object) -> Self:
        return translation_of("__getitem__")(self, index)

    def __setitem__(self, index: object, value: object) -> None:
        translation_of("__setitem__")(self, index, value)

    def __iter__(self) -> Iterator[Self]:
        return iter(translation_of("unbind")(self))

    def __len__(self) -> int:
        return translation_of("__len__")(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        translation = translation_of(name)
        if name == "where":
            return lambda condition, other: translation(condition, self, other)
        return translation(self) if name in PROPERTIES else functools.partial(translation, self)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and self._is_traced:  # as in x.data = y
            raise DefinitionError(f"{users_line()}: {why_unknown('__setitem__')}")
        super().__setattr__(name, value)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        name, operands = as_entry(function, tuple(operands))
        return translation_of(name)(*operands, **(keywords or {}))
