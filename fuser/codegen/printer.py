"""The kernel IR as CUDA. The printer decides nothing but spelling."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Collection, Iterable
from functools import cache
from importlib import resources

import torch

from fuser.codegen import kernel_ir as ir
from fuser.codegen.arguments import C_TYPES, Names
from fuser.codegen.kernel_ir import Body, Buffer, Statement, Value
from fuser.ir import expr as integers
from fuser.ir.enums import MemoryType
from fuser.ir.expr import ONE, ZERO, Atom, Expr, Var

_VECTOR_TYPES = {2: "unsigned short", 4: "u32", 8: "uint2", 16: "uint4"}
_WORD = re.compile(r"[A-Za-z_]\w*")


@cache
def _helpers() -> dict[str, str]:
    """The header's paragraphs, by the name that each defines."""
    paragraphs = (
        resources.files(__package__).joinpath("device.cuh").read_text().strip().split("\n\n")
    )
    defined = re.compile(r"^#define (\w+)|^using (\w+)|^struct \S+ (\w+)|INLINE \w+ (\w+)\(", re.M)
    return {next(filter(None, defined.search(text).groups())): text for text in paragraphs[1:]}  # type: ignore[union-attr]


def with_helpers(code: str) -> str:
    """The code behind those paragraphs of the header that it needs."""
    needed, chosen = set(_WORD.findall(code)), list[str]()
    for name, text in reversed(_helpers().items()):
        if name in needed:
            chosen.insert(0, text)
            needed.update(_WORD.findall(re.sub("//.*", "", text)))
    return "\n\n".join([*chosen, code])


def words_of(code: str) -> set[str]:
    return set(_WORD.findall(code))


def _power_of_two(divisor: Expr) -> bool:
    return divisor.value is not None and divisor.constant & (divisor.constant - 1) == 0


def _is_condition(value: Expr) -> bool:
    return value.low >= 0 and value.high <= 1


def _is_costly(atom: Atom) -> bool:
    if isinstance(atom, integers.Quotient | integers.Remainder):
        return not _power_of_two(atom.right)
    is_extremum = isinstance(atom, integers.Minimum | integers.Maximum)
    return isinstance(atom, integers.Fetch) or (is_extremum and not _is_condition(atom.expr))


def _bare(text: str) -> str:
    """Without parentheses around the whole."""
    depth = 0
    for place, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if depth == 0:
            return text[1:-1] if place == len(text) - 1 and place else text
    return text


class Printer:
    def __init__(self, names: Names, wide: Collection[Buffer], is_all_wide: bool) -> None:
        self.names, self.wide, self.is_all_wide = names, wide, is_all_wide
        self.named: dict[Atom, str] = {}
        self.settled: frozenset[Var] = frozenset()  # variables that are in scope and never change

    # ---- Integers ----

    def integer(self, whole: Expr, wide: bool | None = None) -> str:
        wide = self.is_all_wide if wide is None else wide
        terms = sorted(
            whole.terms, key=lambda t: max((v.depth for a in t[0] for v in a.variables), default=0)
        )
        text = ""
        for product, scale in terms:
            factors = [self.atom(atom, wide) for atom in product]
            factors += [self.number(abs(scale))] if abs(scale) != 1 else []
            cast = "(long long)" if wide and len(factors) > 1 else ""
            text += (" - " if scale < 0 else " + ") + cast + " * ".join(factors)
        if whole.constant or not text:
            text += (" - " if whole.constant < 0 else " + ") + self.number(abs(whole.constant))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    @staticmethod
    def number(value: int) -> str:
        return f"{value}LL" if abs(value) >= 2**31 else str(value)

    def operand(self, whole: Expr, wide: bool) -> str:
        text = self.integer(whole, wide)
        return (
            text if whole.atom or (whole.value is not None and whole.constant >= 0) else f"({text})"
        )

    def atom(self, atom: Atom, wide: bool) -> str:
        if isinstance(atom, Var):
            return atom.name
        if atom in self.named:
            return self.named[atom]
        if isinstance(atom, integers.Fetch):
            offset = self.integer(atom.offset, wide)
            if atom.valid == ONE:
                return f"{atom.pointer}[{offset}]"
            return f"load_if({_bare(self.operand(atom.valid, wide))}, {atom.pointer}, {offset})"
        left, right = atom.arguments
        a, b = self.operand(left, wide), self.operand(right, wide)
        match atom:
            case integers.Quotient() if _power_of_two(right):
                return f"({a} >> {right.constant.bit_length() - 1})"
            case integers.Remainder() if _power_of_two(right):
                return f"({a} & {right.constant - 1})"
            case integers.Quotient() | integers.Remainder():
                is_quotient = isinstance(atom, integers.Quotient)
                long = wide or any(
                    isinstance(x, integers.Wide | integers.Fetch) for x in left.atoms()
                )
                signed, unsigned = ("long long", "u64") if long else ("int", "u32")
                if left.low >= 0:
                    return f"(({signed})({unsigned}({_bare(a)}) {'/' if is_quotient else '%'} {b}))"
                name = "floor_divide" if is_quotient else "floor_remainder"
                return f"{name}<{signed}>({_bare(a)}, {_bare(b)})"
            case integers.Minimum() | integers.Maximum():
                is_minimum = isinstance(atom, integers.Minimum)
                if _is_condition(left) and _is_condition(right):
                    return f"({a} {'&' if is_minimum else '|'} {b})"  # && would be a branch
                return f"({a} {'<' if is_minimum else '>'} {b} ? {a} : {b})"
            case integers.Less():
                return f"({self.integer(left, wide)} < {self.integer(right, wide)})"
            case integers.Xor():
                return f"({a} ^ {b})"
            case integers.Wide():
                return f"(long long){a}"
        return a

    # ---- Values ----

    def element(self, buffer: Buffer, offset: Expr, width: int = 1) -> str:
        is_global = buffer.memory is MemoryType.Global
        wide = is_global and (self.is_all_wide or buffer in self.wide)
        text = buffer.name
        if not self._is_single(buffer):
            text += f"[{_bare(self.integer(offset, wide))}]"
        return text if width == 1 else f"({_VECTOR_TYPES[width * buffer.dtype.itemsize]}&){text}"

    @staticmethod
    def _is_single(buffer: Buffer) -> bool:
        return buffer.memory is MemoryType.Local and buffer.size * buffer.stages == 1

    def value(self, value: Value) -> str:
        match value:
            case ir.Constant(number, dtype, width):
                return _constant(number, dtype, width)
            case ir.Index(whole, dtype):
                text = self.operand(whole, self.is_all_wide)
                return text if dtype in (torch.int32, torch.bool) else f"({C_TYPES[dtype]}){text}"
            case ir.Load(buffer, offset, width):
                return self.element(buffer, offset, width)
            case ir.Address(buffer, offset) if buffer.memory is MemoryType.Shared:
                distance = self.integer(offset * buffer.dtype.itemsize, False)
                return f"{buffer.name}at" + (f" + {distance}" if offset != ZERO else "")
            case ir.Address(buffer, offset) if buffer.memory is MemoryType.Tensor:
                return f"{buffer.name}at + {self.integer(offset, False)}".removesuffix(" + 0")
            case ir.Address(buffer, offset):
                return f"&{self.element(buffer, offset)}"
            case ir.Apply(template, arguments):
                if re.fullmatch(r"\w+\((\{\}|, )*\)", template):
                    return template.format(*(_bare(self.value(x)) for x in arguments))
                return template.format(*map(self.value, arguments))
        assert isinstance(value, ir.Select)
        parts = [self.value(x) for x in (value.condition, value.then, value.otherwise)]
        return "({} ? {} : {})".format(*parts)

    # ---- Statements ----

    def block(self, body: Body, settled: Iterable[Var] = ()) -> list[str]:
        """A body's lines. With variables that it newly settles, costly integers get names first."""
        outer = self.named, self.settled
        self.named, self.settled = dict(self.named), self.settled.union(settled)
        lines = self._name_integers(body) if self.settled != outer[1] else []
        for place, statement in enumerate(body):
            lines += self.statement(statement)
            if isinstance(statement, ir.Let) and not statement.is_counter:
                self.settled |= {statement.variable}
                following = body[place + 1 :]
                if not (following and isinstance(following[0], ir.Let)):
                    lines += self._name_integers(following)
        self.named, self.settled = outer
        return [f"  {line}" for line in lines]

    def _name_integers(self, body: Body) -> list[str]:
        lines = []
        for whole in dict.fromkeys(part for part in ir.walk(body) if isinstance(part, Expr)):
            for atom in reversed(list(whole.atoms())):
                if (
                    atom not in self.named
                    and _is_costly(atom)
                    and all(v in self.settled or not v.depth for v in atom.variables)
                    and not any(isinstance(x, integers.Guarded) for x in atom.expr.atoms())
                ):
                    name = self.names.fresh(type(atom).__name__.lower())
                    lines.append(f"const auto {name} = {_bare(self.atom(atom, self.is_all_wide))};")
                    self.named[atom] = name
        return lines

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case ir.Declare(buffer):
                if buffer.memory is not MemoryType.Local:
                    return []
                if self._is_single(buffer):
                    return [f"{C_TYPES[buffer.dtype]} {buffer.name};"]
                count = buffer.size * buffer.stages
                return [f"alignas(16) {C_TYPES[buffer.dtype]} {buffer.name}[{count}];"]
            case ir.Let(variable, value, is_counter):
                kind = "int" if is_counter else "const int"
                return [f"{kind} {variable.name} = {_bare(self.value(value))};"]
            case ir.Advance(counter, by):
                return [
                    f"++{counter.name};" if by == ONE else f"{counter.name} += {self.integer(by)};"
                ]
            case ir.Store(buffer, offset, value, width):
                return [f"{self.element(buffer, offset, width)} = {_bare(self.value(value))};"]
            case ir.Call(function, arguments):
                return [f"{function}({', '.join(_bare(self.value(x)) for x in arguments)});"]
            case ir.For(variable, start, stop, body, step, unroll):
                name, kind = (
                    variable.name,
                    "long long" if self.is_all_wide and not unroll else "int",
                )
                advance = f"++{name}" if step == ONE else f"{name} += {self.integer(step)}"
                first, end = self.integer(start), self.integer(stop)
                head = f"for ({kind} {name} = {first}; {name} < {end}; {advance}) {{"
                pragma = "#pragma unroll" if unroll else "#pragma unroll 1"
                return [pragma, head, *self.block(body, () if unroll else [variable]), "}"]
            case ir.While(head_body, test, body):
                leave = ir.If(ir.condition(integers.negation(test)), (_BREAK,))
                return ["while (true) {", *self.block((*head_body, leave, *body)), "}"]
            case ir.If(test, body, otherwise):
                lines = [f"if ({_bare(self.value(test))}) {{", *self.block(body)]
                return [*lines, *(["} else {", *self.block(otherwise)] if otherwise else []), "}"]
        assert statement is _BREAK, statement
        return ["break;"]


_BREAK = Statement()


def _constant(number: bool | int | float, dtype: torch.dtype, width: int) -> str:
    if width > 1:
        return f"({_VECTOR_TYPES[width * dtype.itemsize]}{{}})".replace(
            "unsigned short{}", "half(0)"
        )
    if dtype is not torch.float32:
        literal = Printer.number(int(number))
        return literal if dtype is torch.int32 and number >= 0 else f"(({C_TYPES[dtype]}){literal})"
    single = torch.tensor(number, dtype=torch.float32, device="cpu").item()
    if math.isfinite(single):
        text = f"{single:.9g}"
        text += "f" if "." in text or "e" in text else ".0f"
        return f"({text})" if text[0] == "-" else text
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', single))[0]:#x})"
