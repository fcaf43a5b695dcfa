"""The kernel IR as CUDA. The printer decides nothing but spelling."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from itertools import filterfalse

import numpy
import torch

from fuser.codegen.analysis.arguments import Arguments
from fuser.codegen.call_kinds import AwaitEarlier, SetRegisters
from fuser.codegen.cuda.integers import Integers, as_long, is_long, literal
from fuser.codegen.cuda.lines import WIDTH, bare
from fuser.codegen.cuda.naming import Scope
from fuser.codegen.kernel_ir import (
    C_TYPES,
    Access,
    Address,
    Advance,
    Apply,
    Body,
    Buffer,
    Call,
    Constant,
    Declare,
    For,
    If,
    Index,
    Let,
    Load,
    Parted,
    Registers,
    Select,
    Statement,
    Store,
    Value,
    While,
    condition,
)
from fuser.codegen.traversal import integers_in, own_parts, variables
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.conditions import negation
from fuser.ir.index.data import INT32
from fuser.ir.index.expr import ONE, ZERO, Expr, Var

_VECTOR_TYPES = {2: "unsigned short", 4: "u32", 8: "uint2", 16: "uint4"}
_ARGUMENT = re.compile(r"(\(|, )?\{\}(?=([,)])?)")  # with what stands on either side
_SUM, _DIFFERENCE, _PRODUCT = "({} + {})", "({} - {})", "({} * {})"
_UPDATES = {_SUM: "+=", _PRODUCT: "*="}
_BREAK = Statement()


class Printer:
    def __init__(self, arguments: Arguments, accesses: Iterable[Access]) -> None:
        self.names, self.wide = arguments.names, arguments.wide
        self.is_all_wide = arguments.is_wide
        self.vectors = {x.buffer for x in accesses if isinstance(x, Load | Store) and x.width > 1}
        self.scope = Scope(arguments, self.is_all_wide)

    @property
    def integers(self) -> Integers:
        return self.scope.integers(self.is_all_wide)

    # ---- Values ----

    def element(self, buffer: Buffer, offset: Expr, width: int = 1) -> str:
        is_wide = buffer.memory is MemoryType.Global and (self.is_all_wide or buffer in self.wide)
        text = buffer.name
        if not buffer.is_scalar:
            integers = self.scope.integers(is_wide)
            numbers = ZERO if buffer.memory is MemoryType.Local else integers.numbers_in(offset)
            if numbers.terms:
                first = integers.offset(start := offset - numbers)
                is_swizzled = len(start.terms) > 1 and start.variables & integers.unrolled
                if buffer.memory is MemoryType.Shared and is_swizzled:
                    first = f"unseen({first})"  # or NVRTC would join it to the numbers
                text, offset = f"(&{text}[{first}])", numbers
            text += f"[{integers.offset(offset)}]"
        return text if width == 1 else f"({_VECTOR_TYPES[width * buffer.dtype.itemsize]}&){text}"

    def value(self, value: Value) -> str:
        """In parentheses unless it binds as tightly as a name."""
        match value:
            case Constant(number, dtype, width):
                return _constant(number, dtype, width)
            case Parted(whole, dtype):
                numbers = self.integers.numbers_in(whole)
                return ", ".join(bare(self._index(x, dtype)) for x in (whole - numbers, numbers))
            case Index(whole, dtype):
                return self._index(whole, dtype)
            case Load(buffer, offset, width):
                return self.element(buffer, offset, width)
            case Registers(buffer):
                return buffer.name
            case Address(buffer, offset) if buffer.memory in (MemoryType.Local, MemoryType.Global):
                return f"&{self.element(buffer, offset)}"
            case Address(buffer, offset):
                unit = buffer.dtype.itemsize if buffer.memory is MemoryType.Shared else 1
                start, distance = self.names.address(buffer), offset * unit
                text = self.scope.integers(is_wide=False).summand(distance)
                return start if offset == ZERO else f"({start} + {text})"
            case Apply():
                return self._application(value)
        assert isinstance(value, Select)
        test, then, otherwise = map(self.value, (value.condition, value.then, value.otherwise))
        return (
            f"({bare(test) if isinstance(value.condition, Index) else test} ? {then} : {otherwise})"
        )

    def _index(self, whole: Expr, dtype: torch.dtype) -> str:
        """With exactly that type, as a template's arguments must agree."""
        if dtype is torch.int32 and is_long(whole):
            return self.integers.in_type(whole, INT32)
        text = self.integers.operand(whole)
        if dtype is torch.int64:
            return as_long(whole, text)
        is_counter = whole.atom in self.scope.counters  # which may be passed by reference
        is_int = dtype is torch.int32 and (is_counter or not self.is_all_wide)
        return text if is_int or dtype is torch.bool else f"({C_TYPES[dtype]}){text}"

    def _application(self, value: Apply) -> str:
        texts = [self.value(argument) for argument in value.arguments]
        for number, place in enumerate(_ARGUMENT.finditer(value.template)):
            argument = value.arguments[number]
            is_product = isinstance(argument, Apply) and argument.template == _PRODUCT
            if (place[1] and place[2]) or (is_product and value.template in (_SUM, _DIFFERENCE)):
                texts[number] = bare(texts[number])
        return value.template.format(*texts).replace("--", "- -")

    # ---- Statements ----

    def block(self, body: Body, settled: Iterable[Var] = ()) -> list[str]:
        """A body's lines. With variables that it newly settles, costly integers get names first."""
        outer, self.scope = self.scope, self.scope.nested()
        scope = self.scope
        scope.settled = scope.settled.union(settled)
        lines = scope.hoist(integers_in(body)) if scope.settled != outer.settled else []
        # An integer may be a load, so none is worked out ahead of such a wait.
        awaits = [n for n, x in enumerate(body) if isinstance(x, AwaitEarlier | SetRegisters)]
        for place, statement in enumerate(body):
            if not isinstance(statement, While):  # whose test is printed in its body
                lines += scope.shorten(integers_in(own_parts(statement)))
            if isinstance(statement, For | If) and statement.remark:
                lines.append(f"// {statement.remark}")
            lines += self.statement(statement)
            if isinstance(statement, Let) and statement.is_counter:
                scope.counters |= {statement.variable}
            elif isinstance(statement, Let):
                scope.settled |= {statement.variable}
            if (isinstance(statement, Let) and not statement.is_counter) or place in awaits:
                following = body[place + 1 : min((n for n in awaits if n > place), default=None)]
                if not any(isinstance(x, Let) and not x.is_counter for x in following[:1]):
                    lines += scope.hoist(integers_in(tuple(filterfalse(_parts_roles, following))))
        self.scope = outer
        return [f"  {line}" for line in lines]

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case Declare(buffer) if buffer.memory is not MemoryType.Local:
                return []
            case Declare(buffer) if buffer.is_scalar:
                return [f"{C_TYPES[buffer.dtype]} {buffer.name};"]
            case Declare(buffer):
                count = buffer.size * buffer.stages
                aligned = "alignas(16) " if buffer in self.vectors else ""
                return [f"{aligned}{C_TYPES[buffer.dtype]} {buffer.name}[{count}];"]
            case Let(variable, value, is_counter):
                kind, text = "int" if is_counter else "const int", bare(self.value(value))
                return [f"{kind} {self.scope.introduce(variable)} = {text};"]
            case Advance(counter, by) if by == ONE:
                return [f"++{counter.name};"]
            case Advance(counter, by):
                return [f"{counter.name} += {self.integers.sum(by)};"]
            case Store():
                return [self._assignment(statement)]
            case Call(function, arguments):
                return [f"{function}({', '.join(bare(self.value(x)) for x in arguments)});"]
            case For(body=body) if all(isinstance(x, Declare) for x in body):  # another role's
                return []
            case For():
                return self._loop(statement)
            case While(head, test, body):
                leave = If(condition(negation(test)), (_BREAK,))
                return ["while (true) {", *self.block((*head, leave, *body)), "}"]
            case If(test, body, otherwise):
                head_line = f"if ({bare(self.value(test))})"
                if not otherwise:
                    return _compound(head_line, body, self.block(body))
                return [f"{head_line} {{", *self.block(body), *self._otherwise(statement)]
        assert statement is _BREAK, statement
        return ["break;"]

    def _otherwise(self, branch: If) -> list[str]:
        """Further tests of the same variables stand in one chain."""
        tested = variables(branch.condition)
        match branch.otherwise:
            case (If(Index() as test) as further,) if variables(test) == tested:
                remark = f"  // {further.remark}" if further.remark else ""
                head = f"}} else if ({bare(self.value(test))}) {{{remark}"
                return [head, *self.block(further.body), *self._otherwise(further)]
            case ():
                return ["}"]
        return ["} else {", *self.block(branch.otherwise), "}"]

    def _assignment(self, store: Store) -> str:
        target, value = self.element(store.buffer, store.offset, store.width), store.value
        if store.declares:
            return f"{C_TYPES[store.buffer.dtype]} {target} = {bare(self.value(value))};"
        if isinstance(value, Apply) and value.template in _UPDATES:
            old, change = value.arguments
            if old == Load(store.buffer, store.offset):
                return f"{target} {_UPDATES[value.template]} {bare(self.value(change))};"
        return f"{target} = {bare(self.value(value))};"

    def _loop(self, loop: For) -> list[str]:
        start, step = self.integers.sum(loop.start), self.integers.sum(loop.step)
        stop = self.integers.summand(loop.stop)
        outer, self.scope = self.scope, self.scope.nested()
        name = self.scope.introduce(loop.variable)
        if loop.unroll:
            self.scope.unrolled |= {loop.variable}
        kind = "long long" if self.is_all_wide and not loop.unroll else "int"
        advance = f"++{name}" if loop.step == ONE else f"{name} += {step}"
        pragma = "UNROLL" if loop.unroll else "ROLLED"
        head = f"{pragma} for ({kind} {name} = {start}; {name} < {stop}; {advance})"
        lines = self.block(loop.body, () if loop.unroll else [loop.variable])
        self.scope = outer
        return _compound(head, loop.body, lines)


def _compound(head: str, body: Body, lines: list[str]) -> list[str]:
    """One short statement shares its head's line."""
    is_simple = len(lines) == len(body) == 1 and not isinstance(body[0], For | If)
    if is_simple and len(head + lines[0]) <= WIDTH - 10:  # the rest is for indentation
        return [f"{head} {lines[0].strip()}"]
    return [f"{head} {{", *lines, "}"]


def _constant(number: bool | int | float, dtype: torch.dtype, width: int) -> str:
    if width > 1:
        size = width * dtype.itemsize
        return "half(0)" if size == 2 else f"{_VECTOR_TYPES[size]}{{}}"
    if dtype is not torch.float32:
        text = literal(int(number))
        return text if dtype is torch.int32 and number >= 0 else f"(({C_TYPES[dtype]}){text})"
    with numpy.errstate(over="ignore"):
        single = numpy.float32(abs(number))
    text = "NOT_A_NUMBER" if math.isnan(single) else "INF" if math.isinf(single) else f"{single!s}f"
    return f"-{text}" if math.copysign(1, number) < 0 else text


def _parts_roles(statement: Statement) -> bool:
    """Each role works out its own integers, as one that all of them kept would spill."""
    return isinstance(statement, If) and any(isinstance(x, SetRegisters) for x in statement.body)
