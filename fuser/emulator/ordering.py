"""Who knows that what has happened: vector clocks, kept for each warp.

An agent is something that accesses memory in order: a warp's threads, one of its queues of
asynchronous work, or the bulk copies that complete on one mbarrier. Each access is stamped with
the time, and a warp's clock says up to which time it has seen each agent's accesses finish.

    time 5   warp 0 issues a cp.async          stamped (copies of warp 0, 5)
    time 6   warp 0 commits and waits          its clock: copies of warp 0 -> 6
    time 7   both warps pass a barrier         each clock becomes the maximum of the two
    time 8   warp 1 reads the copy             5 <= 6, so this is no race

Asynchronous operations therefore move their data when issued: nobody may look until the wait.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from fuser.emulator.formats import Array


class Kind(IntEnum):
    """Kinds of agent. Those up to CP_ASYNC write through the generic proxy."""

    THREAD = 0
    CP_ASYNC = 1
    BULK_STORE = 2
    WGMMA = 3
    TCGEN05_MMA = 4
    TCGEN05_LD = 5
    TCGEN05_ST = 6
    BULK_LOAD = 7


# The rows of a clock: what has finished, and what has also passed a proxy fence since.
FINISHED, FENCED = 0, 1
_BARRIERS_PER_WARP = 8
_GROUPS_REMEMBERED = 64


@dataclass(frozen=True)
class Accessor:
    """Who makes each of a list of accesses; arrays of length 1 stand for all of them.

    `threads` counts within the batch, and `clocks[rows]` is what each one knows.
    """

    kind: Kind
    threads: Array
    agents: Array
    clocks: Array
    rows: Array
    line: int

    def repeated(self, count: int) -> "Accessor":
        """The same, when each makes `count` accesses in a row."""
        if len(self.threads) == 1:
            return self
        threads, agents = self.threads.repeat(count), self.agents.repeat(count)
        return replace(self, threads=threads, agents=agents, rows=self.rows.repeat(count))


class Ordering:
    def __init__(self, warps: int, cluster_warps: int) -> None:
        self.cluster_warps = cluster_warps
        self.agent_count = (Kind.BULK_LOAD + _BARRIERS_PER_WARP) * cluster_warps
        self.clocks = np.zeros((warps, 2, self.agent_count), np.int32)
        self.now = 1
        self._agents = np.add.outer(
            np.arange(len(Kind)) * cluster_warps, np.arange(warps) % cluster_warps
        )
        self._barrier_agents: dict[int, int] = {}
        self._commit_times: dict[Kind, Array] = {}
        self._commit_counts = np.zeros((len(Kind), 32 * warps), np.int64)

    def agents(self, kind: Kind, warps: Array) -> Array:
        return np.asarray(self._agents[kind].take(warps))

    def barrier_agent(self, address: int) -> int:
        """Past the room for barriers, they share agents, which can only hide a fault."""
        number = self._barrier_agents.setdefault(address, len(self._barrier_agents))
        room = _BARRIERS_PER_WARP * self.cluster_warps
        return Kind.BULK_LOAD * self.cluster_warps + number % room

    def kind_of(self, agent: int) -> Kind:
        return Kind(min(agent // self.cluster_warps, Kind.BULK_LOAD))

    def accessor(self, kind: Kind, threads: Array, line: int) -> Accessor:
        warps = threads >> 5
        return Accessor(kind, threads, self.agents(kind, warps), self.clocks, warps, line)

    def tick(self) -> int:
        """A time that covers every access so far, and no later one."""
        self.now += 1
        return self.now - 1

    def release(self, warps: Array) -> Array:
        """The clocks of `warps`, with their own accesses included."""
        clocks = self.clocks[warps]
        clocks[np.arange(len(warps)), FINISHED, warps % self.cluster_warps] = self.tick()
        return clocks

    def acquire(self, warps: Array, clock: Array) -> None:
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)

    def finish(self, kind: Kind, warps: Array) -> None:
        """Each warp sees all that its own agent of this kind has done."""
        self.clocks[warps, FINISHED, self.agents(kind, warps)] = self.tick()

    def fence_proxy(self, warps: Array) -> None:
        self.clocks[warps, FENCED] = self.release(warps)[:, FINISHED]

    def commit_group(self, kind: Kind, threads: Array) -> None:
        counts = self._commit_counts[kind]
        self._times(kind)[counts[threads] % _GROUPS_REMEMBERED, threads] = self.tick()
        counts[threads] += 1

    def wait_group(self, kind: Kind, threads: Array, pending: int, owners: Array) -> None:
        """See all but the last `pending` groups of the queues of the warps `owners`."""
        newest = self._commit_counts[kind][threads] - 1 - pending
        times = self._times(kind)[newest % _GROUPS_REMEMBERED, threads]
        places = (threads >> 5) * (2 * self.agent_count) + self.agents(kind, owners)
        np.maximum.at(self.clocks.reshape(-1), places, times)

    def _times(self, kind: Kind) -> Array:
        if kind not in self._commit_times:
            shape = _GROUPS_REMEMBERED, 32 * len(self.clocks)
            self._commit_times[kind] = np.zeros(shape, np.int32)
        return self._commit_times[kind]
