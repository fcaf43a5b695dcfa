"""The work that an extent of 0 takes away.

An empty tensor has no statement, and neither has one that only such tensors read. A reduction over
nothing is only filled with its identity: a product of depth 0 is 0, and loads no tile.
"""

from __future__ import annotations

from fuser.codegen.analysis.arguments import Arguments
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.layouts import Storage
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import ZERO


def idle_tensors(graph: Graph, arguments: Arguments) -> set[Node]:
    """Those that read no operand."""
    carried_on = {tensor.successor for tensor in graph.live.order}
    sums = (t.operation for t in graph.live.order if isinstance(t.operation, Reduce))
    carried_on |= {operation.start.tensor for operation in sums if operation.start}
    idle: set[Node] = set()
    for tensor in reversed(graph.live.order):
        space = arguments.space(tensor)
        is_empty = any(space.extent(Dim(dim)) == ZERO for dim in range(len(space.dimensions)))
        is_wanted = tensor.is_output or tensor in carried_on or not idle >= {*tensor.consumers}
        if is_empty or not is_wanted:
            idle.add(tensor)
    return idle


def relax_schedule(graph: Graph, idle: set[Node]) -> None:
    """An idle tensor has no pipeline and no panels. Teams need loads to keep them in step."""
    for tensor in idle:
        tensor.role, tensor.lags, tensor.stages = "", False, 1
        tensor.storage, tensor.swizzles = Storage(), ()
    for tensor in graph.live.order if idle else ():
        tensor.takes_turns, tensor.teams = False, 1
