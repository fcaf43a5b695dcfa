"""Keeping addresses out of registers, in kernels whose sums leave few.

NVRTC works out ahead of a loop all that the loop does not change, such as every swizzled address
and descriptor, and then spills them. So each loop gets a copy of an index that it cannot see into.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.kernel_ir import Apply, Body, Call, For, Index, Let, Queue, Statement, While
from fuser.codegen.passes.crowding import has_many_conditions, sums_of, tile_registers
from fuser.codegen.traversal import map_statements, reads, substitute, walk
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.index.expr import Expr, Var

_MANY_SUMS = 4
_ROOMY = 184  # registers of tiles
_NAMES = {ParallelType.TIDx: "lane", ParallelType.TIDy: "member", ParallelType.TIDz: "group"}


def forget_addresses(body: Body, nests: Nests) -> Body:
    """For each step if the sums are many, and for each tile if its steps are crowded.

    A step with many conditions forgets only its descriptors, which cost least to make again.
    """
    sums = len(sums_of(body))
    tiles = nests.persistent and nests.persistent.variable

    def forgetting(
        loop: For | While, kind: ParallelType, rename: Callable[[Body, dict[Var, Expr]], Body]
    ) -> For | While:
        for old in nests.variables_of(kind):
            new = nests.arguments.names.variable(_NAMES[kind], old.limit, old.depth)
            value = Apply(f"opaque<{old.limit}>({{}})", (Index(old.expr),))
            loop = replace(loop, body=(Let(new, value), *rename(loop.body, {old: new.expr})))
        return loop

    def anew(loop: Statement) -> Statement:
        if not (isinstance(loop, While) or (isinstance(loop, For) and not loop.unroll)):
            return loop
        if isinstance(loop, While):  # whose tiles take more numbers to describe
            is_needed = sums > 1
        else:
            is_needed = loop.variable == tiles and any(map(_is_crowded, walk(loop.body)))
        if sums >= _MANY_SUMS or is_needed:
            for kind in _NAMES:
                loop = forgetting(loop, kind, substitute)
        elif isinstance(loop, For) and has_many_conditions(loop, nests):
            loop = forgetting(loop, ParallelType.TIDz, _in_wgmmas)
        return loop

    return map_statements(body, anew)


def _in_wgmmas(body: Body, values: dict[Var, Expr]) -> Body:
    def renamed(statement: Statement) -> Statement:
        is_wgmma = isinstance(statement, Call) and statement.queue is Queue.Wgmma
        return substitute(statement, values) if is_wgmma else statement

    return map_statements(body, renamed)


def _is_crowded(loop: object) -> bool:
    """Whether steps of several products hold many registers, or need them for global loads."""
    if not isinstance(loop, For) or loop.unroll or len(sums_of(loop.body)) < 2:
        return False
    return any(x.memory is MemoryType.Global for x in reads(loop)) or tile_registers(loop) > _ROOMY
