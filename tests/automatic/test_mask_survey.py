"""Masks read from tensors: the tiles that they leave are listed on the device."""

import math

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.scheduler import mask_survey

ROWS, COLUMNS, SEEN = 200, 700, 512  # no row sees a column from SEEN on


@pytest.fixture
def small_masks_too(monkeypatch):
    monkeypatch.setattr(mask_survey, "_saving", lambda work, call: math.inf)
    monkeypatch.setattr("fuser.scheduler.kernels._splits", lambda counter, recipe: ())


def attention_under(mask_of, arch="sm_90a"):
    @fuser.fuse(arch=arch)
    def attend(q, k, v, *tables):
        s = ops.linear(q, k) * 0.125
        hidden = ~mask_of(*(ops.iota(s, dim) for dim in range(3)), *tables)
        return ops.matmul(ops.cast(ops.softmax(ops.where(~hidden, s, -math.inf), -1), v.dtype), v)

    return attend


def indices(*shape):
    return torch.meshgrid(*map(torch.arange, shape), indexing="ij")


def check(mask_of, *tables, arch="sm_90a", launches):
    """Values that no row sees are NaN, so visiting their tiles would show."""
    mask = mask_of(*indices(2, ROWS, COLUMNS), *tables)
    q, k, v = (support.random(2, n, 64, device="cpu") for n in (ROWS, COLUMNS, COLUMNS))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask
    )
    assert not mask[..., SEEN:].any()
    v[:, SEEN:] = math.nan
    with fuser.record() as launched:
        given = (t.to(support.device_for(arch)) for t in (q, k, v, *tables))
        out = attention_under(mask_of, arch)(*given)
    torch.testing.assert_close(out.cpu().double(), expected, atol=2e-3, rtol=0)
    assert len(launched) == launches


def in_one_document(h, i, j, of_rows, of_columns):
    return (of_rows[i] == of_columns[j]) & (j <= i + 300)


def in_blocks_of(size):
    return lambda h, i, j, table: table[h, i // size, j // size]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_100a"])
def test_a_document_mask_skips_the_other_documents(small_masks_too, arch):
    rows = torch.tensor([1] * 130 + [2] * 70)
    columns = torch.tensor([0] * 50 + [1] * 300 + [2] * 150 + [3] * 200)
    check(in_one_document, rows, columns, arch=arch, launches=3)


@pytest.mark.parametrize(("size", "launches"), [(128, 2), (48, 3)])
def test_a_table_of_blocks_is_read_at_its_own_grain(small_masks_too, size, launches):
    table = torch.rand(2, -(-ROWS // size), -(-COLUMNS // size)) < 0.5
    table[..., SEEN // size :] = False
    check(in_blocks_of(size), table, launches=launches)


def test_a_dense_mask_with_holes_and_empty_rows(small_masks_too):
    mask = torch.zeros(2, ROWS, COLUMNS, dtype=torch.bool)
    mask[0, :, 100:SEEN] = True
    mask[0, 77, 300] = False
    mask[1, 150:, 129:400] = torch.rand(50, 271) > 0.5
    check(lambda h, i, j, mask: mask, mask, launches=3)
