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

_MANY_SUMS = 4
_NAMES = {ParallelType.TIDx: "lane", ParallelType.TIDy: "member", ParallelType.TIDz: "group"}


def forget_addresses(body: Body, nests: Nests) -> Body:
    """For each step if the sums are many, else for each tile. A plain product has room."""
    sums = len(writes(tuple(call for call in calls(body) if call.queue is Queue.Wgmma)))
    tiles = nests.persistent and nests.persistent.variable

    def anew(loop: Statement) -> Statement:
        if not (isinstance(loop, While) or (isinstance(loop, For) and not loop.unroll)):
            return loop
        fewest = 2 if isinstance(loop, While) or loop.variable == tiles else _MANY_SUMS
        for kind, name in _NAMES.items() if sums >= fewest else ():
            for old in nests.variables_of(kind):
                new = nests.arguments.names.variable(name, old.limit, old.depth)
                value = Apply(f"opaque<{old.limit}>({{}})", (Index(old.expr),))
                inner = substitute(loop.body, {old: new.expr})
                loop = replace(loop, body=(Let(new, value), *inner))
        return loop

    return map_statements(body, anew)
