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

    launch: float = 1900.0
    fill: float = 308.0  # from a block's start until its first loads have landed
    step: float = 135.0  # of a loop whose products wait for other work
    issue: float = 23.1  # of each step's products
    tile: float = 14.1  # from its last step to the next one's first
    rolling_tile: float = 1450.0  # the same, if work runs beside its products
    row_byte: float = 1.51e-3
    filled_byte: float = 6.42e-3
    missing_byte: float = 5.12e-3
    merge: float = 5090.0
    merged_byte: float = 3.86e-4
    exchange: float = 2030.0  # of a tile's partial sums between blocks, under stream-K
    exchanged_byte: float = 0.0157
    evicted: float = 0.279
    reloaded: float = 0.109
    in_step: float = 1.05
    last_wave: float = 0.667
    cluster: float = 85.5  # for each tile
    multiply_add: float = 2.64e-4
    warp_level: float = 1.6  # how much longer mma.sync takes, where there is a better instruction
    shared_byte: float = 3.17e-4  # that the tensor cores read
    loaded_byte: float = 1.81e-3  # from the L2 cache
    waited_byte: float = 0.0174  # that the computing threads load for themselves
    wait: float = 89.3  # for each step that has any such byte
    stored_byte: float = 0.0212
    instruction: float = 4.03e-3  # of one thread
    memory_byte: float = 3.22e-4  # to or from memory, for the whole GPU
    memory_byte_alone: float = 0.0185  # the most that one processor gets
    latency: float = 772.0  # of memory
    cache_latency: float = 458.0
    l2_bytes: float = 4.48e7  # that blocks which run together may expect to find cached

    # How much longer loads and stores take...
    loads_off_lines: float = 1.56  # if rows start on sectors, but inside cache lines
    loads_off_sectors: float = 2.37
    stores_off_lines: float = 0.859
    stores_off_sectors: float = 1.07
    narrow_patches: float = 1.12
    crowded_loads: float = 3.76  # and by how much more when all processors make them
    crowded_stores: float = 0.0438
    idle_pace: float = 0.868  # of everything, when idle processors leave their power to the rest

    # How much longer the work between products takes than with two warpgroups to hide it.
    one_group: float = 1.16
    three_groups: float = 0.867
    four_groups: float = 0.925


H100 = Costs()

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
def costs_of(target: Target) -> Costs:
    (flops, bandwidth, l2), reference = _PUBLISHED[target.capability], _PUBLISHED[90]
    slowness = (reference[0] / _H100_PROCESSORS) / (flops / target.processors)
    return replace(
        H100,
        multiply_add=H100.multiply_add * slowness,
        shared_byte=H100.shared_byte * slowness,
        row_byte=H100.row_byte * slowness,
        memory_byte=H100.memory_byte * reference[1] / bandwidth,
        l2_bytes=H100.l2_bytes * l2 / reference[2],
    )
