"""The traces of one function, and the search for the one that serves a call on real tensors."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from fuser.frontend.batches import Pattern
from fuser.frontend.fuse.forms import Form, ShapeOf, Step, form_of, perform, rank_of
from fuser.frontend.fuse.graphs import key_for
from fuser.frontend.fuse.surroundings import Outsider, Watch, are_unchanged, refuse_outsiders
from fuser.frontend.fuse.tracing import Source, trace
from fuser.runtime.lowering import remember
from fuser.runtime.operators import program_for
from fuser.runtime.program import Program

_REMEMBERED_FORMS = 256
_REMEMBERED_TRACES = 64  # of each form
_REMEMBERED_SHAPES = 256  # of each trace

Script = list[tuple[Step, Any]]  # each step, with the answer that it gave


@dataclass(frozen=True, slots=True)
class Entry:
    """A trace, with its program and the answers that it was made for."""

    program: Program
    inputs: tuple[int, ...]
    result: Form
    watches: tuple[Watch, ...]
    outsiders: tuple[Outsider, ...] | None
    steps: Script
    checks: Script
    patterns: dict[int, Pattern]
    served: set[Hashable] = field(default_factory=set)  # shapes that have passed the checks

    def serves(self, values: list[Any]) -> bool:
        """Adds to the values those of its steps."""
        try:
            if not (are_unchanged(self.watches) and _is_repeated(self.steps, values)):
                return False
            shapes = tuple([values[place].shape for place in self.patterns])
            return shapes in self.served or self._takes(shapes, values)
        except (ArithmeticError, AttributeError, NameError):  # a new trace raises it, if it must
            return False

    def _takes(self, shapes: tuple[torch.Size, ...], values: list[Any]) -> bool:
        fit = map(_fits, shapes, self.patterns.values())
        if not (all(fit) and _is_repeated(self.checks, values)):
            return False
        if len(self.served) >= _REMEMBERED_SHAPES:
            self.served.clear()
        self.served.add(shapes)
        return True


def _is_repeated(script: Script, values: list[Any]) -> bool:
    for step, answer in script:  # noqa: SIM110  (a generator would double the time)
        if perform(step, values, rank_of) != answer:
            return False
    return True


def _fits(shape: Sequence[int], pattern: Pattern) -> bool:
    pairs = zip(shape, pattern, strict=True)
    return all(size > 1 if fixed is None else size == fixed for size, fixed in pairs)


@dataclass
class _Family:
    """What is known of one form."""

    entries: tuple[Entry, ...] = ()  # the oldest first, so a repeated call runs as it did
    extents: dict[tuple[int, int], int | None] = field(default_factory=dict)

    def pattern_of(self, tensor: torch.Tensor, place: int) -> Pattern:
        """An extent is fixed until it varies. 0 and 1 always are, and count as no variation."""
        pattern: list[int | None] = list(tensor.shape)
        for dim, size in enumerate(tensor.shape):
            if size > 1 and self.extents.setdefault((place, dim), size) != size:
                pattern[dim] = self.extents[place, dim] = None
        return tuple(pattern)


class Traces:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.key = key_for(source)
        self._families: dict[Hashable, _Family] = {}
        self._lock = threading.RLock()

    def find(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Entry, list[Any]]:
        """The entry for a call, and the values that it cites."""
        values: list[Any] = []
        forms = [form_of(x, values, rank_of) for x in arguments]
        if keywords:
            forms += [("keywords",), form_of(keywords, values, rank_of)]
        autocast = _is_any_autocast_enabled() and _autocast()
        key = torch.get_default_dtype(), torch.is_grad_enabled(), autocast, *forms
        if not (found := self._known(key, values)):
            with self._lock:
                found = self._known(key, values) or self._add(key, (arguments, keywords))
        if outsiders := found[0].outsiders:
            refuse_outsiders(outsiders, found[1])
        return found

    def _known(self, key: Hashable, values: list[Any]) -> tuple[Entry, list[Any]] | None:
        family = self._families.get(key)
        for entry in family.entries if family else ():
            if entry.serves(own := values.copy()):
                return entry, own
        return None

    def _add(self, key: Hashable, call: tuple[Any, Any]) -> tuple[Entry, list[Any]]:
        family = self._families.get(key) or remember(
            self._families, key, _Family(), _REMEMBERED_FORMS
        )
        given: list[Any] = []
        form = form_of(call, given, family.pattern_of)

        def ask(steps: Sequence[Step]) -> Any:
            _, answer = _script(steps, given.copy(), family.pattern_of)[-1]
            return answer

        made = trace(self.source, form, ask)
        values = given.copy()
        given.clear()  # or the stand-ins would hold the tensors until the collector runs
        steps, checks = _script(made.steps, values, rank_of), _script(made.checks, values, rank_of)
        program = program_for(made.definition)
        outside = made.watches, made.outsiders
        entry = Entry(program, made.inputs, made.result, *outside, steps, checks, made.patterns)
        family.entries = (*family.entries[1 - _REMEMBERED_TRACES :], entry)
        return entry, values


def _script(steps: Sequence[Step], values: list[Any], shape_of: ShapeOf) -> Script:
    with torch._C.DisableTorchFunction():  # a property that is read may compute with torch
        return [(step, perform(step, values, shape_of)) for step in steps]


def _autocast() -> tuple[Any, ...]:
    kinds = ("cuda", "cpu")
    return tuple(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in kinds)
