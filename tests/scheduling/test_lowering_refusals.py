"""What only the whole schedule shows is refused when compiling, in words that give a way out."""

import re

import pytest
import support
import torch
from architectures import group_schedules
from architectures.steps import by_schedule_matmul, matmul_fusion, one_instruction

import fuser
from fuser import LoadStoreOp, MemoryType, MmaLayout, MmaMacro, ParallelType, Swizzle, ops

AMPERE, HOPPER, TN = MmaMacro.Ampere_16_8_16, MmaMacro.Hopper_64_64_16, MmaLayout.TN
VOCABULARY = {"fuser": fuser} | {
    member.name: member
    for choices in (ParallelType, MemoryType, LoadStoreOp, Swizzle)
    for member in choices
}


def rows():
    """out = y - total, with y = exp(x) and total its row sums."""
    fusion = fuser.Fusion()
    y = ops.exp(fusion.input([64, 64], torch.float32, "x")).named("y")
    wide = ops.broadcast(ops.sum(y, [1]).named("total"), [False, True]).named("wide")
    fusion.output((y - wide).named("out"))
    return fusion


def side_by_side():
    """y feeds a sum and z feeds a reader of that sum; a third tensor reads both y and z."""
    fusion = fuser.Fusion()
    x = fusion.input([8], torch.float32, "x")
    y, z = ops.exp(x).named("y"), ops.neg(x).named("z")
    fusion.output(y + z)
    fusion.output(z - ops.sum(y, [0]).named("total"))
    return fusion


def two_sums():
    fusion = fuser.Fusion()
    x = fusion.input([8], torch.float32, "x")
    fusion.output(ops.sum(x, 0).named("first") + ops.max(x, 0).named("second"))
    return fusion


def pointwise(columns=64, dtype=torch.float32, rows=(64,)):
    fusion = fuser.Fusion()
    y = ops.exp(fusion.input([*rows, columns], dtype, "x")).named("y")
    fusion.output((y + 1).named("out"))
    return fusion


def gram():
    fusion = fuser.Fusion()
    y = (fusion.input([8, 8], torch.float16, "x") + 1).named("y")
    fusion.output(ops.linear(y, y).named("out"))
    return fusion


def transposed_sum():
    fusion = fuser.Fusion()
    y = ops.exp(fusion.input([8, 8], torch.float32, "x")).named("y")
    fusion.output((y + ops.permute(y, [1, 0])).named("out"))
    return fusion


def biased(shape=(6,)):
    fusion = fuser.Fusion()
    y = ops.exp(fusion.input(shape, torch.float32, "bias")).named("y")
    fusion.output((fusion.input([5, 6], torch.float32, "x") + y).named("out"))
    return fusion


def gather_at_floats():
    fusion = fuser.Fusion()
    x = fusion.input([8], torch.float32, "x")
    fusion.output(ops.gather(x, [ops.cast(x, torch.int32)]).named("out"))
    return fusion


def rolled():
    fusion = fuser.Fusion()
    fusion.output(ops.logsumexp(fusion.input([4, 64], torch.float32, "x"), 1).named("out"))
    (total,) = fusion["logsumexp_max"].roll(16)
    total.split(1, 16)
    total.propagate()
    return fusion


def shifted():
    fusion = fuser.Fusion()
    fusion.output(ops.slice(fusion.input([8, 64], torch.float32, "x"), 1, 1, 33) + 1)
    return fusion


def row_by_row(a=(16, 8, 16), b=(16, 8, 16)):
    fusion = fuser.Fusion()
    operands = fusion.input(a, torch.float16, "a"), fusion.input(b, torch.float16, "b")
    fusion.output(ops.fused_multiply_sum(*operands, [2]).named("c"))
    return fusion


def tile():
    return one_instruction(AMPERE, TN)


def pipelined(stages=3):
    options = {"async_gmem_load_operands": True, "double_buffer_smem_write": True}
    return by_schedule_matmul(AMPERE, TN, smem_double_buffer_stage=stages, **options)


def by_tma(**options):
    return lambda: group_schedules.tiled_matmul(HOPPER, **options)


INLINE_ALL = "[t.inline_at(2, best_effort=True) for t in out.fusion.tensors[::-1] if t.ndim > 1]"
STAGED = "c = x.cache_after(Tma); c.set_memory_type(Shared)"
BOX = "c.axis(-1).parallelize(Bulk); c.axis(-2).parallelize(Bulk)"
WARP = "out.axis(1).parallelize(TIDx)"

# The words, the fusion, more calls on its tensors, and the target if it is not sm_90a.
REFUSALS = [
    # Loops
    ("has two axes that are TIDx", pointwise, f"out.axis(0).parallelize(TIDx); {WARP}"),
    (
        "blocks of (64, 64, 1) = 4096 threads, and a block has at most 1024",
        pointwise,
        f"out.axis(0).parallelize(TIDy); {WARP}",
    ),
    (
        "is one loop with an axis of another tensor that is TIDx",
        pointwise,
        f"y.inline_at(2); y.axis(1).parallelize(TIDy); {WARP}",
    ),
    (
        "is inlined into an axis that lies inside one instruction",
        pointwise,
        "y.inline_at(2); out.axis(1).parallelize(Vectorize)",
    ),
    ("must be the kernel's one outermost loop", pointwise, "out.axis(1).parallelize(Persistent)"),
    ("put it at different depths of their loops", gram, "y.compute_at(out, 2)"),
    (
        "one iteration of the shared loops does not pick one tile",
        biased,
        "out.merge(0); out.split(0, 4); y.compute_at(out, 1)",
    ),
    ("each need the other's loop to have finished", rows, "wide.cache_after(); y.inline_at(1)"),
    ("A cluster has up to 8 blocks", pointwise, "y.inline_at(1); y.axis(0).parallelize(Cluster)"),
    # Who holds an element
    (
        "another thread holds in its registers. Give both the same threads, or put y in Shared",
        pointwise,
        f"y.axis(0).parallelize(TIDx); {WARP}",
    ),
    (
        "that another thread holds",
        lambda: biased([1, 6]),
        "out.merge(0); out.axis(0).parallelize(TIDx); out.propagate(parallel=True)",
    ),
    ("that another block holds", pointwise, "y.axis(0).parallelize(BIDx)"),
    (
        "from another iteration of a loop that they share",
        transposed_sum,
        "y_t.reorder({0: 1}); y.inline_at(1)",
    ),
    ("in which total is still being reduced", side_by_side, "y.inline_at(1); z.inline_at(1)"),
    ("Gather at integer arithmetic on iota and inputs", gather_at_floats, "out.split(0, 2)"),
    # Memory
    ("y is swizzled, so it must be in Shared memory", pointwise, "y.swizzle(XOR, 0, 1)"),
    (
        "is inlined into an axis that it swizzles",
        pointwise,
        "y.swizzle(XOR, 0, 1); y.set_memory_type(Shared); y.inline_at(1)",
    ),
    (
        "A swizzle of 128 bytes does not divide the rows of y, of 160 bytes",
        lambda: pointwise(40),
        "y.set_memory_type(Shared); y.set_storage(swizzle=128)",
    ),
    ("is too large to buffer. Inline it further in", pointwise, "y.double_buffer()"),
    (
        "needs 131072 bytes of shared memory (a_cache 65536, b_cache 65536), and sm_86 has 101376",
        lambda: pipelined(8),
        "",
        "sm_86",
    ),
    (
        "cannot be filled ahead of its loop",
        pointwise,
        "c = y.cache_after(); c.inline_at(1); y.inline_at(1)\n"
        "c.set_memory_type(Shared); y.set_memory_type(Shared); c.double_buffer()",
    ),
    ("which needs sm_80, not", lambda: pointwise(8, torch.bfloat16), "y.inline_at(1)", "sm_75"),
    # Reductions
    ("total accumulates, so it must be Local and have one stage", rows, "total.double_buffer()"),
    (
        "cannot reduce over a persistent axis",
        rows,
        "total.reorder({1: 0}); total.axis(0).parallelize(Persistent)",
    ),
    (
        "Only the last block to arrive has the sum total",
        rows,
        "[t.axis(1).parallelize(BIDx) for t in (y, total, out)]",
    ),
    (
        "meet in an output, so one block must finish both",
        two_sums,
        "first.axis(0).parallelize(BIDx); second.axis(0).parallelize(BIDy)",
    ),
    ("takes a new value in each step of a rolling reduction", rolled, ""),
    (
        "must be serial",
        rolled,
        f"{INLINE_ALL}; logsumexp_sum_rolled.axis(1).parallelize(TIDx)",
    ),
    # Copies
    ("uses CpAsync, which needs sm_80, not sm_75", pipelined, "", "sm_75"),
    (
        "CpAsync copies from Global to Shared memory, but x_cache goes from Global to Local",
        pointwise,
        "x.cache_after(CpAsync)",
    ),
    (
        "LdMatrix needs 32 threads along TIDx, and a vectorized last axis",
        lambda: pointwise(dtype=torch.float16),
        "c = x.cache_after(); c.set_memory_type(Shared); c.cache_after(LdMatrix)",
    ),
    (
        "LdMatrix moves rounded 16-bit values",
        lambda: pointwise(8),
        "y.set_memory_type(Shared); c = y.cache_after(LdMatrix); c.split(0, 32)\n"
        "c.axis(1).parallelize(TIDx); c.axis(2).parallelize(Vectorize)",
    ),
    (
        "try the other of LdMatrix and LdMatrixTranspose",
        tile,
        "a_wide_cache_cache.copy_with(LdMatrixTranspose)",
    ),
    ("it copies whole boxes, given by Bulk axes", pointwise, STAGED),
    ("must hold each box densely", pointwise, f"{STAGED}; {BOX}; c.set_storage([1, 0])"),
    ("TMA needs whole warps, not 1 threads", pointwise, f"{STAGED}; {BOX}"),
    (
        "it can have no TID axis",
        pointwise,
        f"{STAGED}; c.split(0, 2); {BOX}; c.axis(0).parallelize(TIDx)",
    ),
    (
        "must be the inner part of a dimension",
        pointwise,
        f"{STAGED}; c.split(0, 2, False); c.reorder({{0: 1}}); {BOX}",
    ),
    (
        "a box must start on a multiple of 16 bytes",
        shifted,
        f"c = x_slice.cache_after(Tma); c.set_memory_type(Shared); {BOX}",
    ),
    ("it takes at most 5 dimensions", lambda: pointwise(8, rows=[2] * 5), f"{STAGED}; {BOX}"),
    (
        "one role must read it, and only after the loops that load it",
        side_by_side,
        f"{STAGED}; c.axis(0).parallelize(Bulk); y.specialize('other')",
    ),
    # Tensor cores
    (
        "is no matrix product over its last axes",
        row_by_row,
        "macro = fuser.MmaMacro.Ampere_16_8_16\n"
        "c.configure_mma(macro); c.apply_mma_swizzle(fuser.MmaOptions(macro))",
    ),
    (
        "needs zeros past the end of",
        lambda: row_by_row([16, 1, 1], [1, 8, 16]),
        "macro = fuser.MmaMacro.Ampere_16_8_16\n"
        "c.configure_mma(macro); c.apply_mma_swizzle(fuser.MmaOptions(macro))",
    ),
    (
        "sums into the registers of four warps",
        lambda: row_by_row([64, 1, 16], [1, 64, 16]),
        "macro = fuser.MmaMacro.Hopper_64_64_16; t = a.cache_after(); t.set_memory_type(Shared)\n"
        "t.split(0, 8); t.axis(0).parallelize(TIDy)\n"
        "c.configure_mma(macro); c.apply_mma_swizzle(fuser.MmaOptions(macro))",
    ),
    (
        "With its roles the block has 1056 threads",
        pointwise,
        f"{STAGED}; {BOX}; c.specialize('loader')\n"
        "[(t.merge(0), t.split(0, 1024), t.axis(1).parallelize(TIDx)) for t in (y, out)]",
    ),
    ("sm_75 has no Ampere_16_8_16, which c_local uses", tile, "", "sm_75"),
    (
        "Turing_16_8_16 takes float16, and c_local has bfloat16",
        lambda: by_schedule_matmul(MmaMacro.Turing_16_8_16, TN, torch.bfloat16),
        "",
    ),
    (
        "laid out by apply_mma_swizzle as the accumulator",
        matmul_fusion,
        "c.configure_mma(fuser.MmaMacro.Ampere_16_8_16)",
    ),
    ("needs exactly 32 threads along TIDx", tile, "c_local.axis(0).parallelize(Unroll)"),
    (
        "An MMA cannot skip part of its tile",
        lambda: matmul_fusion(TN, 48, 8, 16),
        "c.split(0, 24); c.split(1, 16); macro = fuser.MmaMacro.Ampere_16_8_16\n"
        "c.configure_mma(macro); c.apply_mma_swizzle(fuser.MmaOptions(macro))",
    ),
    ("must arrive by TMA, and have a role", by_tma(op=LoadStoreOp.CpAsync), "c_local.overlap()"),
    ("Teams share the tiles of a loop", by_tma(), "c_local.take_turns(2)"),
    (
        "A Queue serves single blocks",
        by_tma(loader="loader", blocks=ParallelType.Queue),
        "c_local.take_turns(2)",
    ),
]


@pytest.mark.parametrize("row", REFUSALS, ids=lambda row: row[0])
def test_refusal(row):
    words, make, calls, arch = (*row, "sm_90a")[:4]
    fusion = make()
    exec(calls, VOCABULARY | {tensor.name: tensor for tensor in fusion.tensors})
    inputs = [
        support.meta(*(n if isinstance(n, int) else 256 for n in x.shape), dtype=x.dtype)
        for x in fusion.inputs
    ]
    with pytest.raises(fuser.ScheduleError, match=re.escape(words)):
        fuser.compile(fusion, arch=arch).kernels(*inputs)
