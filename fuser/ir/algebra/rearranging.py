"""Uses with any map of dimensions, and the broadcasts and permutations that spell them out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir.graph.axes import BROADCAST, Dimension
from fuser.ir.graph.operations import Alias, Gather, Pointwise, Slice, View
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.expr import ONE


def rearranges(tensor: Node) -> bool:
    """Whether it is a broadcast, a permutation or the like."""
    operation = tensor.operation
    return isinstance(operation, Alias) and not isinstance(operation, View | Slice | Gather)


def cast_operand(use: Use) -> Use | None:
    """What the used tensor is a cast of, if it is one."""
    match use.tensor.operation:
        case Pointwise((Use() as operand,), "cast"):
            return looked_through(composed(operand, use.dims))
    return None


def composed(use: Use, dims: Sequence[int | None]) -> Use:
    """The use, for a user whose own dimensions run along these."""
    return Use(use.tensor, tuple(None if dim is None else dims[dim] for dim in use.dims))


def looked_through(use: Use) -> Use:
    """The same elements, read from behind all broadcasts and permutations.

    Dimensions of extent 1 run along none of the user's.
    """
    while rearranges(use.tensor):
        use = composed(use.tensor.operation.uses[0], use.dims)
    pairs = zip(use.dims, use.tensor.visible(), strict=True)
    return Use(use.tensor, tuple(None if d.extent == ONE else dim for dim, d in pairs))


def alias_for(use: Use) -> Alias:
    dims = [dim for dim in use.dims if dim is not None]
    return Alias((use,), "broadcast" if dims == sorted(dims) else "permute")


def arranged(use: Use, dims: Sequence[int | None]) -> Node:
    """The operand as a tensor with one dimension for each of these of its user's."""
    tensor, visible = use.tensor, use.tensor.visible()
    mine = [None if d.extent == ONE else dim for dim, d in zip(use.dims, visible, strict=True)]
    wanted = [dim if dim in mine else None for dim in dims]
    if mine == wanted:
        return tensor
    dimensions = [BROADCAST if dim is None else visible[mine.index(dim)] for dim in wanted]
    places = tuple(None if dim is None else wanted.index(dim) for dim in mine)
    return tensor.graph.add(
        alias_for(Use(tensor, places)), dimensions, tensor.dtype, f"{tensor.name}_b"
    )


def aligned(use: Use, rank: int) -> Use:
    """The use as the operations make them: aligned at the last dimension."""
    return arranged(use, range(rank)).as_operand()


def remade(tensor: Node, uses: Sequence[Use], dimensions: Sequence[Dimension]) -> Node:
    """A new tensor by the same operation, on these operands."""
    operation, graph = tensor.operation, tensor.graph
    lined_up = [
        use if number == 0 and isinstance(operation, Gather) else aligned(use, len(dimensions))
        for number, use in enumerate(uses)
    ]
    for use in lined_up:
        note_equal_extents(use, dimensions)
    pending = iter(lined_up)
    operands = tuple(next(pending) if isinstance(x, Use) else x for x in operation.operands)
    twin = graph.add(replace(operation, operands=operands), dimensions, tensor.dtype, tensor.name)
    twin.origin = tensor.origin
    return twin


def note_equal_extents(use: Use, dimensions: Sequence[Dimension]) -> None:
    """Extents that were equal by way of others now meet, and a scheduler must know."""
    graph = use.tensor.graph
    for dim, theirs in zip(use.dims, use.tensor.visible(), strict=True):
        if dim is not None and theirs.extent not in (ONE, dimensions[dim].extent):
            pair = dimensions[dim].extent, theirs.extent
            if not any(pair in ((a, b), (b, a)) for a, b, _ in graph.constraints):
                graph.constraints.append((*pair, f"Dimension {dim} of {use.tensor.name}"))
