"""Looking segments up, with all the lanes of a warp.

A warp walks the segments 32 at a time, as its tiles go by. So no kernel runs ahead, nothing is
stored, and the segments may be any number. A tile past the last segment does nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.cuda.integers import is_long
from fuser.codegen.kernel_ir import Apply, Body, Call, For, If, Index, Let, Statement
from fuser.codegen.traversal import integers_in, map_children, map_statements
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import GRID_TYPES
from fuser.ir.index.data import Given, is_data
from fuser.ir.index.expr import Atom, Expr, Guarded, Var, expr, innermost_first, map_atoms
from fuser.ir.index.segments import Drawn, Edge


def renamed(node: Any, names: Mapping[Atom, Var]) -> Any:
    """With variables in the place of some integers that are about segments."""
    if not isinstance(node, Expr):
        return map_children(node, lambda part: renamed(part, names))
    return map_atoms(
        node,
        _is_about_segments,
        lambda atom, parts: names[atom].expr if atom in names else atom.rebuild(parts),
    )


def _is_about_segments(atom: Atom) -> bool:
    return not atom.kinds.isdisjoint((Drawn, Edge))


class Segments:
    """Those of one kernel."""

    def __init__(self, elements: Elements) -> None:
        self.elements, self.nests, self.names = elements, elements.nests, elements.arguments.names
        self.space, self.tile = self.nests.tile_space, self.nests.tile
        self.walk = self.names.fresh("segments") if self.space else ""

    def look_up(self, body: Body) -> Body:
        """In every loop over the tiles, or once if a block has one tile."""
        if self._lookups(body) and self.nests.persistent:
            body = map_statements(body, self._in_loop)
        elif self._lookups(body):
            body = self.for_one_tile(body)
        if any(isinstance(atom, Drawn) for atom in self._lookups(body)):
            raise ScheduleError(
                "The tiles of segments are found one at a time, by whole warps. Use a multiple of "
                "32 threads, and give stages to a tile of the outermost loop only with a role."
            )
        return (*self._start(), *body)

    def _start(self) -> Body:
        if not self.space:
            return ()
        cuts = self.elements.cuts(self.space.spans.start)
        length = self.names.variable("rows", cuts.total.high + 1)
        tiles = Index(self.space.tiles_of(length.expr))
        counting = Apply(f"[=](int {length.name}) {{{{ return {{}}; }}}}", (tiles,))
        numbers = map(Index, (cuts.first, cuts.stride, cuts.number, cuts.total))
        return (Call(f"SegmentWalk {self.walk}", (Apply(cuts.pointer), *numbers, counting)),)

    def _in_loop(self, loop: Statement) -> Statement:
        if isinstance(loop, For) and loop.variable.expr == self.tile:
            return replace(loop, body=self.for_one_tile(loop.body))
        return loop

    def for_one_tile(self, body: Body) -> Body:
        """If the tile exists, and with its look-ups defined."""
        names: dict[Atom, Var] = {}
        definitions: list[Statement] = []
        for atom in self._lookups(body) if not self.nests.threads % 32 else ():
            if isinstance(atom, Drawn) and atom.tile == self.tile:
                hint, value = atom.what, Apply(f"{self.walk}.{atom.what}()")
            elif isinstance(atom, Edge) and self._is_settled(atom):
                numbers = (atom.first, atom.stride, atom.count, atom.limit - 1)
                parts = tuple(Index(renamed(x, names)) for x in numbers)
                hint, value = "edge", Apply(f"edge_of_warp({atom.pointer}{', {}' * 4})", parts)
            else:
                continue
            names[atom] = self._variable(hint, atom)
            definitions.append(Let(names[atom], value))
        body = (*definitions, *renamed(body, names))
        exists = Apply(f"{self.walk}.reaches({{}})", (Index(self.tile),), torch.bool)
        return (If(exists, body, is_uniform=True),) if self.space else body

    def worth_passing(self, body: Body) -> dict[Atom, Var]:
        """The largest integers that follow from a tile's segment alone, each with a name."""

        def is_whole(atom: Atom) -> bool:
            is_plain = Guarded not in atom.kinds and not is_long(atom.expr)
            return is_plain and self._is_settled(atom) and not atom.expr.is_condition

        integers = integers_in(body)
        around = innermost_first(integers, lambda x: _is_about_segments(x) and not is_whole(x))
        sums = [*integers, *(part for atom in around for part in atom.arguments)]
        atoms = dict.fromkeys(x for whole in sums for x in whole.outermost if _is_about_segments(x))
        return {atom: self._variable("of_tile", atom) for atom in atoms if is_whole(atom)}

    @staticmethod
    def _lookups(body: Body) -> list[Atom]:
        found = innermost_first(integers_in(body), _is_about_segments)
        return [atom for atom in found if isinstance(atom, Drawn | Edge)]

    def _is_settled(self, atom: Atom) -> bool:
        outer = self.nests.variables_of(*GRID_TYPES) | self.tile.variables
        return not any(variable.depth for variable in atom.variables - outer)

    def _variable(self, hint: str, atom: Atom) -> Var:
        hint = atom.what if isinstance(atom, Drawn) else self.names.suggestions.get(atom, hint)
        low, high = atom.range
        kind = Given if is_data(atom.expr) else Var
        return kind(self.names.loop(1, hint).name, expr(high + 1), low, depth=3)
