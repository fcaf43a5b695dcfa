"""Runs a batch of blocks, one basic block at a time, for all threads that stand before it.

The lowest rank goes first, so threads that a branch parted meet again at its join. A basic block
overwrites whole registers; afterwards, those that other threads still need get these threads'
values back.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fuser.emulator.decoding import Step, Together
from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.emulator.inflight import RegistersInFlight
from fuser.emulator.machine import Active, Machine
from fuser.emulator.parser import Instruction
from fuser.emulator.program import Block, Program
from fuser.emulator.shared import RANK_SHIFT
from fuser.emulator.undefined import Undefined, blend
from fuser.errors import EmulationError

# A step is an instruction issued to any number of a batch's threads at once. Entering a basic
# block counts as ten, which is about what it costs.
_STEPS_PER_TURN = 10
_TURNS_BETWEEN_SWEEPS = 2048


def cite(line: int, source: str | None) -> str:
    lines = (source or "").splitlines()
    return f"line {line}" + (f": {lines[line - 1].strip()}" if 0 < line <= len(lines) else "")


def cite_instruction(instruction: Instruction, source: str | None) -> str:
    return f"`{instruction.opcode}` at {cite(instruction.line, source)}"


class Executor:
    def __init__(self, program: Program, machine: Machine, source: str | None) -> None:
        self.program, self.machine, self.source = program, machine, source
        self.standing: dict[int, Active] = {0: machine.active}  # by rank of basic block
        self.stalled: dict[int, int] = {}  # rank -> the count of events when none could go on
        self.sleeping = {x.rank for x in program.blocks if any(step.sleeps for step in x.steps)}
        self.in_flight = machine.unit(RegistersInFlight)
        self.step = program.blocks[0].all_steps[0]
        self.steps = self.instructions = 0
        self.undefined = Undefined(machine, np.array([True]))
        machine.registers = self._initial_registers()

    def run(self, step_budget: int) -> None:
        machine, turns = self.machine, 0
        try:
            while self.standing:
                turns += 1
                if turns % _TURNS_BETWEEN_SWEEPS == 0:  # a spinning loop must not starve the rest
                    for rank in sorted(self.standing):
                        self._advance(rank)
                elif not any(map(self._advance, sorted(self.standing.keys() - self.sleeping))):
                    woken = [*map(self._advance, sorted(self.standing.keys() & self.sleeping))]
                    if not any(woken):
                        self._break_stall()
                if self.steps > step_budget:
                    raise Fault(
                        f"Runaway loop: the emulator's budget of {step_budget:,} steps is spent. "
                        "If the loop is only long, raise step_budget"
                    )
        except Fault as fault:
            thread = "" if fault.thread is None else f", in {machine.describe(fault.thread)}"
            place = cite_instruction(self.step.instruction, self.source)
            raise EmulationError(f"{fault}{thread}.\n  {place}") from None

    def _initial_registers(self) -> list[Any]:
        machine, slots = self.machine, self.program.slots
        registers: list[Any] = [self.undefined] * len(slots.dtypes)
        for slot, value in slots.literals.items():
            registers[slot] = value
        for slot, name in slots.symbols.items():
            if name in machine.launch.variables.symbols:
                space, address = machine.launch.variables.symbols[name]
                value = np.array([address])
                if space == "shared" and machine.cluster_size > 1:
                    value = value + (machine.special_registers["%cluster_ctarank"] << RANK_SHIFT)
            else:
                value = machine.special_registers[name]
            registers[slot] = value.astype(slots.dtypes[slot])
        return registers

    def _advance(self, rank: int) -> bool:
        """Run the threads before one basic block that can go on, if there are any."""
        machine, block = self.machine, self.program.blocks[rank]
        if self.stalled.get(rank) == machine.events:
            return False
        standing = going = self.standing[rank]
        if block.steps and block.steps[0].ready:
            going = self._ready(block.steps[0], going)
        if block.together and not going.everyone:
            going = self._complete_teams(going, block.together)
        if not going.count:
            self.stalled[rank] = machine.events
            return False
        if going.count == standing.count:
            del self.standing[rank]
        else:
            self.standing[rank] = Active(standing.mask & ~going.mask)
        self._run_block(block, going)
        return True

    def _ready(self, step: Step, standing: Active) -> Active:
        assert step.ready
        machine, self.step = self.machine, step
        machine.active = standing
        machine.active = asking = self._passing(step, standing)
        if not asking.count or (ready := step.ready(machine)).all():
            return standing
        going = standing.mask.copy()
        going[asking.threads] = ready
        return Active(going)

    def _complete_teams(self, present: Active, together: Together) -> Active:
        """Those of `present` whose warp, or warpgroup, has no living thread elsewhere."""
        machine = self.machine
        incomplete = np.packbits(machine.alive & ~present.mask).view(np.uint32) != 0
        if together is Together.WARPGROUP:
            groups = incomplete.reshape(machine.block_count, -1)
            groups = groups[:, : groups.shape[1] // 4 * 4]
            whole = groups.reshape(len(groups), -1, 4).any(axis=2)
            groups[:] = whole.repeat(4, axis=1)
        if not incomplete[present.warps].any():
            return present
        return Active(present.mask & ~incomplete.repeat(32))

    def _break_stall(self) -> None:
        """Let go threads that wait for lanes their instruction may not need, or give up."""
        blocks = self.program.blocks
        for rank, standing in sorted(self.standing.items()):
            first = blocks[rank].all_steps[0]
            guarded = all(step.guard for step in blocks[rank].steps if step.together)
            if (blocks[rank].together is Together.MEMBERS or guarded) and (
                not first.ready or self._ready(first, standing) is standing
            ):
                self._run_block(blocks[rank], self.standing.pop(rank))
                return
        waits = [
            f"  {self.machine.describe(int(standing.threads[0]))} and {standing.count - 1} more: "
            + cite_instruction(blocks[rank].all_steps[0].instruction, self.source)
            for rank, standing in sorted(self.standing.items())
        ]
        raise EmulationError("\n".join(["Deadlock: every thread that is left waits.", *waits]))

    def _run_block(self, block: Block, active: Active) -> None:
        machine, in_flight = self.machine, self.in_flight
        registers, watched, undefined = machine.registers, in_flight.watched, self.undefined
        needed: set[int] = set()
        for rank in self.standing:
            needed |= block.writes & self.program.blocks[rank].live
        before = [(slot, registers[slot]) for slot in needed]
        machine.active = active
        in_flight.watch()
        for step in block.steps:
            self.step, machine.line = step, step.instruction.line
            if step.guard:
                self._run_guarded(step, active)
            else:
                if watched and not watched.isdisjoint(step.reads + step.writes):
                    in_flight.check(step)
                step.run(machine)
            for slot in step.last_uses:
                registers[slot] = undefined
        count = len(block.steps) + bool(block.jump)
        self.steps += count + _STEPS_PER_TURN
        self.instructions += count * len(active.warps)
        taken = self._passing(block.jump, active) if block.jump else None
        choice = block.choice(registers) if block.choice else None
        self._restore(before, active)
        self._leave(block, active, taken, choice)

    def _run_guarded(self, step: Step, active: Active) -> None:
        machine = self.machine
        machine.active = passing = self._passing(step, active)
        if passing.count:
            before = [(slot, machine.registers[slot]) for slot in step.writes]
            if not self.in_flight.watched.isdisjoint(step.reads + step.writes):
                self.in_flight.check(step)
            step.run(machine)
            if passing is not active:
                self._restore(before, passing)
        machine.active = active

    def _passing(self, step: Step, active: Active) -> Active:
        if step.guard is None:
            return active
        passing = Active(active.mask & step.guard(self.machine.registers))
        return active if passing.count == active.count else passing

    def _restore(self, before: Iterable[tuple[int, Any]], changed: Active) -> None:
        registers, dtypes = self.machine.registers, self.program.slots.dtypes
        for slot, old in before:
            if (new := registers[slot]) is not old:
                registers[slot] = blend(self.machine, changed.mask, new, old, dtypes[slot])

    def _leave(
        self, block: Block, active: Active, taken: Active | None, choice: Array | None
    ) -> None:
        if block.following and taken is not active:
            staying = Active(active.mask & ~taken.mask) if taken and taken.count else active
            self._stand(block.following, staying)
        if not (block.jump and taken and taken.count):
            return
        self.step = block.jump
        if choice is not None:
            for index in np.unique(taken.pick(choice)).tolist():
                if index >= len(block.targets):
                    raise Fault(f"Out-of-bounds access: entry {index} of a branch table")
                self._stand(block.targets[index], Active(taken.mask & (choice == index)))
        elif block.targets:
            self._stand(block.targets[0], taken)
        else:
            self.machine.active = taken
            self.machine.exit()

    def _stand(self, block: Block, arriving: Active) -> None:
        if waiting := self.standing.get(block.rank):
            arriving = Active(waiting.mask | arriving.mask)
        self.standing[block.rank] = arriving
        self.stalled.pop(block.rank, None)
