"""A whole kernel: its source, its parameters and its launch."""

from __future__ import annotations

import textwrap

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.cuda.lines import WIDTH, wrapped
from fuser.codegen.cuda.printer import Printer
from fuser.codegen.cuda.shared_memory import lay_out_shared
from fuser.codegen.header import with_helpers, words_of
from fuser.codegen.instructions.reductions import walks_down_rows
from fuser.codegen.interface import Effort, Lowered
from fuser.codegen.kernel_ir import Access, Body, Let
from fuser.codegen.passes.unrolling import unrolled_size
from fuser.codegen.traversal import calls, walk
from fuser.ir.graph.enums import BLOCK_TYPES, MemoryType, ParallelType
from fuser.ir.graph.naming import identifier, main_operations
from fuser.ir.graph.records import Graph


def print_kernel(
    graph: Graph, body: Body, elements: Elements, threads: int, work: Effort
) -> Lowered:
    nests, arguments = elements.nests, elements.arguments
    cluster, has_helpers = nests.cluster, threads > nests.threads * nests.teams
    accesses = [part for part in walk(body) if isinstance(part, Access)]
    lines = Printer(arguments, accesses).block(body)
    declarations, shared_bytes = lay_out_shared(accesses, elements)
    indices = next(n for n, statement in enumerate((*body, None)) if not isinstance(statement, Let))
    lines[indices:indices] = [*declarations, ""] if declarations or indices else []
    code = "\n".join(part for line in lines for part in wrapped(line))
    used = words_of(code)
    parameters = {name: entry for name, entry in arguments.parameters.items() if name in used}
    name = "fuser_" + identifier(graph.name or "_".join(main_operations(graph)))
    listed = ", ".join(f"{kind} {name}" for name, (kind, _) in parameters.items())
    head = "\n".join(wrapped(f"{name}({listed}) {{"))
    bounds = f"{threads}, 1" if has_helpers or walks_down_rows(elements) else f"{threads}"
    together_in = f" __cluster_dims__({cluster}, 1, 1)" if cluster > 1 else ""
    kernel = (
        f'{_summary(graph)}\nextern "C" __global__ void __launch_bounds__({bounds}){together_in}\n'
        f"{head}\n{code}\n}}\n"
    )
    definitions = dict.fromkeys(call.definition for call in calls(body))

    x, y, z = (nests.sizes[kind] for kind in BLOCK_TYPES)
    private = {each.buffer for each in accesses if each.buffer.memory is MemoryType.Local}
    tiles = nests.persistent and nests.persistent.kind
    return Lowered(
        name=name,
        cuda=with_helpers("\n\n".join([*filter(None, definitions), kernel])),
        variables=tuple(arguments.variables),
        parameters=tuple(meaning for _, meaning in parameters.values()),
        grid=(nests.persistent.extent if nests.persistent else x, y, z),
        is_persistent=nests.persistent is not None,
        threads=threads,
        shared_bytes=shared_bytes,
        work=work,
        statements=sum(map(unrolled_size, body)),
        local_bytes=sum(buffer.bytes for buffer in private),
        cluster=cluster,
        may_start_early=elements.target.overlaps_launches,
        shares_tiles=tiles is ParallelType.StreamK or nests.tile_space is not None,
        draws_tiles=tiles is ParallelType.Queue,
        cleared=tuple(arguments.cleared),
    )


def _summary(graph: Graph) -> str:
    outputs, inputs = (
        ", ".join(identifier(tensor.name) for tensor in side)
        for side in (graph.outputs, graph.inputs)
    )
    text = f"Computes {outputs} from {inputs}. A size or stride ending in _byN is divided by N."
    return textwrap.fill(text, WIDTH, initial_indent="// ", subsequent_indent="// ")
