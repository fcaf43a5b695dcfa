"""A call that torch is tracing, in which sizes may be symbols. It becomes one node.

Dynamo reads `call_in_graph`, and so guards whatever that looks at. It does not read `_reply`, but
runs it, and can pass it only constants. So the function is traced until it has a question, the
question is answered here, and the function is traced again.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.compiler import is_dynamo_compiling

from fuser.errors import DefinitionError
from fuser.frontend.dispatch import run_by_dynamo
from fuser.frontend.fuse.forms import (
    Form,
    Step,
    form_of,
    guard_apart,
    perform,
    results_of,
    static_shape_of,
)
from fuser.frontend.fuse.surroundings import are_unchanged_for_dynamo, refuse_outsiders
from fuser.frontend.fuse.tracing import Source, trace
from fuser.runtime.dispatch import call_operator, dispatch_modes, is_jit_tracing

_serials = itertools.count()
_sources: WeakValueDictionary[str, Source] = WeakValueDictionary()
# Dynamo can guard nothing that `_reply` returns, and would not see what a dict gains meanwhile.
_kept = types.SimpleNamespace()


def key_for(source: Source) -> str:
    """A constant that stands for it. As a number, Dynamo might make it a symbol."""
    key = f"function_{next(_serials)}"
    _sources[key] = source
    return key


def is_symbolic() -> bool:
    """Whether a tracer other than Dynamo is on, under which a size may not be an int."""
    if is_jit_tracing():
        return True
    fake = torch._C._TorchDispatchModeKey.FAKE
    return dispatch_modes() > 0 and torch._C._get_dispatch_mode(fake) is not None


def call_in_graph(key: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    given: list[Any] = []
    call = form_of((arguments, keywords), given, static_shape_of)
    answers: tuple[Any, ...] = ()
    done: tuple[Step, ...] = ()
    values = list(given)
    while True:
        steps, finished = _reply(key, call, answers, is_dynamo_compiling())
        if repr(steps[: len(done)]) != repr(done):  # it has failed, and is being tried another way
            done, values = (), list(given)
        for step in steps[len(done) :]:
            answer = perform(step, values, static_shape_of)
        done = steps
        if finished:
            break
        answers += (answer,)
    definition, inputs, rest = finished
    result, watches, outsiders = getattr(_kept, rest) if is_dynamo_compiling() else rest
    if not are_unchanged_for_dynamo(watches):  # by looking, Dynamo guards them
        raise DefinitionError(
            "torch.compile cannot follow all that a fused function reads from outside. Pass such "
            "values as arguments."
        )
    if outsiders is not None:
        refuse_outsiders(outsiders, values)
        guard_apart([*values, *[read() for _, read in outsiders]])
    outputs = call_operator(definition, [values[place] for place in inputs])
    return results_of(result, outputs, values)


class _Unanswered(BaseException):
    """No Exception, which the function might catch."""


@run_by_dynamo
def _reply(key: str, call: Form, answers: tuple[Any, ...], for_dynamo: bool) -> Any:
    """The steps up to the next question; or all of them, and how to call the program."""
    known = iter(answers)

    def ask(steps: Sequence[Step]) -> Any:
        try:
            return next(known)
        except StopIteration:
            raise _Unanswered(*steps) from None

    try:
        made = trace(_sources[key], call, ask)
    except _Unanswered as question:
        return question.args, None
    rest: Any = made.result, made.watches, made.outsiders
    if for_dynamo:
        setattr(_kept, name := f"trace_{next(_serials)}", rest)
        rest = name
    return (*made.steps, *made.checks), (made.definition, made.inputs, rest)
