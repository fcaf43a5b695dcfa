"""Looking segments up, with all the lanes of a warp.

Each warp walks the segments on its own, 32 at a time, as its tiles go by. So no kernel runs ahead,
nothing is stored, and the segments may be any number. A tile past the last segment does nothing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Call,
    For,
    If,
    Index,
    Let,
    Statement,
    Value,
    While,
)
from fuser.codegen.traversal import integers_in, map_children, map_statements
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import GRID_TYPES
from fuser.ir.index.expr import Atom, Expr, Var, innermost_first, less, map_atoms, variable
from fuser.ir.index.segments import Drawn, Edge


def look_up_segments(body: Body, elements: Elements) -> Body:
    if not _atoms(body):
        return body
    finder, nests = _Finder(elements), elements.nests
    body = map_statements(body, finder.in_loop) if nests.persistent else finder.for_one_tile(body)
    if any(isinstance(atom, Drawn) for atom in _atoms(body)):
        raise ScheduleError(
            "The tiles of segments are found one at a time, by whole warps. Use a multiple of 32 "
            "threads, and give stages to a tile of the outermost loop only with a role."
        )
    return (*finder.start(), *body)


def _atoms(body: Body) -> list[Atom]:
    found = innermost_first(integers_in(body), lambda x: not x.kinds.isdisjoint((Drawn, Edge)))
    return [atom for atom in found if isinstance(atom, Drawn | Edge)]


def _renamed(node: Any, names: dict[Atom, Expr]) -> Any:
    if not isinstance(node, Expr):
        return map_children(node, lambda part: _renamed(part, names))
    return map_atoms(
        node,
        lambda atom: not atom.kinds.isdisjoint((Drawn, Edge)),
        lambda atom, parts: names.get(atom) or atom.rebuild(parts),
    )


class _Finder:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.nests, self.names = elements, elements.nests, elements.arguments.names
        self.space, self.walk = self.nests.tile_space, self.names.fresh("segments")
        self.tile = self.nests.tile

    def start(self) -> Body:
        if not self.space:
            return ()
        cuts = self.elements.cuts(self.space.spans.start)
        length = self.names.variable("rows", cuts.total.high + 1)
        tiles = Index(self.space.tiles_of(length.expr))
        counting = Apply(f"[=](int {length.name}) {{{{ return {{}}; }}}}", (tiles,))
        numbers = map(Index, (cuts.first, cuts.stride, cuts.count, cuts.total))
        return (Call(f"SegmentWalk {self.walk}", (Apply(cuts.pointer), *numbers, counting)),)

    @property
    def exists(self) -> Value:
        return Apply(f"{self.walk}.reaches({{}})", (Index(self.tile),), torch.bool)

    def in_loop(self, loop: Statement) -> Statement:
        if isinstance(loop, For) and loop.variable.expr == self.tile:
            return replace(loop, body=self.for_one_tile(loop.body))
        if not (isinstance(loop, While) and isinstance(first := loop.body[0], Let)):
            return loop
        body = self._defined(loop.body[1:])
        if not self.space:
            return replace(loop, body=(first, *body))
        found = self.names.loop(2, "exists")
        head = (*loop.head, first, Let(found, self.exists))
        return replace(loop, head=head, condition=less(0, found.expr), body=body)

    def for_one_tile(self, body: Body) -> Body:
        body = self._defined(body)
        return (If(self.exists, body, is_uniform=True),) if self.space else body

    def _defined(self, body: Body) -> Body:
        """With a definition of all that is the same for the whole tile."""
        settled = self.nests.variables_of(*GRID_TYPES) | self.tile.variables
        names: dict[Atom, Expr] = {}
        definitions: list[Statement] = []
        for atom in _atoms(body) if not self.nests.threads % 32 else ():
            if isinstance(atom, Drawn) and atom.tile == self.tile:
                hint, value = atom.what, Apply(f"{self.walk}.{atom.what}()")
            elif isinstance(atom, Edge) and not any(v.depth for v in atom.variables - settled):
                numbers = (atom.first, atom.stride, atom.count, atom.limit - 1)
                parts = tuple(Index(_renamed(x, names)) for x in numbers)
                hint, value = "edge", Apply(f"edge_of_warp({atom.pointer}{', {}' * 4})", parts)
            else:
                continue
            names[atom] = (name := self._variable(hint, atom)).expr
            definitions.append(Let(name, value))
        return (*definitions, *_renamed(body, names))

    def _variable(self, hint: str, atom: Atom) -> Var:
        return variable(self.names.loop(1, hint).name, atom.range[1] + 1, depth=3)
