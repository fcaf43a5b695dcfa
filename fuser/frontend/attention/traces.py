"""A score_mod or mask_mod as a list of steps, which any fusion can replay.

    lambda b, h, i, j: doc[i] == doc[j]     0 #argument 0    4 #tensor 0      6 #lookup 4, 3
                                            ...              5 #lookup 4, 2   7 eq 5, 6

The steps are part of the key of a program, and the captured tensors are among its inputs.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fuser.errors import DefinitionError, InputError
from fuser.frontend.attention.elementwise import for_every_score
from fuser.frontend.batches import Shape
from fuser.ir.graph.extents import equate
from fuser.ir.index.expr import ONE, expr
from fuser.language.handles import Fusion, Tensor, graph_of, node_of
from fuser.language.overwriting import check_not_overwritten
from fuser.language.torchlike import ENTRIES, as_torch
from fuser.language.torchlike.indexing import from_the_front, indexed
from fuser.language.torchlike.table import extents_of
from fuser.language.translations import OPERATORS

_INDICES = dict.fromkeys("bhij", torch.int32)
PARAMETERS = {"score_mod": {"score": torch.float32, **_INDICES}, "mask_mod": _INDICES}
IN_PLACE = {f"__i{name}__" for name in OPERATORS}.intersection(dir(Tensor))

Tables = tuple[tuple[torch.dtype, int], ...]  # the type and the rank of each captured tensor


class Step(NamedTuple):
    """One of torch's operations on earlier steps. A name with # is one of our own.

    A constant is held as text, since 1 == 1.0 == True and 0.0 == -0.0, but nan != nan.
    """

    function: str
    operands: tuple[int, ...] = ()
    keywords: tuple[str, ...] = ()  # the names of the last operands
    text: str = ""


def _fix_extent(table: Tensor, dim: int, extent: int) -> None:
    equate(node_of(table).graph, extents_of(table)[dim], expr(extent), f"A row of {table.name}")


def _current(x: Any) -> Any:
    if isinstance(x, Tensor):
        check_not_overwritten(node_of(x))
    return x


def _looked_up(table: Tensor, *indices: Tensor | None) -> Tensor:
    """None, which `_fix_extent` gives, stands for a whole dimension."""
    given = {dim: x for dim, x in enumerate(indices) if x is not None}
    return indexed(table, given, under_vmap=True)


_CONSTANTS: dict[str, Callable[[str], Any]] = {
    "#int": int,
    "#float": float,
    "#str": str,
    "#dtype": lambda text: getattr(torch, text.removeprefix("torch.")),
    "#word": {"True": True, "False": False, "None": None, "...": ...}.get,
}
_STRUCTURES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in IN_PLACE},
    "#tuple": lambda *entries: entries,
    "#list": lambda *entries: list(entries),
    "#slice": slice,
    "#part": lambda results, place: results[place],
    "#row": _fix_extent,
    "#lookup": _looked_up,
    "#wrap": from_the_front,
    "__getitem__": functools.partial(ENTRIES["__getitem__"], under_vmap=True),
}


class Trace(NamedTuple):
    name: str
    steps: tuple[Step, ...]
    result: int

    def replay(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """The function's result on a fusion's tensors: one more of them, or a constant."""
        result = self.for_one_score(tuple((x.dtype, x.ndim) for x in tensors))
        if not isinstance(result, Tensor):
            return result
        if any(extent != ONE for extent in extents_of(result)):
            raise DefinitionError(
                f"{self.name} works on one score at a time, but returns a tensor of shape "
                f"{tuple(result.shape)}. Index or reduce each of its dimensions."
            )
        return for_every_score(node_of(result), [*arguments, *tensors])

    def for_one_score(self, tables: Tables) -> Any:
        """The result in a fusion of its own, where the arguments have no dimensions."""
        fusion = Fusion()
        types = PARAMETERS[self.name]
        given = {
            "#argument": [fusion.input([], dtype, name) for name, dtype in types.items()],
            "#tensor": [fusion.input([None] * rank, dtype) for dtype, rank in tables],
        }
        values: list[Any] = []
        with as_torch(fusion, shapes=()):
            for step in self.steps:
                if step.function in given:
                    values.append(given[step.function][int(step.text)])
                elif step.function in _CONSTANTS:
                    values.append(_CONSTANTS[step.function](step.text))
                else:
                    values.append(self._applied(step, [values[x] for x in step.operands], fusion))
        return _current(values[self.result])

    def _applied(self, step: Step, operands: list[Any], fusion: Fusion) -> Any:
        count = len(operands) - len(step.keywords)
        keywords = dict(zip(step.keywords, operands[count:], strict=True))
        function = _STRUCTURES.get(step.function) or ENTRIES[step.function]
        if getattr(function, "is_factory", False):  # as in torch.tensor(j)
            function = functools.partial(function, graph_of(fusion))
        try:
            return function(*map(_current, operands[:count]), **keywords)
        except DefinitionError as error:
            name = "indexing" if step.function in _STRUCTURES.keys() - IN_PLACE else step.function
            raise DefinitionError(f"In {self.name}, {name}: {error}") from error

    def _lookups(self) -> list[tuple[int, list[int | None]]]:
        """Each read of a captured tensor: which, and its indices as 0 to 3 for b, h, i, j."""
        end = len(PARAMETERS[self.name])
        first = end - len(_INDICES)
        return [
            (
                int(self.steps[step.operands[0]].text),
                [x - first if first <= x < end else None for x in step.operands[1:]],
            )
            for step in self.steps
            if step.function == "#lookup"
        ]

    def check_tables(self, shapes: Sequence[Shape], extents: Shape) -> None:
        """Refuse a captured tensor that b, h, i or j, below these extents, would run past."""
        for number, indices in self._lookups():
            shape = shapes[number]
            for dim, index in enumerate(indices):
                if index is not None and extents[index] > shape[dim]:
                    raise InputError(
                        f"{self.name} indexes dimension {dim} of a tensor of shape {shape} up to "
                        f"{extents[index] - 1}. Capture a tensor that covers every index."
                    )

    def as_text(self) -> str:
        """JSON for an operator's schema, written in a way that torch.compile can follow."""
        steps = ""
        for step in self.steps:
            operands = ", ".join([f"{place}" for place in step.operands])
            keywords = ", ".join([f'"{keyword}"' for keyword in step.keywords])
            steps += f', ["{step.function}", [{operands}], [{keywords}], "{step.text}"]'
        return f"[{self.result}{steps}]"


@functools.lru_cache(maxsize=512)
def parse(name: str, text: str) -> Trace | None:
    """The trace that has this text, or None for no text."""
    if not text:
        return None
    result, *listed = json.loads(text)
    steps = (
        Step(f, tuple(operands), tuple(keywords), own) for f, operands, keywords, own in listed
    )
    return Trace(name, tuple(steps), result)


@functools.lru_cache(maxsize=512)
def example_of(trace: Trace, tables: Tables) -> Any:
    """A trace's result, to ask for its type, its shape or how many parts it has."""
    return trace.for_one_score(tables)
