"""Primitives that say where a tensor's buffer is, and how it is laid out."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.errors import ScheduleError
from fuser.ir.algebra.constancy import constant_run
from fuser.ir.graph.axes import Dim, Part, split
from fuser.ir.graph.enums import MemoryType, Swizzle
from fuser.ir.graph.layouts import Storage, XorSwizzle
from fuser.ir.graph.operations import Copy
from fuser.ir.graph.records import Node
from fuser.ir.primitives.loops import check_transformable
from fuser.ir.primitives.recording import Loop, axis_of, check_count, check_list, primitive

MAX_STAGES = 32
MAX_PADDING = 128  # bytes, which is once round the banks


@primitive()
def set_memory_type(tensor: Node, memory: MemoryType) -> None:
    if not isinstance(memory, MemoryType):
        raise ScheduleError(f"set_memory_type takes a MemoryType, not {memory!r}.")
    if (memory is MemoryType.Global) != (tensor.is_input or tensor.is_output):
        raise ScheduleError(
            f"Cannot put {tensor.name} in {memory.name} memory: inputs and outputs are Global, "
            "and nothing else is. Use cache_after or cache_before for a copy on chip."
        )
    tensor.memory = memory


@primitive()
def set_storage(
    tensor: Node,
    order: Sequence[int] | None = None,
    swizzle: int = 0,
    padding: int = 0,
    box: Sequence[int] = (),
    in_pairs: bool = False,
) -> None:
    check_list(box, "A box", int)
    for length in box:
        check_count(length, "A side of a box")
    check_list(order, "A storage order", int, optional=True)
    if order is not None and sorted(order) != list(range(tensor.ndim)):
        raise ScheduleError(
            f"The storage order of {tensor.name} must list each of its {tensor.ndim} dimensions "
            f"once, not {order!r}."
        )
    if swizzle not in (0, 16, 32, 64, 128):
        raise ScheduleError(f"A swizzle is 0, 16, 32, 64 or 128 bytes, not {swizzle!r}.")
    check_count(padding, "A row's padding", low=0, high=MAX_PADDING)
    if padding and (swizzle or box or padding % tensor.dtype.itemsize):
        raise ScheduleError(
            f"The rows of {tensor.name} can be padded only by whole elements, and only if it has "
            "no swizzle and no box."
        )
    visible = tensor.visible_dims()
    dims = tuple(visible[dim] for dim in order) if order else None
    tensor.storage = Storage(dims, swizzle, padding, bool(in_pairs), tuple(box))


@primitive()
def hold_scales(tensor: Node, block: int) -> None:
    check_count(block, "A block of scales")
    last = tensor.axes[-1] if len(tensor.axes) > 1 else None
    is_tile = (
        tensor.memory is MemoryType.Shared and tensor.dtype.itemsize == 1 and not tensor.absent
    )
    if not (is_tile and isinstance(tensor.operation, Copy) and last and len(last.dims) == 1):
        raise ScheduleError(
            f"hold_scales needs a copy of 8-bit scales in Shared memory whose last axis runs "
            f"along the depth, not {tensor}."
        )
    (dim,), tiles = last.dims, (x for x in last.history() if isinstance(x, Part))
    is_aligned = all(
        x.is_inner and x.factor_is_inner and x.factor.is_multiple_of(block) for x in tiles
    )
    is_plain = all(isinstance(x, Part | Dim) for x in last.history())
    if constant_run(tensor.operation.uses[0], dim) % block or not (is_aligned and is_plain):
        raise ScheduleError(f"{tensor} is not constant on each {block} of its last axis.")
    check_transformable(tensor, [last], "hold_scales on")
    blocks, inside = split(last, block)
    tensor.set_axes((*tensor.axes[:-1], blocks))
    tensor.absent, tensor.storage = (inside,), Storage(is_of_scales=True)


@primitive()
def swizzle(tensor: Node, kind: Swizzle, x: Loop, y: Loop) -> None:
    first, second, space = axis_of(tensor, x), axis_of(tensor, y), tensor.space
    size = space.extent(first).value
    if kind is not Swizzle.XOR:
        raise ScheduleError(f"swizzle takes Swizzle.XOR, not {kind!r}.")
    if first == second or not size or size.bit_count() > 1 or space.extent(second).value != size:
        raise ScheduleError(
            f"An XOR swizzle needs two axes of one power-of-two extent, not {x} and {y} of "
            f"{tensor}."
        )
    if not (space.holds_data(first) and space.holds_data(second)):
        raise ScheduleError(f"Cannot swizzle a broadcast or reduction axis of {tensor}.")
    check_transformable(tensor, [first, second], "swizzle")
    tensor.swizzles += (XorSwizzle((*tensor.axes, *tensor.absent), first, second),)


@primitive()
def circular_buffer(tensor: Node, stages: int, pool: str = "") -> None:
    check_count(stages, "The number of stages", high=MAX_STAGES)
    if tensor.is_input or tensor.is_output:
        raise ScheduleError(f"{tensor.name} is in global memory. Buffer a cache of it instead.")
    if not isinstance(pool, str):
        raise ScheduleError(f"A pool is named by a string, not {pool!r}.")
    tensor.stages, tensor.pool = stages, pool
