"""Laying a tensor's last axes out over the threads as a tensor core holds them.

    [... M16 N8]   becomes   [... m3, lane(m2 m1 m0 n2 n1), n0]

The axes only say which thread holds which element. Whether that suits the instruction that reads
or writes the tensor is proved at lowering, so any tensor with a fitting layout can feed an MMA.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser.arch.layouts import Layout, Step
from fuser.arch.mma import Issuer, Macro, Mma, MmaLayout, Operand, fragment, mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, Digits, Gap, split
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.layouts import Fragment
from fuser.ir.graph.operations import function_of, instruction_of
from fuser.ir.graph.records import Node
from fuser.ir.index.expr import expr
from fuser.ir.primitives.loops import check_transformable
from fuser.ir.primitives.recording import primitive

MATRIX_COPIES = (LoadStoreOp.LdMatrix, LoadStoreOp.LdMatrixTranspose, LoadStoreOp.StMatrix)


@dataclass(frozen=True)
class MmaOptions:
    """Which part of which MMA a tensor is laid out as."""

    macro: Macro
    layout: MmaLayout = MmaLayout.TN
    operand: Operand = Operand.Accumulator


def _mma(options: MmaOptions) -> Mma:
    return mma_of(options.macro, options.layout)


def _layout(options: MmaOptions) -> Layout:
    return fragment(options.macro, options.layout, options.operand)


def runs(steps: Sequence[Step]) -> list[tuple[Step, int]]:
    """Neighbouring bits as digits, highest first: each one's lowest step and its extent."""
    runs: list[tuple[Step, int]] = []
    for step in steps:
        if runs and step == Step(runs[-1][0].dimension, runs[-1][0].size * runs[-1][1]):
            runs[-1] = runs[-1][0], 2 * runs[-1][1]
        else:
            runs.append((step, 2))
    return runs[::-1]


def _cut(tile: dict[str, Axis], layout: Layout) -> tuple[Axis, list[Axis]]:
    """Split the tile into a layout's digits: the lane, and the element's from the highest."""
    lane, element = runs(layout.lane), runs(layout.element)
    digits: dict[Step, Axis] = {}
    for dimension, rest in tile.items():
        steps = [step for step, _ in lane + element if step.dimension == dimension]
        for step in sorted(steps, reverse=True):
            digits[step], rest = split(rest, step.size) if step.size > 1 else (rest, rest)
    lanes = Digits(tuple(digits.get(step) or Gap(expr(size)) for step, size in lane))
    return lanes, [digits[step] for step, _ in element]


def _check_in_registers(options: MmaOptions) -> None:
    mma, name = _mma(options), options.operand.name
    memories = mma.memories[options.operand]
    if MemoryType.Local not in memories:
        places = " or ".join(memory.name.lower() for memory in memories)
        remedy = "Use set_storage for it"
        if MemoryType.Tensor in memories:
            remedy += ", or lay it out in Tensor memory as an accumulator"
        raise ScheduleError(
            f"A {mma.family} MMA reads {name} from {places} memory, not from registers. {remedy}."
        )


def _consume(tensor: Node, options: MmaOptions, dimensions: str) -> dict[str, Axis]:
    sizes = dict(zip("mnk", options.macro.shape, strict=True))
    axes = tensor.axes[-len(dimensions) :]
    fits = len(axes) == len(dimensions) and all(
        tensor.space.extent(axis).value == sizes[name] or tensor.space.is_broadcast(axis)
        for name, axis in zip(dimensions, axes, strict=True)
    )
    if not fits:
        wanted = " ".join(f"{name.upper()}={sizes[name]}" for name in dimensions)
        raise ScheduleError(
            f"To be {options.operand.name} of {options.macro.name}, {tensor.name} must end in the "
            f"axes [{wanted}], but it has {tensor.describe_axes()}. Split and reorder it first."
        )
    check_transformable(tensor, axes, "apply_mma_swizzle to")
    return dict(zip(dimensions, axes, strict=True))


@primitive()
def apply_mma_swizzle(tensor: Node, options: MmaOptions) -> None:
    if not isinstance(options, MmaOptions):
        raise ScheduleError(
            f"apply_mma_swizzle takes MmaBuilder.build()'s result, not {options!r}."
        )
    operand = options.operand
    if operand is Operand.Accumulator:
        summing = bool(tensor.axes) and tensor.space.reduces(tensor.axes[-1])
        dimensions = "mnk" if summing else "mn"
    else:
        _check_in_registers(options)
        dimensions = _layout(options).dimensions
    tile = _consume(tensor, options, dimensions)
    if _mma(options).sums_in_tensor_memory:
        axes, types = lane_axes(tile, options.macro)
    elif operand is Operand.Accumulator:
        axes, types = _accumulator_axes(dict(tile), options)
    else:
        axes, types = _operand_axes(dict(tile), options)
        if instruction_of(tensor) in MATRIX_COPIES:
            types[axes[-1]] = ParallelType.Vectorize
    if function_of(tensor) == "product" and "k" in tile:
        types = dict.fromkeys(axes, ParallelType.Mma) | types
    tensor.set_axes((*tensor.axes[: -len(tile)], *axes))
    tensor.parallel |= types
    tensor.fragment = Fragment(options.macro, tile, tuple(axes))


def lane_axes(tile: dict[str, Axis], macro: Macro) -> tuple[list[Axis], dict[Axis, ParallelType]]:
    """No thread holds a product in tensor memory. Of a copy, each warp takes a quarter of the
    rows, and each thread one row, or half of one if there are 64."""
    if "k" in tile:
        return list(tile.values()), {}
    rows, width, _ = macro.shape
    warp, row = split(tile["m"], rows // 4)
    lane: Axis = row
    columns = tile["n"]
    if rows == 64:
        half, columns = split(columns, width // 2)
        lane = Digits((half, row))
    kinds = ParallelType.TIDy, ParallelType.TIDx, ParallelType.Vectorize
    return [warp, lane, columns], dict(zip((warp, lane, columns), kinds, strict=True))


def _warps(tile: dict[str, Axis], options: MmaOptions) -> list[Axis]:
    """A warpgroup's 64 rows belong to four warps, 16 each."""
    if _mma(options).issuer is not Issuer.Warpgroup:
        return []
    warp, tile["m"] = split(tile["m"], 16)
    return [warp]


def _accumulator_axes(
    tile: dict[str, Axis], options: MmaOptions
) -> tuple[list[Axis], dict[Axis, ParallelType]]:
    depth = [tile.pop("k")] if "k" in tile else []
    outer = _warps(tile, options)
    types = dict.fromkeys(outer, ParallelType.TIDy)
    if outer:
        columns, tile["n"] = split(tile["n"], 8)
        outer.append(columns)
    lane, elements = _cut(tile, _layout(options))
    if _mma(options).has_quad_pairs:
        axes = [lane, elements[1], elements[0], elements[2]]
    else:
        axes = [*elements[:-1], lane, elements[-1]]
    return [*outer, *axes, *depth], types | {lane: ParallelType.TIDx}


def _operand_axes(
    tile: dict[str, Axis], options: MmaOptions
) -> tuple[list[Axis], dict[Axis, ParallelType]]:
    before, after = _warps(tile, options), list[Axis]()
    types = dict.fromkeys(before, ParallelType.TIDy)
    if _mma(options).has_quad_pairs:  # the other operand's dimension stays, as a broadcast
        unused = split(tile.pop("n" if options.operand is Operand.A else "m"), 8)
        before, after = ([], [Digits(unused)]) if options.operand is Operand.A else ([*unused], [])
    lane, elements = _cut(tile, _layout(options))
    return [*before, lane, *after, Digits(tuple(elements))], types | {lane: ParallelType.TIDx}
