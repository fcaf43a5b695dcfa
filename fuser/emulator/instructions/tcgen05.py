"""Blackwell's tensor cores, for one block or for a pair of neighbours in a cluster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fuser.emulator.decoding import Operation, Run, Together, decodes, elements
from fuser.emulator.faults import Fault, Unknown
from fuser.emulator.formats import DTYPES, Array, widen
from fuser.emulator.instructions.conversion import take_space
from fuser.emulator.instructions.descriptors import read_operands
from fuser.emulator.instructions.loads import store
from fuser.emulator.instructions.mbarriers import Mbarriers, barrier_places
from fuser.emulator.machine import Machine
from fuser.emulator.ordering import FINISHED, Kind
from fuser.emulator.products import multiply_add
from fuser.emulator.tensor_memory import Region, TensorMemory, misuse

_DESCRIPTOR_VERSION = 1

# (thread of the warp, register) -> (lane, column). The upper threads of 16x32bx2 move further on.
_SHAPES: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "32x32b": lambda t, i: (t, i),
    "16x32bx2": lambda t, i: (t & 15, i),
    "16x64b": lambda t, i: ((t >> 2) + 8 * (t & 1), (t >> 1 & 1) + 2 * i),
    "16x128b": lambda t, i: ((t >> 2) + 8 * (i & 1), (t & 3) + 4 * (i >> 1)),
    "16x256b": lambda t, i: ((t >> 2) + 8 * (i >> 1 & 1), 2 * (t & 3) + (i & 1) + 8 * (i >> 2)),
}
# By M, the lane of each row of D, or of A.
_ROW_LANES = {128: np.arange(128), 64: np.arange(64) // 16 * 32 + np.arange(64) % 16}


def _each_warp(machine: Machine, *operands: Array) -> Iterator[tuple[int, ...]]:
    """Each active warp, with the one value that its threads give for each operand."""
    machine.active.require_whole_warps()
    by_warp = [operand.reshape(-1, 32) for operand in operands]
    if any((values != values[:, :1]).any() for values in by_warp):
        raise misuse("the threads of a warp must agree on the operands")
    firsts = [values[:, 0].tolist() for values in by_warp]
    return zip(machine.active.warps.tolist(), *firsts, strict=True)


def _group_size(op: Operation) -> int:
    return int(op.need("cta_group::1", "cta_group::2")[-1])


def _group(machine: Machine, warp: int, size: int) -> range:
    """The blocks that a warp's instruction works for."""
    if machine.cluster_size % size:
        raise misuse("cta_group::2 needs a cluster of an even number of blocks", 32 * warp)
    first = warp // machine.launch.block_warps // size * size
    return range(first, first + size)


@decodes("tcgen05.alloc")
def _allocate(op: Operation) -> Run:
    _group_size(op), op.need("sync"), op.need("aligned"), op.need("b32")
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
    size = _group_size(op)
    op.need("sync"), op.need("aligned"), op.need("b32")
    address, counts = (op.picked(operand, "u32") for operand in op.operands)
    op.step.together = Together.WARP

    def run(machine: Machine) -> None:
        for warp, first, count in _each_warp(machine, address(machine), counts(machine)):
            machine.unit(TensorMemory).free(_group(machine, warp, size), warp, first, count)

    return run


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Operation) -> Run:
    _group_size(op), op.need("sync"), op.need("aligned")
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


@decodes("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def _wait(op: Operation) -> Run:
    kind = Kind.TCGEN05_LD if "::ld" in op.name else Kind.TCGEN05_ST
    op.step.together = Together.WARP
    return lambda machine: machine.unit(TensorMemory).wait(kind, machine.active.warps)


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(op: Operation) -> Run:
    fence = TensorMemory.fence_before if "before" in op.name else TensorMemory.fence_after
    return lambda machine: fence(machine.unit(TensorMemory), machine.active.warps)


_FACTORS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
}


@dataclass(frozen=True)
class _Product:
    """What an instruction descriptor says."""

    blocks: int
    m: int  # of each block
    n: int
    types: tuple[str, str]
    negated: bool
    a_k_major: bool
    b_k_major: bool

    @staticmethod
    def decode(bits: int, kind: str, blocks: int) -> "_Product":
        m, n = (bits >> 24 & 31) * 16 // blocks, (bits >> 17 & 63) * 8
        has_shape = m in _ROW_LANES if blocks == 1 else m == 128 and n % 16 == 0
        a, b = (_FACTORS[kind].get(bits >> lowest & 7, "") for lowest in (7, 10))
        others = bits & ~(31 << 24 | 63 << 17 | 15 << 13 | 63 << 7)
        is_paired = a and b and (kind == "kind::f16" if bits >> 15 & 3 else True)
        is_paired = is_paired and (a == b or kind == "kind::f8f6f4")
        if others != 1 << 4 or not is_paired or not has_shape or not 8 <= n <= 256:
            raise Fault(
                f"Bad instruction descriptor {bits:#010x}: the emulator needs a dense product of "
                "one kind into float32, K-major unless of 16 bits, with N to 256 and M 64 or 128, "
                "or 256 for a pair"
            )
        negated = bool((bits >> 13 ^ bits >> 14) & 1)
        return _Product(blocks, m, n, (a, b), negated, not bits >> 15 & 1, not bits >> 16 & 1)


def _multiply_once(
    machine: Machine,
    thread: int,
    d: int,
    a: int,
    b: int,
    product: _Product,
    keeps: bool,
    a_shared: bool,
) -> None:
    memory, warp = machine.unit(TensorMemory), thread >> 5
    who, lanes = machine.accessor(Kind.TCGEN05_MMA, np.array([thread])), _ROW_LANES[product.m]

    group = [x - thread // machine.block_threads for x in _group(machine, warp, product.blocks)]

    def from_shared(beside: int, descriptor: int, rows: int, type_: str, k_major: bool) -> Array:
        [operand] = read_operands(
            machine, [descriptor], who, rows, type_, k_major, _DESCRIPTOR_VERSION, beside
        )
        return operand

    share = b, product.n // product.blocks, product.types[1], product.b_k_major
    right = np.concatenate([from_shared(beside, *share) for beside in group]).T
    for beside in group:
        there = thread + beside * machine.block_threads
        if a_shared:
            left = from_shared(beside, a, product.m, product.types[0], product.a_k_major)
        elif not product.a_k_major or a >> 16 != d >> 16:
            raise misuse("A must be K-major, and start at the same lane as D", thread)
        else:
            pairs = memory.read(memory.region(there, a, lanes, 8), warp, Kind.TCGEN05_MMA)
            left = widen(pairs.view(DTYPES[product.types[0]]), product.types[0])
        accumulator = memory.region(there, d, lanes, product.n)
        before = memory.peek(accumulator) if keeps else np.zeros((product.m, product.n), np.uint32)
        left = -left if product.negated else left
        result = multiply_add(left, right, before.view(np.float32), product.types)
        pipeline = (product.m + product.n // 8) << 16 | d >> 20 << 9 | accumulator.columns.start
        memory.write(accumulator, warp, Kind.TCGEN05_MMA, result.view(np.uint32), pipeline)
    memory.last_mma[thread] = machine.ordering.tick()


@decodes("tcgen05.mma")
def _multiply(op: Operation) -> Run:
    blocks, kind = _group_size(op), op.need(*_FACTORS)
    op.ignore("collector::a")
    d, a, b, bits, *lane_masks, keep = op.operands
    if any(each[0] != "{" for each in lane_masks):
        raise Unknown
    a_shared = a[0] != "["
    operands = [
        op.address(d),
        op.picked(a, "b64") if a_shared else op.address(a),
        op.picked(b, "b64"),
        op.picked(bits, "b32"),
        op.picked(keep, "pred"),
    ]
    disabled = [op.picked(part, "b32") for each in lane_masks for part in elements(each)]

    def run(machine: Machine) -> None:
        active = machine.active
        if active.count != len(active.warps):
            raise misuse("several threads of a warp issue this MMA, and each would add its product")
        if any(read(machine).any() for read in disabled):
            raise Fault("Unknown instruction: a tcgen05.mma with disabled output lanes")
        values = [read(machine).tolist() for read in operands]
        for thread, d, a, b, bits, keeps in zip(active.threads.tolist(), *values, strict=True):
            product = _Product.decode(bits, kind, blocks)
            _multiply_once(machine, thread, d, a, b, product, keeps, a_shared)

    return run


@decodes("tcgen05.commit")
def _commit(op: Operation) -> Run:
    _group_size(op), op.need("mbarrier::arrive::one")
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
