"""Hand schedules for the MMAs that read shared memory: Hopper's wgmma and Blackwell's tcgen05."""

import pytest
import support
import torch
from architectures.harness import assert_close, run
from architectures.steps import (
    DIMENSIONS,
    arrange,
    bind,
    matmul_fusion,
    multiply,
    operand_shapes,
    pick,
)

import fuser
from fuser import LoadStoreOp, MemoryType, MmaLayout, MmaOptions, Operand, ParallelType, ops


def shared_tile(operand, swizzle, op=None):
    tile = operand.cache_after(op)
    tile.set_memory_type(MemoryType.Shared)
    tile.set_storage(swizzle=swizzle)
    return tile


def load_together(tile):
    """[... X Y] is copied by four warps, eight elements at a time."""
    tile.merge(-2)
    tile.split(-1, 8)
    tile.split(-2, 32)
    tile.split(-3, 4)
    bind(tile, TIDy=-3, TIDx=-2, Vectorize=-1)


def load_by_tma(tile, stages=1, role=None):
    bind(tile, Bulk=-2)
    bind(tile, Bulk=-1)
    tile.circular_buffer(stages)
    if role:
        tile.specialize(role)


def issue_as(product, macro):
    """[... M N K] becomes steps of the macro along K."""
    product.split(-1, macro.shape[2])
    arrange(product, "mnKk", "Kmnk")
    bind(product, Unroll=-4)
    product.configure_mma(macro)
    product.apply_mma_swizzle(MmaOptions(macro))
    if macro.family.startswith("Blackwell"):
        product.set_memory_type(MemoryType.Tensor)


def scaled_scores(macro, depth=16, swizzle=16, dtype=torch.bfloat16, lay_out=True):
    """Q times K transposed, over 4, as one tile in one block."""
    fusion, (rows, columns, _) = fuser.Fusion(), macro.shape
    q, k = fusion.input([rows, depth], dtype, "q"), fusion.input([columns, depth], dtype, "k")
    scores = multiply(q, k)[0].named("scores")
    fusion.output(scaled := (scores * 0.25).named("scaled"))
    for operand in (q, k):
        load_together(shared_tile(operand, swizzle))
    held = scores.cache_after()
    issue_as(scores, macro)
    for tensor in (held, scaled) if lay_out else ():
        tensor.apply_mma_swizzle(MmaOptions(macro))
    return fusion


def tiled_matmul(
    macro,
    layout=MmaLayout.TN,
    op=LoadStoreOp.Tma,
    stages=3,
    loader=None,
    issuer=None,
    accumulators=1,
    blocks=ParallelType.BIDx,
    dtype=torch.float16,
):
    """Each block computes tiles of the macro's size, 128 bytes of K at a time."""
    fusion, (rows, columns, _) = matmul_fusion(layout, dtype=dtype), macro.shape
    a, b, a_wide, b_wide, c = pick(fusion, "a b a_wide b_wide c")
    tiles = [shared_tile(operand, 128, op) for operand in (a, b)]
    total = c.cache_before()
    held = total.cache_after()
    arrange(total, DIMENSIONS[layout][0], "mnk")
    for axis, size in ((0, rows), (2, columns), (4, 128 // dtype.itemsize)):
        total.split(axis, size)
    arrange(total, "MmNnKk", "MNKmnk")
    is_pair = macro.family == "BlackwellPair"
    if is_pair:
        total.split(0, 2)
        total.reorder({1: 2})
        bind(total, Cluster=2)
    total.merge(0)
    total.axis(0).parallelize(blocks)
    total.propagate(-1, parallel=True)
    issue_as(total, macro)
    for tensor in (held, c):
        tensor.apply_mma_swizzle(MmaOptions(macro))
    bind(c, Vectorize=-1)
    if is_pair:  # each block holds half of B's columns
        tiles[1].split(-2, columns // 2)
        bind(tiles[1], Pair=-3)
    for tile, names in zip(tiles, DIMENSIONS[layout][1:], strict=True):
        if names[0] == "k":
            arrange(tile, "xk", "kx")
        if op is LoadStoreOp.Tma:
            load_by_tma(tile, stages, loader)
        else:
            load_together(tile)
            tile.circular_buffer(stages)
    for tensor in (held, total):
        tensor.inline_at(1 + is_pair)
    for tensor in (a_wide, b_wide, *a_wide.producers, *b_wide.producers, *tiles):
        tensor.inline_at(3 if is_pair and tensor not in tiles[1:] else 2)
    total.circular_buffer(accumulators)
    if issuer:
        total.specialize(issuer)
    return fusion


def chained(macro, weights_in, softmax=False, groups=1):
    """f(Q K') V for one tile of rows, streaming the keys. f is a softmax, or else a relu.

    Each of `groups` warpgroups has the macro's rows. The weights wait for the second product in
    the memory `weights_in`.
    """
    fusion, (rows, columns, _) = fuser.Fusion(), macro.shape
    shapes = {"q": [None, 64], "k": [None, 64], "v": [None, columns]}
    q, k, v = (fusion.input(shape, torch.float16, name) for name, shape in shapes.items())
    scores = multiply(q, k)[0].named("scores")
    if softmax:
        top = ops.max(scores, [1]).named("top")
        raised = ops.exp(scores - ops.broadcast(top, [False, True]))
        weights = raised / ops.sum(raised, [1], keepdim=True)
    else:
        weights = ops.relu(scores)
    total = multiply(ops.cast(weights, torch.float16), v, MmaLayout.TT)[0]
    fusion.output(out := (total + 0.0).named("out"))
    if softmax:
        (total,) = (t for t in top.roll(columns) if len(t.axes) == 3)

    q_tile, k_tile, v_tile = (shared_tile(x, 128, LoadStoreOp.Tma) for x in (q, k, v))
    held_scores, held_total = scores.cache_after(), total.cache_after()
    weights = total.producers[0].producers[0]
    if weights_in is not MemoryType.Local:
        weights = weights.cache_after()
        weights.set_memory_type(weights_in)
    scores.split(0, rows * groups)
    scores.split(1, rows)
    scores.split(3, columns)
    arrange(scores, "MgmNnk", "MNgmnk")
    bind(scores, BIDx=0)
    scores.propagate(-1, parallel=True)
    arrange(total, "mkn", "mnk")
    issue_as(scores, macro)
    issue_as(total, macro)

    wide = [t for product in (scores, total) for t in product.producers[:2]]
    others = {q, k, v, q_tile, k_tile, v_tile, scores, total, held_scores, held_total, *wide}
    with_total = {out, *held_total.consumers}
    in_rows = [t for t in fusion.tensors if t not in others | with_total and t.ndim]
    if macro.family == "Hopper":  # each 16 columns are an A operand
        held_scores.split(-1, 16)
        arrange(held_scores, "mNn", "Nmn")
        held_scores.apply_mma_swizzle(MmaOptions(macro, operand=Operand.A))
    else:
        held_scores.apply_mma_swizzle(MmaOptions(macro))
    bind(held_scores, TIDz=2)
    bind(held_total, TIDz=1)
    if macro.family == "Hopper":
        for product in (scores, total):
            bind(product, TIDz=2)
    held_scores.propagate(-1, in_rows, parallel=True)
    held_total.apply_mma_swizzle(MmaOptions(macro))
    held_total.propagate(-1, list(with_total), parallel=True)
    if weights_in is MemoryType.Tensor:
        bind(weights, Vectorize=-1)
    if weights_in is MemoryType.Shared:
        weights.set_storage(swizzle=128)
    load_by_tma(q_tile)
    for tile in (k_tile, v_tile):
        load_by_tma(tile, 2)
    for tensor in reversed(fusion.tensors):
        if tensor.ndim and not tensor.is_output:
            stays = tensor in (q_tile, wide[0], total, held_total, *with_total)
            tensor.inline_at(1 if stays else 2, best_effort=True)
    return fusion


def integers(*shapes, dtype=torch.float16):
    return [support.integers(*shape, dtype=dtype, device="cpu") for shape in shapes]


def check_scores(macro, arch, instructions, depth=16, swizzle=16, dtype=torch.bfloat16):
    q, k = integers(*((size, depth) for size in macro.shape[:2]), dtype=dtype)
    scores = run(scaled_scores(macro, depth, swizzle, dtype), arch, [q, k], instructions)
    support.assert_exact(scores, q.float() @ k.float().T / 4)


def check_exact_matmul(fusion, arch, layout, instructions):
    """Every side is ragged, and there are more tiles than blocks and more steps than stages."""
    a, b = integers(*operand_shapes(layout, 264, 136, 264))
    expected = torch.einsum("{1},{2}->mn".format(*DIMENSIONS[layout]), a.float(), b.float())
    support.assert_exact(run(fusion, arch, [a, b], instructions), expected)


def check_chained(fusion, arch, instructions, softmax=False):
    q, k, v = integers((136, 64), (200, 64), (200, 64))
    result, scores = run(fusion, arch, [q, k, v], instructions), q.double() @ k.double().T
    if softmax:  # each weight is rounded to 11 bits, and the values are at most 3
        assert_close(result, scores.softmax(1) @ v.double(), atol=3 * 2**-11, rtol=1e-6)
    else:
        support.assert_exact(result, scores.relu() @ v.double())


def check_refusal(fusion, arch, words):
    inputs = [
        support.meta(*(n if isinstance(n, int) else 256 for n in x.shape), dtype=x.dtype)
        for x in fusion.inputs
    ]
    with pytest.raises(fuser.ScheduleError, match=words):
        fuser.compile(fusion, arch=arch).kernels(*inputs)


def changed(fusion, name, primitive, *arguments):
    getattr(fusion[name], primitive)(*arguments)
    return fusion
