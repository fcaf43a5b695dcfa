"""Sums over an axis that blocks own, which add their pieces in global memory."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser import LoadStoreOp, MemoryType, ParallelType, ops
from fuser.runtime import emulation


def column_sums(blocks, ordered=True, by_tma=False, role="", visible=None):
    """Each block owns 4 rows, and walks the columns in steps of 32."""
    fusion = fuser.Fusion()
    x = fusion.input([None, None], torch.float32, "x")
    seen = ops.where(visible(ops.iota(x, 0), ops.iota(x, 1)), x, 0.0) if visible else x * 1
    total = ops.sum(seen, 0).named("total")
    fusion.output(total)
    total.split(1, 32)
    total.split(0, 4)
    total.reorder({2: 1})
    partial, pieces = total.accumulate(0, ordered)
    total.axis(0).parallelize(blocks)
    pieces.axis(2).parallelize(ParallelType.TIDx)
    if by_tma:
        patch = pieces.cache_after()
        patch.set_memory_type(MemoryType.Shared)
        total.copy_with(LoadStoreOp.Tma)
        total.axis(2).parallelize(ParallelType.Bulk)
        if role:
            total.specialize(role)
    on_chip = [seen, partial, *([patch] if by_tma else [total])]
    pieces.propagate(-1, on_chip, parallel=True)
    seen.compute_at(total, 2)
    return fusion


def spread_out(rows, columns):
    """So that the order of the additions shows in the last bits."""
    torch.manual_seed(0)
    return torch.randn(rows, columns) * torch.logspace(0, 3, rows)[torch.randperm(rows), None]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a"])
def test_unordered_additions_suit_any_blocks(arch):
    x = spread_out(18, 70)
    program = fuser.compile(column_sums(ParallelType.BIDx, ordered=False), arch=arch)
    assert_close(program(x), x.sum(0), rtol=1e-5, atol=1e-3)


MASKS = {
    "none": None,
    "causal": lambda i, j: 4 * i <= j,
    "band": lambda i, j: (4 * i <= j) & (j < 4 * i + 24),
    "rising": lambda i, j: j <= 4 * i,
}


@pytest.mark.parametrize(
    ("arch", "by_tma", "role", "mask"),
    [
        ("sm_80", False, "", "none"),
        ("sm_80", False, "", "band"),
        ("sm_90a", True, "", "causal"),
        *(("sm_90a", True, "adder", mask) for mask in MASKS),
    ],
)
def test_ordered_additions_follow_the_tiles(arch, by_tma, role, mask, monkeypatch):
    monkeypatch.setattr(emulation, "_FEWEST_BLOCKS", 5)
    x, visible = spread_out(30, 132), MASKS[mask]
    fusion = column_sums(ParallelType.Queue, by_tma=by_tma, role=role, visible=visible)
    seen = x * visible(torch.arange(30)[:, None], torch.arange(132)) if visible else x
    in_order = sum(sum(tile) for tile in seen.split(4))
    assert torch.equal(fuser.compile(fusion, arch=arch)(x), in_order)


def test_a_sum_of_no_rows_is_zero():
    program = fuser.compile(column_sums(ParallelType.Queue), arch="sm_80")
    assert torch.equal(program(torch.empty(0, 8)), torch.zeros(8))


def test_ordered_additions_need_a_queue():
    with pytest.raises(fuser.ScheduleError, match="must be a Queue"):
        fuser.compile(column_sums(ParallelType.BIDx), arch="sm_80")


@pytest.mark.parametrize(
    ("reduce", "axis", "is_read", "words"),
    [
        (ops.max, 0, False, "not a plain float32 sum"),
        (ops.sum, 0, True, "an output that nothing reads"),
        (ops.sum, 1, False, "must be a summed dimension"),
    ],
)
def test_what_cannot_be_accumulated(reduce, axis, is_read, words):
    fusion = fuser.Fusion()
    total = reduce(fusion.input([None, None], torch.float32), 0)
    fusion.output(total * 2 if is_read else total)
    with pytest.raises(fuser.ScheduleError, match=words):
        total.accumulate(axis)


def test_run_after_orders_statements():
    fusion = fuser.Fusion()
    x = fusion.input([8], torch.float32)
    sine, root = ops.sin(x), ops.sqrt(x)
    fusion.output(both := sine + root)
    with pytest.raises(fuser.ScheduleError, match="which needs it"):
        sine.run_after(both)
    sine.run_after(root)
    (kernel,) = fuser.compile(fusion, arch="sm_80").kernels(torch.empty(8, device="meta"))
    assert kernel.cuda.rindex("square_root(") < kernel.cuda.rindex("sine(")
