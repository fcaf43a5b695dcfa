"""No values in a tensor of indices, starts or lengths lead `gather` or `window` out of bounds."""

import random

import pytest
import support
import torch

import fuser
from fuser.language import ops

ROWS, WIDTH = 40, 32


def wild(rng, count, dtype, device):
    """Values near the ends of the type, of int32 and of the tensor."""
    least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    anchors = [least, greatest, -(2**32), -(2**31), 2**31, 2**32, 2**30, 2**27, 0, 0, 20, 20, ROWS]
    values = (rng.choice(anchors) + rng.randint(-20, 20) for _ in range(count))
    return torch.tensor([min(max(x, least), greatest) for x in values], dtype=dtype, device=device)


def rows_or_zeros(table, index, exists=True):
    exists = exists & (index >= 0) & (index < len(table))
    return table[index.where(exists, 0)] * exists[..., None]


def compiled(define, arch, *examples):
    fusion = fuser.Fusion()
    inputs = [fusion.input([None if n > 1 else 1 for n in x.shape], x.dtype) for x in examples]
    fusion.output(define(*inputs))
    return fuser.compile(fusion, arch=arch)


INDICES = {
    "plain": lambda i: i,
    "next": lambda i: i + 1,
    "mirrored": lambda i: 7 - i,
    "scaled": lambda i: i * 32 + 3,
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gather(dtype):
    rng, table = random.Random(0), support.integers(ROWS, WIDTH)

    def define(table, index):
        column = ops.iota(table, 1)
        return sum(ops.gather(table, [f(index), column]) for f in INDICES.values())

    index = wild(rng, 500, dtype, table.device)
    found = compiled(define, None, table, index[:, None])(table, index[:, None])
    support.assert_exact(found, sum(rows_or_zeros(table, f(index)) for f in INDICES.values()))


def test_gather_from_an_empty_table():
    table, index = (
        support.integers(0),
        wild(random.Random(0), 50, torch.int32, support.device_for()),
    )
    fusion = fuser.Fusion()
    fusion.output(
        ops.gather(fusion.input([None], table.dtype), [fusion.input([None], index.dtype)])
    )
    support.assert_exact(fuser.compile(fusion)(table, index), torch.zeros(50))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gathered_pages_of_a_factor(dtype):
    rng, (table, weight) = random.Random(0), (support.integers(n, WIDTH) for n in (ROWS, 16))
    pages = wild(rng, 60, dtype, table.device)[:, None, None]
    pages[::2] %= 7
    within = torch.arange(8, dtype=dtype, device=table.device)[:, None]

    def define(table, weight, pages, within):
        return ops.linear(ops.gather(table, [pages * 8 + within, ops.iota(table, 1)]), weight)

    inputs = table, weight, pages, within
    rows = rows_or_zeros(table, (pages * 8 + within)[..., 0])
    support.assert_exact(compiled(define, None, *inputs)(*inputs), rows.float() @ weight.float().T)


@pytest.mark.parametrize("arch, has_product", [("sm_80", False), ("sm_80", True), ("sm_90a", True)])
def test_window(arch, has_product):
    """Before a product, a window is loaded by cp.async or by TMA."""
    rng, device, count, extent = random.Random(0), support.device_for(arch), 60, 72
    table, weight = (support.integers(n, WIDTH, device=device) for n in (ROWS, 16))
    start, length = (wild(rng, count, torch.int32, device) for _ in range(2))
    length[::2] = 2**31 - 1

    def define(table, weight, start, length):
        rows = ops.window(table, 1, start, length, extent)
        return ops.linear(rows, weight) if has_product else rows

    inputs = table[None], weight, start[:, None, None], length[:, None, None]
    place = torch.arange(extent, device=device)
    rows = rows_or_zeros(table, start[:, None].long() + place, place < length[:, None]).float()
    expected = rows @ weight.float().T if has_product else rows
    support.assert_exact(compiled(define, arch, *inputs)(*inputs), expected)
