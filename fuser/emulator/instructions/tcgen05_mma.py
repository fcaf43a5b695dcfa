"""Blackwell's MMA, plain or with a scale for each block of its depth."""

from typing import NamedTuple

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes, elements
from fuser.emulator.faults import Fault, Unknown
from fuser.emulator.formats import DTYPES, Array, widen
from fuser.emulator.instructions.descriptors import TCGEN05_VERSION, read_operands
from fuser.emulator.instructions.tcgen05 import group_of, group_size
from fuser.emulator.machine import Machine
from fuser.emulator.ordering import Kind
from fuser.emulator.products import multiply_add
from fuser.emulator.tensor_memory import LANES, TensorMemory, misuse

# By M, the lane of each row of D, or of A.
_ROW_LANES = {128: np.arange(128), 64: np.arange(64) // 16 * 32 + np.arange(64) % 16}
_FACTORS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::mxf8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::mxf4": {1: "e2m1x2"},
    "kind::mxf4nvf4": {1: "e2m1x2"},
}
# For each kind, how many scales a row may have in one instruction, and their types by bit 23.
_SCALES = {
    "kind::mxf8f6f4": {1: {1: "ue8m0"}},
    "kind::mxf4": {2: {1: "ue8m0"}},
    "kind::mxf4nvf4": {2: {1: "ue8m0"}, 4: {0: "e4m3", 1: "ue8m0"}},
}


class _Product(NamedTuple):
    """What an instruction and its descriptor say."""

    blocks: int
    m: int  # of each block
    n: int
    types: tuple[str, str]
    negated: bool
    a_k_major: bool
    b_k_major: bool
    scale_type: str
    scale_bytes: tuple[slice, slice]  # of a word of A's scales, and of B's


def _product(bits: int, kind: str, blocks: int, scales: int) -> _Product:
    m, n = (bits >> 24 & 31) * 16 // blocks, (bits >> 17 & 63) * 8
    has_shape = m in _ROW_LANES if blocks == 1 and not scales else m == 128
    a, b = (_FACTORS[kind].get(bits >> lowest & 7, "") for lowest in (7, 10))
    is_paired = a and b and (kind == "kind::f16" if bits >> 15 & 3 else True)
    is_paired = is_paired and (a == b or kind.endswith("f8f6f4"))
    others, firsts = bits & ~(31 << 24 | 63 << 17 | 15 << 13 | 63 << 7), (bits >> 29, bits >> 4)
    of_a, of_b = (slice(first & 3, (first & 3) + scales) for first in firsts)
    if scales:
        scale_type = _SCALES[kind][scales].get(bits >> 23 & 1, "")
        is_aligned = of_a.start % scales == of_b.start % scales == 0
        is_known = scale_type and is_aligned and not others & ~(3 << 29 | 1 << 23 | 3 << 4)
    else:
        scale_type, is_known = "", others == 1 << 4
    if not (is_known and is_paired and has_shape and 8 <= n <= 256 and n % (8 * blocks) == 0):
        raise Fault(
            f"Bad instruction descriptor {bits:#010x}: the emulator needs a dense product of "
            "one kind into float32, K-major unless of 16 bits, with N to 256 and M 128, 256 for "
            "a pair or 64 without scales, and scales that the kind has at an aligned byte"
        )
    negated, majors = bool((bits >> 13 ^ bits >> 14) & 1), (not bits >> 15 & 1, not bits >> 16 & 1)
    return _Product(blocks, m, n, (a, b), negated, *majors, scale_type, (of_a, of_b))


def _multiply_once(
    machine: Machine,
    thread: int,
    product: _Product,
    a_shared: bool,
    keeps: bool,
    d: int,
    a: int,
    b: int,
    *scales: int,
) -> None:
    memory, warp = machine.unit(TensorMemory), thread >> 5
    who, lanes = machine.accessor(Kind.TCGEN05_MMA, np.array([thread])), _ROW_LANES[product.m]
    group = [x - thread // machine.block_threads for x in group_of(machine, warp, product.blocks)]

    def from_shared(beside: int, descriptor: int, rows: int, type_: str, k_major: bool) -> Array:
        [operand] = read_operands(
            machine, [descriptor], who, rows, type_, k_major, TCGEN05_VERSION, beside
        )
        return operand

    def scaled(there: int, operand: Array, address: int, chosen: slice) -> Array:
        """Row r has its scales in lane r % 32 of each quarter, and in column r // 32."""
        region = memory.region(there, address, np.arange(LANES), -(-len(operand) // 32))
        quarters = memory.read(region, warp, Kind.TCGEN05_MMA).reshape(4, 32, -1)
        if (quarters != quarters[0]).any():
            raise misuse("scales must be the same in each quarter of the lanes", thread)
        codes = quarters[0].T.copy().view(np.uint8).reshape(-1, 4)[: len(operand), chosen]
        codes = codes & 0x7F if product.scale_type == "e4m3" else codes  # which has no sign here
        factors = widen(codes, product.scale_type).astype(np.float64)
        return operand * factors.repeat(operand.shape[1] // factors.shape[1], 1)

    share = b, product.n // product.blocks, product.types[1], product.b_k_major
    columns = np.concatenate([from_shared(beside, *share) for beside in group])
    for beside in group:
        there = thread + beside * machine.block_threads
        if a_shared:
            left = from_shared(beside, a, product.m, product.types[0], product.a_k_major)
        elif not product.a_k_major or a >> 16 != d >> 16:
            raise misuse("A must be K-major, and start at the same lane as D", thread)
        else:
            pairs = memory.read(memory.region(there, a, lanes, 8), warp, Kind.TCGEN05_MMA)
            left = widen(pairs.view(DTYPES[product.types[0]]), product.types[0])
        left, right, types = -left if product.negated else left, columns, product.types
        if scales:
            each = zip((left, right), scales, product.scale_bytes, strict=True)
            (left, right), types = (scaled(there, *x) for x in each), ("f64", "f64")
        accumulator = memory.region(there, d, lanes, product.n)
        before = memory.peek(accumulator) if keeps else np.zeros((product.m, product.n), np.uint32)
        result = multiply_add(left, right.T, before.view(np.float32), types)
        pipeline = (product.m + product.n // 8) << 16 | d >> 20 << 9 | accumulator.columns.start
        memory.write(accumulator, warp, Kind.TCGEN05_MMA, result.view(np.uint32), pipeline)
    memory.last_mma[thread] = machine.ordering.tick()


def _scales_of_a_row(op: Operation, kind: str) -> int:
    if kind not in _SCALES:
        return 0
    op.need("block_scale")
    counts = {f"scale_vec::{count}X": count for count in _SCALES[kind]}
    counts |= {"block32": min(_SCALES[kind])} | ({"block16": 4} if 4 in _SCALES[kind] else {})
    return counts[op.need(*counts)]


@decodes("tcgen05.mma")
def _multiply(op: Operation) -> Run:
    blocks, kind = group_size(op), op.need(*_FACTORS)
    scales = _scales_of_a_row(op, kind)
    op.ignore("collector::a")
    d, a, b, bits, *others, keep = op.operands
    if any(each[0] != ("[" if scales else "{") for each in others):
        raise Unknown
    a_shared = a[0] != "["
    operands = [
        op.picked(bits, "b32"),
        op.picked(keep, "pred"),
        op.address(d),
        op.picked(a, "b64") if a_shared else op.address(a),
        op.picked(b, "b64"),
        *(op.address(each) for each in others if scales),
    ]
    disabled = [op.picked(part, "b32") for each in others if not scales for part in elements(each)]

    def run(machine: Machine) -> None:
        active = machine.active
        if active.count != len(active.warps):
            raise misuse("several threads of a warp issue this MMA, and each would add its product")
        if any(read(machine).any() for read in disabled):
            raise Fault("Unknown instruction: a tcgen05.mma with disabled output lanes")
        values = [read(machine).tolist() for read in operands]
        for thread, bits, *rest in zip(active.threads.tolist(), *values, strict=True):
            _multiply_once(machine, thread, _product(bits, kind, blocks, scales), a_shared, *rest)

    return run
