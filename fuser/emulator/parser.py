"""PTX text to a kernel: its variables, and its instructions with operands still as text."""

import re
import struct
from dataclasses import dataclass, field, replace

from fuser.emulator.formats import DTYPES
from fuser.errors import EmulationError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\(([^)]*)\)([^{]*)\{")
_FUNCTION = re.compile(r"\.func\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
_CALL = re.compile(r"call(?:\.uni)?\s*(?:\(([^)]*)\)\s*,)?\s*([\w$]+)\s*(?:,\s*\(([^)]*)\))?")
_BASE = re.compile(r"\[([\w$]+)")
_END = "end of the function"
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
    """`target` is 90 for sm_90a. `directives` holds those with dimensions, such as `maxntid`."""

    target: int
    variables: list[Variable]
    instructions: list[Instruction]
    directives: dict[str, tuple[int, ...]]


def parse(ptx: str) -> Kernel:
    text = _COMMENT.sub("", ptx)
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise EmulationError(f"The PTX must hold one kernel, and holds {len(entries)}.")
    [entry] = entries
    declarations = [*_MODULE_VARIABLE.findall(text), *entry[1].split(",")]
    variables = [_variable(each) for each in declarations if each.strip()]
    directives = {
        name: (*map(int, sizes.split(",")), 1, 1)[:3]
        for name, sizes in re.findall(r"\.(\w+)\s+(\d[\d, ]*)", entry[2])
    }
    body = _BodyReader(text, variables)
    scope = body.read(entry.end(), arguments={}, callers=())
    last = Instruction(None, "ret", [], scope, body.line)
    target = re.search(r"\.target\s+sm_(\d+)", text)
    if target is None:
        raise EmulationError("The PTX names no target.")
    return Kernel(int(target[1]), variables, [*body.instructions, last], directives)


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


class _BodyReader:
    """Flattens a kernel. A call becomes a copy of its function, with local memory for arguments."""

    def __init__(self, text: str, variables: list[Variable]) -> None:
        self.text, self.variables = text, variables
        self.instructions: list[Instruction] = []
        self.functions = {match[2]: match for match in _FUNCTION.finditer(text)}
        self.line = 0
        self.outermost_line: dict[tuple[str, ...], int] = {}

    def read(self, position: int, arguments: dict[str, str], callers: tuple[str, ...]) -> Scope:
        """Read to the closing brace. `arguments` gives each parameter's local variable."""
        scope, last_label = Scope(None), ""
        while match := _STATEMENT.match(self.text, position):
            position = match.end()
            location, brace, label, statement = match.groups()
            if location:
                if not callers:
                    self._locate(location.replace(",", " ").split())
            elif brace == "{":
                scope = Scope(scope)
            elif brace:
                if scope.parent is None:
                    scope.labels[_END] = len(self.instructions)
                    return scope
                scope = scope.parent
            elif label:
                scope.labels[label], last_label = len(self.instructions), label
            elif statement.startswith(".branchtargets"):
                scope.branch_tables[last_label] = statement.replace(",", " ").split()[1:]
            elif statement.startswith("."):
                self._declare(statement, scope, arguments)
            elif (call := _CALL.match(statement)) and call[2] in self.functions.keys() - callers:
                function = self.functions[call[2]]
                formal = _names(function[1]) + _names(function[3])
                actual = [arguments[name] for name in _names(call[1]) + _names(call[3])]
                self.read(
                    function.end(), dict(zip(formal, actual, strict=True)), (*callers, call[2])
                )
            elif parts := _INSTRUCTION.match(statement):
                guard, opcode, rest = parts.groups()
                if opcode in ("ret", "ret.uni") and callers:
                    opcode, rest = "bra", _END
                elif (base := _BASE.search(rest)) and ".param" in opcode and base[1] in arguments:
                    opcode = re.sub(r"\.param(::func)?", ".local", opcode)
                    rest = rest.replace(base[0], f"[{arguments[base[1]]}")
                operands = [operand.strip() for operand in _OPERAND.findall(rest)]
                self.instructions.append(Instruction(guard, opcode, operands, scope, self.line))
        raise EmulationError("The PTX ends inside its kernel.")

    def _locate(self, words: list[str]) -> None:
        """`.loc file line column`, which may end with `inlined_at file line column`."""
        caller = tuple(words[-3:])
        self.line = int(caller[1])
        if len(words) > 3:
            self.line = self.outermost_line.get(caller, self.line)
        self.outermost_line[tuple(words[:3])] = self.line

    def _declare(self, statement: str, scope: Scope, arguments: dict[str, str]) -> None:
        if statement.startswith(".reg"):
            type_, *names = statement[4:].replace(",", " ").split()
            for name in names:
                scope.register_types[re.sub(r"\d+>", "", name)] = type_[1:]
        elif statement.startswith((".shared", ".local")):
            if (variable := _variable(statement)) not in self.variables:
                self.variables.append(variable)
        elif statement.startswith(".param"):
            variable = _variable(statement)
            name = arguments[variable.name] = f"{variable.name}${len(self.variables)}"
            self.variables.append(replace(variable, space="local", name=name))


def _names(parameters: str | None) -> list[str]:
    return re.findall(r"([\w$]+)(?:\[\d*\])?\s*(?:,|$)", parameters or "")
