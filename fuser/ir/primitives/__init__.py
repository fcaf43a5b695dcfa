"""The schedule primitives, as functions of nodes. `Tensor`'s methods say what each one does.

A primitive that raises leaves the graph as it was, and one that returns has recorded its call.
"""

from fuser.ir.primitives.caches import cache_after, cache_before, duplicate
from fuser.ir.primitives.fragments import apply_mma_swizzle
from fuser.ir.primitives.inlining import compute_at, inline_at, propagate
from fuser.ir.primitives.instructions import (
    configure_mma,
    copy_with,
    evict_first,
    keep_pace,
    overlap,
    run_after,
    specialize,
    take_turns,
)
from fuser.ir.primitives.loops import bound, merge, parallelize, reorder, reverse, split, visit
from fuser.ir.primitives.memory import (
    circular_buffer,
    hold_scales,
    set_memory_type,
    set_storage,
    swizzle,
)
from fuser.ir.primitives.reductions import (
    accumulate,
    hoist_scale,
    rfactor,
    roll,
    start_from,
    take_scales,
)

__all__ = [
    "accumulate",
    "apply_mma_swizzle",
    "bound",
    "cache_after",
    "cache_before",
    "circular_buffer",
    "compute_at",
    "configure_mma",
    "copy_with",
    "duplicate",
    "evict_first",
    "hoist_scale",
    "hold_scales",
    "inline_at",
    "keep_pace",
    "merge",
    "overlap",
    "parallelize",
    "propagate",
    "reorder",
    "reverse",
    "rfactor",
    "roll",
    "run_after",
    "set_memory_type",
    "set_storage",
    "specialize",
    "split",
    "start_from",
    "swizzle",
    "take_scales",
    "take_turns",
    "visit",
]
