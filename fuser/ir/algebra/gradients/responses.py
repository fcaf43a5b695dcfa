"""How tensors answer a change d of some value of a row: by moving, by scaling, or not at all.

    m + d        s - m - d        e * exp(-d)        l * exp(-d)        e / l

The last does not answer. If no output does, the value has no gradient and counts as a constant.
That is so for the maximum in a softmax, however it is spelt.
"""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from fuser.ir.algebra.exponents import log2_of_base
from fuser.ir.algebra.linearity import DIVISIONS, SCALINGS
from fuser.ir.algebra.rearranging import looked_through, rearranges
from fuser.ir.graph.operations import Pointwise, Reduce, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.sameness import varying_dims

_TOLERANCE = 1e-9  # of a rate that has cancelled
_LOGARITHMS = {"log": 1.0, "log2": math.log2(math.e)}


class Way(Enum):
    Moves = auto()  # t + rate * d
    Scales = auto()  # t * exp(rate * d)
    Size = auto()  # the magnitude of something that moves
    Guard = auto()  # tests for a row that is empty or infinite, where no gradient is defined


class Response(NamedTuple):
    way: Way
    rate: float
    rows: tuple[int, ...]  # where the dimensions along which d varies lie in the tensor
    source: Node  # the value that changes


class Irregular(Exception):
    """The tensor depends on the value in some other way."""


def real_dims(tensor: Node) -> tuple[int, ...]:
    return tuple(sorted(varying_dims(tensor.as_operand())))


def seen_by_reader(operand: Use | Number, known: Mapping[Node, Response]) -> Response | None:
    """An operand's response, in the dimensions of its reader."""
    if not isinstance(operand, Use) or (use := looked_through(operand)).tensor not in known:
        return None
    response = known[use.tensor]
    rows = tuple(dim for row in response.rows if (dim := use.dims[row]) is not None)
    if len(rows) < len(response.rows):
        raise Irregular
    return response._replace(rows=rows)


def response_of(tensor: Node, known: Mapping[Node, Response]) -> Response | None:
    """None if it does not answer."""
    answers = [seen_by_reader(x, known) for x in tensor.operation.operands]
    if not (first := next(filter(None, answers), None)):
        return None
    visible = tensor.visible_dims()
    is_one_change = all(x[2:] == first[2:] for x in answers if x)
    is_plain = type(tensor.operation) in (Pointwise, Reduce)
    if not (is_plain and is_one_change and set(first.rows) <= set(visible)):
        raise Irregular
    way, rate = _way_and_rate(tensor, answers, first)
    if way is not Way.Guard and abs(rate) < _TOLERANCE:
        return None
    return Response(way, rate, tuple(map(visible.index, first.rows)), first.source)


def _way_and_rate(
    tensor: Node, answers: list[Response | None], first: Response
) -> tuple[Way, float]:
    function, operands = function_of(tensor), tensor.operation.operands
    rates = [x.rate if x else 0.0 for x in answers]
    ways = {x.way for x in answers if x}
    numbers = [x for x in operands if not isinstance(x, Use)]
    harmless = 0.0 if Way.Scales in ways else math.inf  # a number that does not need to answer
    is_alike = all(
        math.isclose(rate, first.rate) or (not isinstance(x, Use) and abs(x) == harmless)
        for rate, x in list(zip(rates, operands, strict=True))[function == "where" :]
    )
    if function == "where" and answers[0]:
        chosen = [x for x in answers[1:] if x]
        if first.way is Way.Guard and (len(chosen) < 2 or chosen[0] == chosen[1]):
            return (chosen[0].way, chosen[0].rate) if chosen else (Way.Moves, 0.0)
    elif ways == {Way.Guard} and function in ("not", "and", "or", "cast"):
        return Way.Guard, 0.0
    elif len(ways) > 1 or Way.Guard in ways:
        pass
    elif function in ("eq", "ne", "gt", "lt") and [abs(x) for x in numbers] == [harmless]:
        return Way.Guard, 0.0
    elif function in ("cast", "where") and is_alike and tensor.dtype.is_floating_point:
        return first.way, first.rate
    elif first.way is Way.Scales:
        if function in ("sum", "neg", "add", "sub") and is_alike:
            return Way.Scales, first.rate
        if function in (*SCALINGS, "product", "reciprocal"):
            is_quotient = function in (*DIVISIONS, "reciprocal")
            return Way.Scales, sum(rates[:-1]) + (-rates[-1] if is_quotient else rates[-1])
        if function in _LOGARITHMS:
            return Way.Moves, first.rate * _LOGARITHMS[function]
    elif first.way is Way.Moves:
        if function in ("add", "sub", "neg"):
            return Way.Moves, sum(rates[:-1]) + (rates[-1] if function == "add" else -rates[-1])
        if function in ("max", "maximum", "minimum") and is_alike:
            return Way.Moves, first.rate
        if function == "abs":
            return Way.Size, first.rate
        if base := log2_of_base(tensor):
            return Way.Scales, first.rate * base * math.log(2)
        if function in SCALINGS and not answers[1]:
            factor = _as_number(operands[1], first.rows)
            return Way.Moves, first.rate / factor if function in DIVISIONS else first.rate * factor
        if function in SCALINGS and function not in DIVISIONS and not answers[0]:
            return Way.Moves, first.rate * _as_number(operands[0], first.rows)
    raise Irregular


def _as_number(factor: Use | Number, rows: tuple[int, ...]) -> float:
    """An arbitrary number stands for a value of the row. What cancels for it cancels for any."""
    if not isinstance(factor, Use):
        if not 1e-6 < abs(factor) < 1e6:  # it would be lost in the tolerance
            return math.copysign(random.Random(abs(factor)).uniform(1, 2), factor)
        return factor
    use = looked_through(factor)
    if not varying_dims(use) <= set(rows):
        raise Irregular
    places = [rows.index(dim) for dim in use.dims if dim is not None]
    return random.Random(f"{use.tensor.name} {places}").uniform(1, 2)


def cancelling_shifts(graph: Graph) -> set[Node]:
    """The maxima, or the values made from them, on which no output depends."""
    live, found = graph.live, set[Node]()
    pending = [t for t in live.order if function_of(t) == "max" and t.dtype.is_floating_point]
    tried = set(pending)
    while pending:
        if not rearranges(shift := pending.pop()) and _cancels(shift):
            found.add(shift)
            continue
        for reader in live.readers[shift]:
            is_of_row = rearranges(reader) or isinstance(reader.operation, Pointwise)
            is_of_row = is_of_row and len(real_dims(reader)) == len(real_dims(shift))
            if is_of_row and reader.dtype.is_floating_point and reader not in tried:
                tried.add(reader)
                pending.append(reader)
    return found


def _cancels(shift: Node) -> bool:
    graph = shift.graph
    known = {shift: Response(Way.Moves, 1.0, real_dims(shift), shift)}
    try:
        for tensor in graph.live.order[graph.live.place[shift] + 1 :]:
            if not rearranges(tensor) and (response := response_of(tensor, known)):
                known[tensor] = response
    except Irregular:
        return False
    return not any(looked_through(output.as_operand()).tensor in known for output in graph.outputs)
