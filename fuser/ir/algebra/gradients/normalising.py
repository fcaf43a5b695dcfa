"""The backward pass works with exponentials that are divided by their row's sum already.

    e = exp(s - m)    l = sum(e)    p = e / l          become        e' = e / l    l' = 1    p = e'

That is only a change of variables, with l held constant: a tensor of *degree* k is divided by
l ** k, and its gradient is multiplied by it. The rules of differentiation stay as they are, and
where degrees do not match, l comes back as a factor. The division costs nothing, as it joins the
exponent:

    e' = exp2((raw - peak) * rate - log_sum)

The log-sum-exp alone would not do: beside a large score it has no bits left for the log of the sum.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fuser.ir.algebra.exponents import Exponent, log2_of_base
from fuser.ir.algebra.folds import named, rate_of, without_scale
from fuser.ir.algebra.gradients.indexing import is_of_scores
from fuser.ir.algebra.gradients.responses import Irregular, Response, Way, real_dims, response_of
from fuser.ir.algebra.gradients.terms import Mask, Value, computed, tensor
from fuser.ir.algebra.linearity import DIVISIONS
from fuser.ir.algebra.rearranging import arranged, looked_through, rearranges
from fuser.ir.algebra.separating import separate
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.editing import become, hand_over
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of

_GREATEST_FOLDED = 2.0**8  # beside this exponent, the log of a sum keeps 15 bits after the point
_DEEPEST = 12  # operations between an exponential and its row's sum

Rows = tuple[int, ...]


class _Peak(NamedTuple):
    """Of an exponential whose scores are `raw` times a positive `scale`."""

    exponent: Exponent
    raw: Node
    scale: Value
    of_raw: Node  # the maxima
    of_scores: Node


class Normalised:
    """The values that the backward pass reads in the place of the forward graph's."""

    def __init__(self, graph: Graph, varying: Collection[Node]) -> None:
        self.graph = graph
        self.degrees: dict[Node, Response] = {}  # of all that scale with a row's sum
        self.values: dict[Node, Value] = {}
        self.hidden: dict[Node, tuple[Mask, ...]] = {}  # where each exponential is 0
        self.wide: set[Node] = set()  # the exponentials, and what is pointwise in them
        self.recomputed: set[Node] = set()  # that the forward pass cannot give in passing
        self.repeated: list[Node] = []  # that must have the same bits in both passes
        self._as_written: set[Node] = set()  # that read their operands undivided
        self._additions: set[Node] = set()  # within a row's sum
        self._lined_up: dict[object, Node] = {}
        self._find_sums(varying)
        self.peaks = self._find_peaks()
        for each in list(graph.live.order):
            if not rearranges(each):
                self._add(each)

    # ---- What the rules ask ----

    def degree(self, tensor: Node) -> int:
        return round(self.degrees[tensor].rate) if tensor in self.degrees else 0

    def degree_in(self, reader: Node, operand: Node) -> int:
        """That in which the reader's rule takes the operand, and gives its gradient."""
        if reader in self._additions:
            return 1
        return 0 if reader in self._as_written else self.degree(operand)

    def is_addition(self, tensor: Node) -> bool:
        return tensor in self._additions

    def value(self, tensor: Node) -> Value:
        return self.values.get(tensor, tensor)

    def operand(self, reader: Node, operand: Use | Number) -> Value:
        """In the reader's dimensions."""
        if not isinstance(operand, Use):
            return operand
        root, dims = (use := looked_through(operand)).tensor, use.dims
        value = self.value(root) if self.degree_in(reader, root) == self.degree(root) else root
        if isinstance(value, Node) and value.ndim:
            own = dims[len(dims) - value.ndim :]
            return self.lined_up(Use(value, own), len(reader.space.dimensions))
        return value

    def lined_up(self, use: Use, rank: int) -> Node:
        """Equal uses give one tensor, so that equal masks are seen to be."""
        if (key := (use.tensor, use.dims, rank)) not in self._lined_up:
            self._lined_up[key] = arranged(use, range(rank))
        return self._lined_up[key]

    def power_of_sum(self, tensor: Node, power: int) -> Node:
        """Of the row's sum that the tensor scales with, in the tensor's dimensions."""
        total = self._divisor(tensor)
        return total if power == 1 else pointwise("pow", total, power, dtype=torch.float32)

    def take_weights_from(self, softmax: Node, stored: Node) -> None:
        """If it is one. What is in memory anyway needs no scores and no statistics."""
        weights = self.values.get(softmax)
        if isinstance(weights, Node) and weights in self.recomputed:
            hand_over(weights, stored)
            self.values |= {x: stored for x, value in self.values.items() if value is weights}

    def _divisor(self, member: Node) -> Node:
        """A row that sees nothing is left as it is."""
        _, _, rows, source = self.degrees[member]
        places = dict(zip(real_dims(source), rows, strict=True))
        total = arranged(
            Use(source, tuple(map(places.get, range(source.ndim)))), range(member.ndim)
        )
        return tensor("where", tensor("eq", total, 0.0), 1.0, total)

    # ---- Finding the sums ----

    def _find_sums(self, varying: Collection[Node]) -> None:
        for reader in self.graph.live.order:
            function, operands = function_of(reader), reader.operation.operands
            divides = function in (*DIVISIONS, "reciprocal", "log", "log2")
            if not divides or not isinstance(operands[-1], Use):
                continue
            total, found = looked_through(operands[-1]).tensor, dict[Node, Rows]()
            is_sum = _adds_up(total.as_operand(), real_dims(total), False, found, _DEEPEST)
            is_new = self.degrees.keys().isdisjoint([total, *found])
            if is_sum and is_new and total in varying and any(map(log2_of_base, found)):
                for member, rows in (found | {total: real_dims(total)}).items():
                    self.degrees[member] = Response(Way.Scales, 1.0, rows, total)
                self._additions.update(x for x in found if function_of(x) == "add")

    def _find_peaks(self) -> dict[Node, _Peak]:
        found: dict[Node, _Peak] = {}
        for top in [t for t in self.graph.live.order if function_of(t) == "max"]:
            separation = separate(top)
            exponents = separation.exponents if separation else {}
            exponents = {e: x for e, x in exponents.items() if e in self.degrees and e not in found}
            if not (separation and exponents):
                continue
            (raw, scale), peak = without_scale(scores := separation.scores), top
            if raw is not scores:  # the raw scores' maximum becomes the only one
                peak = reduction("max", [raw], [separation.dim], raw.dtype)
                factor = scale.as_operand() if isinstance(scale, Node) else scale
                for scaled, source in ((scores, raw), (top, peak)):
                    become(scaled, Pointwise((source.as_operand(), factor), "rounded_mul"))
            found |= {e: _Peak(x, raw, scale, peak, top) for e, x in exponents.items()}
        return found

    # ---- Values ----

    def _add(self, each: Node) -> None:
        if each in self.degrees and log2_of_base(each):
            self._as_written.add(each)
            self.values[each] = self._weights(each)
            self.wide.add(each)
            return
        response, roots = None, [looked_through(use).tensor for use in each.operation.uses]
        try:
            response = self.degrees.get(each) or response_of(each, self.degrees)
        except Irregular:
            self._as_written.add(each)
        if response and response.way is Way.Scales:
            self.degrees[each] = response
        is_pointwise = isinstance(each.operation, Pointwise)
        if is_pointwise and not self.wide.isdisjoint(roots):
            self.wide.add(each)
        if response and response.source is each:
            self.values[each] = 1.0
        elif response and response.way is not Way.Scales:
            if response.way is Way.Guard and response.source in roots:
                self.values[each] = self._again(each)
        elif is_pointwise and each not in self._additions and (response or each in self.wide):
            self.values[each] = self._again(each)
        elif response:
            self.values[each] = tensor("div", each, self.power_of_sum(each, self.degree(each)))

    def _again(self, each: Node) -> Value:
        operands = [self.operand(each, x) for x in each.operation.operands]
        return computed(function_of(each), *operands, dtype=each.dtype)

    def _weights(self, exponential: Node) -> Node:
        base = log2_of_base(exponential)
        assert base is not None
        log_sum = tensor("log2", self._divisor(exponential))
        found = self.peaks.get(exponential)
        if found is None or found.exponent.dim in self.degrees[exponential].rows:
            self.repeated.append(power := exponential.producers[0])
            weights = tensor("exp2", tensor("sub", tensor("mul", power, base), log_sum))
        else:
            exponent, raw, scale, *maxima = found
            flags = [dim == exponent.dim for dim in range(raw.ndim)]
            peak, top = (broadcast_of(maximum, flags) for maximum in maxima)
            log_sum = tensor("sub", log_sum, tensor("mul", exponent.at(top), base))
            weights = self._from_peak(exponential, raw, peak, rate_of(exponent, scale), log_sum)
        self.recomputed.add(weights)
        return named(weights, "probabilities")

    def _from_peak(
        self, exponential: Node, raw: Node, peak: Node, rate: Value, log_sum: Node
    ) -> Node:
        masks: list[Mask] = []
        while function_of(raw) == "where" and (inner := _visible_operand(raw)):
            test = self.lined_up(looked_through(raw.operation.uses[0]), raw.ndim)
            masks.append((test, inner is raw.operation.operands[1]))
            raw = inner.tensor
        self.repeated.append(raw)
        self.hidden[exponential] = tuple(masks)
        is_empty = tensor("eq", peak, -math.inf)
        peak, log_sum = (tensor("where", is_empty, 0.0, x) for x in (peak, log_sum))
        if is_tiled := is_of_scores(raw):
            # A moderate peak joins the log of the sum. Heads of only such rows subtract none.
            offset = tensor("mul", peak, rate)
            is_folded = tensor("le", tensor("abs", offset), _GREATEST_FOLDED)
            log_sum = tensor("where", is_folded, tensor("add", log_sum, offset), log_sum)
            peak = tensor("where", is_folded, 0.0, peak)
        centred = tensor("sub", raw, named(peak, "peak"))
        if is_tiled and (rows := real_dims(peak)):
            kept = tensor("where", tensor("eq", peak, 0.0), 0.0, 1.0)
            count = named(reduction("sum", [kept], rows[-1:], torch.float32), "peaks")
            self.recomputed.add(kept)
            count = broadcast_of(count, [dim == rows[-1] for dim in range(raw.ndim)])
            centred = tensor("rarely", tensor("gt", count, 0.0), centred, raw)
        exponent = tensor("sub", tensor("mul", centred, rate), named(log_sum, "log_sum"))
        for test, side in reversed(masks):
            choices = (exponent, -math.inf) if side else (-math.inf, exponent)
            exponent = tensor("where", test, *choices)
        return tensor("exp2", exponent)


def _adds_up(
    use: Use | Number, rows: Sequence[int], is_summed: bool, found: dict[Node, Rows], depth: int
) -> bool:
    """Whether it is a sum of exponentials. Notes the summed ones, and the additions on the way."""
    if not isinstance(use, Use):
        return use >= 0
    each, dims = (use := looked_through(use)).tensor, use.dims
    function, operands = function_of(each), each.operation.operands
    if not set(rows) <= set(dims) or not depth:
        return bool(log2_of_base(each)) and not is_summed
    own = tuple(map(dims.index, rows))
    if log2_of_base(each):
        found.update({each: own} if is_summed else {})
        return True
    if function == "sum":
        return _adds_up(operands[0], [each.visible_dims()[d] for d in own], True, found, depth - 1)
    if function == "add" and not is_summed:
        found[each] = own
    elif function == "where" and 0 in operands[1:]:
        operands = operands[1:]
    elif function != "cast":
        return False
    return all(_adds_up(x, own, is_summed, found, depth - 1) for x in operands)


def _visible_operand(mask: Node) -> Use | None:
    """Of a `where` that sets scores to -inf."""
    _, then, otherwise = mask.operation.operands
    inner = then if otherwise == -math.inf else otherwise if then == -math.inf else None
    return inner if isinstance(inner, Use) and inner.tensor.shape == mask.shape else None
