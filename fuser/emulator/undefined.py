"""Registers that some or all threads never wrote."""

from typing import Any

import numpy as np

from fuser.emulator.formats import Array
from fuser.emulator.machine import Machine


class Undefined:
    """Garbage for the threads of `missing`, and `values` for the others.

    It passes for an array, so that it can be moved about freely; only reading it counts.
    """

    dtype = None

    def __init__(self, machine: Machine, missing: Array, values: Array | None = None) -> None:
        self.machine, self.missing, self.values = machine, missing, values

    def view(self, dtype: np.dtype[Any]) -> Array:
        garbage = self.machine.memory.garbage
        garbage.was_read = garbage.was_read or bool((self.missing & self.machine.active.mask).any())
        return self.peek(dtype)

    def peek(self, dtype: np.dtype[Any]) -> Array:
        if self.values is not None:
            return self.values.view(dtype)
        filler = np.full(dtype.itemsize, self.machine.memory.garbage.byte, np.uint8)
        return filler > 127 if dtype.kind == "b" else filler.view(dtype)


def blend(machine: Machine, mask: Array, new: Any, old: Any, dtype: np.dtype[Any]) -> Any:
    """A register that is `new` for the threads of `mask`, and `old` for the others."""
    if type(new) is not Undefined and type(old) is not Undefined:
        return np.where(mask, new.view(dtype), old.view(dtype))
    (new_values, new_missing), (old_values, old_missing) = (
        (each.peek(dtype), each.missing) if type(each) is Undefined else (each.view(dtype), False)
        for each in (new, old)
    )
    values, missing = (
        np.where(mask, new_values, old_values),
        mask & new_missing | ~mask & old_missing,
    )
    return Undefined(machine, missing, values) if missing.any() else values
