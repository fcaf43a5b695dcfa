"""What `pickle`, `copy.deepcopy` and torch's graphs keep of a fusion or a program: its definition.

Importing this teaches the first two about fusions, their tensors, and their extents and axes.
"""

from __future__ import annotations

import base64
import copyreg
import dataclasses
import operator
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fuser.ir.graph.axes import Axis
from fuser.ir.graph.naming import identifier, main_operations
from fuser.ir.graph.records import Graph
from fuser.ir.graph.saving import graph_from_text, graph_to_text, unreadable
from fuser.ir.index.expr import Atom, Expr
from fuser.language.handles import Fusion, Tensor, fusion_of, graph_of


class Definition(NamedTuple):
    """All that makes a program."""

    graph: Graph
    arch: str | None
    autotune: bool
    plan: str = ""  # as a file holds it

    def as_text(self, of_graph: str) -> str:
        """One short line, since a printed torch graph shows it. The name is only for the reader."""
        name = identifier(self.graph.name or "_".join(main_operations(self.graph)))
        whole = f"{of_graph}\n{self.plan}"
        packed = base64.b64encode(zlib.compress(whole.encode())).decode()
        return f"{name}:{self.arch or ''}:{'autotune' if self.autotune else ''}:{packed}"

    @staticmethod
    def from_text(text: str) -> Definition:
        try:
            _, arch, autotune, packed = text.split(":")
            graph, _, plan = zlib.decompress(base64.b64decode(packed)).decode().partition("\n")
        except (ValueError, zlib.error) as error:
            raise unreadable(error) from error
        return Definition(graph_from_text(graph), arch or None, bool(autotune), plan)


def load_fusion(text: str) -> Fusion:
    return fusion_of(graph_from_text(text))


def _by_fields(term: Any) -> tuple[Any, ...]:
    """Without what it has cached. An axis then comes back as the one object that it was."""
    return type(term), tuple(getattr(term, field.name) for field in dataclasses.fields(term))


def _with_subclasses(*kinds: type) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(*kind.__subclasses__())


copyreg.pickle(Fusion, lambda fusion: (load_fusion, (graph_to_text(graph_of(fusion)),)))
copyreg.pickle(Tensor, lambda tensor: (operator.getitem, (tensor.fusion, tensor.name)))
for _kind in (Expr, *_with_subclasses(Atom, Axis)):
    copyreg.pickle(_kind, _by_fields)
