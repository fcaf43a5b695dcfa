"""Wrapping lowered statements into a kernel: indices, shared memory, parameters and the launch."""

from __future__ import annotations

import textwrap

from fuser.arch.targets import MAX_CLUSTER
from fuser.codegen import interface
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Nests
from fuser.codegen.cuda.lines import WIDTH, wrapped
from fuser.codegen.cuda.printer import Printer
from fuser.codegen.header import with_helpers, words_of
from fuser.codegen.interface import Lowered
from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    C_TYPES,
    TEAM,
    THREAD,
    WARP,
    Access,
    Address,
    Apply,
    Body,
    Buffer,
    Call,
    For,
    If,
    Index,
    Let,
    Statement,
    Value,
    While,
    guard,
)
from fuser.codegen.passes import roles, tensor_memory
from fuser.codegen.passes.rings import Rings, start_counters
from fuser.codegen.passes.tidying import tidy
from fuser.codegen.passes.unrolling import unrolled_size
from fuser.codegen.traversal import calls, variables, walk
from fuser.errors import ScheduleError
from fuser.ir.enums import BLOCK_TYPES, THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.expr import ONE, Expr, less, product_of, total
from fuser.ir.fusion import Fusion
from fuser.ir.printing import identifier, main_operations

_LINEAR_BLOCK = "blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)"


def finish_kernel(
    fusion: Fusion, elements: Elements, rings: Rings, main: Body, helpers: dict[str, Body]
) -> Lowered:
    nests, arguments, target = elements.nests, elements.arguments, elements.target
    cluster, main_threads = nests.cluster, nests.threads * nests.teams
    if cluster > 1 and not (target.has_tma and cluster <= MAX_CLUSTER):
        raise ScheduleError(
            f"A cluster has up to {MAX_CLUSTER} blocks and needs sm_90a; got {cluster} on "
            f"{target.name}."
        )
    body, threads = roles.side_by_side(main, helpers, main_threads, target.capability in (90, 100))
    body = start_counters(rings.counters, body)
    body = tensor_memory.allocate(body, elements)
    if rings.setup:
        maps = [
            n for n, (_, p) in arguments.parameters.items() if isinstance(p, interface.TensorMap)
        ]
        setup = (*(Call("prefetch_map", (Apply(n),)) for n in maps), *rings.setup)
        # A block must outlive the other blocks' arrivals on its barriers.
        together = (Call("sync_cluster"),) if cluster > 1 else ()
        fence = Call("fence_barrier_init" if together else "fence_async_proxy")
        start = (*guard(less(THREAD, 1), *setup, fence), Call("__syncthreads"))
        body = (*start, *together, *body, *together)
    body = _with_indices(tidy(body), nests)

    accesses = [part for part in walk(body) if isinstance(part, Access)]
    lines = Printer(arguments, accesses).block(body)
    declarations, shared_bytes = _lay_out_shared(accesses, elements)
    indices = next(n for n, statement in enumerate((*body, None)) if not isinstance(statement, Let))
    lines[indices:indices] = declarations
    code = "\n".join(part for line in lines for part in wrapped(line))
    used = words_of(code)
    parameters = {name: entry for name, entry in arguments.parameters.items() if name in used}
    name = "fuser_" + identifier(fusion.name or "_".join(main_operations(fusion)))
    listed = ", ".join(f"{kind} {name}" for name, (kind, _) in parameters.items())
    head = "\n".join(wrapped(f"{name}({listed}) {{"))
    bounds = f"{threads}, 1" if helpers else f"{threads}"
    together_in = f" __cluster_dims__({cluster}, 1, 1)" if cluster > 1 else ""
    kernel = (
        f'{_summary(fusion)}\nextern "C" __global__ void __launch_bounds__({bounds}){together_in}\n'
        f"{head}\n{code}\n}}\n"
    )
    definitions = dict.fromkeys(call.definition for call in calls(body))

    x, y, z = (nests.sizes[kind] for kind in BLOCK_TYPES)
    private = {each.buffer for each in accesses if each.buffer.memory is MemoryType.Local}
    warps = -(-nests.threads // 32)
    return Lowered(
        name=name,
        cuda=with_helpers("\n\n".join([*filter(None, definitions), kernel])),
        variables=tuple(arguments.variables),
        parameters=tuple(meaning for _, meaning in parameters.values()),
        grid=(nests.persistent.extent if nests.persistent else x, y, z),
        is_persistent=nests.persistent is not None,
        threads=threads,
        shared_bytes=shared_bytes,
        work=(_work(main) * warps + total(map(_work, helpers.values())))
        * product_of((x, y, z))
        * cluster,
        statements=sum(map(unrolled_size, body)),
        local_bytes=sum(map(_bytes, private)),
        cluster=cluster,
    )


def _summary(fusion: Fusion) -> str:
    outputs, inputs = (
        ", ".join(identifier(tensor.name) for tensor in side)
        for side in (fusion.outputs, fusion.inputs)
    )
    text = f"Computes {outputs} from {inputs}. A size or stride ending in _byN is divided by N."
    return textwrap.fill(text, WIDTH, initial_indent="// ", subsequent_indent="// ")


def _with_indices(body: Body, nests: Nests) -> Body:
    """Define the thread's and block's indices that the body uses. Blocks are one-dimensional."""
    (x, y, z), cluster = nests.block, nests.cluster
    row = WARP // (x // 32) if x % 32 == 0 and not nests.threads % 32 else THREAD // x
    by_cluster = f" / {cluster}" if cluster > 1 else ""
    grid = (f"blockIdx.x{by_cluster}", "blockIdx.y", "blockIdx.z")
    threads = THREAD % x, row % y, row // y % z if nests.teams > 1 else row // y
    meanings: list[tuple[Expr, Value]] = [
        (THREAD, Apply("threadIdx.x")),
        (WARP, Apply("uniform({})", (Index(THREAD // 32),))),
        (TEAM, Index(WARP // 4)),
        *((nests.hardware[k], Index(at)) for k, at in zip(THREAD_TYPES, threads, strict=True)),
        *((nests.hardware[k], Apply(at)) for k, at in zip(BLOCK_TYPES, grid, strict=True)),
        (nests.hardware[ParallelType.Cluster], Apply(f"blockIdx.x % {cluster}")),
        (BLOCK, Apply(grid[0] if nests.persistent else _LINEAR_BLOCK)),
        (BLOCKS, Apply(f"gridDim.x{by_cluster} * gridDim.y * gridDim.z")),
    ]
    used = set(variables(body))
    for index, meaning in reversed(meanings):
        for variable in index.variables & used:
            body = (Let(variable, meaning), *body)
            used |= variables(meaning)
    return body


def _lay_out_shared(accesses: list[Access], elements: Elements) -> tuple[list[str], int]:
    """The lines that say where each buffer is, and the bytes that all take."""
    buffers = [
        b for b in dict.fromkeys(x.buffer for x in accesses) if b.memory is MemoryType.Shared
    ]
    addressed = {x.buffer for x in accesses if isinstance(x, Address)}
    indexed = {x.buffer for x in accesses if not isinstance(x, Address)}
    lines, end = ["  extern __shared__ __align__(1024) char shared[];"], 0
    if addressed.intersection(buffers):
        lines.append("  const u32 shared_at = __cvta_generic_to_shared(shared);")
    for buffer in sorted(buffers, key=lambda buffer: -buffer.alignment):
        start = -(-end // buffer.alignment) * buffer.alignment
        size = -(-_bytes(buffer) // 16) * 16  # NVRTC may widen a load to the whole vector
        end, kind, at = start + size, C_TYPES[buffer.dtype], f"{start}"
        if (teams := elements.nests.teams) > 1 and not buffer.is_ring:
            size = -(-size // buffer.alignment) * buffer.alignment
            end, at = start + teams * size, f"{start} + team * {size}"
        if buffer in indexed:
            lines.append(f"  {kind}* const {buffer.name} = ({kind}*)(shared + {at});")
        if buffer in addressed:
            lines.append(
                f"  const u32 {elements.arguments.names.address(buffer)} = shared_at + {at};"
            )
        lines[-1] += f"  // {buffer.layout}" if buffer.layout else ""
    target = elements.target
    if end > target.shared_bytes:
        sizes = ", ".join(f"{b.label} {_bytes(b)}" for b in buffers if b.label)
        raise ScheduleError(
            f"The schedule needs {end} bytes of shared memory ({sizes}), and {target.name} has "
            f"{target.shared_bytes}. Use smaller tiles or fewer stages."
        )
    return ([*lines, ""] if buffers else [""]), end


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.stages * buffer.dtype.itemsize


def _work(body: Body) -> Expr:
    """Roughly how many instructions a warp executes, over all the tiles of a persistent loop."""

    def of(statement: Statement) -> Expr:
        if isinstance(statement, For):
            return statement.variable.limit * _work(statement.body)
        if isinstance(statement, While):
            return statement.rounds * _work(statement.body)
        if isinstance(statement, If):
            return _work(statement.body or statement.otherwise)
        if isinstance(statement, Call) and statement.definition:
            return ONE * (statement.cost + statement.definition.count('"+f"'))
        return _work(statement.body) if hasattr(statement, "body") else ONE * 2

    return total(map(of, body))
