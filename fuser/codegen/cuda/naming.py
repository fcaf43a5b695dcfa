"""Which integers get a name, so that they are worked out once and written once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fuser.codegen.analysis.arguments import Arguments
from fuser.codegen.cuda.integers import Integers, is_costly
from fuser.ir.index.data import Fetch, is_data
from fuser.ir.index.expr import Atom, Expr, Guarded, Less, Maximum, Minimum, Var, innermost_first

_LONGEST_TEXT = 240
_MOST_MACROS = 3  # each expands its arguments twice
_SHALLOW = 2  # the height of an atom that has only variables in it
_DEEPEST_IN_VIEW = 12  # of NVRTC
_UNSUGGESTED = {Minimum: "lower", Maximum: "upper", Fetch: "loaded"}


class Scope:
    """The loops and the integers that have names at one place in a kernel."""

    def __init__(self, arguments: Arguments, is_wide: bool) -> None:
        self.arguments, self.names, self.is_wide = arguments, arguments.names, is_wide
        self.named: dict[Atom, str] = {}
        self.settled: frozenset[Var] = frozenset()  # variables that never change from here on
        self.counters: frozenset[Var] = frozenset()
        self.unrolled: frozenset[Var] = frozenset()

    def nested(self) -> Scope:
        inner = Scope(self.arguments, self.is_wide)
        inner.named, inner.settled, inner.counters = dict(self.named), self.settled, self.counters
        inner.unrolled = self.unrolled
        return inner

    def introduce(self, variable: Var) -> str:
        hint, is_scoped, _ = variable.name.partition("#")
        return self._name(variable, hint) if is_scoped else variable.name

    def hoist(self, integers: Sequence[Expr]) -> list[str]:
        """Define the costly atoms, of integers that come later, which can be worked out here."""
        lines = []
        for atom in innermost_first(integers, lambda atom: atom not in self.named):
            is_known = all(v in self.settled or not v.depth for v in atom.variables)
            if is_known and Guarded not in atom.kinds and (is_costly(atom) or self._is_long(atom)):
                lines.append(self._define(atom))
        return lines

    def shorten(self, integers: Sequence[Expr]) -> list[str]:
        """Define the next statement's long atoms, which keeps its text linear in its graph, and
        the costly data that it reads more than once."""

        def may_need_a_name(atom: Atom) -> bool:
            return atom not in self.named and (atom.height > _SHALLOW or is_data(atom.expr))

        atoms = innermost_first(integers, may_need_a_name)
        sums = [*integers, *(part for atom in atoms for part in atom.arguments)]
        reads = Counter(atom for whole in sums for atom in whole.outermost)
        lines = []
        for atom in atoms:
            is_shared = reads[atom] > 1 and is_costly(atom) and is_data(atom.expr)
            if atom.variables.isdisjoint(self.counters) and (is_shared or self._is_long(atom)):
                lines.append(self._define(atom))
        return lines

    def integers(self, is_wide: bool) -> Integers:
        return Integers(self.named, is_wide, self.arguments.reciprocal, self.unrolled)

    def _text(self, atom: Atom) -> str:
        return self.integers(self.is_wide).sum(atom.expr)

    def _is_long(self, atom: Atom) -> bool:
        if atom.height <= _SHALLOW or isinstance(atom, Less):  # two of those may be one `==`
            return False
        text = self._text(atom)
        return len(text) > _LONGEST_TEXT or text.count("MIN(") + text.count("MAX(") > _MOST_MACROS

    def _define(self, atom: Atom) -> str:
        text, hint = self._text(atom), _UNSUGGESTED.get(type(atom), type(atom).__name__.lower())
        hint = "holds" if atom.expr.is_condition and not is_costly(atom) else hint
        if isinstance(atom, Minimum | Maximum) and atom.height > _DEEPEST_IN_VIEW:
            text = f"unseen({text})"
        return f"const auto {self._name(atom, self.names.suggestions.get(atom, hint))} = {text};"

    def _name(self, atom: Atom, hint: str) -> str:
        self.named[atom] = self.names.in_scope(hint, set(self.named.values()))
        return self.named[atom]
