"""The first step of every automatic schedule."""

from __future__ import annotations

from fuser.ir import primitives
from fuser.ir.graph.operations import Accumulated, Scatter
from fuser.ir.graph.records import Graph


def copy_in_registers(graph: Graph) -> None:
    """Make each output a copy that nothing reads, so that storing it is a statement of its own."""
    read = {output for output in graph.outputs if output.consumers}
    for output in (t for t in graph.outputs if not isinstance(t.operation, Accumulated | Scatter)):
        primitives.cache_before(output)
        if output in read:
            primitives.duplicate(output, output.consumers)
