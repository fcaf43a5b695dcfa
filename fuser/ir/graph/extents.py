"""Extents that operations need equal, and how a message shows one."""

from __future__ import annotations

from fuser.errors import DefinitionError
from fuser.ir.graph.operations import is_extent
from fuser.ir.graph.records import Graph
from fuser.ir.index.expr import Expr, Var


def describe_extent(graph: Graph, extent: Expr) -> str:
    def name_of(symbol: Var) -> str:
        number, dim = graph.symbols[symbol]
        source = graph.inputs[number]
        return source.name if is_extent(source) else f"{source.name}.shape[{dim}]"

    return extent.text(name_of)


def is_like_a_length(number: Expr) -> bool:
    """Whether it is positive unless a tensor is empty, as n * m is, and n - m and n % 4 are not."""
    return number.substitute({symbol: symbol.expr + 1 for symbol in number.variables}).low > 0


def equate(graph: Graph, a: Expr, b: Expr, context: str) -> None:
    """Require two extents to be equal: now if they are numbers, else at the call."""
    a, b = graph.resolve(a), graph.resolve(b)
    if a == b:
        return
    if (a - b).value is not None:
        shown = f"{describe_extent(graph, a)} and {describe_extent(graph, b)}"
        raise DefinitionError(f"{context}: the extents {shown} differ.")
    if a.constant == b.constant:  # m + 1 = n + 1
        a, b = a - a.constant, b - b.constant
    for old, new in sorted([(a, b), (b, a)], key=lambda pair: pair[0].key, reverse=True):
        if isinstance(symbol := old.atom, Var) and symbol not in new.variables:
            graph.bind(symbol, new)
            return
    if not any((a, b) == known[:2] for known in graph.constraints):
        graph.constraints.append((a, b, context))
