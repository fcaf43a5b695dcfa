"""Blackwell's tensor memory: 128 lanes by 512 columns of 32 bits for each block.

Its instructions do not follow barriers by themselves, so each warp has a second clock for them.
`fence::after_thread_sync` brings the ordinary clock into it, a tcgen05.wait adds the warp's own
loads or stores, and `fence::before_thread_sync` hands it back for a barrier to pass on.
"""

from dataclasses import dataclass, field

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.emulator.machine import Machine, Unit
from fuser.emulator.ordering import FINISHED, Kind

LANES, COLUMNS = 128, 512
COPYING = -1  # the pipeline of tcgen05.cp, which the same thread's MMAs follow without a wait
_BAND = 16  # no instruction tells apart the lanes of a band, so they share a history

_NAMES = {
    Kind.TCGEN05_MMA: "tcgen05.mma",
    Kind.TCGEN05_LD: "tcgen05.ld",
    Kind.TCGEN05_ST: "tcgen05.st",
}


@dataclass(frozen=True)
class Region:
    """A rectangle of one block's tensor memory. Its lanes are whole bands, in order."""

    block: int
    lanes: Array
    columns: slice

    @property
    def bands(self) -> Array:
        return self.lanes[::_BAND] // _BAND


def _cells() -> Array:
    return np.zeros((LANES // _BAND, COLUMNS), np.int32)


@dataclass
class _BlockState:
    words: Array
    written: Array = field(default_factory=_cells)  # when, or 0 for never
    writer: Array = field(default_factory=_cells)
    pipeline: Array = field(default_factory=_cells)
    read_by: dict[int, Array] = field(default_factory=dict)  # agent -> when
    allocations: dict[int, int] = field(default_factory=dict)  # first column -> count
    allocated: Array = field(default_factory=lambda: np.zeros(COLUMNS, bool))
    largest_request: int = COLUMNS
    relinquished: bool = False


def misuse(rule: str, thread: int | None = None) -> Fault:
    return Fault(f"Tensor-memory misuse: {rule}", thread)


class TensorMemory(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.garbage = machine.memory.garbage.word
        self.blocks = [
            _BlockState(np.full((LANES, COLUMNS), self.garbage, np.uint32))
            for _ in range(machine.block_count)
        ]
        self.clocks = np.zeros_like(machine.ordering.clocks[:, FINISHED])
        self.last_mma = np.zeros(machine.thread_count, np.int32)

    def on_exit(self) -> None:
        for block in np.flatnonzero(self.machine.shared.exited).tolist():
            if self.blocks[block].allocations:
                thread = block * self.machine.block_threads
                raise misuse("the block exits without freeing its columns", thread)

    def allocate(self, block: int, count: int) -> int:
        """The highest free columns, so that a kernel which assumes column 0 fails."""
        state = self.blocks[block]
        if state.relinquished:
            raise misuse("an allocation after relinquish_alloc_permit")
        if count not in (32, 64, 128, 256, 512) or count > state.largest_request:
            raise misuse(
                f"{count} columns asked for; it must be a power of two from 32 to 512, "
                "and no more than the last time"
            )
        for first in range(COLUMNS - count, -1, -count):
            if not state.allocated[first : first + count].any():
                state.allocated[first : first + count] = True
                state.allocations[first] = state.largest_request = count
                return first
        raise misuse(f"no {count} columns are free, so the allocation would block")

    def free(self, group: range, warp: int, first: int, count: int) -> None:
        """A pair frees its columns together, so each block must know that both are done."""
        block = warp // self.machine.launch.block_warps
        state, columns = self.blocks[block], slice(first, first + count)
        if state.allocations.pop(first, None) != count:
            raise misuse(f"{count} columns at {first:#x} are freed, but were not allocated so")
        for other in group:
            self._require_read(Region(other, np.arange(LANES), columns), warp)
        self.write(Region(block, np.arange(LANES), columns), warp, Kind.THREAD, self.garbage)
        state.allocated[columns], state.written[:, columns] = False, 0

    def region(self, thread: int, address: int, lanes: Array, count: int) -> Region:
        """`count` columns at `address`, in `lanes` counted from the address's own."""
        block = thread // self.machine.block_threads
        lane, column = divmod(address, 1 << 16)
        if lane % _BAND or lane + lanes[-1] >= LANES:
            raise misuse(f"this instruction cannot start at lane {lane}", thread)
        columns = slice(column, column + count)
        if columns.stop > COLUMNS or not self.blocks[block].allocated[columns].all():
            raise misuse(f"columns {column} to {columns.stop - 1} are not allocated", thread)
        return Region(block, lane + lanes, columns)

    def peek(self, region: Region) -> Array:
        state = self.blocks[region.block]
        if not state.written[region.bands, region.columns].all():
            self.machine.memory.garbage.was_read = True
        return state.words[region.lanes, region.columns]

    def read(self, region: Region, warp: int, kind: Kind) -> Array:
        state, cells = self.blocks[region.block], (region.bands, region.columns)
        agent, writers = self._agent(kind, warp), state.writer[cells]
        is_queued = (writers == agent) & (state.pipeline[cells] == COPYING)
        self._require_seen(warp, writers, state.written[cells] * ~is_queued)
        if agent not in state.read_by:
            state.read_by[agent] = _cells()
        state.read_by[agent][cells] = self.machine.ordering.now
        return self.peek(region)

    def write(
        self, region: Region, warp: int, kind: Kind, words: Array | int, pipeline: int = 0
    ) -> None:
        """MMAs of one `pipeline`, an accumulator and a shape, follow each other without a wait."""
        state, cells = self.blocks[region.block], (region.bands, region.columns)
        agent, writers, times = self._agent(kind, warp), state.writer[cells], state.written[cells]
        if pipeline > 0:
            times = times * ((writers != agent) | (state.pipeline[cells] != pipeline))
        self._require_seen(warp, writers, times)
        self._require_read(region, warp)
        state.words[region.lanes, region.columns] = words
        state.written[cells], state.writer[cells] = self.machine.ordering.now, agent
        state.pipeline[cells] = pipeline

    def wait(self, kind: Kind, warps: Array) -> None:
        ordering = self.machine.ordering
        self.clocks[warps, ordering.agents(kind, warps)] = ordering.tick()
        if "tcgen05-fence" in self.machine.waived:
            self.fence_before(warps)

    def fence_before(self, warps: Array) -> None:
        finished = self.machine.ordering.clocks[:, FINISHED]
        finished[warps] = np.maximum(finished[warps], self.clocks[warps])

    def fence_after(self, warps: Array) -> None:
        finished = self.machine.ordering.clocks[:, FINISHED]
        self.clocks[warps] = np.maximum(finished[warps], self.clocks[warps])

    def _agent(self, kind: Kind, warp: int) -> int:
        return int(self.machine.ordering.agents(kind, np.array(warp)))

    def _require_read(self, region: Region, warp: int) -> None:
        for reader, read in self.blocks[region.block].read_by.items():
            last = read[region.bands, region.columns].max(keepdims=True)[0]
            self._require_seen(warp, np.array([reader]), last)

    def _require_seen(self, warp: int, agents: Array, times: Array) -> None:
        ordering, waived = self.machine.ordering, self.machine.waived
        if "tcgen05-fence" in waived:
            self.fence_after(np.array([warp]))
        unseen = times > self.clocks[warp].take(agents)
        if not unseen.any():
            return
        agent, time = int(agents[unseen][0]), int(times[unseen][0])
        other = agent % ordering.cluster_warps
        owner = warp - warp % ordering.cluster_warps + other
        if time <= ordering.clocks[warp, FINISHED, agent]:
            check, title, gap = "tcgen05-fence", "Missing tcgen05 fence", "fence::after_thread_sync"
        elif time > self.clocks[owner, agent]:
            check, title, gap = "wait", "Missing wait", "wait for it"
        elif time > ordering.clocks[owner, FINISHED, agent]:
            check, title = "tcgen05-fence", "Missing tcgen05 fence"
            gap = "fence::before_thread_sync and barrier"
        else:
            check, title, gap = "race", "Tensor-memory race", "barrier"
        if check not in waived:
            name = _NAMES[ordering.kind_of(agent)]
            message = f"{title}: a {name} of warp {other} uses these columns, with no {gap} since"
            raise Fault(message, 32 * warp)
