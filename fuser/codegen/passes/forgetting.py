"""Keeping addresses out of registers, in kernels whose sums leave few.

NVRTC works out ahead of a loop all that the loop does not change, such as every swizzled address
and descriptor, and then spills them. So each loop gets a copy of an index that it cannot see into.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Declare,
    For,
    Index,
    Let,
    Queue,
    Statement,
    While,
)
from fuser.codegen.traversal import calls, map_statements, reads, substitute, walk, writes
from fuser.ir.graph.enums import MemoryType, ParallelType

_MANY_SUMS = 4
_ROOMY = 184  # registers of tiles
_NAMES = {ParallelType.TIDx: "lane", ParallelType.TIDy: "member", ParallelType.TIDz: "group"}


def forget_addresses(body: Body, nests: Nests) -> Body:
    """For each step if the sums are many, and for each tile if its steps are crowded."""
    sums = len(_sums(body))
    tiles = nests.persistent and nests.persistent.variable

    def anew(loop: Statement) -> Statement:
        if not (isinstance(loop, While) or (isinstance(loop, For) and not loop.unroll)):
            return loop
        if isinstance(loop, While):  # whose tiles take more numbers to describe
            is_needed = sums > 1
        else:
            is_needed = loop.variable == tiles and any(map(_is_crowded, walk(loop.body)))
        if sums < _MANY_SUMS and not is_needed:
            return loop
        for kind, name in _NAMES.items():
            for old in nests.variables_of(kind):
                new = nests.arguments.names.variable(name, old.limit, old.depth)
                value = Apply(f"opaque<{old.limit}>({{}})", (Index(old.expr),))
                inner = substitute(loop.body, {old: new.expr})
                loop = replace(loop, body=(Let(new, value), *inner))
        return loop

    return map_statements(body, anew)


def _sums(body: Body) -> list[Buffer]:
    return writes(tuple(call for call in calls(body) if call.queue is Queue.Wgmma))


def _is_crowded(loop: object) -> bool:
    """Whether steps of several products hold many registers, or need them for global loads."""
    if not isinstance(loop, For) or loop.unroll or len(sums := _sums(loop.body)) < 2:
        return False
    brief = {part.buffer for part in walk(loop) if isinstance(part, Declare)}
    carried = {x for x in writes(loop) if x.memory is MemoryType.Local} - brief
    loads = any(x.memory is MemoryType.Global for x in reads(loop))
    return loads or sum(x.bytes // 4 for x in carried.union(sums)) > _ROOMY
