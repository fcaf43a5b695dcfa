"""Gives each of a kernel's variables an address in its state space."""

from collections.abc import Sequence

import numpy as np

from fuser.emulator.formats import Array
from fuser.emulator.memory import Allocation
from fuser.emulator.parser import Kernel, Variable
from fuser.emulator.shared import RESERVED_BYTES
from fuser.errors import EmulationError

_MOST_SHARED_BYTES = 227 * 1024


class Variables:
    def __init__(self, kernel: Kernel, params: Sequence[bytes], dynamic_shared_bytes: int) -> None:
        self.kernel, self.dynamic_shared_bytes = kernel, dynamic_shared_bytes
        self.symbols: dict[str, tuple[str, int]] = {}  # name -> state space, address
        self.shared_end = self._lay_out("shared", RESERVED_BYTES) + dynamic_shared_bytes
        if (shared_bytes := self.shared_end - RESERVED_BYTES) > _MOST_SHARED_BYTES:
            raise EmulationError(f"No GPU gives a block {shared_bytes} shared bytes.")
        self.local_bytes = _round_up(self._lay_out("local", 0), 32)
        self.parameters = self._parameter_bytes(params)
        # `__device__` and `__constant__` variables, each with the array that keeps it alive.
        self.allocations = dict(map(self._allocate, self._in_space("global", "const")))

    def _in_space(self, *spaces: str) -> list[Variable]:
        return [variable for variable in self.kernel.variables if variable.space in spaces]

    def _lay_out(self, space: str, end: int) -> int:
        """Give the variables of one space addresses from `end` on, dynamic ones last."""
        for variable in sorted(self._in_space(space), key=lambda variable: not variable.size):
            address = _round_up(end, variable.alignment)
            self.symbols[variable.name], end = (space, address), address + variable.size
        return end

    def _parameter_bytes(self, params: Sequence[bytes]) -> Array:
        declared = self._in_space("param")
        expected, given = [variable.size for variable in declared], [len(each) for each in params]
        if expected != given:
            raise EmulationError(f"The kernel takes parameters of {expected} bytes, not {given}.")
        parameters = np.zeros(_round_up(self._lay_out("param", 0), 32), np.uint8)
        for variable, value in zip(declared, params, strict=True):
            _, address = self.symbols[variable.name]
            parameters[address : address + len(value)] = np.frombuffer(value, np.uint8)
        return parameters

    def _allocate(self, variable: Variable) -> tuple[Allocation, Array]:
        room = np.zeros(variable.size + variable.alignment, np.uint8)
        array = room[-room.ctypes.data % variable.alignment :]
        array[: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        self.symbols[variable.name] = "global", array.ctypes.data
        return Allocation(variable.name, array.ctypes.data, variable.size), array


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
