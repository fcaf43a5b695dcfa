"""How long each kind of work takes. scheduler/cost.py says how these combine.

The H100's figures are fitted to timings by benchmark/fitting.py. The others are the H100's, scaled
by each flagship's published rates: no other GPU has been timed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from fuser.arch.targets import Target


@dataclass(frozen=True)
class Costs:
    """Times are in nanoseconds, and for one processor unless they say otherwise."""

    # For each launch.
    launch: float = 1880.0
    fill: float = 308.0  # from a block's start until its first loads have landed
    cluster_launch: float = 90.4  # for each doubling of a cluster
    merge: float = 5150.0  # a second kernel that joins parts, besides its bytes
    merged_byte: float = 3.75e-4  # for the whole GPU
    exchange: float = 2230.0  # of a tile's partial sums between blocks, under stream-K
    exchanged_byte: float = 0.0147
    gathered_byte: float = 0.037  # that one block's threads load, sixteen at a time

    # For each tile.
    tile: float = 12.6  # from its last step to the next one's first
    rolling_tile: float = 1410.0  # the same, if work runs beside its products
    cluster: float = 48.2
    stored_byte: float = 0.0229

    # For each step.
    issue: float = 33.2  # of its products
    step: float = 131.0  # if they wait for other work
    shortest_step: float = 1.0  # that a loader can keep up with
    multiply_add: float = 2.63e-4
    shared_byte: float = 2.46e-4  # that the tensor cores read
    row_byte: float = (
        1.23e-3  # and more for one of the rows' operand, which each instruction reads anew
    )
    filled_byte: float = 6.27e-3  # that TMA writes to shared memory
    missing_byte: float = 5.99e-3  # and more for one past the operand's end
    loaded_byte: float = 2.45e-3  # from the L2 cache
    cache_latency: float = 429.0
    ring_latency: float = 647.0  # from freeing a stage until it is full again
    wait: float = 89.3  # if the computing threads load anything for themselves
    waited_byte: float = 0.0174
    instruction: float = 4.09e-3  # of one thread

    # Of memory.
    memory_byte: float = 3.15e-4  # for the whole GPU
    memory_byte_alone: float = 0.0176  # the most that one processor gets
    latency: float = 758.0
    l2_bytes: float = 4.57e7  # that blocks which run together may expect to find cached
    evicted: float = 0.283  # bytes written back for each of the first that pass through the cache
    reloaded: float = (
        0.133  # bytes from memory for each that a block loads, as two may miss together
    )

    # How much longer...
    warp_level: float = 1.6  # mma.sync takes, where there is a better instruction
    in_step: float = 1.13  # memory takes, if pairs of blocks wait for each other
    loads_off_lines: float = 1.31  # loads take, if rows start on sectors but inside cache lines
    loads_off_sectors: float = 2.16
    stores_off_lines: float = 0.781
    stores_off_sectors: float = 1.31
    narrow_patches: float = 0.17  # and stores by so much for each further piece of a line
    two_slabs: float = 1.28  # stores take, of the tallest tiles
    crowded_loads: float = 3.03  # and by how much more when all processors make them
    crowded_stores: float = 0.0377
    idle_pace: float = 0.868  # everything takes, when idle processors leave their power to the rest

    # How much longer the work between products takes than with two warpgroups to hide it.
    one_group: float = 1.17
    three_groups: float = 0.863
    four_groups: float = 0.921
    one_team: float = 2.6  # and a team's epilogue, whose warps have a scheduler each

    queue_tail: float = 0.58  # waves that the last tiles of a queue add

    # The higher, the less things that run together get in each other's way.
    step_sharpness: float = 4.0  # the units of a processor
    launch_sharpness: float = 8.0  # the processors and memory


H100 = Costs()
# Fitted apart, to kernels whose steps only load and multiply. They have many tiles to choose from,
# which differ by less than the error of a fit to all kinds of work. The launch is left as it is
# there, so that small kernels of both kinds compare fairly.
H100_BARE = Costs(
    cluster_launch=125.0,
    merge=2180.0,
    merged_byte=1.93e-4,
    exchange=2020.0,
    exchanged_byte=0.0145,
    cluster=164.0,
    stored_byte=8.88e-3,
    issue=13.9,
    shortest_step=173.0,
    multiply_add=2.90e-4,
    shared_byte=3.52e-4,
    row_byte=5.59e-4,
    filled_byte=7.30e-3,
    missing_byte=4.98e-3,
    loaded_byte=2.26e-3,
    ring_latency=1120.0,
    reloaded=0.0298,
    in_step=1.06,
    loads_off_lines=2.05,
    loads_off_sectors=3.43,
    stores_off_lines=0.996,
    stores_off_sectors=2.06,
    narrow_patches=0.367,
    two_slabs=1.15,
    crowded_loads=1.37,
    idle_pace=0.708,
    one_team=1.0,
    step_sharpness=7.19,
    launch_sharpness=3.66,
)

# By capability: dense 16-bit TFLOP/s with float32 sums, TB/s of memory, and MB of L2 cache.
_PUBLISHED = {
    70: (125, 0.9, 6),
    75: (65, 0.32, 4),
    80: (312, 2.0, 40),
    86: (80, 1.0, 6),
    89: (165, 1.0, 72),
    90: (989, 3.35, 50),
    100: (2250, 8.0, 126),
    103: (2250, 8.0, 126),
    110: (250, 0.27, 32),
    120: (209, 1.79, 96),
}
_H100_PROCESSORS = 132


@cache
def costs_of(target: Target, is_bare: bool = False) -> Costs:
    fitted = H100_BARE if is_bare else H100
    (flops, bandwidth, l2), reference = _PUBLISHED[target.capability], _PUBLISHED[90]
    slowness = (reference[0] / _H100_PROCESSORS) / (flops / target.processors)
    return replace(
        fitted,
        multiply_add=fitted.multiply_add * slowness,
        shared_byte=fitted.shared_byte * slowness,
        row_byte=fitted.row_byte * slowness,
        memory_byte=fitted.memory_byte * reference[1] / bandwidth,
        l2_bytes=fitted.l2_bytes * l2 / reference[2],
    )
