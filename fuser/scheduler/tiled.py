"""The automatic schedule of a fusion around tensor-core products: choosing its tiles.

Nothing here knows a benchmark's shapes. Tiles come from what fits in registers and shared memory,
and among those from a small model of waves, arithmetic and traffic.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

import torch

from fuser.arch.targets import Target
from fuser.ir.enums import LoadStoreOp, ParallelType
from fuser.ir.expr import Var
from fuser.ir.fusion import HALF_TYPES, Fusion
from fuser.ir.operations import Reduce, Window
from fuser.scheduler import tiled_recomputing, tiled_tensor_memory
from fuser.scheduler.call import Call
from fuser.scheduler.tiled_steps import Load, Tiled, swizzle_for
from fuser.scheduler.tiled_structure import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    DoesNotFit,
    Operand,
    Structure,
    first_products,
    function_of,
    is_real,
    roll_softmax,
    varying_dims,
)

_WIDEST = 256  # the most columns of one accumulator
_TILES = [  # of a plain product on Hopper: rows and columns
    *((128, columns) for columns in (256, 224, 192, 128, 96)),
    *((256, columns) for columns in (192, 160, 128)),
    *((192, columns) for columns in (192, 128)),
    *((64, columns) for columns in (128, 96, 64)),
    (128, 64),
]
_FEW_TILES, _FAMILIAR_COST = 4, 1.25
_RESERVED_BYTES = 1024  # of shared memory, for barriers
_L2_BYTES = 16 << 20  # what the blocks that run together may expect to find cached
_structures: WeakKeyDictionary[Fusion, dict[tuple[int, int, bool], Structure | None]] = (
    WeakKeyDictionary()
)


def choose(fusion: Fusion, call: Call) -> Tiled | None:
    """The best schedule of the whole fusion as one kernel, or None if it is not one."""
    return next(iter(candidates(fusion, call)), None)


def candidates(fusion: Fusion, call: Call) -> list[Tiled]:
    """The schedules that fit, the most promising first."""
    for dims in _orientations(fusion, call):
        known = _structures.setdefault(fusion, {})
        key = *dims, _has_fragment_prologues(call.target)
        if key not in known:
            found, twin = None, fusion.copy()
            with contextlib.suppress(DoesNotFit):
                roll_softmax(twin, 64, 0)
                found = Structure(twin, *key)
            known[key] = found
        if structure := known[key]:
            plans = _Problem(structure, call, dims).plans()
            if plans:
                return plans
    return []


def _has_fragment_prologues(target: Target) -> bool:
    return target.has_ldmatrix and "Blackwell" not in target.families


def _orientations(fusion: Fusion, call: Call) -> list[tuple[int, int]]:
    """The first product's possible rows and columns: each operand's longest own dimension."""
    products = first_products(fusion)
    if not products or any(0 in layout.shape for layout in call.inputs):
        return []
    product = products[0]
    assert isinstance(product._operation, Reduce)
    a, b = map(varying_dims, product._operation.terms)
    sizes = {
        d: call.size(fusion, product._space.dimensions[d].extent) for d in product._visible_dims()
    }
    sides = [[(size, d) for d, size in sizes.items() if d in x - y] for x, y in ((a, b), (b, a))]
    if not all(sides):
        return []
    first, second = sorted(max(side)[1] for side in sides)
    return [(first, second), (second, first)]


@dataclass(frozen=True)
class _Shape:
    rows: int
    columns: int
    depth: int
    groups: tuple[int, int]
    teams: int = 1
    cluster: str | None = None


@lru_cache(maxsize=1024)
def _tiles_used(*problem: object) -> set[_Shape]:
    return set()


def _misalignment(row_elements: int) -> int:
    """0 if rows start on cache lines, 1 if on sectors, else 2."""
    return bool(row_elements % 64) + bool(row_elements % 16)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


class _Problem:
    def __init__(self, structure: Structure, call: Call, dims: tuple[int, int]) -> None:
        self.structure, self.call, self.dims, self.target = structure, call, dims, call.target
        self.sizes = {
            label: call.size(structure.fusion, e) for label, e in structure.extents.items()
        }
        self.family = [f for f in self.target.families if f != "Blackwell"][-1]
        self.is_hopper = self.family == "Hopper"
        self.has_prologue = any(operand.in_registers for operand in structure.operands)
        self.recomputes = tiled_recomputing.recomputes(structure)
        self.batch = math.prod(self.sizes.get(label, 1) for label in structure.batch)

    def whole(self, label: str) -> int | None:
        """The tile that holds a whole dimension, if one can. Symbolic extents have few classes."""
        extents = {
            product._space.dimensions[labels.index(label)].extent
            for product in (*self.structure.firsts, *self.structure.seconds)
            if label in (labels := self.structure.labels[product])
        }
        size = max(self.call.size(self.structure.fusion, extent) for extent in extents)
        if size > _WIDEST or not all(e.value or isinstance(e.atom, Var) for e in extents):
            return None
        if any(extent.value is None for extent in extents):
            return max(64, 1 << (size - 1).bit_length())
        return 16 if size <= 16 else _ceil(size, 32) * 32

    def plans(self, streams_depth: bool = False) -> list[Tiled]:
        structure = self.structure
        bounded = {label: self.whole(label) for label in [DEPTH] * structure.streams}
        bounded = {label: size for label, size in bounded.items() if size and not streams_depth}
        for label in [WIDTH] * bool(structure.seconds) + [COLUMN] * structure.needs_whole_rows:
            bounded[label] = self.whole(label)
        if None in bounded.values() or 0 in self.sizes.values():
            return []
        fixed = {label: size for label, size in bounded.items() if size}
        if "Blackwell" in self.target.families and (found := self._in_tensor_memory(fixed)):
            return found
        shapes = self._streaming_shapes(fixed) if structure.streams else self._plain_shapes()
        plans = (self._fitted(shape, fixed) for shape in shapes)
        found = list(dict.fromkeys(plan for plan in plans if plan))
        return found or (self.plans(streams_depth=True) if DEPTH in fixed else [])

    def _in_tensor_memory(self, fixed: dict[str, int]) -> list[Tiled]:
        """Empty if rows are too long for one thread each; mma.sync then spreads them wider."""
        structure, rows, plans = self.structure, tiled_tensor_memory.ROWS, []
        widths = list(tiled_tensor_memory.column_tiles(structure, fixed))
        if not structure.streams:
            widths.sort(key=lambda columns: self._cycles(_Shape(rows, columns, 64, (1, 1))))
        loads = [self._load(operand, has_tma=True) for operand in structure.operands]
        for columns in widths:
            tile = {ROW: rows, COLUMN: columns, DEPTH: 64, WIDTH: 0} | fixed
            stores = self._stores_by_tma(tile, has_tma=True)
            room = self.target.shared_bytes - _RESERVED_BYTES
            plan = tiled_tensor_memory.fitted(
                structure, self.dims, tile, tuple(fixed), loads, stores, room
            )
            plans += [self._ordered(plan, plan.specializes)] if plan else []
        return plans

    # ---- Tiles, the best first ----

    def _plain_shapes(self) -> list[_Shape]:
        count = len(self.structure.firsts)
        if not self.is_hopper:
            tiles = [(128, 128), (128, 64), (64, 64), (32, 64)]
            shapes = [_Shape(m, n, 32, (2, 2)) for m, n in tiles if m * n * count <= 16384]
            return sorted(shapes, key=self._cycles)
        depth = 128 if self.sizes[ROW] <= 32 else 64  # few rows leave room for deeper stages
        shapes = [_Shape(m, n, depth, (3 if m == 192 else min(m // 64, 2), 1)) for m, n in _TILES]
        if all(self._load(o, True).instruction is LoadStoreOp.Tma for o in self.structure.operands):
            if self.epilogue > 2 and not self.has_prologue:
                shapes += [_Shape(m, n, 64, (1, 1), 2) for m, n in ((192, 128), (128, 96))]
            for shape in list(shapes):
                rows, columns = shape.rows, shape.columns * count
                if shape.teams == 1 and (self.misalignment or rows * columns >= 128 * 128):
                    pairs = [ROW] * (2 * columns > rows) + [COLUMN] * (2 * rows > columns)
                    shapes += [replace(shape, cluster=label) for label in pairs]
        if self.has_prologue:  # its fragments need registers too, and are worth many columns
            shapes = [s for s in shapes if s.rows <= 128 and s.cluster != COLUMN]
        most = {1: 192 * 128, 2: 256 * 192, 3: 192 * (192 if self.epilogue < 2 else 128)}  # sums
        fitting = [s for s in shapes if s.rows * s.columns * count <= most[s.groups[0]]]
        return self._familiar_first(sorted(fitting, key=self._cycles))

    def _familiar_first(self, shapes: list[_Shape]) -> list[_Shape]:
        """When only the rows change from call to call, settle on a few tiles. Bits are the same."""
        used = _tiles_used(self.structure, self.target, self.sizes[COLUMN], self.sizes[DEPTH])
        affordable = _FAMILIAR_COST * self._cycles(shapes[0])
        familiar = [s for s in shapes if s in used and self._cycles(s) <= affordable]
        best = familiar[0] if familiar and len(used) >= _FEW_TILES else shapes[0]
        used.add(best)
        return [best, *(shape for shape in shapes if shape != best)]

    @cached_property
    def epilogue(self) -> int:
        """About how many instructions follow the products, for each element."""
        return sum(function_of(t) not in ("", "product", "cast") for t in self.structure.followers)

    @cached_property
    def misalignment(self) -> int:
        inputs = dict(zip(self.structure.fusion.inputs, self.call.inputs, strict=True))
        layouts = [inputs[o.root] for o in self.structure.operands if o.root in inputs]
        return max((_misalignment(s) for x in layouts for s in x.strides if s > 64), default=0)

    def _cycles(self, shape: _Shape) -> float:
        """Waves times the time of a tile, in a unit of which 128 x 256 x 64 takes about 1700.

        A step is bound by the tensor cores with their shared memory, or by loads. Loads and stores
        slow down as more processors make them, and where rows start inside a cache line. The
        constants are a least-squares fit to 53 tilings of 48 shapes on an H100.
        """
        count, sizes = len(self.structure.firsts), self.sizes
        sides = {ROW: shape.rows, COLUMN: shape.columns}
        pairs = {label: 1 + (label == shape.cluster) for label in sides}
        tiles = self.batch * math.prod(
            _ceil(sizes[x], sides[x] * pairs[x]) * pairs[x] for x in sides
        )
        waves = _ceil(tiles, self.call.processors)
        busy = tiles / waves / self.call.processors
        area, streamed = shape.rows * shape.columns, shape.columns * count
        multiplying = area * count / 32 + 1.7 * (shape.rows + streamed)
        loading = (shape.rows / pairs[COLUMN] + streamed / pairs[ROW]) * (1 + 2 * busy)
        loading *= (0.73, 1.28, 2.23)[self.misalignment]
        step = (multiplying**4 + loading**4) ** 0.25
        products = _ceil(sizes[DEPTH], 64) * step + 400 * bool(shape.cluster)
        storing = (0.1, 0.117, 0.165)[_misalignment(sizes[COLUMN])] + 0.012 * bool(
            shape.columns % 64
        )
        epilogue = area * (storing * (1 + 2.24 * busy) + self.epilogue / 50)
        pace = 0.7 + 0.3 * busy  # idle processors leave power to the rest
        if shape.teams > 1:  # each epilogue runs under the next team's products
            return pace * (waves * max(products, (products + epilogue) / 2) + epilogue)
        return pace * waves * (products + epilogue)

    def repeated_factors(self, fixed: dict[str, int]) -> dict[int, int]:
        """Those whose one tile can serve both products."""
        can_share = self.is_hopper and DEPTH in fixed and fixed[DEPTH] == fixed.get(WIDTH)
        return tiled_recomputing.repeated_factors(self.structure) if can_share else {}

    def _streaming_shapes(self, fixed: dict[str, int]) -> Iterator[_Shape]:
        structure, rows = self.structure, self.sizes[ROW]
        depth, carried = fixed.get(DEPTH, 64), fixed.get(WIDTH, 0) * len(structure.seconds) // 2
        if self.is_hopper:  # rows, groups, the registers that sums may take, and relative speed
            options = [
                (256, 4, 80, 1.13),
                (192, 3, 128, 1.18),
                (128, 2, 208, 1.0),
                (64, 1, 208, 0.6),
            ]
        else:
            options = [(128, 4, 180, 1.0), (64, 4, 180, 0.75), (32, 2, 180, 0.45)]

        def cost(option: tuple[int, int, int, float]) -> float:
            height, speed = option[0], option[3]
            visited = self.sizes[COLUMN] / 2 + height if structure.is_masked else 1
            return _ceil(rows, height) * height * visited / speed

        for height, groups, budget, _ in sorted(options, key=cost):
            slabs = height // groups // (64 if self.is_hopper else 16)
            is_narrow = len(structure.firsts) > 1 and (groups > 2 or self.sizes[COLUMN] <= 64)
            widths = [128, 64, 32][is_narrow:] if self.is_hopper else [64, 48, 32]
            for columns in [fixed[COLUMN]] if COLUMN in fixed else widths:
                scores = columns // 2 * len(structure.firsts)
                weights = columns // 4 * bool(structure.seconds) * self.is_hopper
                weights *= not self.repeated_factors(fixed)  # then they replace the scores
                weights += depth // 4 * self.has_prologue
                is_last_resort = height == options[-1][0] and COLUMN in fixed
                fits = (carried + scores + weights) * slabs <= budget
                is_as_fast = height <= 128 or (columns >= 64 * (5 - groups) and COLUMN not in fixed)
                if (fits and is_as_fast) or is_last_resort:
                    yield _Shape(height, columns, depth, (groups, 1))

    # ---- Loads, stores and stages ----

    def _load(self, operand: Operand, has_tma: bool) -> Load:
        root, (free, summed) = operand.root, operand.sides
        if is_window := isinstance(root._operation, Window) and root.producers[0].is_input:
            root = root.producers[0]
        sources = [root] if root.is_input else [
            use.tensor for tensor in operand.prologue for use in tensor._operation.uses
            if use.tensor.is_input and use.tensor.shape == root.shape
        ]  # fmt: skip
        places = [operand.labels.index(label) for label in (free, summed)]
        is_k_major, instruction = places[1] > places[0], None
        if sources:
            layout = self.call.inputs[self.structure.fusion.inputs.index(sources[0])]
            across, along = (layout.strides[place] or math.inf for place in places)
            is_k_major = along < across or (along == across and is_k_major)
            strides = [s for dim, s in enumerate(layout.strides) if is_real(root, dim) and s]
            is_aligned = layout.alignment == 16 and [s for s in strides if s % 8] == [1]
            is_box = not (
                is_window and layout.strides[operand.root._operation.uses[0].dims.index(None)] == 1
            )
            is_box &= min(across, along) == 1 and max(across, along) < 2**39 and len(strides) <= 5
            if root.is_input and has_tma and is_aligned and is_box:
                instruction = LoadStoreOp.Tma
        if not instruction and not operand.prologue and self.target.has_cp_async:
            instruction = LoadStoreOp.CpAsync
        return Load(instruction, is_k_major, 1)

    def _stores_by_tma(self, tile: dict[str, int], has_tma: bool) -> tuple[bool, ...]:
        structure, across = self.structure, WIDTH if self.structure.streams else COLUMN
        return tuple(
            has_tma
            and output.dtype in HALF_TYPES
            and structure.labels[output][-1:] == (across,)
            and structure.has(output, across)
            and self.sizes[across] % 8 == 0
            and tile[across] % 32 == 0
            and output.ndim <= 5
            and not output.consumers
            for output in structure.fusion.outputs
        )

    def _fitted(self, shape: _Shape, fixed: dict[str, int]) -> Tiled | None:
        """The plan with as many stages as shared memory holds, or None if too few do."""
        structure, streams = self.structure, self.structure.streams
        tile = {ROW: shape.rows, COLUMN: shape.columns, DEPTH: shape.depth, WIDTH: 0} | fixed
        loads = [self._load(operand, self.is_hopper) for operand in structure.operands]
        stores = self._stores_by_tma(tile, self.is_hopper)
        patch = swizzle_for(tile[WIDTH if streams else COLUMN]) * 64 * shape.groups[0] * shape.teams
        patch_stages = 1 if shape.teams > 1 else 2  # a team's epilogue can afford to wait
        room = self.target.shared_bytes - _RESERVED_BYTES - sum(stores) * patch * patch_stages
        if self.family == "Volta":
            room -= 2 * shape.rows * shape.columns * len(structure.seconds)
        sizes = [
            2 * math.prod(tile[side] for side in operand.sides) for operand in structure.operands
        ]
        stays = [streams and DEPTH in fixed and o.sides[0] == ROW for o in structure.operands]
        repeated = self.repeated_factors(fixed)
        sizes = [0 if number in repeated else size for number, size in enumerate(sizes)]
        resident = sum(size for size, stay in zip(sizes, stays, strict=True) if stay)
        all_tma = all(load.instruction is LoadStoreOp.Tma for load in loads)
        all_async = all(load.instruction for load in loads)
        most = 8 if all_tma and not streams else 4 if all_tma or (all_async and not streams) else 2
        is_staged = all_tma and self.recomputes and COLUMN not in fixed
        staged = tiled_recomputing.column_values(structure, self.call) if is_staged else ()
        room -= len(staged) * max(most * 4 * tile[COLUMN], 1024)
        stages = min(most, (room - resident) // (sum(sizes) - resident))
        if stages < (2 if shape.rows > 64 or shape.columns > 32 else 1):
            return None
        has_spare = all_tma and streams and room - 2 * resident >= 2 * (sum(sizes) - resident)
        if has_spare:  # so that the next tile's rows arrive during this one
            stages = min(most, (room - 2 * resident) // (sum(sizes) - resident))
        loads = [
            replace(load, stages=1 + has_spare if stay else stages, same_as=repeated.get(number))
            for number, (load, stay) in enumerate(zip(loads, stays, strict=True))
        ]
        plan = Tiled(
            self.family,
            self.dims,
            rows=tile[ROW],
            columns=tile[COLUMN],
            depth=tile[DEPTH],
            width=tile[WIDTH],
            groups=shape.groups,
            loads=tuple(loads),
            stores_by_tma=stores,
            bounded=tuple(fixed),
            specializes=all_tma,
            overlaps=all_tma
            and COLUMN not in fixed
            and (bool(structure.seconds) or (stages > 3 and not self.has_prologue)),
            takes_turns=all_tma and (shape.teams > 1 or (streams and DEPTH in fixed)),
            teams=shape.teams,
            rows_in_registers=all_tma
            and not self.recomputes
            and shape.groups[0] == 2
            and 0 < tile[WIDTH] <= 64
            and fixed.get(DEPTH, _WIDEST) <= 64,
            prologue_in_registers=_has_fragment_prologues(self.target),
            patch_stages=patch_stages,
            cluster=shape.cluster,
        )
        if repeated:
            plan = replace(plan, overlaps=False, takes_turns=False, rows_in_registers=False)
        return self._ordered(replace(plan, staged_inputs=staged), is_persistent=all_tma)

    def _ordered(self, plan: Tiled, is_persistent: bool) -> Tiled:
        """Blocks that run together should share operands, and long tiles should start first."""
        blocks = ParallelType.Persistent if is_persistent else ParallelType.BIDx
        if not self.structure.streams:
            return replace(
                plan, blocks=blocks, band=2048 // plan.rows // (1 + (plan.cluster == ROW))
            )
        if not self.structure.is_masked:
            return replace(plan, blocks=blocks)
        streamed = self.sizes[COLUMN] * (plan.depth + plan.width) * torch.float16.itemsize
        band = 1 << max(min(_L2_BYTES // streamed, 64), 1).bit_length() - 1
        blocks = ParallelType.Queue if is_persistent else blocks
        is_falling = self.recomputes and tiled_recomputing.first_rows_see_most(self.structure)
        return replace(plan, blocks=blocks, band=band, last_rows_first=not is_falling)
