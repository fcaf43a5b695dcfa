"""PTX text to a kernel: its variables, and its instructions with operands still as text."""

import re
import struct
from dataclasses import dataclass, field

from fuser.emulator.formats import DTYPES
from fuser.errors import EmulationError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\(([^)]*)\)([^{]*)\{")
_STATEMENT = re.compile(r"\s*(?:\.loc\s([^\n]*)|([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?\s*[\w%$]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_MODULE_VARIABLE = re.compile(
    r"^(?:\.(?:visible|extern|weak|common) +)*(\.(?:global|const|shared)\s[^;]*);", re.M
)
_VARIABLE = re.compile(
    r"\.(\w+)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+(?:\.ptr[\s.\w]*?\.align\s+\d+\s+)?"
    r"([\w$]+)\s*(?:\[(\d*)\])?\s*(?:=(.*))?$",
    re.S,
)


@dataclass(frozen=True)
class Variable:
    """A named span of one state space. Dynamic shared memory has size 0."""

    space: str
    name: str
    size: int
    alignment: int
    initial: bytes


@dataclass(eq=False)
class Scope:
    """One `{ }`. Registers declared as `%r<9>` are listed under `%r<`."""

    parent: "Scope | None"
    register_types: dict[str, str] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)

    def find_register(self, name: str) -> "tuple[Scope, str] | None":
        """The scope that declares `name`, and its type."""
        types = self.register_types
        if type_ := types.get(name) or types.get(name.rstrip("0123456789") + "<"):
            return self, type_
        return self.parent.find_register(name) if self.parent else None

    def find_targets(self, label: str) -> list[int]:
        """The instruction after a label, or after each label of a branch table."""
        if label in self.branch_tables:
            return [self.find_targets(name)[0] for name in self.branch_tables[label]]
        if label in self.labels:
            return [self.labels[label]]
        if self.parent is None:
            raise EmulationError(f"The PTX has no label {label}.")
        return self.parent.find_targets(label)


@dataclass(frozen=True)
class Instruction:
    """`line` is the line of the kernel's own body, however deeply the instruction was inlined."""

    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope
    line: int


@dataclass(frozen=True)
class Kernel:
    """`directives` holds those with dimensions, such as `maxntid`."""

    variables: list[Variable]
    instructions: list[Instruction]
    directives: dict[str, tuple[int, ...]]


def parse(ptx: str) -> Kernel:
    text = _COMMENT.sub("", ptx)
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise EmulationError(f"The PTX must hold one kernel, and holds {len(entries)}.")
    [entry] = entries
    declarations = [*_MODULE_VARIABLE.findall(text, 0, entry.start()), *entry[1].split(",")]
    variables = [_variable(each) for each in declarations if each.strip()]
    directives = {
        name: (*map(int, sizes.split(",")), 1, 1)[:3]
        for name, sizes in re.findall(r"\.(\w+)\s+(\d[\d, ]*)", entry[2])
    }
    return Kernel(variables, _body(text, entry.end(), variables), directives)


def literal_bits(text: str, type_: str) -> int:
    """The bits of a literal as a value of `type_`."""
    if text[:2] in ("0f", "0F") or (text[:2] in ("0d", "0D") and type_ != "f32"):
        return int(text[2:], 16)
    if type_ in ("f32", "f64") and text[:2] != "0x":
        hexadecimal = text[:2] in ("0d", "0D")
        number = struct.unpack(">d", bytes.fromhex(text[2:]))[0] if hexadecimal else float(text)
        return int.from_bytes(struct.pack("<f" if type_ == "f32" else "<d", number), "little")
    return int(text.rstrip("U"), 0) % (1 << 8 * DTYPES[type_].itemsize)


def _variable(declaration: str) -> Variable:
    match = _VARIABLE.match(declaration.strip())
    if not match or match[3] not in DTYPES:
        raise EmulationError(f"The emulator does not know the declaration `{declaration}`.")
    space, alignment, type_, name, count, values = match.groups()
    width = DTYPES[type_].itemsize
    initial = b"".join(
        literal_bits(value, type_).to_bytes(width, "little")
        for value in re.findall(r"(?<![\w$])-?\d[\w.]*", values or "")
    )
    size = width * (1 if count is None else int(count or 0))
    return Variable(space, name, max(size, len(initial)), int(alignment or width), initial)


def _body(text: str, position: int, variables: list[Variable]) -> list[Instruction]:
    instructions: list[Instruction] = []
    scope, line, last_label = Scope(None), 0, ""
    outermost_line: dict[tuple[str, ...], int] = {}
    while match := _STATEMENT.match(text, position):
        position = match.end()
        location, brace, label, statement = match.groups()
        if location:
            words = location.replace(",", " ").split()
            caller = tuple(words[-3:])
            line = outermost_line.get(caller, int(caller[1])) if len(words) > 3 else int(words[1])
            outermost_line[tuple(words[:3])] = line
        elif brace == "{":
            scope = Scope(scope)
        elif brace:
            if scope.parent is None:
                return [*instructions, Instruction(None, "ret", [], scope, line)]
            scope = scope.parent
        elif label:
            scope.labels[label], last_label = len(instructions), label
        elif statement.startswith(".reg"):
            type_, *names = statement[4:].replace(",", " ").split()
            for name in names:
                scope.register_types[re.sub(r"\d+>", "", name)] = type_[1:]
        elif statement.startswith(".branchtargets"):
            scope.branch_tables[last_label] = statement.replace(",", " ").split()[1:]
        elif statement.startswith((".shared", ".local")):
            variables.append(_variable(statement))
        elif not statement.startswith(".") and (parts := _INSTRUCTION.match(statement)):
            operands = [operand.strip() for operand in _OPERAND.findall(parts[3])]
            instructions.append(Instruction(parts[1], parts[2], operands, scope, line))
    raise EmulationError("The PTX ends inside its kernel.")
