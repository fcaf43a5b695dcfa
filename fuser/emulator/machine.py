"""The state of a batch of blocks that run side by side.

A register holds one array for all threads of the batch, or an array of length 1 when they agree.
These arrays are never changed in place. Arithmetic runs on every thread, active or not; only
instructions with effects look at which threads are active.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, TypeVar, cast

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.emulator.memory import GlobalMemory, Storage
from fuser.emulator.ordering import Accessor, Kind, Ordering
from fuser.emulator.shared import SharedMemory
from fuser.emulator.variables import Variables


@dataclass(frozen=True)
class Launch:
    """What all batches of one launch share."""

    target: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    variables: Variables
    waived: Collection[str]

    @property
    def block_warps(self) -> int:
        return -(-prod(self.block) // 32)


class Active:
    """A set of threads."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.everyone = self.count == len(mask)

    @cached_property
    def threads(self) -> Array:
        return np.flatnonzero(self.mask)

    @cached_property
    def warps(self) -> Array:
        """Those with any thread in the set."""
        return np.flatnonzero(np.packbits(self.mask).view(np.uint32))

    def pick(self, values: Array) -> Array:
        """These threads' elements of a register."""
        if len(values) == 1:
            return values.repeat(self.count)
        return values if self.everyone else values.take(self.threads)

    def spread(self, values: Array) -> Array:
        """The inverse of `pick`, along the last axis."""
        if self.everyone:
            return values
        whole = np.zeros((*values.shape[:-1], len(self.mask)), values.dtype)
        if self.count == 32 * len(self.warps):
            by_warp = (*values.shape[:-1], -1, 32)
            whole.reshape(by_warp)[..., self.warps, :] = values.reshape(by_warp)
        else:
            whole[..., self.threads] = values
        return whole

    def require_whole_warps(self) -> None:
        if self.count != 32 * len(self.warps):
            raise Fault("Divergence: all 32 threads of a warp must run this instruction together")


class Unit:
    """Hardware that only some kernels use, made on first use."""

    def __init__(self, machine: "Machine") -> None:
        self.machine = machine

    def on_exit(self) -> None:
        """Called when the active threads have left the kernel."""


AnyUnit = TypeVar("AnyUnit", bound=Unit)


class Machine:
    def __init__(self, launch: Launch, clusters: range, memory: GlobalMemory) -> None:
        self.launch, self.memory, self.waived = launch, memory, launch.waived
        self.cluster_size = prod(launch.cluster)
        self.first_cluster = clusters.start
        self.block_count = len(clusters) * self.cluster_size
        self.block_threads = 32 * launch.block_warps
        self.thread_count = self.block_count * self.block_threads
        self.alive = np.arange(self.thread_count) % self.block_threads < prod(launch.block)
        self.active = Active(self.alive)
        self.registers: list[Any] = []
        self.line = 0
        self.ordering = Ordering(self.thread_count // 32, self.cluster_size * launch.block_warps)
        self.shared = SharedMemory(
            self.block_count,
            self.cluster_size,
            launch.variables.shared_end,
            self.ordering,
            memory.garbage,
            launch.waived,
        )
        self.local = Storage(self.thread_count * launch.variables.local_bytes, memory.garbage)
        self.units: dict[type[Unit], Unit] = {}
        self.events = 0  # counts whatever may wake a waiting thread

    def unit(self, kind: Callable[["Machine"], AnyUnit]) -> AnyUnit:
        key = cast(type[Unit], kind)
        if key not in self.units:
            self.units[key] = kind(self)
        return cast(AnyUnit, self.units[key])

    def accessor(self, kind: Kind, threads: Array) -> Accessor:
        return self.ordering.accessor(kind, threads, self.line)

    def shared_places(self, threads: Array, addresses: Array, size: int) -> Array:
        return self.shared.locate(threads // self.block_threads, addresses, size)

    def exit(self) -> None:
        self.alive = self.alive & ~self.active.mask
        self.shared.exited = self.alive.reshape(self.block_count, -1).sum(axis=1) == 0
        self.events += 1
        for unit in list(self.units.values()):
            unit.on_exit()

    def release(self) -> None:
        """Drop what points back at the machine, so that its memory goes at once."""
        self.units.clear()
        self.registers.clear()

    @cached_property
    def special_registers(self) -> dict[str, Array]:
        launch = self.launch
        block, thread = np.divmod(np.arange(self.thread_count), self.block_threads)
        cluster, rank = np.divmod(block, self.cluster_size)
        clusters = [size // part for size, part in zip(launch.grid, launch.cluster, strict=True)]
        cluster_id = np.unravel_index(self.first_cluster + cluster, clusters, order="F")
        in_cluster = np.unravel_index(rank, launch.cluster, order="F")
        vectors: dict[str, Any] = {
            "tid": np.unravel_index(thread % prod(launch.block), launch.block, order="F"),
            "ntid": launch.block,
            "ctaid": np.array(cluster_id) * np.array(launch.cluster)[:, None] + in_cluster,
            "nctaid": launch.grid,
            "clusterid": cluster_id,
            "nclusterid": clusters,
            "cluster_ctaid": in_cluster,
            "cluster_nctaid": launch.cluster,
        }
        values = {
            f"%{name}.{axis}": vector[index]
            for name, vector in vectors.items()
            for index, axis in enumerate("xyz")
        } | {
            "%laneid": thread % 32,
            "%warpid": thread // 32,
            "%lanemask_lt": (1 << thread % 32) - 1,
            "%cluster_ctarank": rank,
            "%cluster_nctarank": self.cluster_size,
            "%dynamic_smem_size": launch.variables.dynamic_shared_bytes,
            "WARP_SZ": 32,
        }
        return {name: np.atleast_1d(value).astype(np.uint32) for name, value in values.items()}

    def describe(self, thread: int) -> str:
        block = tuple(int(self.special_registers[f"%ctaid.{axis}"][thread]) for axis in "xyz")
        return f"thread {thread % self.block_threads} of block {block}"
