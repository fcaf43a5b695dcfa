"""Owning, filling and reading tensor memory, for one block or for two neighbours in a cluster."""

from collections.abc import Callable, Iterator

import numpy as np

from fuser.emulator.decoding import Operation, Run, Together, decodes
from fuser.emulator.formats import Array
from fuser.emulator.instructions.conversion import take_space
from fuser.emulator.instructions.descriptors import TCGEN05_VERSION, read_pieces
from fuser.emulator.instructions.loads import store
from fuser.emulator.instructions.mbarriers import Mbarriers, barrier_places
from fuser.emulator.machine import Machine
from fuser.emulator.ordering import FINISHED, Kind
from fuser.emulator.tensor_memory import COPYING, LANES, Region, TensorMemory, misuse

# (thread of the warp, register) -> (lane, column). The upper threads of 16x32bx2 move further on.
_SHAPES: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "32x32b": lambda t, i: (t, i),
    "16x32bx2": lambda t, i: (t & 15, i),
    "16x64b": lambda t, i: ((t >> 2) + 8 * (t & 1), (t >> 1 & 1) + 2 * i),
    "16x128b": lambda t, i: ((t >> 2) + 8 * (i & 1), (t & 3) + 4 * (i >> 1)),
    "16x256b": lambda t, i: ((t >> 2) + 8 * (i >> 1 & 1), 2 * (t & 3) + (i & 1) + 8 * (i >> 2)),
}


def _each_warp(machine: Machine, *operands: Array) -> Iterator[tuple[int, ...]]:
    """Each active warp, with the one value that its threads give for each operand."""
    machine.active.require_whole_warps()
    by_warp = [operand.reshape(-1, 32) for operand in operands]
    if any((values != values[:, :1]).any() for values in by_warp):
        raise misuse("the threads of a warp must agree on the operands")
    firsts = [values[:, 0].tolist() for values in by_warp]
    return zip(machine.active.warps.tolist(), *firsts, strict=True)


def group_size(op: Operation) -> int:
    return int(op.need("cta_group::1", "cta_group::2")[-1])


def group_of(machine: Machine, warp: int, size: int) -> range:
    """The blocks that a warp's instruction works for."""
    if machine.cluster_size % size:
        raise misuse("cta_group::2 needs a cluster of an even number of blocks", 32 * warp)
    first = warp // machine.launch.block_warps // size * size
    return range(first, first + size)


@decodes("tcgen05.alloc")
def _allocate(op: Operation) -> Run:
    group_size(op), op.need("sync"), op.need("aligned"), op.need("b32")
    space, op.step.together = take_space(op), Together.WARP
    address, counts = op.address(op.operands[0]), op.picked(op.operands[1], "u32")

    def run(machine: Machine) -> None:
        for warp, to, count in _each_warp(machine, address(machine), counts(machine)):
            first = machine.unit(TensorMemory).allocate(warp // machine.launch.block_warps, count)
            threads = 32 * warp + np.arange(32)
            store(machine, space, threads, np.full(32, to), np.full(32, first, np.uint32))

    return run


@decodes("tcgen05.dealloc")
def _free(op: Operation) -> Run:
    size = group_size(op)
    op.need("sync"), op.need("aligned"), op.need("b32")
    address, counts = (op.picked(operand, "u32") for operand in op.operands)
    op.step.together = Together.WARP

    def run(machine: Machine) -> None:
        for warp, first, count in _each_warp(machine, address(machine), counts(machine)):
            machine.unit(TensorMemory).free(group_of(machine, warp, size), warp, first, count)

    return run


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Operation) -> Run:
    group_size(op), op.need("sync"), op.need("aligned")
    op.step.together = Together.WARP

    def run(machine: Machine) -> None:
        for (warp,) in _each_warp(machine):
            block = warp // machine.launch.block_warps
            machine.unit(TensorMemory).blocks[block].relinquished = True

    return run


_Pieces = Callable[[Machine], Iterator[tuple[int, Region, slice, Array]]]


def _pieces(op: Operation, address_text: str, registers: int, split: list[str]) -> _Pieces:
    """For a load or store, each rectangle: its warp, its region, the active threads that it
    serves, and the position in the region of each [register, thread]."""
    shape, op.step.together = op.need(*_SHAPES), Together.WARP
    op.need_numbers(r"x(\d+)"), op.need("b32")
    offsets = [0, int(split[0], 0)] if shape == "16x32bx2" else [0]
    threads = 32 // len(offsets)
    register, thread = np.indices((registers, threads))
    lane, column = _SHAPES[shape](thread, register)
    lanes, width = np.arange(lane.max() + 1), int(column.max()) + 1
    positions, address = lane * width + column, op.address(address_text)

    def pieces(machine: Machine) -> Iterator[tuple[int, Region, slice, Array]]:
        memory = machine.unit(TensorMemory)
        for index, (warp, start) in enumerate(_each_warp(machine, address(machine))):
            lowest = warp % machine.launch.block_warps % 4 * 32
            if not lowest <= start >> 16 <= lowest + 32 - len(lanes):
                rule = f"this warp may touch lanes {lowest} to {lowest + 31}, not {start >> 16}"
                raise misuse(rule, 32 * warp)
            for half, offset in enumerate(offsets):
                first = 32 * index + threads * half
                region = memory.region(32 * warp, start + offset, lanes, width)
                yield warp, region, slice(first, first + threads), positions

    return pieces


@decodes("tcgen05.ld.sync.aligned")
def _load(op: Operation) -> Run:
    """The ISA respects a use of the registers before the wait, so only memory is watched."""
    writers = op.targets(op.operands[0], "b32")
    pieces = _pieces(op, op.operands[1], len(writers), op.operands[2:])

    def run(machine: Machine) -> None:
        memory = machine.unit(TensorMemory)
        values = np.empty((len(writers), machine.active.count), np.uint32)
        for warp, region, threads, positions in pieces(machine):
            values[:, threads] = memory.read(region, warp, Kind.TCGEN05_LD).take(positions)
        for write, value in zip(writers, machine.active.spread(values), strict=True):
            write(machine.registers, value)

    return run


@decodes("tcgen05.st.sync.aligned")
def _store(op: Operation) -> Run:
    readers = op.each_picked(op.operands[-1], "b32")
    pieces = _pieces(op, op.operands[0], len(readers), op.operands[1:-1])

    def run(machine: Machine) -> None:
        values = np.array([read(machine) for read in readers])
        for warp, region, threads, positions in pieces(machine):
            words = np.empty(positions.size, np.uint32)
            words[positions] = values[:, threads]
            rows = words.reshape(len(region.lanes), -1)
            machine.unit(TensorMemory).write(region, warp, Kind.TCGEN05_ST, rows)

    return run


@decodes("tcgen05.cp")
def _copy(op: Operation) -> Run:
    """32 rows of 16 bytes, to each quarter of the lanes. It queues with the thread's MMAs."""
    size, _, _ = group_size(op), op.need("32x128b"), op.need("warpx4")
    operands = op.address(op.operands[0]), op.picked(op.operands[1], "b64")

    def run(machine: Machine) -> None:
        memory, values = machine.unit(TensorMemory), (read(machine).tolist() for read in operands)
        for thread, to, descriptor in zip(machine.active.threads.tolist(), *values, strict=True):
            who = machine.accessor(Kind.TCGEN05_MMA, np.array([thread]))
            for block in group_of(machine, thread >> 5, size):
                beside = block - thread // machine.block_threads
                rows = read_pieces(machine, [descriptor], who, 32, True, TCGEN05_VERSION, beside, 1)
                region = memory.region(block * machine.block_threads, to, np.arange(LANES), 4)
                words = np.tile(rows.view(np.uint32).reshape(32, 4), (4, 1))
                memory.write(region, thread >> 5, Kind.TCGEN05_MMA, words, COPYING)
            memory.last_mma[thread] = machine.ordering.tick()

    return run


@decodes("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def _wait(op: Operation) -> Run:
    kind = Kind.TCGEN05_LD if "::ld" in op.name else Kind.TCGEN05_ST
    op.step.together = Together.WARP
    return lambda machine: machine.unit(TensorMemory).wait(kind, machine.active.warps)


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(op: Operation) -> Run:
    fence = TensorMemory.fence_before if "before" in op.name else TensorMemory.fence_after
    return lambda machine: fence(machine.unit(TensorMemory), machine.active.warps)


@decodes("tcgen05.commit")
def _commit(op: Operation) -> Run:
    group_size(op), op.need("mbarrier::arrive::one")
    places = barrier_places(op, op.operands[0])
    receivers = op.picked(op.operands[1], "b16") if op.take("multicast::cluster") else None

    def run(machine: Machine) -> None:
        ordering, stride, size = machine.ordering, machine.shared.stride, machine.cluster_size
        memory, barriers = machine.unit(TensorMemory), machine.unit(Mbarriers)
        threads, masks = machine.active.threads, receivers(machine) if receivers else None
        warps = threads >> 5
        memory.fence_before(warps)
        clocks = ordering.release(warps)
        own = np.arange(len(warps)), FINISHED, ordering.agents(Kind.TCGEN05_MMA, warps)
        clocks[own] = np.maximum(clocks[own], memory.last_mma[threads])
        for index, place in enumerate(places(machine).tolist()):
            targets = [place]
            if masks is not None:
                first = place - place // stride % size * stride
                targets = [
                    first + rank * stride for rank in range(size) if masks[index] >> rank & 1
                ]
            for target in targets:
                barriers.signal(barriers.find(target, warps[index, None]), clocks[index], 1)

    return run
