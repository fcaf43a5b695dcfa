"""Turning one instruction into a closure.

A decoder takes an `Operation`, consumes the modifiers it understands, asks for readers and
writers of the operands, and returns the function that runs it. A modifier left over makes the
instruction unknown. Registers, literals and symbols all become slots of `Machine.registers`.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from fuser.emulator.faults import Unknown
from fuser.emulator.formats import DTYPES, UNITS, Array
from fuser.emulator.machine import Machine
from fuser.emulator.parser import Instruction, literal_bits

Reader = Callable[[list[Any]], Array]
Writer = Callable[[list[Any], Array], None]
Run = Callable[[Machine], None]
Decoder = Callable[["Operation"], Run]

DECODERS: dict[str, Decoder] = {}

_SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid)|cluster_n?ctaid)\.[xyz]|%cluster_n?ctarank"
    r"|%(laneid|warpid|lanemask_lt|dynamic_smem_size)|WARP_SZ"
)


def decodes(*names: str) -> Callable[[Decoder], Decoder]:
    """Register a decoder for the opcodes that start with any of `names`; the longest wins."""

    def register(decoder: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


class Together(IntEnum):
    """Which threads must reach an instruction before any of them runs it."""

    THREAD = 0
    MEMBERS = 1  # the whole warp if it can come, else those that did
    WARP = 2
    WARPGROUP = 3


@dataclass(slots=True)
class Step:
    """A decoded instruction.

    `ready` tells which active threads can run it now; the others wait. `arrive` is what a
    barrier does before it waits. `carries` marks moves and MMAs, which may name registers that
    asynchronous work still owns. One that `sleeps` lets all other threads go first.
    """

    instruction: Instruction
    run: Run = lambda machine: None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    guard: Reader | None = None
    together: Together = Together.THREAD
    ready: Callable[[Machine], Array] | None = None
    arrive: Run | None = None
    carries: bool = False
    sleeps: bool = False
    last_uses: tuple[int, ...] = ()


class Slots:
    """The numbering of a kernel's operands."""

    def __init__(self, variables: set[str]) -> None:
        self.variables = variables
        self.numbers: dict[Hashable, int] = {}
        self.dtypes: list[np.dtype[Any]] = []
        self.literals: dict[int, Array] = {}
        self.symbols: dict[int, str] = {}

    def number(self, key: Hashable, dtype: np.dtype[Any]) -> int:
        if key not in self.numbers:
            self.numbers[key] = len(self.dtypes)
            self.dtypes.append(dtype)
        return self.numbers[key]


class Operation:
    def __init__(self, instruction: Instruction, name: str, slots: Slots) -> None:
        self.name, self.slots = name, slots
        self.operands = instruction.operands
        self.modifiers = instruction.opcode[len(name) :].split(".")[1:]
        self.step = Step(instruction)

    def take(self, *choices: str) -> str | None:
        """Consume the first modifier that is one of `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if (modifier := self.take(*choices)) is None:
            raise Unknown
        return modifier

    def need_type(self) -> str:
        return self.need(*DTYPES)

    def need_numbers(self, pattern: str) -> list[int]:
        """Consume the modifier that matches `pattern`, and give its groups."""
        for modifier in self.modifiers:
            if match := re.fullmatch(pattern, modifier):
                self.modifiers.remove(modifier)
                return [int(group) for group in match.groups()]
        raise Unknown

    def ignore(self, *prefixes: str) -> None:
        self.modifiers = [each for each in self.modifiers if not each.startswith(prefixes)]

    def ignore_ordering(self) -> None:
        """Memory is sequentially consistent here, and has no caches."""
        self.ignore("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "L1::", "L2::")
        self.take("cta", "cluster", "gpu", "sys")

    def slot(self, text: str, type_: str) -> int:
        """The slot of an operand that is read."""
        slots = self.slots
        if text[0] in "-0123456789":
            dtype = DTYPES[type_]
            slot = slots.number((text, type_), dtype)
            if slot not in slots.literals:
                bits = np.array([literal_bits(text, type_)], UNITS[dtype.itemsize])
                slots.literals[slot] = bits != 0 if type_ == "pred" else bits.view(dtype)
        elif (register := self._register(text)) is not None:
            self.step.reads.append(slot := register)
        elif text in slots.variables or _SPECIAL.fullmatch(text):
            slot = slots.number((text, type_), DTYPES[type_])
            slots.symbols[slot] = text
        else:
            raise Unknown
        return slot

    def target_slot(self, text: str) -> int:
        if text == "_":
            return self.slots.number(text, DTYPES["b32"])
        if (slot := self._register(text)) is None:
            raise Unknown
        self.step.writes.append(slot)
        return slot

    def source(self, text: str, type_: str) -> Reader:
        """A reader of an operand. Of a register wider than the type, it reads the low bits."""
        if text[0] == "!":
            positive = self.source(text[1:].strip(), type_)
            return lambda registers: ~positive(registers)
        slot, dtype = self.slot(text, type_), DTYPES[type_]
        if (size := self.slots.dtypes[slot].itemsize) != dtype.itemsize:
            whole, low = UNITS[size], UNITS[dtype.itemsize]
            return lambda registers: registers[slot].view(whole).astype(low).view(dtype)

        def read(registers: list[Any]) -> Array:
            value: Array = registers[slot]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def target(self, text: str, type_: str) -> Writer:
        """A writer of an operand. In a register wider than the type, it extends the value."""
        slot, dtype = self.target_slot(text), DTYPES[type_]
        size = self.slots.dtypes[slot].itemsize
        narrow = dtype if dtype.kind == "i" else UNITS[dtype.itemsize]

        def write(registers: list[Any], value: Array) -> None:
            registers[slot] = value

        def extend(registers: list[Any], value: Array) -> None:
            registers[slot] = value.view(narrow).astype(UNITS[size])

        return write if size == dtype.itemsize else extend

    def sources(self, text: str, type_: str) -> list[Reader]:
        return [self.source(element, type_) for element in elements(text)]

    def targets(self, text: str, type_: str) -> list[Writer]:
        return [self.target(element, type_) for element in elements(text)]

    def address(self, text: str) -> Callable[[Machine], Array]:
        """A reader of `[base+offset]` for the active threads, as int64."""
        base, _, displacement = text.strip("[]").replace(" ", "").partition("+")
        offset = sum(int(term, 0) for term in displacement.split("+") if term)
        slot = self.slot(base, "s64")
        if self.slots.dtypes[slot].itemsize == 8:
            wide = self.source(base, "s64")
            return lambda machine: machine.active.pick(wide(machine.registers)) + offset
        narrow, step = self.source(base, "u32"), np.uint32(offset % (1 << 32))
        return lambda machine: machine.active.pick(narrow(machine.registers) + step).astype(int)

    def picked(self, text: str, type_: str) -> Callable[[Machine], Array]:
        """A reader of an operand for the active threads."""
        read = self.source(text, type_)
        return lambda machine: machine.active.pick(read(machine.registers))

    def each_picked(self, text: str, type_: str) -> list[Callable[[Machine], Array]]:
        return [self.picked(element, type_) for element in elements(text)]

    def elementwise(self, function: Callable[..., Array], result: str, *types: str) -> Run:
        """Run `first operand = function(the other operands)`."""
        if len(types) != len(self.operands) - 1:
            raise Unknown
        write = self.target(self.operands[0], result)
        readers = [self.source(*pair) for pair in zip(self.operands[1:], types, strict=True)]
        match readers:
            case [a]:
                return lambda machine: write(r := machine.registers, function(a(r)))
            case [a, b]:
                return lambda machine: write(r := machine.registers, function(a(r), b(r)))
        return lambda machine: write(
            machine.registers, function(*[read(machine.registers) for read in readers])
        )

    def _register(self, name: str) -> int | None:
        found = self.step.instruction.scope.find_register(name)
        if found is None or found[1] not in DTYPES:
            return None
        return self.slots.number((found[0], name), DTYPES[found[1]])


def elements(text: str) -> list[str]:
    """The parts of `{a, b}` or `a|b`; a scalar operand is its own only part."""
    return text.strip("{}").replace("|", " ").replace(",", " ").split()


def decode(instruction: Instruction, slots: Slots) -> Step:
    name = instruction.opcode
    while name not in DECODERS:
        name, dot, _ = name.rpartition(".")
        if not dot:
            raise Unknown
    operation = Operation(instruction, name, slots)
    step = operation.step
    try:
        step.run = DECODERS[name](operation)
    except (ValueError, IndexError) as error:  # operands of another number or form
        raise Unknown from error
    if operation.modifiers:
        raise Unknown
    if instruction.guard:
        step.guard = operation.source(instruction.guard, "pred")
    return step
