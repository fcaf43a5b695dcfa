"""The one model of a kernel's time. A schedule counts its `Work`, and `time` prices the counts:

    launch + waves * (steps * the slowest unit + the epilogue)

or the time of its memory traffic, if that is longer. Cuts, splits and tiles are all chosen by it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from fuser.arch.costs import Costs
from fuser.ir.algebra.rounding import tolerating_coarse_tanh
from fuser.ir.graph.functions import COARSE, FUNCTIONS
from fuser.ir.graph.operations import Pointwise, Reduce
from fuser.ir.graph.records import Node, Use

_SPECIAL = 8  # a special function takes as long as this many other instructions
_LEAST_SHARED_BYTES = 2 / 128  # for each multiply-add
# Groups that explain how many clusters of 3, 4, 5 and 8 blocks the driver runs at once on an H200.
_GROUPS, _OF_PROCESSORS = (18, 18, 16, 16, 16, 16, 16, 8), 132


class RowStart(IntEnum):
    Line = 0  # of the cache, 128 bytes
    Sector = 1  # 32 bytes
    Anywhere = 2

    @staticmethod
    def of(row_bytes: int) -> RowStart:
        if row_bytes % 128 == 0:
            return RowStart.Line
        return RowStart.Sector if row_bytes % 32 == 0 else RowStart.Anywhere


@dataclass(slots=True)
class Work:
    """What one launch does: a tally, which only the schedule that counts it changes."""

    tiles: int
    memory_bytes: float  # of the whole launch
    bytes_in_flight: float  # that one block can have asked for
    merged_bytes: float = 0  # that a second kernel reads and writes to join the parts of a split
    launches: int = 1
    resident: int = 1  # blocks on one processor
    is_queued: bool = False  # blocks draw tiles of uneven length, so waves do not matter
    steps: float = 1  # of a tile
    unevenness: float = 1  # the longest tile's steps over those
    last_wave: float = 1  # the share of a tile's steps that a block takes in it, under stream-K
    exchanged_bytes: float = 0  # of partial sums, by the block that then finishes last
    gathered_bytes: float = 0  # by the last of the blocks that share a threaded reduction
    edge_share: float = 0  # of the tiles, that reach past an operand's end

    # In each step.
    multiply_adds: float = 0
    shared_bytes: float = 0
    fragment_bytes: float = 0  # that all warps read of those, for mma.sync
    row_bytes: float = 0  # of the operand that each instruction reads anew
    loaded_bytes: float = 0
    missing_bytes: float = 0  # of such a tile, which TMA is slow to fill with zeros
    waited_bytes: float = 0
    hidden_instructions: float = 0  # that run beside the products
    instructions: float = 0  # that the products wait for

    # After the last step.
    stored_bytes: float = 0
    epilogue_instructions: float = 0

    loaded_rows: RowStart = RowStart.Line
    stored_rows: RowStart = RowStart.Line
    patch_share: float = 1  # of a cache line, that a row of a patch fills
    is_fed_by_a_ring: bool = False  # whose short steps wait for loads from memory
    is_bare: bool = False  # so it has constants of its own
    has_two_slabs: bool = False  # of 64 rows, for each warpgroup
    is_warp_level: bool = False  # on a target with a better instruction
    cluster: int = 1  # blocks
    groups: int = 2  # of four warps, which hide each other's instructions
    teams: int = 1


def usable(processors: int, cluster: int) -> int:
    """A cluster lies within one group of processors, and large ones leave some of each idle."""
    in_clusters = sum(size - size % cluster for size in _GROUPS) * processors // _OF_PROCESSORS
    return max((processors if cluster <= 2 else in_clusters) // cluster, 1) * cluster


def time(work: Work, costs: Costs, processors: int) -> float:
    """In microseconds."""
    if not work.tiles:
        return 0.0
    waves: float = math.ceil(work.tiles / usable(processors, work.cluster))
    if work.is_queued and waves > 1:
        waves = work.tiles / processors + costs.queue_tail
    busy = work.tiles / (waves - 1 + work.last_wave) / processors
    computing = _computing(work, costs, waves, busy)
    moving = _moving(work, costs, processors, busy)
    starting = costs.launch + (work.launches - 1) * costs.merge + costs.fill
    starting += costs.cluster_launch * math.log2(work.cluster)
    nanoseconds = starting + _slowest(computing, moving, sharpness=costs.launch_sharpness)
    nanoseconds += work.gathered_bytes * costs.gathered_byte
    if work.exchanged_bytes:
        nanoseconds += costs.exchange + work.exchanged_bytes * costs.exchanged_byte
    return nanoseconds / 1000 + merging_time(work.merged_bytes, costs)


def _computing(work: Work, costs: Costs, waves: float, busy: float) -> float:
    step = _step(work, costs, busy, missing_bytes=0)
    if work.missing_bytes:  # the slowest processor has at least one such tile
        share = min(work.edge_share + 1 / waves, 1)
        step += share * (_step(work, costs, busy, work.missing_bytes) - step)
    steps = work.steps * max(work.unevenness / waves, 1)
    products = steps * step + (costs.cluster if work.cluster > 1 else 0)
    epilogue = _epilogue(work, costs, busy)
    if work.multiply_adds:
        epilogue += (costs.rolling_tile if work.hidden_instructions else costs.tile) / work.resident
    if work.teams > 1:  # each epilogue runs under the next team's products
        issuing = work.epilogue_instructions * costs.instruction
        epilogue += (costs.one_team - 1) * issuing
        total = waves * max(_slowest(products, issuing), (products + epilogue) / 2) + epilogue
    else:
        total = (waves - 1 + work.last_wave) * products + waves * epilogue
    later_starts = math.ceil(waves / work.resident) - 1 if work.resident > 1 else 0
    return total * (costs.idle_pace + (1 - costs.idle_pace) * busy) + later_starts * costs.fill


def merging_time(merged_bytes: float, costs: Costs) -> float:
    """The parts are still in the cache, as far as it holds them."""
    uncached = max(merged_bytes - costs.l2_bytes, 0)
    moving = merged_bytes * costs.merged_byte + 2 * uncached * costs.memory_byte
    return (costs.merge + moving) / 1000 if merged_bytes else 0.0


def least_time(multiply_adds: float, memory_bytes: float, costs: Costs, processors: int) -> float:
    """What no kernel that does this much could beat, in microseconds."""
    multiplying = multiply_adds * (costs.multiply_add + costs.shared_byte * _LEAST_SHARED_BYTES)
    moving = memory_bytes * costs.memory_byte
    return (costs.launch + costs.fill + max(multiplying / processors, moving)) / 1000


def _step(work: Work, costs: Costs, busy: float, missing_bytes: float) -> float:
    multiplying = work.multiply_adds * costs.multiply_add + work.shared_bytes * costs.shared_byte
    multiplying += work.row_bytes * costs.row_byte + (costs.issue if multiplying else 0)
    multiplying *= costs.warp_level if work.is_warp_level else 1
    misalignment = (1, costs.loads_off_lines, costs.loads_off_sectors)[work.loaded_rows]
    loading = work.loaded_bytes * costs.loaded_byte * misalignment
    loading *= 1 + costs.crowded_loads * busy
    exposure = (costs.one_group, 1, costs.three_groups, costs.four_groups)[work.groups - 1]
    hidden = work.hidden_instructions * costs.instruction * exposure
    waiting = costs.cache_latency * work.loaded_bytes / work.bytes_in_flight / work.resident
    if work.is_fed_by_a_ring:
        waiting = _slowest(waiting, costs.ring_latency * work.shared_bytes / work.bytes_in_flight)
    filling = max(work.shared_bytes, work.fragment_bytes) * costs.filled_byte
    filling += missing_bytes * costs.missing_byte
    units = multiplying, loading, filling, hidden, waiting, costs.shortest_step
    step = _slowest(*units, sharpness=costs.step_sharpness) + work.instructions * costs.instruction
    if work.multiply_adds and (work.hidden_instructions or work.instructions):
        step += costs.step * exposure
    if work.waited_bytes:
        step += (costs.wait + work.waited_bytes * costs.waited_byte) / work.resident
    return step


def _epilogue(work: Work, costs: Costs, busy: float) -> float:
    misalignment = (1, costs.stores_off_lines, costs.stores_off_sectors)[work.stored_rows]
    storing = work.stored_bytes * costs.stored_byte * misalignment
    storing *= (1 + costs.crowded_stores * busy) / work.resident
    storing *= 1 + costs.narrow_patches * (1 / work.patch_share - 1)
    storing *= costs.two_slabs if work.has_two_slabs else 1
    return storing + work.epilogue_instructions * costs.instruction


def _moving(work: Work, costs: Costs, processors: int, busy: float) -> float:
    """Few blocks, or blocks with little in flight, cannot use all of the memory's speed."""
    in_flight = work.bytes_in_flight * min(work.resident, math.ceil(work.tiles / processors))
    alone = max(costs.memory_byte_alone, costs.latency / in_flight)
    evicted = costs.evicted * min(work.memory_bytes, 2 * costs.l2_bytes)
    shared_out = (
        work.tiles * work.steps * min(work.shared_bytes, work.loaded_bytes) * costs.reloaded
    )
    together = (work.memory_bytes + evicted + shared_out) * costs.memory_byte
    together *= costs.in_step if work.cluster > 1 else 1
    return _slowest(together, work.memory_bytes * alone / (busy * processors))


def _slowest(*times: float, sharpness: float = 4) -> float:
    """Of things that run together, and get in each other's way when they take about as long."""
    return sum(each**sharpness for each in times) ** (1 / sharpness)


def instructions_of(tensors: Iterable[Node], special: int = _SPECIAL) -> float:
    """For one element of each, counting a special function as so many."""
    count = 0
    for tensor in tensors:
        operation = tensor.operation
        if isinstance(operation, Reduce):
            count += 1
        elif isinstance(operation, Pointwise):
            function = operation.function
            if function == "div" and not isinstance(operation.operands[1], Use):
                function = "mul"  # by the reciprocal, which ptxas works out
            elif function in COARSE and tensor in tolerating_coarse_tanh(tensor.graph.live.order):
                function = COARSE[function]
            row = FUNCTIONS[function]
            count += row.instructions + special * row.special_instructions
    return count
