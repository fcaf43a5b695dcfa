"""Dimensions as runs of factors, so that a reshape only regroups them and needs no operation.

ATen folds batches before every product and unfolds them after it, but a kernel cannot reshape its
accumulators. Cut every dimension wherever any reshape does, and all tensors have whole factors:

    scores [B * H, S, S] viewed as [B, H, S, S]:   the factors are B, H, S, S on both sides
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Untranslatable(Exception):
    """The operations have no form as a fusion. The message says why."""


class Varying(int):
    """A size that torch traced as a symbol. Another value of it should compile nothing."""


@dataclass(eq=False)
class Factor:
    size: int
    varies: bool
    parts: tuple[Factor, ...] | None = None  # what has taken its place, outermost first


Dim = tuple[Factor, ...]  # empty for a dimension of size 1


def dim_of(size: int) -> Dim:
    if size == 0:
        raise Untranslatable("a tensor is empty")
    return () if size == 1 else (Factor(int(size), isinstance(size, Varying)),)


def size_of(dim: Iterable[Factor]) -> int:
    factors = leaves(dim)
    size = math.prod(factor.size for factor in factors)
    return Varying(size) if any(factor.varies for factor in factors) else size


def leaves(*dims: Iterable[Factor]) -> list[Factor]:
    found: list[Factor] = []
    for factor in itertools.chain(*dims):
        found += [factor] if factor.parts is None else leaves(factor.parts)
    return found


def cut_alike(a: Sequence[Factor], b: Sequence[Factor]) -> None:
    """Give two runs of equally many elements the same factors."""
    while (a := leaves(a)) and (b := leaves(b)):
        if a[0].size > b[0].size:
            a, b = b, a
        small, large = a[0], b[0]
        if large.size % small.size:
            raise Untranslatable(f"a reshape cuts {large.size} elements into runs of {small.size}")
        times = large.size // small.size
        rest = (Factor(times, large.varies),) if times > 1 else ()
        if large is not small:
            small.varies = small.varies and large.varies
            large.parts = (small, *rest)
        a, b = a[1:], [*rest, *b[1:]]


def join_neighbours(runs: Sequence[Sequence[Factor]], apart: set[Factor]) -> None:
    """Make one factor of those that follow each other in every run: taller matrices fill tiles.

    A factor that is `apart` is never joined to the one before it.
    """
    before: dict[Factor, set[Factor | None]] = {}
    after: dict[Factor, set[Factor | None]] = {}
    for run in runs:
        for previous, factor, following in zip([None, *run], run, [*run[1:], None], strict=False):
            before.setdefault(factor, set()).add(previous)
            after.setdefault(factor, set()).add(following)
    joined: dict[Factor, Factor] = {}
    for inner, (outer, *others) in before.items():  # an outer factor comes first
        if outer and not others and after[outer] == {inner} and inner not in apart:
            joined[inner] = whole = joined.get(outer, outer)
            whole.size, whole.varies = whole.size * inner.size, whole.varies or inner.varies
            inner.parts = ()
