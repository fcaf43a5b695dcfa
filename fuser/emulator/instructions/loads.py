"""Loads, stores and atomics, in any state space."""

from collections.abc import Callable, Iterator

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes
from fuser.emulator.faults import Fault
from fuser.emulator.formats import DTYPES, UNITS, Array, join, narrow, split, widen
from fuser.emulator.instructions.conversion import take_space
from fuser.emulator.machine import Machine
from fuser.emulator.memory import WINDOW_SHIFT, WINDOWS, require_aligned, require_inside
from fuser.emulator.ordering import Kind


def _by_space(space: str | None, addresses: Array) -> Iterator[tuple[str, slice | Array, Array]]:
    """Each space addressed, which of the addresses lie in it, and what they are there."""
    if space:
        yield space, slice(None), addresses
        return
    windows = addresses >> WINDOW_SHIFT
    windows[(windows < 0) | (windows >= len(WINDOWS))] = WINDOWS["global"]  # to be refused there
    for name, window in WINDOWS.items():
        if (chosen := windows == window).any():
            yield name, chosen, addresses[chosen] - (window << WINDOW_SHIFT)


def _local_indices(machine: Machine, threads: Array, addresses: Array, size: int) -> Array:
    require_aligned(addresses, size, "local")
    require_inside(addresses, size, 0, machine.launch.variables.local_bytes, "local")
    return (threads * machine.launch.variables.local_bytes + addresses) // size


def load(machine: Machine, space: str | None, threads: Array, addresses: Array, size: int) -> Array:
    if space == "global":
        return machine.memory.load(addresses, size)
    if space == "shared":
        places = machine.shared_places(threads, addresses, size)
        machine.shared.count_conflicts(threads, places, size)
        return machine.shared.load(places, size, machine.accessor(Kind.THREAD, threads))
    if space == "local":
        return machine.local.load(_local_indices(machine, threads, addresses, size), size)
    if space == "param":
        require_aligned(addresses, size, "parameter")
        require_inside(addresses, size, 0, len(machine.launch.variables.parameters), "parameter")
        return machine.launch.variables.parameters.view(UNITS[size])[addresses // size]
    values = np.empty(len(addresses), UNITS[size])
    for name, chosen, inside in _by_space(None, addresses):
        values[chosen] = load(machine, name, threads[chosen], inside, size)
    return values


def store(
    machine: Machine, space: str | None, threads: Array, addresses: Array, values: Array
) -> None:
    size = values.itemsize
    if space == "global":
        machine.memory.store(addresses, values, machine.line)
    elif space == "shared":
        places = machine.shared_places(threads, addresses, size)
        machine.shared.count_conflicts(threads, places, size)
        machine.shared.store(places, values, machine.accessor(Kind.THREAD, threads))
    elif space == "local":
        machine.local.store(_local_indices(machine, threads, addresses, size), values)
    elif space == "param":
        raise Fault("Store to a kernel parameter, which is read-only")
    else:
        for name, chosen, inside in _by_space(None, addresses):
            store(machine, name, threads[chosen], inside, values[chosen])


def _space_and_type(op: Operation) -> tuple[str | None, str]:
    op.ignore_ordering()
    op.take("v2", "v4", "v8")
    op.take("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    return take_space(op), op.need_type()


@decodes("ld", "ldu")
def _load(op: Operation) -> Run:
    op.take("nc")
    space, type_ = _space_and_type(op)
    writers, address = op.targets(op.operands[0], type_), op.address(op.operands[1])
    dtype = DTYPES[type_]
    size = dtype.itemsize * len(writers)
    uniform = space == "param" and not op.step.reads

    def run(machine: Machine) -> None:
        active, addresses = machine.active, address(machine)
        loaded = load(machine, space, active.threads, addresses[:1] if uniform else addresses, size)
        values = split(loaded, dtype) if uniform else active.spread(split(loaded, dtype))
        for write, value in zip(writers, values, strict=True):
            write(machine.registers, value)

    return run


@decodes("st")
def _store(op: Operation) -> Run:
    space, type_ = _space_and_type(op)
    address = op.address(op.operands[0])
    readers = op.each_picked(op.operands[1], type_)

    def run(machine: Machine) -> None:
        values = join([read(machine) for read in readers])
        store(machine, space, machine.active.threads, address(machine), values)

    return run


_UPDATES: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cas": lambda old, expected, new: np.asarray(np.where(old == expected, new, old)),
}


def _update_function(name: str, type_: str) -> Callable[..., Array]:
    update, element = _UPDATES[name], type_.removesuffix("x2")
    if element not in ("f16", "bf16"):
        return update

    def update_halves(*values: Array) -> Array:
        numbers = [widen(value.view(np.uint16), element) for value in values]
        return narrow(update(*numbers), element).view(DTYPES[type_])

    return update_halves


def _rounds(places: Array) -> Iterator[Array]:
    """Positions in `places`, in turns within which no place repeats."""
    order = np.argsort(places, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    for turn in range(int(turns.max()) + 1):
        yield order[turns == turn]


@decodes("atom", "red")
def _atomic(op: Operation) -> Run:
    op.take("noftz")
    name, (space, type_) = op.need(*_UPDATES), _space_and_type(op)
    update, dtype = _update_function(name, type_), DTYPES[type_]
    writers = op.targets(op.operands[0], type_) if op.name == "atom" else []
    place, *arguments = op.operands[bool(writers) :]
    address = op.address(place)
    readers = [op.each_picked(each, type_) for each in arguments]
    size = dtype.itemsize * len(readers[0])

    def updated(old: Array, values: list[Array]) -> Array:
        return update(old.view(dtype), *(value.view(dtype) for value in values)).view(old.dtype)

    def run(machine: Machine) -> None:
        values = [join([read(machine) for read in parts]) for parts in readers]
        olds = np.empty(machine.active.count, UNITS[size])
        for name, chosen, places in _by_space(space, address(machine)):
            positions = np.arange(len(olds))[chosen]
            if name == "shared":
                threads = machine.active.threads[chosen]
                places = machine.shared_places(threads, places, size)
                machine.shared.races.update(places, size, machine.accessor(Kind.THREAD, threads))
            for turn in _rounds(places):
                here, mine = places[turn], [value[positions[turn]] for value in values]
                if name == "shared":
                    old = machine.shared.storage.load(here // size, size)
                    machine.shared.storage.store(here // size, updated(old, mine))
                else:
                    old = machine.memory.load(here, size)
                    machine.memory.store(here, updated(old, mine), machine.line)
                olds[positions[turn]] = old
        for write, value in zip(writers, machine.active.spread(split(olds, dtype)), strict=False):
            write(machine.registers, value)

    return run


@decodes("prefetch", "cp.async.bulk.prefetch", "nanosleep", "griddepcontrol", "setmaxnreg")
def _hint(op: Operation) -> Run:
    """These change only timing, or the register budget, which the emulator does not have."""
    op.modifiers.clear()
    op.step.sleeps = op.name == "nanosleep"
    return lambda machine: None


@decodes("trap")
def _trap(op: Operation) -> Run:
    def run(machine: Machine) -> None:
        raise Fault("The kernel trapped", int(machine.active.threads[0]))

    return run
