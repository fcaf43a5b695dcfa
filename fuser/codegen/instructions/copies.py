"""Copies that move several elements at once: vectors, cp.async, ldmatrix and stmatrix.

Each is proved from the addresses alone. A vector that cannot be proved contiguous and aligned is
narrowed until it can, so unaligned input is slower and never wrong.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.raw_tiles import RawHome
from fuser.codegen.analysis.storage import Place, thread_number
from fuser.codegen.instructions import tensor_copies
from fuser.codegen.instructions.assembly import definition, words
from fuser.codegen.instructions.tma import tma_statement
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Body,
    Call,
    Constant,
    Index,
    Load,
    Queue,
    Store,
    Value,
    condition,
    guard,
    select,
)
from fuser.codegen.traversal import queues, reads, repeat, substitute
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.operations import Accumulated, Alias, Copy
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import TRUE, all_of, conjuncts
from fuser.ir.index.expr import ZERO, Expr, Less, Var, less, proves_equal, total, variable

_G, _S, _L = MemoryType.Global, MemoryType.Shared, MemoryType.Local
_ROUTES = {  # the first compute capability that has it, and from where to where it copies
    LoadStoreOp.CpAsync: (80, [(_G, _S)]),
    LoadStoreOp.LdMatrix: (75, [(_S, _L)]),
    LoadStoreOp.LdMatrixTranspose: (75, [(_S, _L)]),
    LoadStoreOp.StMatrix: (90, [(_L, _S)]),
    LoadStoreOp.Tma: (90, [(_G, _S), (_S, _G)]),
}


def copy_statement(elements: Elements, tensor: Node, runs: Expr) -> Body | None:
    """The statement of a copy, or None if it goes element by element like any other tensor."""
    operation, nest = tensor.operation, elements.nests.of[tensor]
    if not isinstance(operation, Copy | Alias):
        return None
    instruction = operation.instruction if isinstance(operation, Copy) else None
    source, target = elements.source(tensor, nest.index), elements.destination(tensor, nest.index)
    if instruction:
        _check_route(elements, tensor, instruction, source)
    if source and MemoryType.Tensor in (source.buffer.memory, target.buffer.memory):
        return tensor_copies.copy_statement(elements, tensor, source, target)
    if source and instruction is LoadStoreOp.Tma:
        return tma_statement(elements, tensor, runs)
    if isinstance(home := elements.homes[tensor], RawHome):
        return _box_copy(elements, home)
    if isinstance(operation, Accumulated):
        return None
    last = nest.loops[-1] if nest.loops else None
    vector = last.variable if last and last.kind is ParallelType.Vectorize else None
    if source and instruction not in (None, LoadStoreOp.CpAsync):
        return _matrix_copy(elements, tensor, vector, source, target, runs)
    if not source or source.buffer.dtype is not target.buffer.dtype or not (vector or instruction):
        return None
    is_in_another_instruction = any(
        x.variable and not x.is_printed and x.variable is not vector for x in nest.loops
    )
    is_padded_with_nonzeros = source.valid != TRUE and elements.fills.get(tensor)
    if is_in_another_instruction or is_padded_with_nonzeros:
        return None
    if vector and instruction and (word := _front_of_word(vector, source, target, runs)):
        target.buffer.is_copied_by_role = bool(tensor.role)
        return word
    body = _vector_copy(vector or variable("only#", 1), source, target, runs, bool(instruction))
    is_stored = tensor.memory is _S and tensor.producers[0].role == tensor.role
    is_stored = is_stored or tensor.storage.is_of_scales  # byte by byte, if they are not aligned
    target.buffer.is_copied_by_role = bool(tensor.role and (queues(body) or is_stored))
    return body


def _check_route(elements: Elements, tensor: Node, op: LoadStoreOp, source: Place | None) -> None:
    capability, routes = _ROUTES[op]
    if elements.target.capability < capability:
        raise ScheduleError(
            f"{tensor.name} uses {op.name}, which needs sm_{capability}, not "
            f"{elements.target.name}."
        )
    found = (source.buffer.memory if source else _L), tensor.memory
    if not source or found not in routes:
        allowed = " or ".join(f"{a.name} to {b.name}" for a, b in routes)
        raise ScheduleError(
            f"{op.name} copies from {allowed} memory, but {tensor.name} goes from {found[0].name} "
            f"to {found[1].name}. Use set_memory_type."
        )


def _at(place: Place, values: dict[Var, Expr]) -> Place:
    return replace(
        place, offset=place.offset.substitute(values), valid=place.valid.substitute(values)
    )


def _groups(vector: Var, width: int) -> tuple[Var, Expr]:
    """A loop over the axis in groups of `width` elements, and the first element of each."""
    group = replace(vector, limit=vector.limit // width)
    return group, ZERO if vector.limit.value == width else group.expr * width


def _is_vector(place: Place, vector: Var, width: int) -> bool:
    """Whether each group is contiguous and aligned, and exists as a whole or not at all."""
    start, lane = _groups(vector, width)[1], variable("lane#", width).expr
    head, each = _at(place, {vector: start}), _at(place, {vector: start + lane})
    return (
        proves_equal(each.offset, head.offset + lane)
        and each.valid == head.valid
        and head.offset.is_multiple_of(width)
        and head.buffer.alignment >= width * head.buffer.dtype.itemsize
    )


def _vector_copy(vector: Var, source: Place, target: Place, runs: Expr, is_async: bool) -> Body:
    size, count = source.buffer.dtype.itemsize, vector.limit.value
    target = replace(target, valid=all_of([runs, target.valid]))
    is_of_bytes = source.buffer.memory is _L and (size, count, source.valid) == (1, 16, TRUE)
    if is_of_bytes and _is_vector(target, vector, 16) and not _is_vector(source, vector, 4):
        head = _at(target, {vector: ZERO})
        return guard(head.valid, Store(head.buffer, head.offset, _picked(source, vector), 16))
    widths = [n for n in (16, 8, 4, 2) if n * size <= 16 and count and not count % n]
    width = next((n for n in widths if all(_is_vector(x, vector, n) for x in (source, target))), 1)
    group, start = _groups(vector, width)
    source, target = _at(source, {vector: start}), _at(target, {vector: start})
    statement: Call | Store
    if is_async and width * size >= 4:
        addresses = Address(target.buffer, target.offset), Address(source.buffer, source.offset)
        arguments = (*addresses, condition(source.valid))
        name = f"cp_async<{width * size}>"
        statement = Call(name, arguments, writes=(target.buffer,), queue=Queue.CpAsync)
    else:
        zeros = Constant(0, source.buffer.dtype, width)
        value = select(source.valid, Load(source.buffer, source.offset, width), zeros)
        statement = Store(target.buffer, target.offset, value, width)
    return repeat(group, *guard(target.valid, statement), unroll=count is not None)


def _box_copy(elements: Elements, home: RawHome) -> Body:
    """All threads together do what TMA would, 16 bytes at a time."""
    tensor, nests, names = home.tensor, elements.nests, elements.arguments.names
    loops = [x for x in home.nest.loops if x.variable and not x.is_printed]
    if tensor.role or any(x.kind is not ParallelType.Bulk for x in loops):
        raise ScheduleError(f"All threads copy the box of {tensor}: give it Bulk axes and no role.")
    _, positions, _ = home.resolve(tensor.producers[0], home.nest.index)
    index, sides, target = home.box(positions, [x.variable for x in loops if x.variable])
    lengths = [side.limit.constant for side in sides]
    width = math.gcd(16 // tensor.dtype.itemsize, lengths[-1] if sides else 1)
    count = math.prod(lengths) // width
    piece, vector = names.loop(-(-count // nests.threads), "piece"), names.loop(width)
    number = piece.expr * nests.threads + thread_number(nests)
    at, rest = {}, number * width + vector.expr
    for side in reversed(sides):
        at[side], rest = rest % side.limit, rest // side.limit
    source = elements.homes[home.whole].place([position.substitute(at) for position in index])
    runs = all_of([home.nest.guard, less(number, count)])
    return repeat(piece, *_vector_copy(vector, source, _at(target, at), runs, is_async=True))


def _front_of_word(vector: Var, source: Place, target: Place, runs: Expr) -> Body | None:
    """cp.async of four bytes, the last few of which may not exist."""
    target, first = replace(target, valid=all_of([runs, target.valid])), {vector: ZERO}
    is_word = (vector.limit.value, source.buffer.dtype.itemsize) == (4, 1)
    if not (
        is_word and all(_is_vector(x, vector, 4) for x in (replace(source, valid=TRUE), target))
    ):
        return None
    for test in (x.atom for x in conjuncts(source.valid) if vector in x.variables):
        excess = test.left - test.right if isinstance(test, Less) else ZERO
        steps = [excess.substitute({vector: ZERO + n}) for n in range(4)]
        if excess == ZERO or any((b - a).low < 0 for a, b in pairwise(steps)):
            return None
    count = total(source.valid.substitute({vector: ZERO + n}) for n in range(4))
    addresses = (Address(x.buffer, x.offset.substitute(first)) for x in (target, source))
    call = Call(
        "cp_async_front", (*addresses, Index(count)), writes=(target.buffer,), queue=Queue.CpAsync
    )
    return guard(target.valid.substitute(first), call)


def _picked(source: Place, vector: Var) -> Value:
    """Sixteen bytes from anywhere in a thread's registers."""
    word = variable("word#", 4)
    offsets = (source.offset.substitute({vector: 4 * word.expr + byte}) for byte in range(4))
    parts = [x for at in offsets for x in (Load(source.buffer, at // 4 * 4, 4), Index(at % 4))]
    picks = Apply(f"pick_bytes({', '.join(['{}'] * 8)})", tuple(parts))
    four = tuple(substitute(picks, {word: ZERO + number}) for number in range(4))
    return Apply("make_uint4({}, {}, {}, {})", four, source.buffer.dtype)


def _matrix_copy(
    elements: Elements, tensor: Node, vector: Var | None, source: Place, target: Place, runs: Expr
) -> Body:
    """Register j of lane 4 g + t holds (g, 2 t) and (g, 2 t + 1) of matrix j, or its transpose.

    Lane 8 j + r gives the address of row r of matrix j. That is for 16 bits; a register holds
    four elements of 8 bits, which only a plain ldmatrix can move.
    """
    assert isinstance(tensor.operation, Copy) and tensor.operation.instruction
    op, nests = tensor.operation.instruction, elements.nests
    is_store = op is LoadStoreOp.StMatrix
    shared, lane = (target if is_store else source), nests.hardware[ParallelType.TIDx]
    packed = 4 // tensor.dtype.itemsize
    if not (shared.buffer.dtype is tensor.dtype and packed > 1) or (
        packed != 2 and op is not LoadStoreOp.LdMatrix
    ):
        raise ScheduleError(f"{op.name} moves rounded 16-bit values. Cast before {tensor.name}.")
    lengths = packed, 2 * packed, 4 * packed
    if not vector or vector.limit.value not in lengths or nests.block[0] != 32:
        raise ScheduleError(
            f"{op.name} needs 32 threads along TIDx, and a vectorized last axis of {lengths[0]}, "
            f"{lengths[1]} or {lengths[2]} elements, but got {tensor}. Use apply_mma_swizzle."
        )
    count, (tx,) = vector.limit.constant // packed, lane.variables
    extents = 8, 4, count, packed
    g, t, j, h = (variable(f"{n}#", e).expr for n, e in zip("gtjh", extents, strict=True))
    j = j if count > 1 else ZERO

    def offset(of_lane: Expr, element: Expr) -> Expr:
        return shared.offset.substitute({tx: of_lane, vector: element})

    if is_store:  # whichever way the storage asks for
        transposes = not proves_equal(offset(4 * g + t, 2 * j + h), offset(4 * g + t, 2 * j) + h)
    else:
        transposes = op is LoadStoreOp.LdMatrixTranspose

    def row_start(matrix: Expr, row: Expr) -> Expr:
        if not transposes:
            return offset(4 * row, packed * matrix)
        # In two steps 2 t + h stays one number, so NVRTC shares its swizzle with the other loads.
        (pair,), (half,) = t.variables, h.variables
        return (
            offset(t, 2 * matrix + h).substitute({half: row - 2 * t}).substitute({pair: row // 2})
        )

    row, column = (2 * t + h, g) if transposes else (g, packed * t + h)
    start = row_start(j, row)
    if not (
        proves_equal(offset(4 * g + t, packed * j + h), start + column)
        and start.is_multiple_of(4 * packed)
        and shared.valid == TRUE
        and runs.variables.isdisjoint({tx, vector})
    ):
        other = "" if is_store else ", or try the other of LdMatrix and LdMatrixTranspose"
        raise ScheduleError(
            f"{op.name} cannot make {tensor}: its 8 x 8 matrices must be whole, with rows of 16 "
            f"aligned bytes in {shared.buffer.label}. Check the storage order{other}."
        )
    address = Address(shared.buffer, row_start(lane // 8 % count, lane % 8))
    if is_store:
        return guard(runs, _store_matrices(elements, tensor, vector, address, transposes))
    first = _at(target, {vector: ZERO})
    if target.offset != first.offset + vector.expr or target.valid != TRUE:
        raise ScheduleError(f"{op.name} needs the last axis of {tensor} whole, in registers.")
    return guard(runs, _load_matrices(first, count, address, transposes))


def _spelled(instruction: str, count: int, transposes: bool) -> tuple[str, str]:
    """Its function's name, and its suffix in PTX."""
    suffix = f"x{count}.trans" if transposes else f"x{count}"
    return f"{instruction}_{suffix.replace('.', '_')}", suffix


def _store_matrices(
    elements: Elements, copy: Node, vector: Var, address: Address, transposes: bool
) -> Call:
    index, count = elements.nests.of[copy].index, vector.limit.constant // 2
    halves = [[i.substitute({vector: ZERO + e}) for i in index] for e in range(2 * count)]
    pairs = tuple(words(elements, copy.producers[0], halves, copy))
    name, suffix = _spelled("stmatrix", count, transposes)
    registers = [f"r{number}" for number in range(count)]
    text = definition(
        name,
        ["u32 at", *(f"u32 {r}" for r in registers)],
        f"stmatrix.sync.aligned.m8n8.{suffix}.shared.b16 [$], ${count};",
        [],
        ['"r"(at)', *(f'"r"({r})' for r in registers)],
    )
    return Call(name, (address, *pairs), tuple(reads(pairs)), (address.buffer,), definition=text)


def _load_matrices(first: Place, count: int, address: Address, transposes: bool) -> Call:
    name, suffix = _spelled("ldmatrix", count, transposes)
    registers = [f"r{number}" for number in range(count)]
    text = definition(
        name,
        [*(f"u32& {r}" for r in registers), "u32 at"],
        f"ldmatrix.sync.aligned.m8n8.{suffix}.shared.b16 ${count}, [$];",
        [f'"=r"({r})' for r in registers],
        ['"r"(at)'],
    )
    packed = 4 // first.buffer.dtype.itemsize
    results = (Load(first.buffer, first.offset + packed * n, packed) for n in range(count))
    return Call(name, (*results, address), (address.buffer,), (first.buffer,), definition=text)
