"""wgmma: four warps multiply 64 x K by K x N, where K is 32 bytes.

Accumulators stay matrices from one wgmma to the next, and are dealt out to registers only when
something else reads them. Register i of lane l of warp w holds row 16 w + l / 4 + 8 (i / 2 % 2),
column 8 (i / 4) + 2 (l % 4) + i % 2.
"""

import functools
from typing import Any

import numpy as np

from fuser.emulator.decoding import Operation, Run, Together, decodes, elements
from fuser.emulator.faults import Fault, Unknown
from fuser.emulator.formats import DTYPES, Array
from fuser.emulator.inflight import RegistersInFlight
from fuser.emulator.instructions.descriptors import read_operands
from fuser.emulator.instructions.mma import a_fragments, kept_bits, need_factors
from fuser.emulator.machine import Active, Machine, Unit
from fuser.emulator.ordering import Accessor, Kind
from fuser.emulator.products import multiply_add


class _Accumulator:
    """[warpgroup, 64, N] for the warpgroups of `holders`."""

    def __init__(self, matrices: Array, holders: Active) -> None:
        self.matrices, self.holders = matrices, holders
        self.dealt: Array | None = None

    def register(self, index: int) -> Array:
        if self.dealt is None:
            columns = self.matrices.shape[2]
            tiles = self.matrices.reshape(-1, 2, 8, columns // 8, 4, 2)
            rows = tiles.transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, -1)
            self.dealt = self.holders.spread(rows)
        return self.dealt[index]


class _Fragment:
    """One register of an accumulator. It passes for an array until it is read."""

    __slots__ = "accumulator", "index"
    dtype = None

    def __init__(self, accumulator: _Accumulator, index: int) -> None:
        self.accumulator, self.index = accumulator, index

    def view(self, dtype: np.dtype[Any]) -> Array:
        return self.accumulator.register(self.index).view(dtype)


def _gather(values: list[Any], active: Active) -> Array:
    """The matrices that registers hold."""
    first = getattr(values[0], "accumulator", None)
    if first and np.array_equal(first.holders.warps, active.warps):
        places = [(each.accumulator, each.index) for each in values if type(each) is _Fragment]
        if places == [(first, index) for index in range(first.matrices.shape[2] // 2)]:
            return np.asarray(first.matrices)
    rows = np.array([active.pick(value.view(DTYPES["f32"])) for value in values])
    tiles = rows.reshape(len(values) // 4, 2, 2, -1, 8, 4)
    return tiles.transpose(3, 1, 4, 0, 5, 2).reshape(-1, 64, 2 * len(values))


class _Fences(Unit):
    """A batch of wgmmas needs a fence, unless it only adds to what the last one left."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.fenced = np.zeros(machine.thread_count // 32, bool)
        self.last_result: dict[int, Array] = {}  # by first warp

    def check(self, leaders: Array, before: Array | None) -> None:
        for index in np.flatnonzero(~self.fenced[leaders]):
            last = self.last_result.get(int(leaders[index]))
            if before is None or last is None or last.tobytes() != before[index].tobytes():
                message = "Missing wgmma fence: no wgmma.fence orders this after its registers' use"
                raise Fault(message, 32 * int(leaders[index]))


def _leaders(machine: Machine) -> Array:
    """The first warp of each active warpgroup."""
    active = machine.active
    warps, leaders = active.warps, active.warps[::4]
    if active.count != 128 * len(leaders) or (
        (leaders % machine.launch.block_warps % 4).any() or (warps[3::4] != leaders + 3).any()
    ):
        raise Fault("Divergence: all 128 threads of a warpgroup must run this instruction together")
    return leaders


def _uniform(values: Array, what: str) -> Array:
    by_group = values.reshape(-1, 128)
    if (by_group != by_group[:, :1]).any():
        raise Fault(f"Divergence: the threads of a warpgroup disagree on {what}")
    return by_group[:, 0]


@decodes("wgmma.mma_async.sync.aligned")
def _multiply(op: Operation) -> Run:
    columns, depth = op.need_numbers(r"m64n(\d+)k(\d+)")
    op.need("f32", "s32")
    types = need_factors(op)
    d, a, b, keep, *options = op.operands
    signs, transposes = options[:2] or ["1", "1"], options[2:] or ["0"]
    if len(elements(d)) != columns // 2 or depth * DTYPES[types[0]].itemsize != 32:
        raise Unknown
    op.step.together, op.step.carries = Together.WARPGROUP, True
    a_registers = a_fragments(op, a, types[0]) if a[0] == "{" else None
    inputs = list(op.step.reads)
    a_descriptor = None if a_registers else op.picked(a, "b64")
    b_descriptor, keeps = op.picked(b, "b64"), op.picked(keep, "pred")
    results = [op.target_slot(element) for element in elements(d)]
    if keep != "0":
        op.step.reads += results
    negates = int(signs[0], 0) * int(signs[1], 0) < 0
    a_k_major, b_k_major = int(transposes[0], 0) == 0, int(transposes[-1], 0) == 0

    def run(machine: Machine) -> None:
        active, ordering, registers = machine.active, machine.ordering, machine.registers
        leaders, fences = _leaders(machine), machine.unit(_Fences)
        known_to_all = ordering.clocks[active.warps].reshape(len(leaders), 4, 2, -1).min(axis=1)
        agents, rows = ordering.agents(Kind.WGMMA, leaders), np.arange(len(leaders))
        who = Accessor(Kind.WGMMA, 32 * leaders, agents, known_to_all, rows, machine.line)
        operand = functools.partial(read_operands, machine, who=who)
        if a_descriptor:
            descriptors = _uniform(a_descriptor(machine), "A's descriptor").tolist()
            left = operand(descriptors, rows=64, type_=types[0], k_major=a_k_major)
        elif a_registers:
            left = a_registers(machine).reshape(-1, 64, depth)
        descriptors = _uniform(b_descriptor(machine), "B's descriptor").tolist()
        right = operand(descriptors, rows=columns, type_=types[1], k_major=b_k_major)
        start = np.zeros((len(leaders), 64, columns), np.float32)
        keeping, before = _uniform(keeps(machine), "scale-d"), None
        if keeping.any():
            before = _gather([registers[slot] for slot in results], active)
            start = before if keeping.all() else np.where(keeping[:, None, None], before, 0)
        left, right = -left if negates else left, right.transpose(0, 2, 1)
        matrices = multiply_add(left, right, start, types, kept_bits(types)).view(np.float32)
        if "wgmma-fence" not in machine.waived:
            fences.check(leaders, None if a_registers else before)
            fences.last_result.update(zip(leaders.tolist(), matrices, strict=True))
        accumulator = _Accumulator(matrices, active)
        for index, slot in enumerate(results):
            registers[slot] = _Fragment(accumulator, index)
        machine.unit(RegistersInFlight).issue(results, inputs)

    return run


@decodes("wgmma.fence.sync.aligned")
def _fence(op: Operation) -> Run:
    op.step.together = Together.WARPGROUP

    def run(machine: Machine) -> None:
        machine.unit(_Fences).fenced[machine.active.warps] = True

    return run


@decodes("wgmma.commit_group.sync.aligned")
def _commit(op: Operation) -> Run:
    op.step.together = Together.WARP

    def run(machine: Machine) -> None:
        machine.ordering.commit_group(Kind.WGMMA, 32 * machine.active.warps)
        machine.unit(RegistersInFlight).commit()

    return run


@decodes("wgmma.wait_group.sync.aligned")
def _wait(op: Operation) -> Run:
    op.step.together, pending = Together.WARP, int(op.operands[0], 0)

    def run(machine: Machine) -> None:
        warps = machine.active.warps
        leaders = warps - warps % machine.launch.block_warps % 4
        machine.ordering.wait_group(Kind.WGMMA, 32 * warps, pending, leaders)
        machine.unit(RegistersInFlight).wait(pending)
        machine.unit(_Fences).fenced[warps] = False

    return run
