"""Keeping addresses out of registers, in kernels whose sums leave few.

NVRTC works out ahead of a loop all that the loop does not change, such as every swizzled address
and descriptor, and then spills them. So each loop gets a copy of an index that it cannot see into.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.kernel_ir import Apply, Body, For, Index, Let, Queue, Statement, While
from fuser.codegen.traversal import calls, map_statements, substitute, writes
from fuser.ir.graph.enums import ParallelType

_MOST_SUMS = 3  # that leave room


def forget_addresses(body: Body, nests: Nests) -> Body:
    """A lane's are worked out for each tile, and a warpgroup's, which are cheap, for each step."""
    sums = len(writes(tuple(call for call in calls(body) if call.queue is Queue.Wgmma)))
    tiles = nests.persistent and nests.persistent.variable

    def anew(loop: Statement) -> Statement:
        if isinstance(loop, While) and sums:
            return _forgetting(loop, ParallelType.TIDx, "lane", nests)
        if isinstance(loop, For) and loop.variable == tiles and sums > 1:
            loop = _forgetting(loop, ParallelType.TIDx, "lane", nests)
        if isinstance(loop, For) and not loop.unroll and sums > _MOST_SUMS:
            return _forgetting(loop, ParallelType.TIDz, "group", nests)
        return loop

    return map_statements(body, anew)


def _forgetting(loop: For | While, kind: ParallelType, name: str, nests: Nests) -> Statement:
    for old in nests.variables_of(kind):
        new = nests.arguments.names.variable(name, old.limit, old.depth)
        value = Apply(f"opaque<{old.limit}>({{}})", (Index(old.expr),))
        loop = replace(loop, body=(Let(new, value), *substitute(loop.body, {old: new.expr})))
    return loop
