"""Sources of a prologue that repeat their elements, as packed weights and their scales do.

    q[n, k // 2]        s[n, k // 128]        zeros[k // 128, n // 8]

Only the box of the input that a tile reads arrives, widened to the 16 bytes that TMA needs.
"""

from __future__ import annotations

from functools import lru_cache

from fuser.arch import tma
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import is_real
from fuser.ir.index.data import Fetch
from fuser.ir.index.expr import ONE, Expr, Var, variable
from fuser.scheduler.call import Call
from fuser.scheduler.tiled.boxes import located
from fuser.scheduler.tiled.labels import DEPTH, ROW, Labels

RawInputs = tuple[tuple[str, int], ...]  # by name, each with its dimension of stride 1
_USUAL_SIDE = 128  # a source is raw if tiles of up to this size each read one box


def raw_inputs(graph: Graph, call: Call) -> RawInputs:
    """Those that are gathered from, and that are aligned as TMA needs."""
    if not call.target.has_cp_async:
        return ()
    gathers = (tensor for tensor in graph.live.order if type(tensor.operation) is Gather)
    tables, found = graph.live.leading_to(gather.producers[0] for gather in gathers), []
    for tensor, layout in zip(graph.inputs, call.inputs, strict=True):
        steps = {d: stride for d, stride in enumerate(layout.strides) if is_real(tensor, d)}
        strides, size = list(steps.values()), tensor.dtype.itemsize
        if (
            tensor in tables
            and len(steps) > 1
            and tma.accepts(strides, layout.alignment, size, strides)
        ):
            found.append((tensor.name, min(steps, key=steps.__getitem__)))
    return tuple(found)


def unit_dims(sources: dict[Node, Labels], inputs: RawInputs) -> dict[Node, int]:
    """The sources that can arrive raw. None does unless all follow from the indices alone."""
    units, found = dict(inputs), {}
    for source, labels in sources.items():
        tile = tuple(_USUAL_SIDE if label in (ROW, DEPTH) else 1 for label in labels)
        whole, positions = located(source, _index(tile))
        if any(Fetch in position.kinds or position.low < 0 for position in positions):
            return {}
        if whole.name in units and box_of(source, tile, units[whole.name]):
            found[source] = units[whole.name]
    return found


def _index(tile: tuple[int, ...]) -> list[Expr]:
    corners = (variable(f"tile{dim}", 2**20).expr * length for dim, length in enumerate(tile))
    return [start + side.expr for start, side in zip(corners, _sides(tile), strict=True)]


def _sides(tile: tuple[int, ...]) -> list[Var]:
    return [variable(f"side{dim}", length) for dim, length in enumerate(tile)]


@lru_cache(maxsize=1024)
def box_of(source: Node, tile: tuple[int, ...], unit: int) -> tuple[int, ...] | None:
    """The least box around what each tile of these lengths reads. `unit` has stride 1."""
    sides = [side for side in _sides(tile) if side.limit != ONE]
    _, positions = located(source, _index(tile))
    box, lengths = [], [1 << bit for bit in range(tma.LONGEST_SIDE.bit_length())]
    for dim, position in enumerate(positions):
        least = tma.aligned_elements(source.dtype.itemsize) if dim == unit else 1
        holding = (n for n in lengths if n >= least and (position // n).variables.isdisjoint(sides))
        box.append(next(holding, 0))
    return tuple(box) if all(box) else None
