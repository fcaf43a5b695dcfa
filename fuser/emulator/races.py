"""The last write and the last reads of each piece of shared memory, held against the clocks.

Each access size has its own history, with cells of that size. An access is recorded in one and
checked against all that have touched the same 16 bytes, so wide accesses stay cheap and narrow
ones exact. A write erases the narrower writes that it covers.
"""

from collections.abc import Collection, Iterator

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.emulator.ordering import FENCED, Accessor, Kind, Ordering

# A write is remembered as time | line | agent | lane, and a read as time | lane.
_TIME_SHIFT, _LINE_SHIFT = 36, 20
_AGENT_AND_LANE = (1 << _LINE_SHIFT) - 1

_NAMES = {
    Kind.CP_ASYNC: "cp.async",
    Kind.BULK_STORE: "bulk store",
    Kind.BULK_LOAD: "bulk load",
    Kind.WGMMA: "wgmma",
    Kind.TCGEN05_MMA: "tcgen05.mma",
}


class _History:
    def __init__(self, size: int, cell_bytes: int) -> None:
        self.cell_bytes = cell_bytes
        self.writes = np.zeros(size // cell_bytes, np.int64)
        self.reads: dict[Kind, Array] = {}  # [cell, warp of the cluster]
        # (cell, thread) of stores whose value another thread stored too.
        self.repeated: list[Array] = []


class RaceDetector:
    def __init__(self, size: int, ordering: Ordering, waived: Collection[str]) -> None:
        self.size, self.ordering, self.waived = size, ordering, waived
        self.histories: dict[int, _History] = {}
        self.sizes_seen = np.zeros(size // 16, np.uint8)

    def read(self, addresses: Array, size: int, who: Accessor) -> None:
        for history, cells in self._overlapping(addresses, size):
            self._check_writes(history, cells, who, "reads", None)
        history, ordering = self._history(addresses, size), self.ordering
        if who.kind not in history.reads:
            shape = len(history.writes), ordering.cluster_warps
            history.reads[who.kind] = np.zeros(shape, np.int32)
        places = (addresses // size - who.kind.value) * ordering.cluster_warps + who.agents
        history.reads[who.kind].reshape(-1)[places] = ordering.now << 5 | who.threads & 31

    def write(self, addresses: Array, size: int, who: Accessor, unchanged: Array | None) -> None:
        """`unchanged` marks stores of the value already there, which race with nothing."""
        for history, cells in self._overlapping(addresses, size):
            self._check_writes(history, cells, who, "overwrites", unchanged)
            self._check_reads(history, cells, who, unchanged)
            if history.cell_bytes < size:
                history.writes[cells] = 0
        if size == 16:
            self.sizes_seen[addresses >> 4] = 0
        history, cells = self._history(addresses, size), addresses // size
        stamps = self.ordering.now << _TIME_SHIFT | (who.line & 0xFFFF) << _LINE_SHIFT
        stamped = stamps | who.agents << 5 | who.threads & 31
        history.writes[cells] = stamped
        if who.kind is Kind.THREAD and (displaced := history.writes.take(cells) != stamped).any():
            history.repeated.append((cells << _LINE_SHIFT | stamped & _AGENT_AND_LANE)[displaced])

    def update(self, addresses: Array, size: int, who: Accessor) -> None:
        """An atomic must follow plain accesses. It leaves no trace, so atomics never clash."""
        for history, cells in self._overlapping(addresses, size):
            self._check_writes(history, cells, who, "updates", None)
            self._check_reads(history, cells, who, None)

    def _history(self, addresses: Array, size: int) -> _History:
        self.sizes_seen[addresses >> 4] |= size
        if size not in self.histories:
            self.histories[size] = _History(self.size, size)
        return self.histories[size]

    def _overlapping(self, addresses: Array, size: int) -> Iterator[tuple[_History, Array]]:
        """Each history in use here, and its cells as [cell of the access, access]."""
        seen = int(np.bitwise_or.reduce(self.sizes_seen.take(addresses >> 4)))
        for cell_bytes, history in self.histories.items():
            if seen & cell_bytes:
                cells = (addresses // cell_bytes)[None]
                if cell_bytes < size:
                    cells = cells + np.arange(size // cell_bytes)[:, None]
                yield history, cells

    def _check_writes(
        self, history: _History, cells: Array, who: Accessor, verb: str, unchanged: Array | None
    ) -> None:
        ordering = self.ordering
        stamps = history.writes.take(cells)
        times, writers = stamps >> _TIME_SHIFT, stamps & _AGENT_AND_LANE
        places = who.rows * (2 * ordering.agent_count) + (writers >> 5)
        unseen = times > who.clocks.take(places)
        if unseen.any():
            own = who.threads % (32 * ordering.cluster_warps)
            unseen &= writers != own
            if unchanged is not None and (repeats := unseen & unchanged).any():
                history.repeated.append((cells << _LINE_SHIFT | writers)[repeats])
                unseen &= ~unchanged
            if verb == "reads" and history.repeated and unseen.any():
                history.repeated = [np.unique(np.concatenate(history.repeated))]
                unseen &= ~np.isin(cells << _LINE_SHIFT | own, history.repeated[0])
            if unseen.any():
                cell, access = np.argwhere(unseen)[0].tolist()
                stamp = int(stamps[cell, access])
                agent, line = (stamp & _AGENT_AND_LANE) >> 5, stamp >> _LINE_SHIFT & 0xFFFF
                self._report(who, access, verb, agent, f"wrote at line {line}")
        if verb == "reads" and who.kind > Kind.CP_ASYNC and "proxy-fence" not in self.waived:
            generic = writers < 32 * (Kind.CP_ASYNC + 1) * ordering.cluster_warps
            unfenced = generic & (times > who.clocks.take(places + FENCED * ordering.agent_count))
            if unfenced.any():
                line = int(stamps[unfenced][0]) >> _LINE_SHIFT & 0xFFFF
                raise Fault(
                    f"Missing proxy fence: a {_NAMES[who.kind]} reads shared memory written at "
                    f"line {line}, with no fence.proxy.async between them"
                )

    def _check_reads(
        self, history: _History, cells: Array, who: Accessor, unchanged: Array | None
    ) -> None:
        warps = self.ordering.cluster_warps
        for kind, reads in history.reads.items():
            stamps = reads.take(cells, axis=0)
            unseen = stamps >> 5 > who.clocks[who.rows, 0, kind * warps : (kind + 1) * warps]
            if (kind, who.kind) == (Kind.THREAD, Kind.BULK_LOAD) and not unseen.any():
                self._check_fenced(stamps >> 5 > who.clocks[who.rows, FENCED, :warps])
            if not unseen.any():
                continue
            if kind is Kind.THREAD:
                readers = np.arange(warps) << 5 | stamps & 31
                unseen &= readers != (who.threads % (32 * warps))[:, None]
                if unchanged is not None:
                    unseen &= ~unchanged[:, None]
            if unseen.any():
                _, access, warp = np.argwhere(unseen)[0].tolist()
                self._report(who, access, "overwrites", kind * warps + warp, "reads")

    def _check_fenced(self, unfenced: Array) -> None:
        if unfenced.any() and "proxy-fence" not in self.waived:
            raise Fault(
                "Missing proxy fence: a bulk load overwrites shared memory that threads have read, "
                "with no fence.proxy.async between them"
            )

    def _report(self, who: Accessor, access: int, verb: str, agent: int, deed: str) -> None:
        ordering = self.ordering
        kind, warp = ordering.kind_of(agent), agent % ordering.cluster_warps
        thread = int(who.threads[access % len(who.threads)])
        if kind is Kind.THREAD and "race" not in self.waived:
            raise Fault(
                f"Shared-memory race: this {verb} what warp {warp} {deed}, "
                "with no barrier between them",
                thread,
            )
        if kind is not Kind.THREAD and "wait" not in self.waived:
            raise Fault(
                f"Missing wait: this {verb} shared memory that a {_NAMES[kind]} {deed}, and races "
                "with it; no wait, or no barrier after the wait, tells this warp that it finished",
                thread,
            )
