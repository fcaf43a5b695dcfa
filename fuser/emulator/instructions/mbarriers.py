"""mbarriers: a phase completes when its arrivals and its bytes have both run out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes
from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array, join
from fuser.emulator.instructions.conversion import take_space
from fuser.emulator.machine import Machine, Unit
from fuser.emulator.memory import WINDOW_SHIFT, WINDOWS
from fuser.emulator.ordering import FINISHED, Kind

_COUNT_LIMIT = 1 << 20
# A barrier's state is kept apart. This stands in its eight bytes, to show if data lands on them.
_MARK = np.frombuffer(b"mbarrier", np.uint64)


@dataclass
class Mbarrier:
    """`gathering` joins the clocks of all who arrived; `published` is it when a phase ended."""

    expected: int
    pending: int
    maker: int  # the warp that initialised it,
    made_at: int  # and when
    gathering: Array
    published: Array
    pending_bytes: int = 0
    phase: int = 0


class Mbarriers(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.at: dict[int, Mbarrier] = {}

    def on_exit(self) -> None:
        """A block must see what other blocks and bulk loads do to its barriers before it goes."""
        machine, ordering = self.machine, self.machine.ordering
        agents, warps = np.arange(ordering.agent_count), machine.launch.block_warps
        for place in [
            each for each in self.at if machine.shared.exited[each // machine.shared.stride]
        ]:
            barrier, block = self.at.pop(place), place // machine.shared.stride
            seen = ordering.clocks[block * warps : (block + 1) * warps, FINISHED].max(axis=0)
            kinds = agents // ordering.cluster_warps
            remote = (kinds == Kind.THREAD) & (agents // warps != block % machine.cluster_size)
            unseen = (barrier.gathering[FINISHED] > seen) & (remote | (kinds >= Kind.BULK_LOAD))
            if unseen.any() and "wait" not in machine.waived:
                raise Fault(
                    "Missing wait: the block exits while a bulk load or another block may still "
                    "signal one of its mbarriers",
                    block * machine.block_threads,
                )

    def find(self, place: int, warps: Array) -> Mbarrier:
        if place not in self.at:
            raise Fault("Barrier misuse: this mbarrier is not initialized", 32 * int(warps[0]))
        barrier, ordering = self.at[place], self.machine.ordering
        if self.machine.shared.storage.bytes[place : place + 8].tobytes() != _MARK.tobytes():
            raise Fault("Barrier misuse: data has overwritten this mbarrier", 32 * int(warps[0]))
        if not barrier.phase and "race" not in self.machine.waived:
            seen = ordering.clocks[warps, FINISHED, barrier.maker % ordering.cluster_warps]
            if (early := (seen < barrier.made_at) & (warps != barrier.maker)).any():
                message = "Shared-memory race: no barrier separates this from mbarrier.init"
                raise Fault(message, 32 * int(warps[early][0]))
        return barrier

    def signal(self, barrier: Mbarrier, clock: Array, arrivals: int = 0, bytes_: int = 0) -> None:
        barrier.gathering = np.maximum(barrier.gathering, clock)
        barrier.pending -= arrivals
        barrier.pending_bytes += bytes_
        if barrier.pending < 0:
            raise Fault("Barrier misuse: more arrivals in one phase than the mbarrier expects")
        if abs(barrier.pending_bytes) >= _COUNT_LIMIT:
            raise Fault("Barrier misuse: an mbarrier counts fewer than 2^20 bytes")
        if not barrier.pending and not barrier.pending_bytes:
            barrier.phase += 1
            barrier.pending, barrier.published = barrier.expected, barrier.gathering
            self.machine.events += 1


def barrier_places(op: Operation, operand: str) -> Callable[[Machine], Array]:
    op.ignore_ordering()
    op.need("b64")
    take_space(op)
    address, window = op.address(operand), WINDOWS["shared"] << WINDOW_SHIFT
    return lambda machine: machine.shared_places(
        machine.active.threads, address(machine) & ~window, 8
    )


def _by_barrier(machine: Machine, places: Array) -> Iterator[tuple[Mbarrier, Array, Array]]:
    """Each barrier named, which of the active threads name it, and their warps."""
    unit, warps = machine.unit(Mbarriers), machine.active.threads >> 5
    order = np.argsort(places, kind="stable")
    ordered, warps = places[order], warps[order]
    new_barrier = np.append(True, ordered[1:] != ordered[:-1])
    new_warp = new_barrier | np.append(True, warps[1:] != warps[:-1])
    starts = np.flatnonzero(new_barrier).tolist()
    for start, end in zip(starts, [*starts[1:], len(order)], strict=True):
        users = warps[start:end][new_warp[start:end]]
        yield unit.find(int(ordered[start]), users), order[start:end], users


@decodes("mbarrier.init")
def _initialize(op: Operation) -> Run:
    places, counts = barrier_places(op, op.operands[0]), op.picked(op.operands[1], "u32")

    def run(machine: Machine) -> None:
        ordering, threads = machine.ordering, machine.active.threads
        nothing = np.zeros_like(ordering.clocks[0])
        for place, count, thread in zip(
            places(machine).tolist(), counts(machine).tolist(), threads.tolist(), strict=True
        ):
            if not 0 < count < _COUNT_LIMIT:
                raise Fault(f"Barrier misuse: an mbarrier cannot await {count} arrivals", thread)
            barrier = Mbarrier(count, count, thread >> 5, ordering.now, nothing, nothing)
            machine.unit(Mbarriers).at[place] = barrier
            machine.shared.storage.store(np.array([place // 8]), _MARK)

    return run


@decodes("mbarrier.inval")
def _invalidate(op: Operation) -> Run:
    places = barrier_places(op, op.operands[0])

    def run(machine: Machine) -> None:
        for place in places(machine).tolist():
            machine.unit(Mbarriers).at.pop(place, None)

    return run


@decodes("mbarrier.arrive", "mbarrier.expect_tx")
def _arrive(op: Operation) -> Run:
    arrives = op.name == "mbarrier.arrive"
    expects = not arrives or op.take("expect_tx")
    state, address, *rest = op.operands if arrives else ["_", *op.operands]
    places, amounts = barrier_places(op, address), op.picked(rest[0] if rest else "1", "u32")
    write = op.target(state, "b64") if state != "_" else None

    def run(machine: Machine) -> None:
        unit, amount = machine.unit(Mbarriers), amounts(machine)
        phases = np.zeros(machine.active.count, np.uint64)
        for barrier, chosen, warps in _by_barrier(machine, places(machine)):
            phases[chosen], total = barrier.phase, int(amount[chosen].sum())
            clock = machine.ordering.release(warps).max(axis=0) if arrives else barrier.gathering
            if expects:
                unit.signal(barrier, clock, arrives * len(chosen), total)
            else:
                unit.signal(barrier, clock, total)
        if write:
            write(machine.registers, machine.active.spread(phases))

    return run


@decodes("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Operation) -> Run:
    counted, places = bool(op.take("noinc")), barrier_places(op, op.operands[0])

    def run(machine: Machine) -> None:
        ordering = machine.ordering
        for barrier, chosen, warps in _by_barrier(machine, places(machine)):
            clock = np.zeros_like(barrier.gathering)
            clock[FINISHED, ordering.agents(Kind.CP_ASYNC, warps)] = ordering.tick()
            machine.unit(Mbarriers).signal(barrier, clock, counted * len(chosen))

    return run


@decodes("st.async")
def _store_and_signal(op: Operation) -> Run:
    """Only a wait for the barrier shows the store, which follows all that its warp has done."""
    op.take("weak"), op.need("shared::cluster"), op.need("mbarrier::complete_tx::bytes")
    target, signal = op.address(op.operands[0]), op.address(op.operands[2])
    readers = op.each_picked(op.operands[1], op.need_type())

    def run(machine: Machine) -> None:
        threads, ordering, shared = machine.active.threads, machine.ordering, machine.shared
        values = join([read(machine) for read in readers])
        places = machine.shared_places(threads, target(machine), values.itemsize)
        signals = machine.shared_places(threads, signal(machine), 8)
        if (apart := places // shared.stride != signals // shared.stride).any():
            message = "Barrier misuse: st.async and its mbarrier lie in different blocks"
            raise Fault(message, int(threads[apart][0]))
        shared.store(places, values, machine.accessor(Kind.THREAD, threads))
        for barrier, chosen, warps in _by_barrier(machine, signals):
            clock = ordering.release(warps).max(axis=0)
            machine.unit(Mbarriers).signal(barrier, clock, bytes_=-values.itemsize * len(chosen))

    return run


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(op: Operation) -> Run:
    """try_wait may suspend a thread until the phase completes, and here always does."""
    awaited = op.picked(op.operands[2], "u32" if op.take("parity") else "b64")
    write, places = op.target(op.operands[0], "pred"), barrier_places(op, op.operands[1])

    def poll(machine: Machine, acquires: bool) -> Array:
        parities = awaited(machine) & 1
        passed = np.zeros(machine.active.count, bool)
        for barrier, chosen, warps in _by_barrier(machine, places(machine)):
            passed[chosen] = outcome = parities[chosen] != barrier.phase & 1
            if acquires and outcome.any():
                machine.ordering.acquire(warps, barrier.published)
        return passed

    if op.name == "mbarrier.try_wait":
        op.step.ready = lambda machine: poll(machine, acquires=False)
    return lambda machine: write(machine.registers, machine.active.spread(poll(machine, True)))
