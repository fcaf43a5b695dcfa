"""A launch runs the grid in batches of whole clusters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from fuser.emulator.executor import Executor, cite, cite_instruction
from fuser.emulator.faults import WAIVABLE
from fuser.emulator.formats import equal_units
from fuser.emulator.machine import Launch, Machine
from fuser.emulator.memory import Allocation, Garbage, GlobalMemory, Span
from fuser.emulator.parser import Kernel
from fuser.emulator.program import Program, UnknownInstruction, prepare
from fuser.emulator.variables import Variables
from fuser.errors import EmulationError

STEP_BUDGET = 5_000_000  # about half a minute
_BATCH_THREADS = 8192
_BATCH_SHARED_BYTES = 4 << 20

# In every float type, the first is a NaN, which survives a product with zero, and the second is
# large, which survives a maximum.
_GARBAGE_BYTES = 0xFF, 0x7B


@dataclass(frozen=True)
class Report:
    """Instructions run, counted once for each warp, and extra passes over shared memory."""

    instructions: int
    bank_conflicts: int


def launch(
    ptx: str,
    *,
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int,
    params: Sequence[bytes],
    memory: Sequence[Allocation],
    source: str | None = None,
    waive: Collection[str] = (),
    step_budget: int = STEP_BUDGET,
) -> Report:
    """Run the one kernel of `ptx`, and raise EmulationError at its first fault.

    `shared_bytes` is the dynamic shared memory, `params` holds the bytes of each parameter,
    `source` is the CUDA that messages quote, and `waive` names checks to leave out. A batch of
    blocks that takes more than `step_budget` steps is a runaway loop.
    """
    if unknown := set(waive) - WAIVABLE:
        raise EmulationError(f"Cannot waive {sorted(unknown)}. Choose from {sorted(WAIVABLE)}.")
    try:
        program = prepare(ptx)
    except UnknownInstruction as error:
        place = cite_instruction(error.instruction, source)
        raise EmulationError(f"Unknown instruction: {place}") from None
    kernel = program.kernel
    cluster = kernel.directives.get("reqnctapercluster", (1, 1, 1))
    _check_dimensions(kernel, grid, block, cluster)
    variables = Variables(kernel, params, shared_bytes)
    spans = [Span(each) for each in [*memory, *variables.allocations] if each.size]
    plan = Launch(kernel.target, grid, block, cluster, variables, waive)
    blocks = min(
        _BATCH_THREADS // (32 * plan.block_warps), _BATCH_SHARED_BYTES // variables.shared_end
    )
    clusters, size = range(prod(grid) // prod(cluster)), max(1, blocks // prod(cluster))
    with np.errstate(all="ignore"):
        reports = [
            _run_batch(program, plan, clusters[first : first + size], spans, source, step_budget)
            for first in clusters[::size]
        ]
    return Report(
        sum(each.instructions for each in reports), sum(each.bank_conflicts for each in reports)
    )


def _run_batch(
    program: Program,
    plan: Launch,
    clusters: range,
    spans: list[Span],
    source: str | None,
    step_budget: int,
) -> Report:
    """Computing with garbage is harmless as long as it is dropped. So a batch that read any is
    taken back and run again with other garbage, and must then leave the same results."""

    def run(garbage_byte: int) -> tuple[GlobalMemory, Report]:
        memory = GlobalMemory(spans, Garbage(garbage_byte))
        machine = Machine(plan, clusters, memory)
        executor = Executor(program, machine, source)
        executor.run(step_budget)
        machine.release()
        return memory, Report(executor.instructions, machine.shared.bank_conflicts)

    first, report = run(_GARBAGE_BYTES[0])
    if first.garbage.was_read and "uninitialized" not in plan.waived:
        results = [(write, write.present()) for write in reversed(first.journal)]
        for write, _ in results:
            write.undo()
        second, _ = run(_GARBAGE_BYTES[1])
        differing = [
            write for write, result in results if not equal_units(write.present(), result).all()
        ]
        if sum(len(w.indices) for w in second.journal) > sum(len(w.indices) for w in first.journal):
            lines = {write.line for write in first.journal}
            differing += sorted(second.journal, key=lambda write: write.line in lines)
        if differing:
            raise EmulationError(
                f"Uninitialized value: what is stored to {differing[0].span.allocation.name} "
                "depends on memory or a register that was never written.\n"
                f"  The store is at {cite(differing[0].line, source)}"
            )
    return report


def _check_dimensions(
    kernel: Kernel, grid: tuple[int, ...], block: tuple[int, ...], cluster: tuple[int, ...]
) -> None:
    most_threads = prod(kernel.directives.get("maxntid", (1024,)))
    if min(block) < 1 or prod(block) > most_threads or block[2] > 64:
        raise EmulationError(f"Block {block} must have 1 to {most_threads} threads, 64 along z.")
    if tuple(block) != (required := kernel.directives.get("reqntid", tuple(block))):
        raise EmulationError(f"Block {block} must be {required} for this kernel.")
    if min(grid) < 1 or grid[0] >= 1 << 31 or max(grid[1:]) >= 1 << 16:
        raise EmulationError(f"Grid {grid} must be positive and below (2^31, 2^16, 2^16).")
    if any(size % part for size, part in zip(grid, cluster, strict=True)):
        raise EmulationError(f"Grid {grid} must be a multiple of the cluster {cluster}.")
