"""The registers that a wgmma owns until its wait."""

from collections import defaultdict
from collections.abc import Iterable

from fuser.emulator.decoding import Step
from fuser.emulator.faults import Fault
from fuser.emulator.machine import Machine, Unit


class Group:
    """The registers of the operations that one wait completes."""

    def __init__(self) -> None:
        self.results: set[int] = set()
        self.inputs: set[int] = set()


class RegistersInFlight(Unit):
    """Each warp's groups, oldest first; the last is still open.

    Warps in step share their groups, so that the work here does not grow with the batch.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.groups: list[tuple[Group, ...]] = [(Group(),)] * (machine.thread_count // 32)
        self.watched: set[int] = set()  # what the active threads have in flight

    def issue(self, results: Iterable[int], inputs: Iterable[int] = ()) -> None:
        for groups, warps in self._active_groups().items():
            newest = Group()
            newest.results = groups[-1].results.union(results)
            newest.inputs = groups[-1].inputs.union(inputs)
            self._assign(warps, (*groups[:-1], newest))
        self.watched.update(results, inputs)

    def commit(self) -> None:
        for groups, warps in self._active_groups().items():
            self._assign(warps, (*groups, Group()))

    def wait(self, pending: int) -> None:
        for groups, warps in self._active_groups().items():
            self._assign(warps, groups[-pending - 1 :])
        self.watch()

    def watch(self) -> None:
        self.watched.clear()
        if "wait" not in self.machine.waived:
            for group in {group for groups in self._active_groups() for group in groups}:
                self.watched.update(group.results, group.inputs)

    def check(self, step: Step) -> None:
        """Called for a step that names a watched register.

        A move is no use of it: the assembler gives both registers one home.
        """
        if step.carries and not step.instruction.opcode.startswith("mov"):
            return
        for group in {group for groups in self._active_groups() for group in groups}:
            if step.carries:
                if not group.results.isdisjoint(step.reads):
                    group.results.update(step.writes)
                    self.watched.update(step.writes)
                    continue
                if step.reads:
                    continue
            if group.results.intersection(step.reads + step.writes):
                raise Fault("Missing wait: this uses the result of a wgmma before its wait_group")
            if group.inputs.intersection(step.writes):
                raise Fault("Missing wait: this overwrites a register that a wgmma still reads")

    def _active_groups(self) -> dict[tuple[Group, ...], list[int]]:
        warps_with = defaultdict(list)
        for warp in self.machine.active.warps.tolist():
            warps_with[self.groups[warp]].append(warp)
        return warps_with

    def _assign(self, warps: list[int], groups: tuple[Group, ...]) -> None:
        for warp in warps:
            self.groups[warp] = groups
