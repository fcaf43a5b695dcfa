"""Numbers with digits of mixed sizes, as the index of a split axis or an offset in a tile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from fuser.ir.index.expr import ONE, ZERO, Expr, Remainder


@lru_cache(maxsize=1 << 14)
def join_digits(outer: Expr, size: Expr, inner: Expr) -> Expr:
    """outer * size + inner, putting together again the digits of one number."""
    whole = outer * size + inner
    for product, scale in whole.terms:
        if len(product) == 1 and isinstance(low := product[0], Remainder):
            above = low.left // low.right
            joined = [(above, low.left)] + [
                (high.expr, low.left % (low.right * high.right))
                for factors, _ in whole.terms
                for high in factors
                if isinstance(high, Remainder) and high.left == above
            ]
            for digit, number in joined:
                wanted = (digit * low.right * scale).terms
                if wanted and set(wanted) <= set(whole.terms):
                    rest = whole + (number - digit * low.right - low.expr) * scale
                    return join_digits(ZERO, ONE, rest)
    return whole


def row_major(digits: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    offset = ZERO
    for digit, extent in zip(digits, extents, strict=True):
        offset = join_digits(offset, extent, digit)
    return offset
