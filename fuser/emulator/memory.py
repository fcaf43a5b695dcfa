"""Global memory, which is the host's own, and storage on the chip."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import UNITS, Array

# The top bits of a generic address choose its state space.
WINDOW_SHIFT = 60
WINDOWS = {"global": 0, "shared": 1, "local": 2, "param": 3}


@dataclass(frozen=True)
class Allocation:
    """A span of host memory that the kernel may touch as global memory."""

    name: str
    address: int
    size: int
    initialized: bool = True
    writable: bool = True


@dataclass
class Garbage:
    """The byte that fills whatever was never written, and whether any of it has been read."""

    byte: int
    was_read: bool = False

    @property
    def word(self) -> int:
        return 0x01010101 * self.byte


def require_aligned(addresses: Array, size: int, space: str) -> None:
    if int(np.bitwise_or.reduce(addresses, axis=None)) % size:
        address = int(addresses[addresses % size != 0][0])
        raise Fault(f"Misaligned access: {space} address {address:#x} is no multiple of {size}")


def require_inside(addresses: Array, size: int, start: int, end: int, space: str) -> None:
    low, high = int(addresses.min()), int(addresses.max())
    if low < start or high + size > end:
        offset = (low if low < start else high) - start
        raise Fault(
            f"Out-of-bounds access: {size} bytes at offset {offset} of {space} memory, "
            f"which has {end - start} bytes"
        )


class Storage:
    """Bytes that start as garbage. An index counts units of the access's size."""

    def __init__(self, size: int, garbage: Garbage) -> None:
        self.bytes = np.full(-(-size // 32) * 32, garbage.byte, np.uint8)
        self.written = np.zeros(len(self.bytes), np.uint8)
        self.garbage = garbage

    def peek(self, indices: Array, size: int) -> Array:
        return self.bytes.view(UNITS[size]).take(indices)

    def load(self, indices: Array, size: int) -> Array:
        if not self.garbage.was_read:
            self.garbage.was_read = (
                not self.written.view(UNITS[size]).take(indices).view(bool).all()
            )
        return self.peek(indices, size)

    def store(self, indices: Array, values: Array) -> None:
        self.bytes.view(values.dtype)[indices] = values
        ones = np.ones(values.itemsize, np.uint8).view(values.dtype)
        self.written.view(values.dtype)[indices] = ones


class Span:
    """An allocation as an array, widened so that aligned addresses are whole indices."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.start, self.end = allocation.address, allocation.address + allocation.size
        self.base = self.start // 32 * 32
        size = -(-(self.end - self.base) // 32) * 32
        host = (ctypes.c_char * size).from_address(self.base)
        self.bytes = np.frombuffer(memoryview(host), np.uint8)
        # The system maps these zeros only where they are touched.
        self.written = None if allocation.initialized else np.zeros(size, np.uint8)


@dataclass(frozen=True)
class Write:
    """One store to global memory, kept so that it can be taken back."""

    span: Span
    indices: Array
    before: Array
    written_before: Array | None
    line: int

    def present(self) -> Array:
        return self.span.bytes.view(self.before.dtype)[self.indices]

    def undo(self) -> None:
        self.span.bytes.view(self.before.dtype)[self.indices] = self.before
        if self.span.written is not None:
            self.span.written.view(self.before.dtype)[self.indices] = self.written_before


class GlobalMemory:
    """One run's view of the allocations, with a journal of its stores."""

    def __init__(self, spans: Sequence[Span], garbage: Garbage) -> None:
        self.spans = sorted(spans, key=lambda span: not span.allocation.writable)
        self.garbage = garbage
        self.journal: list[Write] = []

    def load(self, addresses: Array, size: int) -> Array:
        values = np.empty(len(addresses), UNITS[size])
        for span, chosen, indices in self._locate(addresses, size):
            loaded = span.bytes.view(UNITS[size])[indices]
            if span.written is not None:
                written = span.written.view(UNITS[size])[indices].view(bool)
                if not written.all():
                    self.garbage.was_read = True
                    loaded.view(np.uint8)[~written] = self.garbage.byte
            values[chosen] = loaded
        return values

    def store(self, addresses: Array, values: Array, line: int) -> None:
        for span, chosen, indices in self._locate(addresses, values.itemsize):
            if not span.allocation.writable:
                raise Fault(f"Store to {span.allocation.name}, which is read-only")
            units = span.bytes.view(values.dtype)
            written_before = None
            if span.written is not None:
                written = span.written.view(values.dtype)
                written_before = written[indices]
                written[indices] = np.ones(values.itemsize, np.uint8).view(values.dtype)
            self.journal.append(Write(span, indices, units[indices], written_before, line))
            units[indices] = values[chosen]

    def _locate(self, addresses: Array, size: int) -> Iterator[tuple[Span, slice | Array, Array]]:
        """Each span touched, which of `addresses` lie in it, and their indices there."""
        if not len(addresses):
            return
        require_aligned(addresses, size, "global")
        low, high = int(addresses.min()), int(addresses.max())
        for span in self.spans:
            if span.start <= low and high + size <= span.end:
                yield span, slice(None), (addresses - span.base) // size
                return
        unplaced = np.ones(len(addresses), bool)
        for span in self.spans:
            inside = unplaced & (addresses >= span.start) & (addresses <= span.end - size)
            if inside.any():
                unplaced &= ~inside
                yield span, inside, (addresses[inside] - span.base) // size
        if unplaced.any():
            raise self._out_of_bounds(int(addresses[unplaced][0]), size)

    def _out_of_bounds(self, address: int, size: int) -> Fault:
        place = f"global address {address:#x}"
        if self.spans:
            span = min(self.spans, key=lambda each: max(each.start - address, address - each.end))
            name, length = span.allocation.name, span.allocation.size
            place = f"offset {address - span.start} of {name}, which has {length} bytes"
        return Fault(f"Out-of-bounds access: {size} bytes at {place}")
