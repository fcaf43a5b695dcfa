"""einsum as permutes, broadcasts and one reduction for each pair of operands.

    "bqd,bkd->bqk"      [b, q, 1, d] times [b, 1, k, d], summed over d

Operands are taken from the left. A letter is summed as soon as nothing later has it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fuser.errors import DefinitionError
from fuser.ir.algebra.flattening import give_one_depth, has_several_depths
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.extents import equate
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.records import Node
from fuser.ir.graph.reductions import reduction, sum_of_products
from fuser.ir.graph.reshaping import broadcast_of, permutation_of
from fuser.ir.graph.sources import counting

Label = str | int  # a letter, or a dimension under the ellipsis, counted from the right
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Node
    labels: list[Label]


def einsum_of(equation: str, operands: Sequence[Node]) -> Node:
    terms, wanted = _parsed(equation, operands)
    terms = [_diagonal(term) for term in terms]
    result = terms[0]
    for place, term in enumerate(terms[1:], 2):
        later = [*wanted, *(label for other in terms[place:] for label in other.labels)]
        result = _product(result, term, list(dict.fromkeys(later)))
    tensor = _laid_out(_summed(result, wanted), wanted)
    return pointwise("cast", tensor, dtype=tensor.dtype) if tensor in operands else tensor


def _parsed(equation: str, operands: Sequence[Node]) -> tuple[list[_Term], list[Label]]:
    """Each operand with its labels, and the result's."""

    def refusal(reason: str) -> DefinitionError:
        return DefinitionError(f"einsum {equation!r}: {reason}.")

    def parts_of(subscripts: str) -> tuple[str, ...]:
        if not (parts := _SUBSCRIPTS.fullmatch(subscripts)):
            raise refusal(f"{subscripts!r} must be letters with at most one ellipsis")
        return parts.groups("")

    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(listed := left.split(",")) != len(operands):
        raise refusal(f"it names {len(listed)} operands, but was given {len(operands)}")
    terms, batch = [], 0
    for subscripts, tensor in zip(listed, operands, strict=True):
        before, ellipsis, after = parts_of(subscripts)
        rest = tensor.ndim - len(before + after)
        if rest < 0 or (rest and not ellipsis):
            raise refusal(f"{subscripts!r} does not fit {tensor.name}'s {tensor.ndim} dimensions")
        terms.append(_Term(tensor, [*before, *range(-rest, 0), *after]))
        batch = max(batch, rest)
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    before, ellipsis, after = parts_of(right)
    letters = before + after
    if len(set(letters)) < len(letters) or not set(letters) <= set(counts):
        raise refusal("the result's letters must differ, and each must be an operand's")
    return terms, [*before, *(range(-batch, 0) if ellipsis else ()), *after]


def _diagonal(term: _Term) -> _Term:
    """Each label once."""
    tensor, labels = term
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        first, *others = dims = [dim for dim, each in enumerate(labels) if each == label]
        extents = [tensor.visible()[dim].extent for dim in dims]
        for extent in extents[1:]:
            equate(tensor.graph, extents[0], extent, f"{label} in einsum of {tensor.name}")
        tensor = gathered(tensor, dict.fromkeys(dims, counting(tensor.graph, extents[0])), first)
        labels = [each for dim, each in enumerate(labels) if dim not in others]
    return _Term(tensor, labels)


def _summed(term: _Term, kept: Collection[Label]) -> _Term:
    tensor, labels = term
    if not (dims := [dim for dim, label in enumerate(labels) if label not in kept]):
        return term
    dtype = tensor.dtype if tensor.dtype.is_floating_point else torch.int64
    return _Term(reduction("sum", [tensor], dims, dtype), [x for x in labels if x in kept])


def _laid_out(term: _Term, labels: Sequence[Label]) -> Node:
    """With these dimensions, of extent 1 where the term has none."""
    tensor, own = term
    order = [own.index(label) for label in labels if label in own]
    if order != sorted(order):
        tensor = permutation_of(tensor, order)
    flags = [label not in own for label in labels]
    return broadcast_of(tensor, flags) if any(flags) else tensor


def _product(a: _Term, b: _Term, later: Sequence[Label]) -> _Term:
    a, b = _summed(a, [*later, *b.labels]), _summed(b, [*later, *a.labels])
    kept = [label for label in later if label in a.labels or label in b.labels]
    labels = kept + [label for label in a.labels if label not in kept]
    depths = range(len(kept), len(labels))
    total = sum_of_products(_laid_out(a, labels), _laid_out(b, labels), depths, "einsum")
    if has_several_depths(total):  # before differentiation, whose products then have one width
        give_one_depth(total)
    return _Term(total, kept)
