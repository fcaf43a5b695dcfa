"""Barriers of a block and of a cluster, which count warps, and fences."""

from dataclasses import dataclass

import numpy as np

from fuser.emulator.decoding import Operation, Run, Together, decodes
from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.emulator.machine import Machine, Unit

_OF_CLUSTER = -1  # in place of a barrier's number


@dataclass
class _Meeting:
    """One use of a barrier. Without `expected`, it awaits every living warp of `scope`."""

    scope: slice
    expected: int | None
    clock: Array
    arrived: int = 0
    ayes: int = 0
    noes: int = 0
    complete: bool = False


class _Barriers(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.open: dict[tuple[int, int], _Meeting] = {}  # by first warp of the scope, and number
        self.joined: dict[tuple[int, bool], _Meeting] = {}  # by warp, and whether of the cluster
        self.on_exit()

    def on_exit(self) -> None:
        self.living = (self.machine.alive.reshape(-1, 32).sum(axis=1) > 0).tolist()
        for key in list(self.open):
            self._close_if_complete(key)

    def arrive(self, numbers: list[int], counts: list[int | None]) -> list[_Meeting]:
        """Each active warp arrives at a barrier that awaits so many threads."""
        machine, meetings = self.machine, []
        warps = machine.active.warps
        clocks = machine.ordering.release(warps)
        for warp, number, count, clock in zip(warps.tolist(), numbers, counts, clocks, strict=True):
            of_cluster = number == _OF_CLUSTER
            size = machine.launch.block_warps * (machine.cluster_size if of_cluster else 1)
            if number > 15 or (count is not None and (count % 32 or not count)):
                raise Fault(f"Barrier misuse: barrier {number} for {count} threads", 32 * warp)
            key, expected = (warp - warp % size, number), count and count // 32
            if key not in self.open:
                self.open[key] = _Meeting(slice(key[0], key[0] + size), expected, clock)
            meeting = self.joined[warp, of_cluster] = self.open[key]
            if (meeting.expected or size) != (expected or size):
                raise Fault(f"Barrier misuse: warps disagree on barrier {number}'s size", 32 * warp)
            np.maximum(meeting.clock, clock, out=meeting.clock)
            meeting.arrived += 1
            meetings.append(meeting)
            self._close_if_complete(key)
        return meetings

    def awaited(self, of_cluster: bool) -> list[_Meeting | None]:
        return [self.joined.get((warp, of_cluster)) for warp in self.machine.active.warps.tolist()]

    def ready(self, of_cluster: bool) -> Array:
        active = self.machine.active
        passing = np.zeros(len(self.living), bool)
        passing[active.warps] = [bool(each and each.complete) for each in self.awaited(of_cluster)]
        return passing[active.threads >> 5]

    def leave(self, of_cluster: bool) -> list[_Meeting]:
        meetings = [meeting for meeting in self.awaited(of_cluster) if meeting]
        clocks = np.array([meeting.clock for meeting in meetings])
        self.machine.ordering.acquire(self.machine.active.warps, clocks)
        return meetings

    def _close_if_complete(self, key: tuple[int, int]) -> None:
        meeting = self.open[key]
        if meeting.arrived >= (meeting.expected or sum(self.living[meeting.scope])):
            meeting.complete = True
            del self.open[key]
            self.machine.events += 1


def _per_warp(machine: Machine, values: Array) -> list:
    threads = machine.active.threads
    return values[np.searchsorted(threads, 32 * machine.active.warps)].tolist()


@decodes("bar", "barrier")
def _block_barrier(op: Operation) -> Run:
    op.ignore("cta", "aligned")
    mode, op.step.together = op.need("sync", "arrive", "red"), Together.WARP
    number, *sizes = [
        op.picked(each, "u32") for each in (op.operands[1:-1] if mode == "red" else op.operands)
    ]
    vote = op.source(op.operands[-1], "pred") if mode == "red" else None

    def arrive(machine: Machine) -> None:
        numbers = _per_warp(machine, number(machine))
        counts = _per_warp(machine, sizes[0](machine)) if sizes else [None] * len(numbers)
        meetings = machine.unit(_Barriers).arrive(numbers, counts)
        if vote:
            present = machine.active.mask.reshape(-1, 32)
            ayes = (machine.active.mask & vote(machine.registers)).reshape(-1, 32)
            for meeting, warp in zip(meetings, machine.active.warps, strict=True):
                meeting.ayes += int(ayes[warp].sum())
                meeting.noes += int((present[warp] & ~ayes[warp]).sum())

    if mode == "arrive":
        return arrive
    op.step.arrive = arrive
    op.step.ready = lambda machine: machine.unit(_Barriers).ready(of_cluster=False)
    tally = op.need("popc", "and", "or") if vote else None
    write = op.target(op.operands[0], op.need("u32", "pred")) if vote else None

    def leave(machine: Machine) -> None:
        meetings = machine.unit(_Barriers).leave(of_cluster=False)
        if write:
            results = np.zeros(machine.thread_count // 32, np.uint32 if tally == "popc" else bool)
            results[machine.active.warps] = [
                not meeting.noes if tally == "and" else meeting.ayes for meeting in meetings
            ]
            write(machine.registers, results.repeat(32))

    return leave


@decodes("barrier.cluster.arrive", "barrier.cluster.wait")
def _cluster_barrier(op: Operation) -> Run:
    op.ignore("aligned", "release", "relaxed", "acquire")

    def arrive(machine: Machine) -> None:
        warps = len(machine.active.warps)
        machine.unit(_Barriers).arrive([_OF_CLUSTER] * warps, [None] * warps)

    def leave(machine: Machine) -> None:
        machine.unit(_Barriers).leave(of_cluster=True)

    if op.name.endswith("arrive"):
        op.step.together = Together.WARP
        return arrive
    op.step.ready = lambda machine: machine.unit(_Barriers).ready(of_cluster=True)
    return leave


@decodes("fence", "membar")
def _memory_fence(op: Operation) -> Run:
    op.ignore_ordering()
    op.ignore("sc", "gl", "mbarrier_init", "sync_restrict", "proxy", "tensormap::generic")
    return lambda machine: None


@decodes("fence.proxy.async")
def _proxy_fence(op: Operation) -> Run:
    if op.take("global"):
        return lambda machine: None
    op.take("shared::cta", "shared::cluster")
    return lambda machine: machine.ordering.fence_proxy(machine.active.warps)
