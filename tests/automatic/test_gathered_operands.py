"""Operands whose rows are looked up: by TMA where they lie in runs, and else by loader warps."""

import pytest
import support
import torch
from support import meta

import fuser
from fuser import LoadStoreOp, MemoryType, ParallelType, ops

ROWS, DEPTH = 96, 72
INDICES = {  # of row i, given a table
    "pages": (lambda table, i: ops.gather(table, [i // 16]) * 16 + i % 16, "tma_load_2d(x_at"),
    "a loaded start": (lambda table, i: ops.gather(table, [i * 0 + 2]) + i, "tma_load_2d(x_at"),
    "single rows": (lambda table, i: ops.gather(table, [i]), "barrier_arrive_when_copied"),
}


def gathered_product(index_of, dtype, rows=ROWS, depth=DEPTH):
    fusion = fuser.Fusion()
    x, w = (fusion.input([None, depth], torch.float16, name) for name in "xw")
    table = fusion.input([rows], dtype, "table")
    index = index_of(table, ops.iota(table, 0))
    fusion.output(ops.linear(ops.gather(x, [index[:, None], ops.iota(x, 1)]), w))
    return fusion


@pytest.mark.parametrize(
    ("name", "dtype"), [("pages", torch.int32), *((name, torch.int64) for name in INDICES)]
)
def test_rows_that_are_out_of_range_read_zeros(name, dtype):
    index_of, instruction = INDICES[name]
    device, limits = support.device_for("sm_90a"), torch.iinfo(dtype)
    x, w = (support.integers(rows, DEPTH, device=device) for rows in (70, 40))
    table = torch.randint(70, (ROWS,), dtype=dtype)
    table[:6] = torch.tensor([4, limits.max, -9, min(2**32 + 2, limits.max), 1, 2**27])
    i = torch.arange(ROWS, dtype=dtype)
    index = {"pages": table[i // 16] * 16 + i % 16, "a loaded start": table[2] + i}.get(name, table)
    exists = ((index >= 0) & (index < 70)).to(device)
    expected = (x[index.clamp(0, 69)] * exists[:, None]).float() @ w.float().T
    with fuser.record() as launched:
        result = fuser.compile(gathered_product(index_of, dtype), arch="sm_90a")(
            x, w, table.to(device)
        )
    support.assert_exact(result, expected)
    assert instruction in launched[0].cuda


def test_a_large_product_does_not_store_its_gathered_rows():
    fusion = gathered_product(INDICES["single rows"][0], torch.int32, rows=16384, depth=4096)
    inputs = meta(8192, 4096), meta(2048, 4096), meta(16384, dtype=torch.int32)
    (kernel,) = fuser.compile(fusion, arch="sm_90a").kernels(*inputs)
    assert "tma_load_2d" in kernel.cuda and not kernel.spill_bytes


@pytest.mark.parametrize("op", [LoadStoreOp.Tma, LoadStoreOp.CpAsync])
def test_a_hand_schedule_gives_a_gather_to_a_role(op):
    fusion = fuser.Fusion()
    x, table = fusion.input([None, 64], torch.float16), fusion.input([None], torch.int32)
    rows = ops.gather(x, [table[:, None], ops.iota(x, 1)])
    fusion.output(doubled := ops.cast(rows * 2, torch.float16))
    tile = rows.cache_after(op)
    tile.set_memory_type(MemoryType.Shared)
    tile.circular_buffer(2)
    tile.specialize("loader")
    doubled.split(0, 40)
    doubled.axis(0).parallelize(ParallelType.Queue)
    tile.compute_at(doubled, 1)
    for tensor in (doubled, *([tile] if op is LoadStoreOp.CpAsync else [])):
        tensor.merge(1)
        for place, factor in enumerate((8, 32, 2), 1):
            tensor.split(-place, factor)
        tensor.axis(-3).parallelize(ParallelType.TIDy)
        tensor.axis(-2).parallelize(ParallelType.TIDx)
    doubled.producers[0].compute_at(doubled, -1)
    kinds = [ParallelType.Bulk] * 2 if op is LoadStoreOp.Tma else [ParallelType.Vectorize]
    for place, kind in enumerate(kinds, 1):
        tile.axis(-place).parallelize(kind)
    device = support.device_for("sm_90a")
    data, picked = support.integers(30, 64, device=device), torch.randint(30, (130,)).to(device)
    support.assert_exact(fuser.compile(fusion, arch="sm_90a")(data, picked.int()), data[picked] * 2)
