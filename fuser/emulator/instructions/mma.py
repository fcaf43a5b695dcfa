"""A warp's matrix instructions: mma.sync, ldmatrix, stmatrix and movmatrix.

Fragments are built of 8 x 8 tiles. A tile is one register of every lane, and in lane order the
register's two halves spell the tile row by row:

    row 0:  lane 0  lane 1  lane 2  lane 3
    row 1:  lane 4  lane 5  lane 6  lane 7
    ...
"""

import functools
from collections.abc import Callable

import numpy as np

from fuser.emulator.decoding import Operation, Run, Together, decodes, elements
from fuser.emulator.faults import Unknown
from fuser.emulator.formats import DTYPES, UNITS, Array, widen
from fuser.emulator.instructions.conversion import take_space
from fuser.emulator.machine import Machine, Unit
from fuser.emulator.memory import WINDOW_SHIFT, WINDOWS
from fuser.emulator.ordering import Kind
from fuser.emulator.products import FULL_SUMS, SHORT_SUMS, multiply_add

# (lane, element) -> (product, row, column)
Layout = Callable[[Array, Array], tuple[Array | int, Array, Array]]

_OPERANDS_KEPT = 32
FACTORS = "f16", "bf16", "tf32", "e4m3", "e5m2", "s8"


def _accumulator_16(lane: Array, i: Array) -> tuple[int, Array, Array]:
    return 0, (lane >> 2) + 8 * (i >> 1), 2 * (lane & 3) + (i & 1)


@functools.cache
def _factors_16(packed: int) -> tuple[Layout, Layout]:
    """Of A and B, with so many elements in a register. Four lanes cover 16 bytes of K."""

    def k(lane: Array, i: Array, half: Array) -> Array:
        return packed * ((lane & 3) + 4 * half) + i % packed

    return (
        lambda lane, i: (0, (lane >> 2) + 8 * (i // packed & 1), k(lane, i, i // packed >> 1)),
        lambda lane, i: (0, k(lane, i, i // packed), lane >> 2),
    )


# m8n8k4 is four products, each on lanes 4p..4p+3 and 4p+16..4p+19. These give M or N, then K.
def _along_k_8(lane: Array, i: Array) -> tuple[Array, Array, Array]:
    return lane >> 2 & 3, (lane & 3) + 4 * (lane >> 4), i


def _across_k_8(lane: Array, i: Array) -> tuple[Array, Array, Array]:
    return lane >> 2 & 3, i + 4 * (lane >> 4), lane & 3


def _accumulator_8(lane: Array, i: Array) -> tuple[Array, Array, Array]:
    return lane >> 2 & 3, (lane & 1) + (i & 2) + 4 * (lane >> 4), (i & 4) + (lane & 2) + (i & 1)


@functools.cache
def _positions(layout: Layout, count: int, per_register: int, transposed: bool = False) -> Array:
    """[product, row, column] -> where that element is in a warp's [register, lane, half]."""
    lane, i = np.indices((32, count))
    product, row, column = np.broadcast_arrays(*layout(lane, i))
    positions = np.empty((product.max() + 1, row.max() + 1, column.max() + 1), np.intp)
    positions[product, row, column] = (i // per_register * 32 + lane) * per_register + (
        i % per_register
    )
    return np.ascontiguousarray(positions.transpose(0, 2, 1)) if transposed else positions


def _by_warp(machine: Machine, readers: list[Callable[[Machine], Array]]) -> Array:
    """Registers as [warp, register and lane]."""
    return np.concatenate([read(machine).reshape(-1, 32) for read in readers], axis=1)


class _RecentOperands(Unit):
    """An operand serves a whole row or column of a warp's MMAs, and is decoded only once."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        # By the identities of the things it was made from, which the entry keeps alive.
        self.matrices: dict[tuple[object, ...], tuple[list[object], Array]] = {}


def _operand(op: Operation, text: str, type_: str, positions: Array) -> Callable[[Machine], Array]:
    readers, slots = op.each_picked(text, "b32"), [op.slot(each, "b32") for each in elements(text)]

    def matrices(machine: Machine) -> Array:
        recent = machine.unit(_RecentOperands).matrices
        origins = [machine.active, positions, *(machine.registers[slot] for slot in slots)]
        key = type_, *map(id, origins)
        if key not in recent:
            if len(recent) == _OPERANDS_KEPT:
                del recent[next(iter(recent))]
            stored = _by_warp(machine, readers).view(DTYPES[type_])
            recent[key] = origins, widen(stored.take(positions, axis=1), type_)
        return recent[key][1]

    return matrices


def a_fragments(op: Operation, text: str, type_: str) -> Callable[[Machine], Array]:
    """A reader of each warp's A operand, of 16 rows of 32 bytes."""
    packed = 4 // DTYPES[type_].itemsize
    return _operand(op, text, type_, _positions(_factors_16(packed)[0], 4 * packed, packed))


def need_factors(op: Operation) -> tuple[str, str]:
    """The types of A and B, in that order."""
    a, b = (modifier for modifier in op.modifiers if modifier in FACTORS)
    return op.need(a), op.need(b)


def kept_bits(types: tuple[str, str]) -> int:
    return SHORT_SUMS if types[0] in ("e4m3", "e5m2") else FULL_SUMS


@decodes("mma.sync.aligned")
def _mma(op: Operation) -> Run:
    m, n, k = op.need_numbers(r"m(\d+)n(\d+)k(\d+)")
    a_order, b_order = op.need("row", "col"), op.need("row", "col")
    op.need(held := op.need("f32", "s32"))
    types = need_factors(op)
    packed = 4 // DTYPES[types[0]].itemsize
    if (m, n, k) == (8, 8, 4):
        a_at = _positions(_along_k_8 if a_order == "row" else _across_k_8, 4, 2)
        b_at = _positions(_along_k_8 if b_order == "col" else _across_k_8, 4, 2, transposed=True)
        c_at = _positions(_accumulator_8, 8, 1)
    elif (m, n, a_order, b_order) == (16, 8, "row", "col") and k in (4 * packed, 8 * packed):
        of_a, of_b = _factors_16(packed)
        a_at, b_at = _positions(of_a, k // 2, packed), _positions(of_b, k // 4, packed)
        c_at = _positions(_accumulator_16, 4, 1)
    else:
        raise Unknown
    to_registers = np.argsort(c_at, axis=None)
    op.step.together, writers = Together.WARP, op.targets(op.operands[0], held)
    a, b = (_operand(op, *x) for x in zip(op.operands[1:3], types, (a_at, b_at), strict=True))
    c = op.each_picked(op.operands[3], held)

    def run(machine: Machine) -> None:
        machine.active.require_whole_warps()
        before = _by_warp(machine, c).take(c_at, axis=1)
        sums = multiply_add(a(machine), b(machine), before, types, kept_bits(types))
        by_warp = sums.reshape(len(sums), -1).take(to_registers, axis=1)
        rows = by_warp.reshape(len(sums), -1, 32).transpose(1, 0, 2).reshape(len(c), -1)
        for write, value in zip(writers, machine.active.spread(rows), strict=True):
            write(machine.registers, value)

    return run


def _transposed_tiles(tiles: Array) -> Array:
    halves = tiles.view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(halves.transpose(0, 2, 1)).view(np.uint32)


def _tile_rows(op: Operation, operand: str) -> Callable[[Machine], tuple[Array, Array]]:
    """A reader of the threads that point at rows of tiles, and of those rows' places."""
    op.need("m8n8"), op.need("b16")
    [tiles] = op.need_numbers(r"x([124])")
    window = 0 if take_space(op) else WINDOWS["shared"] << WINDOW_SHIFT
    address, op.step.together = op.address(operand), Together.WARP

    def rows(machine: Machine) -> tuple[Array, Array]:
        machine.active.require_whole_warps()
        if tiles < 4 and machine.launch.target <= 75:  # even unused lanes need valid addresses
            machine.shared_places(machine.active.threads, address(machine) - window, 16)
        threads = machine.active.threads.reshape(-1, 32)[:, : 8 * tiles].ravel()
        addresses = address(machine).reshape(-1, 32)[:, : 8 * tiles].ravel()
        places = machine.shared_places(threads, addresses - window, 16)
        machine.shared.count_conflicts(threads, places, 16)
        return threads, places

    return rows


@decodes("ldmatrix.sync.aligned")
def _load_tiles(op: Operation) -> Run:
    transposes, rows = op.take("trans"), _tile_rows(op, op.operands[1])
    writers = op.targets(op.operands[0], "b32")

    def run(machine: Machine) -> None:
        threads, places = rows(machine)
        tiles = machine.shared.load(places, 16, machine.accessor(Kind.THREAD, threads))
        tiles = _transposed_tiles(tiles) if transposes else tiles.view(np.uint32)
        values = tiles.reshape(-1, len(writers), 32).transpose(1, 0, 2).reshape(len(writers), -1)
        for write, value in zip(writers, machine.active.spread(values), strict=True):
            write(machine.registers, value)

    return run


@decodes("stmatrix.sync.aligned")
def _store_tiles(op: Operation) -> Run:
    transposes, rows = op.take("trans"), _tile_rows(op, op.operands[0])
    readers = op.each_picked(op.operands[1], "b32")

    def run(machine: Machine) -> None:
        threads, places = rows(machine)
        tiles = _by_warp(machine, readers)
        values = (_transposed_tiles(tiles) if transposes else tiles).ravel().view(UNITS[16])
        machine.shared.store(places, values, machine.accessor(Kind.THREAD, threads))

    return run


@decodes("movmatrix.sync.aligned.m8n8.trans.b16")
def _transpose_tile(op: Operation) -> Run:
    write, read = op.target(op.operands[0], "b32"), op.picked(op.operands[1], "b32")
    op.step.together = Together.WARP

    def run(machine: Machine) -> None:
        machine.active.require_whole_warps()
        write(machine.registers, machine.active.spread(_transposed_tiles(read(machine)).ravel()))

    return run
