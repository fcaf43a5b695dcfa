"""A tensor of a fusion, and the schedule primitives as its methods.

Operations count a tensor's logical dimensions, without reduced ones. Primitives count its current
loop axes. A primitive that raises leaves the fusion as it was.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import torch

from fuser.arch.mma import Macro, MmaLayout
from fuser.errors import DefinitionError, ScheduleError
from fuser.ir import fragments, hoisting, inlining, rewrites, rolling
from fuser.ir.arithmetic import Arithmetic
from fuser.ir.axes import Axis, Dim, Dimension, Kind, Merge, Reversed, Space, complement, split
from fuser.ir.enums import LoadStoreOp, MemoryType, ParallelType, Swizzle
from fuser.ir.expr import Expr, Var, expr
from fuser.ir.fragments import Fragment, MmaOptions
from fuser.ir.operations import Copy, Input, Operation, Reduce, Use
from fuser.ir.printing import describe_axes, describe_axis
from fuser.ir.recording import check_count, check_list, primitive
from fuser.ir.relations import frozen_count

if TYPE_CHECKING:
    from fuser.ir.fusion import Fusion

MAX_STAGES = 32
MAX_AXES = 64
MAX_HISTORY = 128  # the terms behind one axis


@dataclass(frozen=True)
class Storage:
    """The layout of a shared tile: dimensions from slowest to fastest, in panels of some bytes."""

    order: tuple[int, ...] | None = None
    swizzle: int = 0


@dataclass(frozen=True)
class XorSwizzle:
    """Among `axes`, the element at (x, y) is stored at (x, x ^ y)."""

    axes: tuple[Axis, ...]
    x: Axis
    y: Axis


@dataclass(frozen=True)
class LoopAxis:
    """One loop axis of a tensor."""

    tensor: Tensor
    _axis: Axis

    @property
    def number(self) -> int:
        if self._axis not in self.tensor._axes:
            raise ScheduleError(f"That axis of {self.tensor.name} has since been transformed.")
        return self.tensor._axes.index(self._axis)

    @property
    def extent(self) -> int | None:
        """None if it depends on the inputs."""
        return self.tensor._space.extent(self._axis).value

    @property
    def is_reduction(self) -> bool:
        return self.tensor._space.reduces(self._axis) and not self.tensor._space.holds_data(
            self._axis
        )

    @property
    def is_broadcast(self) -> bool:
        return self.tensor._space.is_broadcast(self._axis)

    @property
    def parallel_type(self) -> ParallelType:
        return self.tensor._parallel.get(self._axis, ParallelType.Serial)

    @primitive()
    def parallelize(self, kind: ParallelType) -> None:
        """Run this axis over blocks or threads, or inside one instruction."""
        inlining.check_parallel_type(self.tensor, self._axis, kind)
        self.tensor._parallel[self._axis] = kind
        if kind is ParallelType.Serial:
            del self.tensor._parallel[self._axis]

    def __repr__(self) -> str:
        return describe_axis(self.tensor, self._axis)


class Tensor(Arithmetic):
    """A node of a fusion. Made by `Fusion.input` and by the functions of `fuser.ops`."""

    def __init__(
        self, fusion: Fusion, name: str, dtype: torch.dtype, space: Space, operation: Operation
    ) -> None:
        self.fusion, self.dtype = fusion, dtype
        self.name: str = name
        self._space, self._operation = space, operation
        self._axes: tuple[Axis, ...] = tuple(map(Dim, range(len(space.dimensions))))
        self._is_named = False  # by the user
        self._origin = ""  # the function of fuser.ops that made it, if it is a notable one
        self._absent: tuple[Axis, ...] = ()  # reduced already, by the tensor that rfactor made
        self._parallel: dict[Axis, ParallelType] = {}
        self._position = 0
        self._memory = MemoryType.Local
        self._storage = Storage()
        self._swizzles: tuple[XorSwizzle, ...] = ()
        self._stages = 1
        self._role = ""
        self._lags = False
        self._takes_turns = False
        self._teams = 1
        self._fragment: Fragment | None = None
        self._step: Axis | None = None  # the rolling loop in whose every step it takes a new value

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        """Without reduced dimensions. A symbolic extent is an expression that `view` accepts."""
        return tuple(d.extent if d.extent.terms else d.extent.constant for d in self._visible())

    @property
    def ndim(self) -> int:
        return len(self._visible_dims())

    @property
    def is_input(self) -> bool:
        return isinstance(self._operation, Input)

    @property
    def is_output(self) -> bool:
        return self in self.fusion.outputs

    @property
    def producers(self) -> list[Tensor]:
        return list(dict.fromkeys(use.tensor for use in self._operation.uses))

    @property
    def consumers(self) -> list[Tensor]:
        return list(dict.fromkeys(consumer for consumer, _ in self._uses()))

    def named(self, name: str) -> Tensor:
        """Give the tensor the name that messages and generated code will use, and return it."""
        if self.fusion._calls:
            raise DefinitionError("Name tensors before scheduling: the schedule refers to them.")
        if name != self.name:
            self.fusion._claim(name)
            self.fusion._rename(self, name)
        self._is_named = True
        return self

    @property
    def axes(self) -> tuple[LoopAxis, ...]:
        """The loops, from the outermost in."""
        return tuple(LoopAxis(self, axis) for axis in self._axes)

    def axis(self, number: int) -> LoopAxis:
        return LoopAxis(self, self._axis(number))

    def __repr__(self) -> str:
        return f"{self.name} {describe_axes(self)}"

    def _repr_svg_(self) -> str:
        from fuser.ir.pictures import tensor_picture

        return tensor_picture(self)

    # ---- Loop structure ----

    @primitive()
    def split(self, axis: int, factor: int, inner: bool = True) -> None:
        """[n] becomes [ceil(n / factor), factor], or [factor, ceil(n / factor)] if not inner."""
        check_count(factor, "A split's factor")
        whole = self._axis(axis)
        self._replace_axes([whole], split(whole, factor, bool(inner)), "split")

    @primitive()
    def merge(self, axis: int, band: int = 1) -> None:
        """[a, b] becomes [a * b]. With a band, it counts down that many a for each b in turn."""
        check_count(band, "A merge's band")
        outer = self._axis(axis)
        if outer == self._axes[-1]:
            raise ScheduleError(f"Cannot merge the last axis of {self}: no axis follows it.")
        inner = self._axes[self._axes.index(outer) + 1]
        if self._space.reduces(outer) != self._space.reduces(inner):
            raise ScheduleError(
                f"Cannot merge axis {axis} of {self} with the next: only one is a reduction."
            )
        self._replace_axes([outer, inner], [Merge(outer, inner, expr(band))], "merge")

    @primitive()
    def reverse(self, axis: int) -> None:
        """Count down along an axis."""
        whole = self._axis(axis)
        self._replace_axes([whole], [Reversed(whole)], "reverse")

    @primitive()
    def reorder(self, old_to_new: Mapping[int, int]) -> None:
        """Move axes to new places. The others fill the free places in their order."""
        if not isinstance(old_to_new, dict):
            raise ScheduleError(f"reorder takes a dict of old to new axes, not {old_to_new!r}.")
        placed = {
            self._axes.index(self._axis(new)): self._axis(old) for old, new in old_to_new.items()
        }
        if len(set(placed.values())) < len(old_to_new):
            raise ScheduleError(f"reorder({old_to_new}) on {self} names an axis or a place twice.")
        rest = (axis for axis in self._axes if axis not in placed.values())
        axes = [placed.get(place) or next(rest) for place in range(len(self._axes))]
        moved = [old for old, new in zip(self._axes, axes, strict=True) if old != new]
        self._check_transformable(moved, "reorder", serial=False)
        self._set_axes(axes)

    @primitive()
    def propagate(
        self, position: int = -1, to: Sequence[Tensor] | None = None, parallel: bool = False
    ) -> None:
        """Give every tensor, or those listed, this one's first axes and perhaps their types."""
        check_list(to, "propagate's `to`", Tensor, optional=True)
        inlining.propagate(self, self._checked_position(position), to, parallel)

    @primitive()
    def inline_at(self, position: int, best_effort: bool = False) -> None:
        """Compute inside the consumers' loops over the first axes, or as many as is legal."""
        inlining.inline_at(self, self._checked_position(position), best_effort)

    @primitive()
    def compute_at(self, consumer: Tensor, position: int) -> None:
        """Copy the consumer's first axes to all tensors from here to it, and inline them there."""
        if not isinstance(consumer, Tensor):
            raise ScheduleError(f"compute_at takes a tensor to compute at, not {consumer!r}.")
        inlining.compute_at(self, consumer, consumer._checked_position(position))

    @primitive()
    def bound(self, axis: int, at_most: int) -> None:
        """Rely on a symbolic extent being at most this. A larger input is an InputError."""
        check_count(at_most, "A bound")
        extent = self._space.extent(self._axis(axis))
        if isinstance(symbol := extent.atom, Var):
            self.fusion._limits[symbol] = min(at_most, self.fusion._limits.get(symbol, at_most))
        elif extent.high > at_most:
            raise ScheduleError(
                f"Cannot bound axis {axis} of {self} by {at_most}: only an input's own symbolic "
                "extent can be bounded."
            )

    # ---- New tensors ----

    @primitive()
    def cache_after(
        self,
        op: LoadStoreOp | None = None,
        uses: Sequence[Tensor] | None = None,
        name: str | None = None,
    ) -> Tensor:
        """An unscheduled copy, made by `op`, that all consumers read instead, or just `uses`."""
        check_list(uses, "A cache's uses", Tensor, optional=True)
        return rewrites.cache_after(self, op, uses, name)

    @primitive()
    def cache_before(self, op: LoadStoreOp | None = None, name: str | None = None) -> Tensor:
        """A local tensor that takes over the definition; this one becomes its copy, by `op`."""
        return rewrites.cache_before(self, op, name)

    @primitive()
    def duplicate(self, uses: Sequence[Tensor]) -> Tensor:
        """A tensor that computes the same again, for these consumers."""
        check_list(uses, "A duplicate's uses", Tensor)
        return rewrites.duplicate(self, uses)

    @primitive()
    def rfactor(self, axes: Sequence[int]) -> Tensor:
        """A producer that reduces only these axes; this tensor then reduces the others."""
        check_list(axes, "rfactor's axes", int)
        return rewrites.rfactor(self, list(dict.fromkeys(map(self._axis, axes))))

    @primitive(may_fail_midway=True)
    def roll(self, tile: int, slack: float = 0.0) -> list[Tensor]:
        """Compute this maximum, and the sums of exponentials that need it, in one pass.

        Returns the rolling sums. Each step of `tile` elements rescales them if the maximum has
        moved, or with a slack, only when the exponentials would exceed 2 ** slack.
        """
        check_count(tile, "A rolling tile")
        return rolling.roll(self, tile, slack)

    @primitive(may_fail_midway=True)
    def hoist_scale(self) -> Tensor:
        """Apply a row's scale, such as RMSNorm's, after this sum. Returns the sum without it."""
        return hoisting.hoist_scale(self)

    # ---- Memory ----

    @primitive()
    def set_memory_type(self, memory: MemoryType) -> None:
        if not isinstance(memory, MemoryType):
            raise ScheduleError(f"set_memory_type takes a MemoryType, not {memory!r}.")
        if (memory is MemoryType.Global) != (self.is_input or self.is_output):
            raise ScheduleError(
                f"Cannot put {self.name} in {memory.name} memory: inputs and outputs are Global, "
                "and nothing else is. Use cache_after or cache_before for a copy on chip."
            )
        self._memory = memory

    @primitive()
    def set_storage(self, order: Sequence[int] | None = None, swizzle: int = 0) -> None:
        """Lay out a shared tile: its logical dimensions from slowest to fastest, and a swizzle.

        A swizzle of 32, 64 or 128 cuts rows into panels of that many bytes and permutes their
        16-byte pieces as TMA and the tensor cores do. 16 makes panels and permutes nothing.
        """
        check_list(order, "A storage order", int, optional=True)
        if order is not None and sorted(order) != list(range(self.ndim)):
            raise ScheduleError(
                f"The storage order of {self.name} must list each of its {self.ndim} dimensions "
                f"once, not {order!r}."
            )
        if swizzle not in (0, 16, 32, 64, 128):
            raise ScheduleError(f"A swizzle is 0, 16, 32, 64 or 128 bytes, not {swizzle!r}.")
        visible = self._visible_dims()
        self._storage = Storage(order and tuple(visible[dim] for dim in order), swizzle)  # type: ignore[arg-type]

    @primitive()
    def swizzle(self, kind: Swizzle, x: int, y: int) -> None:
        """Store the element at (x, y) at (x, x ^ y). The loops stay as they are."""
        first, second = self._axis(x), self._axis(y)
        size = self._space.extent(first).value
        if kind is not Swizzle.XOR:
            raise ScheduleError(f"swizzle takes Swizzle.XOR, not {kind!r}.")
        if (
            first == second
            or not size
            or size & (size - 1)
            or self._space.extent(second).value != size
        ):
            raise ScheduleError(
                f"An XOR swizzle needs two axes of one power-of-two extent, not {x} and {y} of "
                f"{self}."
            )
        if not (self._space.holds_data(first) and self._space.holds_data(second)):
            raise ScheduleError(f"Cannot swizzle a broadcast or reduction axis of {self}.")
        self._check_transformable([first, second], "swizzle")
        self._swizzles += (XorSwizzle((*self._axes, *self._absent), first, second),)

    @primitive()
    def circular_buffer(self, stages: int) -> None:
        """Keep this many copies, so that the next iterations' are filled while one is read."""
        check_count(stages, "The number of stages", high=MAX_STAGES)
        if self.is_input or self.is_output:
            raise ScheduleError(f"{self.name} is in global memory. Buffer a cache of it instead.")
        self._stages = stages

    def double_buffer(self) -> None:
        self.circular_buffer(2)

    # ---- Instructions and asynchrony ----

    @primitive()
    def configure_mma(self, macro: Macro, layout: MmaLayout = MmaLayout.TN) -> None:
        """Compute this product on tensor cores. Only Volta's instruction depends on the layout."""
        if not (isinstance(self._operation, Reduce) and self._operation.function == "product"):
            raise ScheduleError(f"{self.name} is not a fused_multiply_sum, so it has no MMA.")
        if not isinstance(macro, Macro) or not isinstance(layout, MmaLayout):
            raise ScheduleError("configure_mma takes an MmaMacro and an MmaLayout.")
        self.fusion._redefine(self, replace(self._operation, macro=macro, layout=layout))

    @primitive()
    def apply_mma_swizzle(self, options: MmaOptions) -> None:
        """Spread the last axes, an instruction's tile, over threads as a tensor core does."""
        fragments.apply_mma_swizzle(self, options)

    @primitive()
    def copy_with(self, op: LoadStoreOp) -> None:
        """Make this copy with an instruction, as if its cache had been created with it."""
        if not isinstance(self._operation, Copy) or not isinstance(op, LoadStoreOp):
            raise ScheduleError(f"copy_with needs a copy and a LoadStoreOp, not {self.name}, {op}.")
        self.fusion._redefine(self, replace(self._operation, instruction=op))

    @primitive()
    def specialize(self, role: str) -> None:
        """Give this asynchronous copy or MMA to a warp of its own; one warp serves each role."""
        if not isinstance(role, str) or not role:
            raise ScheduleError(f"A role is a non-empty string, not {role!r}.")
        self._role = role

    @primitive()
    def overlap(self) -> None:
        """Issue this MMA one step late, so that it runs under the next step's other work."""
        if not (isinstance(self._operation, Reduce) and self._operation.macro):
            raise ScheduleError(
                f"Only an MMA can be overlapped. Call configure_mma on {self.name}."
            )
        self._lags = True

    @primitive()
    def take_turns(self, teams: int = 1) -> None:
        """Have warpgroups issue their MMAs in turn, so that one multiplies while another does not.

        With more than one team, the block has that many copies of its threads. Each takes whole
        tiles of the persistent loop, and its epilogue runs under the next team's MMAs.
        """
        check_count(teams, "The number of teams", high=3)
        if not (isinstance(self._operation, Reduce) and self._operation.macro):
            raise ScheduleError(f"Only MMAs take turns. Call configure_mma on {self.name}.")
        self._takes_turns, self._teams = True, teams

    # ---- For the compiler ----

    @property
    def _fragment_axes(self) -> tuple[Axis, ...]:
        return self._fragment.axes if self._fragment else ()

    def _visible_dims(self) -> list[int]:
        """The logical dimensions that consumers see."""
        partial = frozenset().union(*(axis.dims for axis in self._space.unreduced))
        return [
            number
            for number, dimension in enumerate(self._space.dimensions)
            if dimension.kind is not Kind.Reduction or number in partial
        ]

    def _visible(self) -> tuple[Dimension, ...]:
        return tuple(self._space.dimensions[number] for number in self._visible_dims())

    def _use(self, offset: int = 0) -> Use:
        """This tensor as an operand whose dimensions are the user's, from `offset` on."""
        return Use(self, tuple(range(offset, offset + self.ndim)))

    def _uses(self) -> list[tuple[Tensor, Use]]:
        return self.fusion._live.consumers.get(self, [])

    def _substitute(self, values: Mapping[Var, Expr]) -> None:
        if any(not d.extent.variables.isdisjoint(values) for d in self._space.dimensions):
            known = (replace(d, extent=d.extent.substitute(values)) for d in self._space.dimensions)
            self._space = replace(self._space, dimensions=tuple(known))

    def _can_have(self, axis: Axis) -> bool:
        """Whether the axis is made of what rfactor has left here, and `merge` would allow it."""
        merges = (term for term in axis.history() if isinstance(term, Merge))
        if any(self._space.reduces(m.outer) != self._space.reduces(m.inner) for m in merges):
            return False
        cut = (*self._absent, *self._space.unreduced)
        pieces = {*self._space.unreduced, *complement(cut, len(self._space.dimensions))}

        def fits(term: Axis) -> bool:
            is_gone = isinstance(term, Dim) or term in self._absent
            return term in pieces or (not is_gone and all(map(fits, term.sources)))

        return not cut or fits(axis)

    def _axis(self, number: int) -> Axis:
        if type(number) is not int or not -len(self._axes) <= number < len(self._axes):
            raise ScheduleError(f"{self} has {len(self._axes)} axes, so no axis {number!r}.")
        return self._axes[number]

    def _checked_position(self, position: int) -> int:
        count = len(self._axes)
        if type(position) is not int or not -count - 1 <= position <= count:
            raise ScheduleError(f"{self} has positions 0 to {count}, so none at {position!r}.")
        return position + count + 1 if position < 0 else position

    def _set_axes(self, axes: Iterable[Axis]) -> None:
        self._axes = tuple(axes)
        self._parallel = {axis: kind for axis, kind in self._parallel.items() if axis in self._axes}

    def _check_transformable(self, axes: Sequence[Axis], verb: str, serial: bool = True) -> None:
        frozen = self._axes[: frozen_count(self)]
        for axis in axes:
            if axis in frozen:
                reason = "it is a loop shared with another tensor. Transform before inlining"
            elif axis in self._fragment_axes:
                reason = "it is laid out for an MMA. Transform before apply_mma_swizzle"
            elif serial and axis in self._parallel:
                reason = "it is already parallel. Transform before parallelize"
            else:
                continue
            raise ScheduleError(f"Cannot {verb} axis {self._axes.index(axis)} of {self}: {reason}.")

    def _replace_axes(self, old: Sequence[Axis], new: Sequence[Axis], verb: str) -> None:
        self._check_transformable(old, verb)
        is_deep = next(islice(new[0].history(), MAX_HISTORY, None), None)
        if is_deep or len(self._axes) + len(new) - len(old) > MAX_AXES:
            raise ScheduleError(
                f"Cannot {verb} {self.name} again: a tensor may have {MAX_AXES} loop axes, each "
                f"made in at most {MAX_HISTORY} steps. Use fewer splits and merges."
            )
        place = self._axes.index(old[0])
        self._set_axes((*self._axes[:place], *new, *self._axes[place + len(old) :]))
