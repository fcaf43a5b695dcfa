"""A graph's calls of primitives, written as a person would write them.

The sizes and macros stand at the top, each once, so that an edit there reaches every tensor. The
calls keep their order, in a paragraph for each step. A user's text appears only in string literals.
"""

from __future__ import annotations

import keyword
import re
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import count, groupby
from typing import Any

from fuser.arch.mma import Macro
from fuser.ir.graph.axes import Dim, Kind, axis_name
from fuser.ir.graph.calls import Call, Named, spelled
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.naming import identifier
from fuser.ir.graph.operations import function_of, instruction_of
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import Axes, varying_dims
from fuser.ir.primitives.fragments import MmaOptions

_WIDTH = 96  # of a line, without the function's indent
_SHORTEST_LOOP = 3  # calls that differ only in their tensor
_UP_TO_A_COMMA = re.compile(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|#.*|[^,])+,?""")
IMPORTABLE = [
    *("LoadStoreOp", "MemoryType", "MmaLayout", "MmaMacro"),
    *("MmaOptions", "Operand", "ParallelType", "Swizzle"),
]
_REWRITING, _ADDING, _INLINING = "Rewrite the maths.", "Add copies.", "Share loops."
_STEPS = {
    **dict.fromkeys(["roll", "hoist_scale", "accumulate"], _REWRITING),
    **dict.fromkeys(["cache_after", "cache_before", "duplicate"], _ADDING),
    **dict.fromkeys(["inline_at", "compute_at"], _INLINING),
}
_PLACING = "set_memory_type", "copy_with", "bound"  # which belong to the step that they follow


@dataclass(frozen=True)
class _Variable:
    name: str


def schedule_text(graph: Graph) -> str:
    """The calls so far, as Python that defines `schedule(fusion)`."""
    script = _Script(graph)
    paragraphs = [script.paragraph(title, calls) for title, calls in _steps(graph.calls)]
    definitions = [f"{name} = {text}" for name, text in sorted(script.definitions.items())]
    body = "\n\n".join("\n".join(lines) for lines in (definitions, *paragraphs) if lines)
    imported = ", ".join(sorted(script.types))
    head = f"from fuser import {imported}\n\n\n" if imported else ""
    return f"{head}def schedule(fusion):\n{textwrap.indent(body or 'pass', '    ')}\n"


def _steps(calls: list[Call]) -> list[tuple[str | Named, list[Call]]]:
    """Runs of calls, each with its title or with the tensor that it schedules."""
    steps: list[tuple[str | Named, list[Call]]] = []
    for call, following in zip(calls, [*calls[1:], None], strict=False):
        title = _STEPS.get(call.primitive) or Named(call.tensor)
        if call.primitive in _PLACING and steps and steps[-1][0] == _ADDING:
            title = _ADDING
        elif following and _prepares(call, following):
            title = Named(following.tensor)
        if steps and steps[-1][0] == title:
            steps[-1][1].append(call)
        else:
            steps.append((title, [call]))
    return steps


def _prepares(call: Call, following: Call) -> bool:
    """Whether it gives loops to the tensor that is scheduled next."""
    receivers = dict(call.arguments).get("to", ())
    return following.primitive != "propagate" and Named(following.tensor) in receivers


class _Script:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.taken = {"fusion", "tensor", "name", *IMPORTABLE, *keyword.kwlist}
        self.variables: dict[Hashable, str] = {}  # of tensors, sizes and macros
        self.definitions: dict[str, str] = {}
        self.types: set[str] = set()
        self.bound: set[str] = set()  # the tensors whose variables are set
        self.lookups: list[str] = []  # that the paragraph under way begins with
        # The others are only listed and inlined, which their names will do for.
        self.have_variables = {
            x.tensor for x in graph.calls if _STEPS.get(x.primitive) not in (_INLINING, _REWRITING)
        }
        self.have_variables |= {call.result for call in graph.calls if call.result}
        self.axes = Axes(tensor for tensor in graph.live.order if not tensor.is_input)
        self.letters = self._letters()
        self.uses = Counter(map(self._tile_of, graph.calls))

    def paragraph(self, title: str | Named, calls: list[Call]) -> list[str]:
        self.lookups = []
        self.bound |= {call.result for call in calls if call.result}
        lines: list[str] = []
        spelled_calls = [(call, self._tidied(call).method(self._spell)) for call in calls]
        for (method, result), run in groupby(spelled_calls, lambda x: (x[1], x[0].result)):
            lines += self._statements([call for call, _ in run], method, result)
        comment = title if isinstance(title, str) else self._describe(title)
        return [f"# {comment}", *self.lookups, *(part for x in lines for part in _wrapped(x))]

    def _statements(self, calls: list[Call], method: str, result: str | None) -> Iterator[str]:
        if _STEPS.get(calls[0].primitive) == _REWRITING:  # after which a name may be another's
            self.bound.clear()
            yield from (spelled(Named(call.tensor)) + method for call in calls)
            return
        if len(calls) >= _SHORTEST_LOOP and result is None:
            each, tensor, among = self._each([Named(call.tensor) for call in calls])
            yield from (f"for {each} in ({among}):", f"    {tensor}{method}")
            return
        for call in calls:
            subject = self._spell(Named(call.tensor))
            if result is not None:
                yield f"{self._variable(Named(result), result)} = {subject}{method}"
            elif call.primitive == "reorder":
                yield f"{subject}{method}  # {' '.join(map(axis_name, call.axes_after))}"
            else:
                yield subject + method

    def _each(self, tensors: list[Named]) -> tuple[str, str, str]:
        """A loop's variable, the tensor that it stands for, and its values."""
        if all(x.name in self.have_variables for x in tensors):
            return "tensor", "tensor", ", ".join(map(self._spell, tensors))
        return "name", "fusion[name]", ", ".join(repr(x.name) for x in tensors)

    def _describe(self, named: Named) -> str:
        name, tensor = self._variable(named, named.name), self.graph.by_name.get(named.name)
        if tensor is None:
            return f"Schedule {name}."
        facts = ["a product"] if function_of(tensor) == "product" else []
        if instruction := instruction_of(tensor):
            facts.append(f"copied by {instruction.name}")
        if tensor.memory is not MemoryType.Local:
            facts.append(f"in {tensor.memory.name.lower()} memory")
        return f"Schedule {', '.join([name, *facts])}."

    # ---- Values ----

    def _spell(self, value: Any) -> str:
        if isinstance(value, _Variable):
            return value.name
        if isinstance(value, list) and len(value) >= _SHORTEST_LOOP and type(value[0]) is Named:
            each, tensor, among = self._each(value)
            return f"[{among}]" if each == tensor else f"[{tensor} for {each} in ({among})]"
        if isinstance(value, Named) and value.name in self.have_variables:
            name = self._variable(value, value.name)
            if value.name not in self.bound:
                self.bound.add(value.name)
                self.lookups.append(f"{name} = {spelled(value)}")
            return name
        if isinstance(value, Enum | MmaOptions):
            self.types.add(type(value).__name__)
        if isinstance(value, Macro):
            return self._constant(value, "macro", value).name
        return spelled(value, self._spell)

    def _variable(self, key: Hashable, wish: str) -> str:
        if key not in self.variables:
            stem = identifier(wish)
            names = (stem if number == 1 else f"{stem}{number}" for number in count(1))
            self.variables[key] = next(name for name in names if name not in self.taken)
            self.taken.add(self.variables[key])
        return self.variables[key]

    def _constant(self, key: Hashable, wish: str, value: object) -> _Variable:
        name = self._variable(key, wish)
        self.definitions[name] = spelled(value)
        return _Variable(name)

    def _tidied(self, call: Call) -> Call:
        """With its sizes named, and no moves that a reorder makes anyway."""
        arguments = list(call.arguments)
        if call.primitive == "reorder":
            arguments = [("", _fewest_moves(call))]
        elif call.primitive == "circular_buffer" and self._is_load(call.tensor):
            stages = arguments[0][1]
            arguments[0] = ("", self._constant(("stages", stages), "stages", stages))
        elif (tile := self._tile_of(call)) and (tile[0] in self.letters or self.uses[tile] > 1):
            wish = f"tile_{self.letters.get(tile[0], '')}"
            place = 1 if call.primitive == "split" else 0
            arguments[place] = ("", self._constant(tile, wish, tile[1]))
        return replace(call, arguments=tuple(arguments))

    def _is_load(self, name: str) -> bool:
        tensor = self.graph.by_name.get(name)
        return tensor is not None and any(source.is_input for source in tensor.producers)

    def _tile_of(self, call: Call) -> tuple[int | None, int] | None:
        """The axis and the size, if the call cuts a dimension in tiles, or keeps a tile whole."""
        tensor, values = self.graph.by_name.get(call.tensor), [x for _, x in call.arguments]
        if call.primitive == "roll":
            stepping = (t for t in self.axes.of if t.step and len(t.step.dims) == 1)
            found = {self.axes.of[t][min(t.step.dims)] for t in stepping if t.step} - {None}
            return (found.pop(), values[0]) if len(found) == 1 else None
        if call.primitive != "split" or len(values) > 2 or not tensor or tensor not in self.axes.of:
            return None
        whole, size = call.axes_before[values[0]], values[1]
        axes = dict(enumerate(self.axes.of[tensor]))  # a cache may since have taken its sum
        axis = axes.get(min(whole.dims)) if len(whole.dims) == 1 else None
        if axis is None:
            return None
        keeps_a_tile = (axis, size) in self.variables and tensor.space.extent(whole).value == size
        return (axis, size) if isinstance(whole, Dim) or keeps_a_tile else None

    def _letters(self) -> dict[int | None, str]:
        """The part that each axis plays in the first product that has it."""
        letters: dict[int | None, str] = {}
        for product in filter(lambda t: function_of(t) == "product", self.axes.of):
            for dim, axis in enumerate(self.axes.of[product]):
                letters.setdefault(axis, _letter(product, dim))
        return letters


def _letter(product: Node, dim: int) -> str:
    if product.space.dimensions[dim].kind is Kind.Reduction:
        return "k"
    in_a, in_b = (dim in varying_dims(use) for use in product.operation.uses[:2])
    return "batch" if in_a == in_b else "m" if in_a else "n"


def _fewest_moves(call: Call) -> dict[int, int]:
    """The longest run of axes that keep their order fills the free places by itself."""
    olds = [call.axes_before.index(axis) for axis in call.axes_after]
    runs: list[list[int]] = [[]]
    for old in olds:
        runs.append([*max((run for run in runs if not run or run[-1] < old), key=len), old])
    staying = max(runs, key=len)
    return {old: new for new, old in enumerate(olds) if old not in staying}


def _wrapped(line: str) -> list[str]:
    """It breaks after commas, which all stand in brackets, but not in a string or a comment."""
    lines = [""]
    for piece in _UP_TO_A_COMMA.findall(line):
        if lines[-1] and len(lines[-1] + piece) > _WIDTH:
            lines.append(" " * 7)
        lines[-1] += piece
    return lines
