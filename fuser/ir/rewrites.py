"""Primitives that add tensors: caches, duplicates and the first stage of a reduction."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from fuser.errors import ScheduleError
from fuser.ir.axes import Axis, Space
from fuser.ir.enums import LoadStoreOp
from fuser.ir.operations import Copy, Operation, Reduce, Use
from fuser.ir.printing import describe_axis
from fuser.ir.relations import downward, frozen_count

if TYPE_CHECKING:
    from fuser.ir.tensor import Tensor


def _check_not_inlined(tensor: Tensor, primitive: str, frozen: int) -> None:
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


def _check_readers(tensor: Tensor, readers: Collection[Tensor] | None) -> None:
    if strangers := [reader.name for reader in readers or () if tensor not in reader.producers]:
        raise ScheduleError(f"{', '.join(strangers)} does not read {tensor.name}.")


def hand_over(old: Tensor, new: Tensor, consumers: Collection[Tensor] | None = None) -> None:
    """Make the consumers of `old`, or just these, read `new`."""
    if consumers is None:
        consumers = [reader for reader in old.fusion._readers_of(old) if reader is not new]
    for consumer in consumers:
        operands = tuple(
            Use(new, x.dims) if isinstance(x, Use) and x.tensor is old else x
            for x in consumer._operation.operands
        )
        old.fusion._redefine(consumer, replace(consumer._operation, operands=operands))


def cache_after(
    tensor: Tensor, op: LoadStoreOp | None, uses: Collection[Tensor] | None, name: str | None
) -> Tensor:
    _check_cache(op, name)
    _check_not_inlined(tensor, "cache_after", tensor._position)
    _check_readers(tensor, uses)
    if next(iter(tensor.fusion._readers_of(tensor)), None) is None:
        raise ScheduleError(
            f"Cannot cache {tensor.name} for its readers: it has none. For an output, use "
            "cache_before."
        )
    if tensor._space.unreduced or tensor._step:
        raise ScheduleError(f"Cannot cache {tensor.name}: it holds partial results.")
    operation, name = Copy((tensor._use(),), op), name or f"{tensor.name}_cache"
    cache = tensor.fusion._add(operation, tensor._visible(), tensor.dtype, name)
    hand_over(tensor, cache, uses)
    return cache


def twin_of(tensor: Tensor, suffix: str, name: str | None = None) -> Tensor:
    """A new local tensor with the same definition and axes."""
    name = name or f"{tensor.name}_{suffix}"
    twin = tensor.fusion._add(tensor._operation, tensor._space.dimensions, tensor.dtype, name)
    twin._space, twin._axes, twin._absent = tensor._space, tensor._axes, tensor._absent
    twin._parallel, twin._fragment = dict(tensor._parallel), tensor._fragment
    twin._step = tensor._step
    return twin


def become(tensor: Tensor, operation: Operation, source: Tensor) -> None:
    """Redefine a tensor, without its reduction axes, from the `source` that took those over."""
    axes, parallel = tensor._axes, tensor._parallel
    tensor._space, tensor._absent, tensor._fragment = Space(tensor._visible()), (), None
    tensor.fusion._redefine(tensor, operation)
    kept = dict(zip(axes, downward(axes, tensor, source._use()), strict=True))
    tensor._parallel = {new: parallel[old] for old, new in kept.items() if new and old in parallel}
    tensor._set_axes(axis for axis in kept.values() if axis)


def cache_before(
    tensor: Tensor, op: LoadStoreOp | None, name: str | None = None, check: bool = True
) -> Tensor:
    _check_cache(op, name)
    if tensor.is_input:
        raise ScheduleError(f"{tensor.name} is an input, so nothing computes it. Use cache_after.")
    if tensor._space.unreduced or tensor._step:
        raise ScheduleError(f"Cannot cache {tensor.name}: it holds partial results.")
    if check:
        _check_not_inlined(tensor, "cache_before", frozen_count(tensor))
    cache = twin_of(tensor, "local", name)
    become(tensor, Copy((cache._use(),), op), cache)
    return cache


def duplicate(tensor: Tensor, uses: Collection[Tensor]) -> Tensor:
    if tensor.is_input:
        raise ScheduleError(f"{tensor.name} is an input. Use cache_after(uses=...).")
    _check_not_inlined(tensor, "duplicate", frozen_count(tensor))
    _check_readers(tensor, uses)
    twin = twin_of(tensor, "again")
    hand_over(tensor, twin, uses)
    return twin


def rfactor(tensor: Tensor, chosen: list[Axis]) -> Tensor:
    operation = tensor._operation
    if not isinstance(operation, Reduce) or operation.rescale or tensor._step:
        raise ScheduleError(f"Cannot rfactor {tensor.name}: it is not a plain reduction.")
    for axis in chosen:
        if tensor._space.holds_data(axis) or not tensor._space.reduces(axis):
            raise ScheduleError(
                f"Cannot rfactor axis {describe_axis(tensor, axis)} of {tensor.name}: it is not "
                "a reduction axis."
            )
    others = [axis for axis in tensor._axes if tensor._space.reduces(axis) and axis not in chosen]
    if not chosen or not others or tensor._fragment:
        raise ScheduleError(
            f"rfactor on {tensor.name} must take some of its reduction axes and leave some, "
            "before any MMA swizzle. Split a reduction axis first."
        )
    first = twin_of(tensor, "partial")
    first._space = Space(tensor._space.dimensions, tensor._space.unreduced | frozenset(others))
    use = Use(first, tuple(first._visible_dims()))
    function = "sum" if operation.function == "product" else operation.function
    tensor.fusion._redefine(tensor, Reduce((use,), function))
    tensor._absent = (*tensor._absent, *chosen)
    tensor._set_axes(axis for axis in tensor._axes if axis not in chosen)
    return first
