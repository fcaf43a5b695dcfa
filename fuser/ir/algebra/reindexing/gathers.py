"""Which gathers to move up.

    logits[i, target[i]]   becomes   where(in range, sum_k x[i, k] * w[target[i], k], 0)

so that the logits need not be stored for it. One that cannot get so far may still reach a tensor
that others read too, so that one tensor is stored for them all:

    y + shifted(y * a) + shifted(y * b)   becomes   y + shifted(y) * a + shifted(y) * b
"""

from __future__ import annotations

from fuser.ir.algebra.reindexing.indices import unexpanded
from fuser.ir.algebra.reindexing.lifting import lift
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.algebra.reindexing.sources import Sources, is_product, is_shift, shifts_of
from fuser.ir.graph.operations import Gather, Pointwise
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import ONE, product_of

_FAR_FEWER = 64  # tensor cores compute about so many elements in the time of one gathered one
_MOST_FOR_ALL_SHIFTS = 48  # operations that cost less than storing a float32 and reading it again


def lift_gathers(graph: Graph, keeps_cuts: bool = False) -> dict[Node, Node]:
    sources = Sources(graph, keeps_cuts)

    def pays(gather: Node) -> bool:
        table = gather.producers[0]
        if unexpanded(gather.as_operand()).tensor is not gather:
            return table not in sources.in_place
        if table in sources.cheap:
            repeated = shifts_of(table) * sources.work_of(table) if is_shift(gather) else 0
            return table not in sources.in_place and repeated <= _MOST_FOR_ALL_SHIFTS
        if table in sources.learnt and _is_reduced_too(table, sources):
            return False  # its gradient joins the row's, where the weight's would need a scatter
        return table in sources.after_product and _takes_few(gather)

    movers = [t for t in graph.live.order if type(t.operation) is Gather and pays(t)]
    return lift(graph, movers, sources)


def gather_from_forks(graph: Graph) -> dict[Node, Node]:
    sources = Sources(graph)
    gathers = (tensor for tensor in graph.live.order if type(tensor.operation) is Gather)
    forks = {gather: fork for gather in gathers if (fork := _fork_above(gather, sources))}
    return lift(graph, forks, Sources(graph, cuts=forks.values())) if forks else {}


def _fork_above(gather: Node, sources: Sources) -> Node | None:
    """The tensor with several readers that its table is made from, with smaller ones alone."""
    tensor = table = gather.producers[0]
    while len(tensor.consumers) == 1 and not tensor.is_output:
        whole = [x for x in tensor.producers if x.shape == table.shape]
        if len(whole) != 1 or not isinstance(tensor.operation, Pointwise):
            return None
        (tensor,) = whole
    is_computed = tensor not in sources.in_place and tensor.dtype.is_floating_point
    return tensor if is_computed and tensor is not table and is_shift(gather) else None


def _is_reduced_too(table: Node, sources: Sources) -> bool:
    """Whether a sum or a maximum reads all of the product that it follows from."""
    pending, seen = [table], {table}
    while pending:
        tensor = pending.pop()
        if any(reader.reduces for reader in tensor.consumers):
            return True
        neighbours = [*tensor.consumers, *([] if is_product(tensor) else tensor.producers)]
        whole = {x for x in neighbours if x in sources.after_product and x.shape == table.shape}
        pending += whole - seen
        seen |= whole
    return False


def _takes_few(gather: Node) -> bool:
    taken, there = (
        [extent for extent in extents_of(tensor) if extent != ONE]
        for tensor in (gather, gather.producers[0])
    )
    has_fewer_dimensions = len(taken) < len(there)
    for extent in list(taken):
        if extent in there:
            taken.remove(extent)
            there.remove(extent)
    few, many = product_of(taken).value, product_of(there).value
    if few is None or many is None:
        return has_fewer_dimensions or (few is not None and few <= _FAR_FEWER and len(there) > 1)
    return few < many if has_fewer_dimensions else few * _FAR_FEWER <= many
