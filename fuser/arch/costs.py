"""How long each kind of work takes. scheduler/cost.py says how these combine.

The H100's figures are fitted to timings by `python -m fuser fit`. The others are the H100's, scaled
by each flagship's published rates: no other GPU has been timed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from fuser.arch.targets import Target


@dataclass(frozen=True)
class Costs:
    """Times are in nanoseconds, and for one processor unless they say otherwise."""

    launch: float = 3500.0
    fill: float = 1000.0  # from a block's start until its first loads have landed
    step: float = 163.0  # of a loop whose products wait for other work
    cluster: float = 163.0  # for each tile
    multiply_add: float = 1.985e-4
    warp_level: float = 1.6  # how much longer mma.sync takes, where there is a better instruction
    shared_byte: float = 5.4e-3  # that the tensor cores read
    loaded_byte: float = 2.32e-3  # from the L2 cache
    waited_byte: float = 3.3e-2  # that the computing threads load for themselves
    wait: float = 600.0  # for each step that has any such byte
    stored_byte: float = 2.03e-2
    instruction: float = 4.43e-3  # of one thread
    memory_byte: float = 3.45e-4  # to or from memory, for the whole GPU
    memory_byte_alone: float = 1.6e-2  # the most that one processor gets
    latency: float = 800.0  # of memory
    cache_latency: float = 400.0
    l2_bytes: float = 20e6  # that blocks which run together may expect to find cached

    # How much longer loads and stores take...
    loads_off_lines: float = 1.75  # if rows start on sectors, but inside cache lines
    loads_off_sectors: float = 3.05
    stores_off_lines: float = 1.17
    stores_off_sectors: float = 1.65
    narrow_patches: float = 1.12
    crowded_loads: float = 2.0  # and by how much more when all processors make them
    crowded_stores: float = 2.24
    idle_pace: float = 0.7  # of everything, when idle processors leave their power to the rest

    # How much longer the work between products takes than with two warpgroups to hide it.
    one_group: float = 1.67
    three_groups: float = 0.847
    four_groups: float = 0.885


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
        memory_byte=H100.memory_byte * reference[1] / bandwidth,
        l2_bytes=H100.l2_bytes * l2 / reference[2],
    )
