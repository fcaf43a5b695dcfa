"""The identifiers of one kernel.

A tensor keeps its name where C allows: `bias` stays `bias`, while `class` and `NULL` gain an
underscore. Loops and shared integers get theirs only when printed, so that `i` can serve many.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import chain, count

from fuser.codegen.header import helpers
from fuser.codegen.kernel_ir import Buffer
from fuser.ir.graph.naming import identifier
from fuser.ir.index.expr import Atom, Expr, Var, variable

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
"""
_OURS = "thread warp team block blocks shared shared_at uint2 uint4"
_RESERVED = frozenset(f"{_KEYWORDS} {_OURS}".split())
# The maths library's functions, the wrappers of instructions, and whatever could be a macro.
_MAY_BE_TAKEN = re.compile(
    r"(log|exp|erf|floor|ceil|rsqrt|tanh|fabs)\w{0,2}f|(wgmma|mma|tma|tcgen05|(ld|st)matrix)_.*\d.*"
    r"|(?=.*[A-Z]).{3,}"
)


class Names:
    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.suggestions: dict[Atom, str] = {}  # for integers that the printer may want to name
        self._addresses: dict[Buffer, str] = {}
        self._loops = count()

    def fresh(self, *words: str) -> str:
        """A name for the whole kernel. The words may be any text."""
        wanted = "_".join(map(identifier, words))
        is_usable = not (
            wanted in _RESERVED or wanted in helpers() or _MAY_BE_TAKEN.fullmatch(wanted)
        )
        numbered = (f"{wanted}_{number}" for number in count(2))
        candidates = chain([wanted if is_usable else f"{wanted}_"], numbered)
        self.taken.add(name := next(x for x in candidates if x not in self.taken))
        return name

    def variable(self, wanted: str, limit: Expr | int, depth: int = 100, low: int = 0) -> Var:
        return variable(self.fresh(wanted), limit, low, depth)

    def loop(self, limit: Expr | int, hint: str = "", depth: int = 100) -> Var:
        """A variable that will be printed as its hint, or without one as a letter."""
        return variable(f"{hint}#{next(self._loops):06}", limit, 0, depth)

    def suggest(self, hint: str, value: Expr) -> None:
        if value.atom:
            self.suggestions.setdefault(value.atom, hint)

    def in_scope(self, hint: str, around: Collection[str]) -> str:
        """A short name that hides neither the kernel's names nor those of the enclosing scopes."""
        numbers = chain(range(2, 20), count(max(len(around), 20)))  # which are likely to be free
        numbered = (f"{hint or 'i'}{number}" for number in numbers)
        candidates = chain([hint] if hint else "ijklmn", numbered)
        return next(x for x in candidates if x not in self.taken and x not in around)

    def address(self, buffer: Buffer) -> str:
        """The name of a buffer's 32-bit address in shared or tensor memory."""
        if buffer not in self._addresses:
            self._addresses[buffer] = self.fresh(buffer.name, "at")
        return self._addresses[buffer]
