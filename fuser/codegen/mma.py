"""Products on tensor cores.

An instruction's layout says which element of the tile each lane must supply in each register. We
ask the operands for exactly those elements, and the storage's proof does the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.arch.mma import A_16x16, C_16x8, Layout, Macro, Step, warp_instruction
from fuser.codegen import descriptors
from fuser.codegen.assembly import definition, word
from fuser.codegen.descriptors import SharedOperand
from fuser.codegen.elements import Elements
from fuser.codegen.kernel_ir import (
    Address,
    Body,
    Call,
    Load,
    Queue,
    Value,
    condition,
    guard,
    reads,
)
from fuser.codegen.reductions import counts_once
from fuser.codegen.storage import Place, TileHome
from fuser.errors import ScheduleError
from fuser.ir.axes import Dim, complement
from fuser.ir.enums import MemoryType, ParallelType
from fuser.ir.expr import TRUE, ZERO, Expr, all_of, conjuncts, less, total, variable
from fuser.ir.fragments import runs
from fuser.ir.operations import Reduce, Use
from fuser.ir.tensor import Tensor

Offsets = dict[str, Expr]  # along "m", "n" and "k", from the corner of the macro's tile
_WGMMA_SWIZZLE_BITS = {0: 0, 128: 1 << 30, 64: 2 << 30, 32: 3 << 30}


def _steps(steps: Sequence[Step], number: Expr) -> Offsets:
    """Where the bits of a lane's or an element's number lead."""
    offsets, below = dict.fromkeys("mnk", ZERO), 1
    for step, extent in reversed(runs(steps)):
        offsets[step.dimension] += number // below % extent * step.size
        below *= extent
    return offsets


class Tile:
    """One macro step of a product: its accumulator and operands by place in the tile."""

    def __init__(self, elements: Elements, tensor: Tensor) -> None:
        operation = tensor._operation
        assert isinstance(operation, Reduce) and operation.macro
        self.elements, self.tensor, self.operation = elements, tensor, operation
        self.nests, self.nest = elements.nests, elements.nests.of[tensor]
        self.macro: Macro = operation.macro
        self.space = elements.arguments.space(tensor)
        self.type = "f16" if operation.terms[0].tensor.dtype is torch.float16 else "bf16"
        self._check_schedule()
        assert tensor._fragment is not None
        self.terms = tensor._fragment.tile
        others = complement([*self.terms.values(), *tensor._absent], len(self.space.dimensions))
        self.corner = dict.fromkeys(tensor._absent, ZERO) | {
            term: self.nest.values.get(term) or self.space.value(term, self.nest.index)
            for term in others
        }
        self.lane = self.nests.hardware[ParallelType.TIDx]
        self.a, self.b = self._operands()

    def _check_schedule(self) -> None:
        tensor, target, fragment = self.tensor, self.elements.target, self.tensor._fragment
        if self.macro.family not in target.families:
            raise ScheduleError(
                f"{target.name} has no {self.macro.name}, which {tensor.name} uses. Its macros "
                f"are those of {', '.join(target.families)}."
            )
        if self.type == "bf16" and self.macro.family in ("Volta", "Turing"):
            raise ScheduleError(f"{self.macro.name} takes float16, and {tensor.name} has bfloat16.")
        if not fragment or fragment.macro is not self.macro or "k" not in fragment.tile:
            raise ScheduleError(
                f"{tensor} is computed by {self.macro.name}, so its last axes must be that tile, "
                "[M N K], laid out by apply_mma_swizzle as the accumulator."
            )
        unprinted = [x for x in self.nest.loops if x.variable and not x.is_printed]
        inside = [self.nest.loop(tensor._axes.index(axis)) for axis in fragment.axes]
        fits = all(
            x.kind in (ParallelType.Mma, ParallelType.TIDx, ParallelType.TIDy) for x in inside
        )
        if not fits or any(x not in inside for x in unprinted) or self.nests.block[0] != 32:
            raise ScheduleError(
                f"The MMA {tensor} needs exactly 32 threads along TIDx, not {self.nests.block[0]}, "
                "and the parallel types that apply_mma_swizzle gave it."
            )
        moving = frozenset().union(*(loop.value.variables for loop in inside))
        repeats = conjuncts(counts_once(self.nests, tensor))
        self.runs = all_of([self.nest.guard, *(c for c in repeats if not c.variables & moving)])
        if self.runs.variables & moving:
            raise ScheduleError(
                f"An MMA cannot skip part of its tile, but a split of {tensor} does not divide "
                "the tile around it. Choose factors that divide."
            )

    def _operands(self) -> tuple[Use, Use]:
        """A does not vary along the tile's N, nor B along its M."""
        first, second = self.operation.terms
        for a, b in ((first, second), (second, first)):
            if not self._varies(a, "n") and not self._varies(b, "m"):
                return a, b
        raise ScheduleError(
            f"{self.tensor} is no matrix product over its last axes: one operand must be "
            "broadcast along M and the other along N."
        )

    def _varies(self, use: Use, along: str) -> bool:
        visible = use.tensor._visible_dims()
        theirs = [visible[use.dims.index(d)] for d in self.terms[along].dims if d in use.dims]
        return not all(use.tensor._space.is_broadcast(Dim(d)) for d in theirs)

    def index(self, *offsets: Offsets) -> tuple[Expr, ...]:
        at = {term: total(o.get(name, ZERO) for o in offsets) for name, term in self.terms.items()}
        return self.space.index(self.corner | at)

    def accumulator(self, *offsets: Offsets) -> Place:
        home = self.elements.homes[self.tensor]
        if not isinstance(home, TileHome) or home.buffer.memory is MemoryType.Global:
            raise ScheduleError(f"The accumulator {self.tensor} is too large. Inline it.")
        return home.place(self.index(*offsets))

    def words(self, use: Use, layout: Layout, *offsets: Offsets) -> list[Value]:
        """The registers that hold an operand's fragment."""
        lane = _steps(layout.lane, self.lane)
        indices = [
            self.elements.operand_index(
                self.tensor, use, self.index(lane, _steps(layout.element, ZERO + e), *offsets)
            )
            for e in range(2 ** len(layout.element))
        ]
        pairs = zip(indices[::2], indices[1::2], strict=True)
        return [word(self.elements, use.tensor, low, high, self.tensor) for low, high in pairs]

    def shared(self, use: Use, along: str) -> SharedOperand | None:
        """The operand's description, or None if it is not in shared memory."""
        x = variable("tile_x", self.macro.shape["mn".index(along)])
        k = variable("tile_k", self.macro.shape[2])
        index = self.elements.operand_index(
            self.tensor, use, self.index({along: x.expr, "k": k.expr})
        )
        holder = self.elements.resolve(use.tensor, index)[0]
        if holder._memory is not MemoryType.Shared:
            return None
        place = self.elements.locate(use.tensor, index, self.tensor)
        assert place is not None
        found = (
            None if holder._swizzles else descriptors.describe(place, x, k, holder._storage.swizzle)
        )
        if not found or place.buffer.dtype is not use.tensor.dtype:
            raise ScheduleError(
                f"{self.macro.name} cannot read {holder} in shared memory: it needs whole tiles of "
                "rounded values in panels. Use set_storage with a swizzle of 16, 32, 64 or 128."
            )
        return found

    def continues(self) -> tuple[Expr, bool]:
        """Whether this step adds to an earlier one's sum, and whether that replaces a fill."""
        tensor, nest = self.tensor, self.nest
        loops = [nest.loop(n) for n, axis in enumerate(tensor._axes) if tensor._space.reduces(axis)]
        serial = [loop for loop in loops if loop.is_printed]
        may_not_run = any(loop.trips is not None or loop.extent.low < 1 for loop in serial)
        if self.operation.rescale or may_not_run or self.runs != TRUE:
            return TRUE, False
        return less(0, total(loop.value for loop in serial)), True


def mma_statement(elements: Elements, tensor: Tensor) -> tuple[Body, bool]:
    """The statement, and whether its first step overwrites the accumulator."""
    tile = Tile(elements, tensor)
    if tile.macro.family == "Hopper":
        return _warpgroup_mma(tile)
    return _warp_mma(tile), False


def _warp_mma(tile: Tile) -> Body:
    instruction = warp_instruction(tile.macro, tile.operation.layout)
    ptx, calls = instruction.ptx.format(type=tile.type), []
    name = "_".join(part for part in ptx.split(".") if part not in ("sync", "aligned", "f32"))
    lane = _steps(instruction.c.lane, tile.lane)
    for k in range(0, tile.macro.shape[2], instruction.shape[2]):
        for n in range(0, tile.macro.shape[1], instruction.shape[1]):
            at = {"n": ZERO + n, "k": ZERO + k}
            a, b = tile.words(tile.a, instruction.a, at), tile.words(tile.b, instruction.b, at)
            places = [
                tile.accumulator(at, lane, _steps(instruction.c.element, ZERO + e))
                for e in range(2 ** len(instruction.c.element))
            ]
            sums = [Load(place.buffer, place.offset) for place in places]
            ds = [f"d{number}" for number in range(len(sums))]
            factors = [f"a{i}" for i in range(len(a))] + [f"b{i}" for i in range(len(b))]
            again = ", ".join(f"%{number}" for number in range(len(ds)))
            text = definition(
                name,
                [*(f"float& {d}" for d in ds), *(f"u32 {x}" for x in factors)],
                f"{ptx} ${len(ds)}, ${len(a)}, ${len(b)}, {{{again}}};",
                [f'"+f"({d})' for d in ds],
                [f'"r"({x})' for x in factors],
                touches_memory=False,
            )
            calls.append(Call(name, (*sums, *a, *b), (), (places[0].buffer,), None, text))
    return guard(tile.runs, *calls)


def _warpgroup_mma(tile: Tile) -> tuple[Body, bool]:
    tensor, columns = tile.tensor, tile.macro.shape[1]
    if tile.nests.block[1] != 4 or tensor._memory is not MemoryType.Local:
        raise ScheduleError(
            f"{tile.macro.name} sums into the registers of four warps, so {tensor.name} must be "
            f"Local and TIDy must be 4, not {tile.nests.block[1]}. Bind warpgroups to TIDz."
        )
    warp = {"m": tile.nests.hardware[ParallelType.TIDy] * 16}
    a, b = tile.shared(tile.a, "m"), tile.shared(tile.b, "n")
    words = [] if a else tile.words(tile.a, A_16x16, warp)
    if not b or not all(isinstance(value, Load) for value in words):
        raise ScheduleError(
            f"{tile.macro.name} takes B from Shared memory, and A from there or from registers "
            f"that hold rounded pairs along K. The operands of {tensor.name} are not so."
        )
    first = tile.accumulator(warp, _steps(C_16x8.lane, tile.lane))
    continues, starts_itself = tile.continues()
    shared = [operand for operand in (a, b) if operand]
    majors = [int(not operand.is_k_major) for operand in shared]
    name = f"wgmma_64x{columns}_{tile.type}_{'s' if a else 'r'}s_{''.join('kt'[m] for m in majors)}"
    factors = [("u64", "l", "a")] if a else [("u32", "r", f"a{number}") for number in range(4)]
    factors.append(("u64", "l", "b"))
    count = columns // 2
    text = definition(
        name,
        ["float* d", *(f"{kind} {x}" for kind, _, x in factors), "int continues"],
        f"{{ .reg .pred p; setp.ne.u32 p, %{count + len(factors)}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{tile.type}.{tile.type} "
        f"${count}, {'$' if a else '$4'}, $, p, 1, 1, {', '.join(map(str, majors))}; }}",
        [f'"+f"(d[{number}])' for number in range(count)],
        [*(f'"{constraint}"({x})' for _, constraint, x in factors), '"r"(continues)'],
        touches_memory=False,
    )
    operands = [*words, *(x.descriptor(_WGMMA_SWIZZLE_BITS[x.swizzle]) for x in shared)]
    arguments = (Address(first.buffer, first.offset), *operands, condition(continues))
    sources = (*reads(tuple(words)), *(operand.buffer for operand in shared))
    call = Call(name, arguments, sources, (first.buffer,), Queue.Wgmma, text)
    return guard(tile.runs, call), starts_itself
