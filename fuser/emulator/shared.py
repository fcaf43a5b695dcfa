"""The shared memory of a batch of blocks, laid end to end.

As on the hardware, a shared address is `rank in the cluster << 24 | offset`, and the first KiB
belongs to the system. A place is an index into the whole batch's bytes.
"""

from collections.abc import Collection

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array, equal_units
from fuser.emulator.memory import Garbage, Storage, require_aligned, require_inside
from fuser.emulator.ordering import Accessor, Kind, Ordering
from fuser.emulator.races import RaceDetector

RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
RESERVED_BYTES = 1024


def swizzled(addresses: Array, width: int) -> Array:
    """XOR the number of each 16-byte piece with that of its 128-byte line."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4 if width else addresses


class SharedMemory:
    def __init__(
        self,
        blocks: int,
        cluster_size: int,
        end: int,
        ordering: Ordering,
        garbage: Garbage,
        waived: Collection[str],
    ) -> None:
        self.cluster_size, self.end, self.waived = cluster_size, end, waived
        self.stride = -(-end // 1024) * 1024
        self.storage = Storage(blocks * self.stride, garbage)
        self.races = RaceDetector(blocks * self.stride, ordering, waived)
        self.exited = np.zeros(blocks, bool)
        self.bank_conflicts = 0

    def locate(self, blocks: Array, addresses: Array, size: int) -> Array:
        """The places of the `size` bytes that `blocks` mean by `addresses`."""
        require_aligned(addresses, size, "shared")
        if self.cluster_size > 1:
            ranks, addresses = addresses >> RANK_SHIFT, addresses & OFFSET_MASK
            if ranks.view(np.uint64).max() >= self.cluster_size:
                raise Fault("Out-of-bounds access: a shared address lies outside the cluster")
            blocks = blocks // self.cluster_size * self.cluster_size + ranks
            if self.exited[blocks].any():
                raise Fault("Out-of-bounds access: the shared memory of a block that has exited")
        require_inside(addresses, size, RESERVED_BYTES, self.end, "shared")
        return blocks * self.stride + addresses

    def locate_range(self, block: int, address: int, size: int, alignment: int) -> int:
        """`locate` for one address, which plain integers do faster."""
        rank, offset = divmod(address, 1 << RANK_SHIFT)
        owner = block - block % self.cluster_size + rank
        inside = 0 <= rank < self.cluster_size and RESERVED_BYTES <= offset <= self.end - size
        if not inside or offset % alignment or self.exited[owner]:
            require_aligned(np.array([address]), alignment, "shared")
            self.locate(np.array([block]), np.array([address, address + size - 1]), 1)  # raises
        return owner * self.stride + offset

    def load(self, places: Array, size: int, who: Accessor) -> Array:
        self.races.read(places, size, who)
        return self.storage.load(places // size, size)

    def store(self, places: Array, values: Array, who: Accessor) -> None:
        size, storage = values.itemsize, self.storage
        indices = places // size
        plain = who.kind is Kind.THREAD
        unchanged = equal_units(storage.peek(indices, size), values) if plain else None
        self.races.write(places, size, who, unchanged)
        storage.store(indices, values)
        if who.kind <= Kind.CP_ASYNC and "race" not in self.waived:
            kept = equal_units(storage.peek(indices, size), values)
            if not kept.all():
                message = "Shared-memory race: threads store different values to one address"
                raise Fault(message, int(who.threads[~kept][0]))

    def count_conflicts(self, threads: Array, places: Array, size: int) -> None:
        """Count the extra passes of one access. A pass serves 128 bytes, a word from each bank."""
        size = max(size, 4)
        banks = 128 // size  # in units of the access; so many lanes are served together
        units = places // size
        keys = (threads & -banks) + (units & banks - 1)
        if np.bincount(keys).max() > 1:
            pairs = np.sort(keys << 32 | units)
            distinct = pairs[np.append(True, pairs[1:] != pairs[:-1])]
            demand = np.bincount(distinct >> 32, minlength=(int(threads[-1]) | banks - 1) + 1)
            passes = demand.reshape(-1, banks).max(axis=1)
            self.bank_conflicts += int(passes.sum()) - int(np.count_nonzero(passes))
