"""Exchanges among the lanes of a warp."""

import numpy as np

from fuser.emulator.decoding import Operation, Run, Together, decodes
from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.emulator.machine import Machine
from fuser.emulator.ordering import Kind


def _lane_bits(flags: Array) -> Array:
    """For each thread, the flags of its warp as one number."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(32)


def _require_members(machine: Machine, members: Array) -> None:
    active = machine.active
    if active.count != 32 * len(active.warps):
        absent = active.mask & (members & _lane_bits(machine.alive & ~active.mask) != 0)
        if absent.any():
            message = "Deadlock: a lane named in the member mask never reaches this instruction"
            raise Fault(message, int(absent.argmax()))


@decodes("shfl.sync")
def _shuffle(op: Operation) -> Run:
    mode, op.step.together = op.need("up", "down", "bfly", "idx"), Together.MEMBERS
    op.need("b32")
    target, _, flag = op.operands[0].replace(" ", "").partition("|")
    write, write_valid = op.target(target, "b32"), op.target(flag, "pred") if flag else None
    value, members = op.source(op.operands[1], "b32"), op.source(op.operands[4], "b32")
    distance, limits = op.source(op.operands[2], "s32"), op.source(op.operands[3], "s32")

    def run(machine: Machine) -> None:
        registers, threads = machine.registers, np.arange(machine.thread_count)
        _require_members(machine, members(registers))
        lane, b, c = threads & 31, distance(registers) & 31, limits(registers)
        segment = c >> 8 & 31
        first = lane & segment
        bound = first | c & 31 & ~segment
        if mode == "up":
            origin = lane - b
        elif mode == "down":
            origin = lane + b
        else:
            origin = lane ^ b if mode == "bfly" else first | b & ~segment
        valid = origin >= bound if mode == "up" else origin <= bound
        origins = np.where(valid, threads - lane + origin, threads)
        values = np.broadcast_to(value(registers), threads.shape).take(origins)
        if not machine.active.everyone:
            absent = machine.active.mask & ~machine.active.mask.take(origins)
            if absent.any():
                machine.memory.garbage.was_read = True
                values[absent] = machine.memory.garbage.word
        write(registers, values)
        if write_valid:
            write_valid(registers, valid)

    return run


@decodes("vote.sync")
def _vote(op: Operation) -> Run:
    mode, op.step.together = op.need("all", "any", "uni", "ballot"), Together.MEMBERS
    write = op.target(op.operands[0], op.need("pred", "b32"))
    opinion, members = op.source(op.operands[1], "pred"), op.source(op.operands[2], "b32")

    def run(machine: Machine) -> None:
        registers, present = machine.registers, machine.active.mask
        _require_members(machine, members(registers))
        voters = _lane_bits(present) & members(registers)
        ayes = _lane_bits(present & opinion(registers)) & voters
        every, some = ayes == voters, ayes != 0
        write(registers, {"all": every, "any": some, "uni": every | ~some, "ballot": ayes}[mode])

    return run


@decodes("redux.sync")
def _reduce(op: Operation) -> Run:
    names = {"add": "add", "min": "minimum", "max": "maximum"}
    name, op.step.together = op.need(*names, "and", "or", "xor"), Together.WARP
    combine, type_ = getattr(np, names.get(name, f"bitwise_{name}")), op.need("u32", "s32", "b32")
    write, value = op.target(op.operands[0], type_), op.picked(op.operands[1], type_)
    members = op.picked(op.operands[2], "s32")

    def run(machine: Machine) -> None:
        machine.active.require_whole_warps()
        if (members(machine) != -1).any():
            raise Fault("Unknown instruction: redux over part of a warp")
        values = value(machine)
        totals = combine.reduce(values.reshape(-1, 32), axis=1, dtype=values.dtype)
        write(machine.registers, machine.active.spread(totals.repeat(32)))

    return run


@decodes("elect.sync")
def _elect(op: Operation) -> Run:
    op.step.together = Together.MEMBERS
    leader, flag = op.operands[0].replace(" ", "").split("|")
    write_lane, write_flag = op.target(leader, "b32"), op.target(flag, "pred")
    members = op.source(op.operands[1], "b32")

    def run(machine: Machine) -> None:
        _require_members(machine, members(machine.registers))
        present = _lane_bits(machine.active.mask) & members(machine.registers)
        lane = np.frexp(present & ~(present - 1))[1] - 1
        write_lane(machine.registers, lane)
        write_flag(machine.registers, lane == machine.special_registers["%laneid"].view(np.int32))

    return run


@decodes("activemask")
def _active_mask(op: Operation) -> Run:
    write = op.target(op.operands[0], op.need("b32"))
    return lambda machine: write(machine.registers, _lane_bits(machine.active.mask))


@decodes("bar.warp.sync")
def _synchronize_warp(op: Operation) -> Run:
    op.step.together = Together.MEMBERS
    return lambda machine: machine.ordering.finish(Kind.THREAD, machine.active.warps)
