"""What a kernel does before its work: finding its place in the grid, and preparing barriers."""

from __future__ import annotations

from fuser.arch.targets import MAX_CLUSTER
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Nests
from fuser.codegen.call_kinds import AwaitEarlier
from fuser.codegen.interface import TensorMap
from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    TEAM,
    THREAD,
    WARP,
    Apply,
    Body,
    Call,
    Index,
    Let,
    Value,
    guard,
)
from fuser.codegen.passes import tensor_memory
from fuser.codegen.passes.rings import Rings
from fuser.codegen.traversal import variables
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import BLOCK_TYPES, THREAD_TYPES, ParallelType
from fuser.ir.index.expr import Expr, less

_LINEAR_BLOCK = "blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)"
_ALL_BLOCKS = "gridDim.x * gridDim.y * gridDim.z"


def set_up(body: Body, elements: Elements, rings: Rings) -> Body:
    cluster, target = elements.nests.cluster, elements.target
    if cluster > 1 and not (target.has_tma and cluster <= MAX_CLUSTER):
        raise ScheduleError(
            f"A cluster has up to {MAX_CLUSTER} blocks and needs sm_90a; got {cluster} on "
            f"{target.name}."
        )
    counters = (Let(counter, Apply("0"), is_counter=True) for counter in rings.counters)
    earlier = (AwaitEarlier("await_earlier_kernels"),) if target.overlaps_launches else ()
    body = tensor_memory.allocate((*earlier, *counters, *body), elements)
    if not rings.setup:
        return body
    prefetches = (
        Call("prefetch_map", (Apply(name),))
        for name, (_, meaning) in elements.arguments.parameters.items()
        if isinstance(meaning, TensorMap)
    )
    together = (Call("sync_cluster"),) if cluster > 1 else ()
    fence = Call("fence_barrier_init" if together else "fence_async_proxy")
    first = guard(less(THREAD, 1), *prefetches, *rings.setup, fence)
    return (*first, Call("__syncthreads"), *together, *body)


def define_indices(body: Body, nests: Nests) -> Body:
    """Define the thread's and block's indices that the body uses. Blocks are one-dimensional."""
    (x, y, z), cluster = nests.block, nests.cluster
    row = WARP // (x // 32) if x % 32 == 0 and not nests.threads % 32 else THREAD // x
    by_cluster = f" / {cluster}" if cluster > 1 else ""
    first = "gridDim.x - 1 - blockIdx.x" if nests.counts_down else f"blockIdx.x{by_cluster}"
    grid = (first, "blockIdx.y", "blockIdx.z")
    threads = THREAD % x, row % y, row // y % z if nests.teams > 1 else row // y
    meanings: list[tuple[Expr, Value]] = [
        (THREAD, Apply("threadIdx.x")),
        (WARP, Apply("uniform({})", (Index(THREAD // 32),))),
        (TEAM, Index(WARP // 4)),
        *((nests.hardware[k], Index(at)) for k, at in zip(THREAD_TYPES, threads, strict=True)),
        *((nests.hardware[k], Apply(at)) for k, at in zip(BLOCK_TYPES, grid, strict=True)),
        (nests.hardware[ParallelType.Cluster], Apply(f"blockIdx.x % {cluster}")),
        (BLOCK, Apply(grid[0] if nests.persistent else _LINEAR_BLOCK)),
        (BLOCKS, Apply(f"gridDim.x{by_cluster}" if nests.persistent else _ALL_BLOCKS)),
    ]
    used = set(variables(body))
    for index, meaning in reversed(meanings):
        for variable in index.variables & used:
            body = (Let(variable, meaning), *body)
            used |= variables(meaning)
    return body
