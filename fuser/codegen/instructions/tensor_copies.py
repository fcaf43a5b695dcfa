"""Copies between registers and Blackwell's tensor memory.

A warp loads or stores a rectangle of its own lanes. With 128 rows each thread has a lane to itself
(32x32b); with 64, threads t and t + 16 share one and take different columns (16x32bx2). Which it
is, if either, is proved from the indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop
from fuser.codegen.analysis.storage import Place
from fuser.codegen.analysis.tensor_storage import TensorHome, address_of
from fuser.codegen.instructions.assembly import definition, words
from fuser.codegen.kernel_ir import (
    Address,
    Body,
    Buffer,
    Call,
    Constant,
    Declare,
    If,
    Load,
    Store,
    Value,
    guard,
    warp_vote,
)
from fuser.codegen.traversal import reads, repeat, substitute
from fuser.errors import ScheduleError
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import Copy
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.conditions import TRUE, all_of
from fuser.ir.index.expr import ZERO, Expr, Var, less, product_of, proves_equal

_MOST_REGISTERS = 64  # of one instruction; ptxas holds it to the block's registers at launch


@dataclass(frozen=True)
class _Rectangle:
    """What one warp moves for all values of a copy's vectorized axis."""

    start: Address
    vector: Var
    registers: int
    half_offset: int | None  # how much further on, in columns, the upper 16 threads are

    def pieces(self, verb: str) -> list[tuple[range, Address, str, str]]:
        """For each instruction its registers, its address, its function and its opcode."""
        count = math.gcd(self.registers, _MOST_REGISTERS)
        shape = "32x32b" if self.half_offset is None else "16x32bx2"
        suffix = "" if self.half_offset is None else f"_{self.half_offset}"
        name = f"tcgen05_{verb}_x{count}{suffix}"
        ptx = f"tcgen05.{verb}.sync.aligned.{shape}.x{count}.b32"
        return [
            (range(n, n + count), replace(self.start, offset=self.start.offset + n), name, ptx)
            for n in range(0, self.registers, count)
        ]

    @property
    def operands(self) -> str:
        return "[$]" if self.half_offset is None else f"[$], {self.half_offset}"

    def load(self, target: Buffer, offset: Expr) -> Body:
        """All pieces and one wait are one asm, so that no use of the registers can move ahead."""
        pieces = self.pieces("ld")
        (first, _, name, opcode), count = pieces[0], len(pieces)
        name += f"_times{count}" if count > 1 else ""
        ptx = ""
        for piece, (numbers, *_) in enumerate(pieces):
            registers = ", ".join(f"%{number}" for number in numbers)
            place = self.operands.replace("$", f"%{self.registers + piece}")
            ptx += f"{opcode} {{{registers}}}, {place}; "
        outputs = [f'"=f"(d[{number}])' for number in range(self.registers)]
        inputs = [f'"r"(at + {piece * len(first)})' for piece in range(count)]
        ptx += "tcgen05.wait::ld.sync.aligned;"
        text = definition(name, ["float* d", "u32 at"], ptx, outputs, inputs)
        arguments = Address(target, offset), self.start
        return (Call(name, arguments, (self.start.buffer,), (target,), definition=text),)

    def store(self, values: Sequence[Value]) -> Body:
        is_float = self.start.buffer.dtype is torch.float32
        kind, constraint = ("float", "f") if is_float else ("u32", "r")
        calls = []
        for numbers, address, name, ptx in self.pieces("st"):
            ptx += f" {self.operands}, ${len(numbers)}; tcgen05.wait::st.sync.aligned;"
            names = [f"r{number}" for number in range(len(numbers))]
            parameters = ["u32 at", *(f"{kind} {x}" for x in names)]
            inputs = ['"r"(at)', *(f'"{constraint}"({x})' for x in names)]
            text = definition(name, parameters, ptx, [], inputs)
            some = tuple(values[numbers.start : numbers.stop])
            calls.append(
                Call(name, (address, *some), tuple(reads(some)), (address.buffer,), definition=text)
            )
        return tuple(calls)


def _rectangle(
    elements: Elements, copy: Node, home: TensorHome, index: Sequence[Expr], place: Place
) -> _Rectangle:
    """`index` and `place` are those, in tensor memory, of the element that the copy moves."""
    nests, nest = elements.nests, elements.nests.of[copy]
    thread, warp = (nests.hardware[kind] for kind in THREAD_TYPES[:2])
    (tx,), last = thread.variables, nest.loops[-1]
    packed = 4 // place.buffer.dtype.itemsize
    vector = last.variable if last.kind is ParallelType.Vectorize else None
    if vector and vector.limit.value and not vector.limit.constant % packed:
        start = place.offset.substitute({tx: ZERO, vector: ZERO})
        apart = (place.offset.substitute({tx: ZERO + 16, vector: ZERO}) - start).value or 0
        if (
            proves_equal(home.lane(index), 32 * warp + (thread % 16 if apart else thread))
            and proves_equal(place.offset, start + thread // 16 * apart + vector.expr)
            and (start + apart).is_multiple_of(packed)
            and start.is_multiple_of(packed)
            and place.valid == TRUE
            and nest.guard.variables.isdisjoint({tx, vector})
            and all(loop.is_printed or not loop.variable for loop in nest.loops[:-1])
        ):
            address = address_of(place.buffer, 32 * warp, start)
            return _Rectangle(
                address, vector, vector.limit.constant // packed, apart // packed or None
            )
    raise ScheduleError(
        f"{copy} cannot reach {home.tensor.name} in Tensor memory: each warp must take a quarter "
        "of the rows, each thread one row, and a vectorized last axis its neighbouring columns. "
        "Use apply_mma_swizzle."
    )


def _writes_once(elements: Elements, copy: Node, rectangle: _Rectangle) -> Expr:
    """Of the warpgroups that would store the same columns, only the first does."""
    group = elements.nests.hardware[ParallelType.TIDz]
    is_spread = not group.variables.isdisjoint(rectangle.start.offset.variables)
    return all_of([elements.nests.of[copy].guard, TRUE if is_spread else less(group, 1)])


def copy_statement(elements: Elements, tensor: Node, source: Place, target: Place) -> Body:
    index, operation = elements.nests.of[tensor].index, tensor.operation
    if not elements.target.has_tensor_memory:
        raise ScheduleError(
            f"{tensor.name} copies Tensor memory, which needs sm_100a, not {elements.target.name}."
        )
    if not isinstance(operation, Copy) or MemoryType.Local not in (
        source.buffer.memory,
        target.buffer.memory,
    ):
        raise misplaced(source.buffer if tensor.memory is not MemoryType.Tensor else target.buffer)
    if isinstance(home := elements.homes[tensor], TensorHome):
        if target.buffer.dtype not in (torch.float32, *HALF_TYPES):
            raise ScheduleError(f"Tensor memory holds floats, and {tensor.name} is {tensor.dtype}.")
        rectangle, operand = _rectangle(elements, tensor, home, index, target), tensor.producers[0]
        each = [
            [i.substitute({rectangle.vector: ZERO + e}) for i in index]
            for e in range(rectangle.vector.limit.constant)
        ]
        if target.buffer.dtype is torch.float32:
            values = [functions.convert(elements.compute(tensor, i), torch.float32) for i in each]
        else:
            found = [elements.through(tensor, i)[1] for i in each]
            values = words(elements, operand, found, tensor)
        return guard(_writes_once(elements, tensor, rectangle), *rectangle.store(values))
    holder, theirs, _ = elements.resolve(*elements.through(tensor, index)[:2])
    home = elements.homes[holder]
    assert isinstance(home, TensorHome)
    rectangle = _rectangle(elements, tensor, home, theirs, source)
    first = target.offset.substitute({rectangle.vector: ZERO})
    is_whole = target.offset == first + rectangle.vector.expr and target.valid == TRUE
    if not is_whole or not source.buffer.dtype is target.buffer.dtype is torch.float32:
        raise ScheduleError(
            f"{tensor} is loaded from Tensor memory, so it must be float32 with its last axis "
            "whole in registers."
        )
    return guard(elements.nests.of[tensor].guard, *rectangle.load(target.buffer, first))


def misplaced(buffer: Buffer) -> ScheduleError:
    return ScheduleError(
        f"{buffer.label} is in Tensor memory, which only an MMA or a copy to or from registers "
        "can touch. Put a Local cache_after between them."
    )


def _sweep(
    elements: Elements, product: Node, visit: Callable[[_Rectangle, Sequence[Expr]], Body]
) -> Body:
    """Each thread visits the part of an accumulator that it will read in the end."""
    home, reader = elements.homes[product], product.consumers[0]
    assert isinstance(home, TensorHome)
    if not isinstance(reader.operation, Copy) or reader.memory is not MemoryType.Local:
        raise misplaced(home.buffer)
    nest = elements.nests.of[reader]
    index = elements.through(reader, nest.index)[1]
    rectangle = _rectangle(elements, reader, home, index, home.place(index))
    body = guard(_writes_once(elements, reader, rectangle), *visit(rectangle, index))
    loops = [loop for loop in nest.loops[home.nest.scope :] if loop.is_printed]
    moving = rectangle.start.offset.variables & elements.nests.variables_of(ParallelType.TIDz)
    visits = product_of([*(loop.extent for loop in loops), *(group.limit for group in moving)])
    if visits.high * rectangle.registers * (2 if rectangle.half_offset else 1) > home.buffer.size:
        raise ScheduleError(
            f"{product.name} is cleared and rescaled in the order in which {reader} reads it, "
            "which must therefore read each element once. Inline it further out."
        )
    for loop in reversed(loops):
        if loop.variable:
            fresh = elements.arguments.names.loop(loop.extent)
            body = repeat(fresh, *substitute(body, {loop.variable: fresh.expr}), unroll=False)
    return body


def fill(elements: Elements, product: Node, value: float) -> Body:
    start = Constant(value, torch.float32)
    return _sweep(elements, product, lambda part, _: part.store([start] * part.registers))


def rescale(elements: Elements, product: Node, use: Use, steps: Sequence[Loop]) -> Body:
    """Load, multiply and store, unless all of the warp's factors are 1."""

    def visit(part: _Rectangle, index: Sequence[Expr]) -> Body:
        name = elements.arguments.names.fresh(part.start.buffer.name, "part")
        held = Buffer(name, torch.float32, MemoryType.Local, part.registers)
        factors = [Load(held, part.vector.expr), elements.operand(product, use, index)]
        scaled = functions.apply("mul", factors, torch.float32, torch.float32)
        return (
            Declare(held),
            *part.load(held, ZERO),
            *repeat(part.vector, Store(held, part.vector.expr, scaled)),
            *part.store([Load(held, ZERO + number) for number in range(part.registers)]),
        )

    if steps[-1] not in elements.nests.of[product].loops:
        raise ScheduleError(f"{use.tensor} must be inlined into the rolling loop of {product}.")
    body, factor = _sweep(elements, product, visit), elements.homes[use.tensor].buffer
    can_vote = factor.memory is MemoryType.Local and factor.size <= 8
    return (If(warp_vote(factor, "!= 1.0f"), body),) if can_vote else body
