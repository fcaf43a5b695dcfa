"""Primitives that add copies of a tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fuser.errors import ScheduleError
from fuser.ir.graph.editing import hand_over, make_copy_of_twin, twin_of
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import Accumulated, Copy
from fuser.ir.graph.records import Node
from fuser.ir.graph.relations import frozen_count
from fuser.ir.primitives.recording import check_list, primitive


@primitive()
def cache_after(
    tensor: Node,
    op: LoadStoreOp | None = None,
    uses: Sequence[Node] | None = None,
    name: str | None = None,
) -> Node:
    check_list(uses, "A cache's uses", Node, optional=True)
    _check_cache(op, name)
    _check_not_inlined(tensor, "cache_after", tensor.position)
    _check_readers(tensor, uses)
    if next(tensor.graph.readers_of(tensor), None) is None:
        raise ScheduleError(
            f"Cannot cache {tensor.name} for its readers: it has none. For an output, use "
            "cache_before."
        )
    _check_complete(tensor)
    operation, name = Copy((tensor.as_operand(),), op), name or f"{tensor.name}_cache"
    cache = tensor.graph.add(operation, tensor.visible(), tensor.dtype, name)
    hand_over(tensor, cache, uses)
    return cache


@primitive()
def cache_before(tensor: Node, op: LoadStoreOp | None = None, name: str | None = None) -> Node:
    _check_cache(op, name)
    if tensor.is_input:
        raise ScheduleError(f"{tensor.name} is an input, so nothing computes it. Use cache_after.")
    _check_complete(tensor)
    _check_not_inlined(tensor, "cache_before", frozen_count(tensor))
    return make_copy_of_twin(tensor, op, name)


@primitive()
def duplicate(tensor: Node, uses: Sequence[Node]) -> Node:
    check_list(uses, "A duplicate's uses", Node)
    if tensor.is_input:
        raise ScheduleError(f"{tensor.name} is an input. Use cache_after(uses=...).")
    _check_not_inlined(tensor, "duplicate", frozen_count(tensor))
    _check_readers(tensor, uses)
    twin = twin_of(tensor, "again")
    hand_over(tensor, twin, uses)
    return twin


def _check_not_inlined(tensor: Node, primitive: str, frozen: int) -> None:
    if frozen:
        raise ScheduleError(
            f"Cannot call {primitive} on {tensor.name}: it already shares loops with another "
            f"tensor. Call {primitive} before inlining."
        )


def _check_cache(op: object, name: object) -> None:
    if name is not None and not (isinstance(name, str) and name):
        raise ScheduleError(f"A cache's name is a non-empty string or None, not {name!r}.")
    if op is not None and not isinstance(op, LoadStoreOp):
        raise ScheduleError(f"A cache's op is a LoadStoreOp or None, not {op!r}.")


def _check_readers(tensor: Node, readers: Collection[Node] | None) -> None:
    if strangers := [reader.name for reader in readers or () if tensor not in reader.producers]:
        raise ScheduleError(f"{', '.join(strangers)} does not read {tensor.name}.")


def _check_complete(tensor: Node) -> None:
    if tensor.space.unreduced or tensor.step or isinstance(tensor.operation, Accumulated):
        raise ScheduleError(f"Cannot cache {tensor.name}: it holds partial results.")
