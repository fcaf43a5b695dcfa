"""Masks read from tensors: their tiles are classified on the device."""

import math

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.scheduler import mask_survey

ROWS, COLUMNS = 200, 1100


@pytest.fixture(autouse=True)
def survey_small_masks(monkeypatch):
    monkeypatch.setattr(mask_survey, "_LEAST_SCORES", 0)


def masked_attention(mask_of, *shapes_and_types):
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, None, 64], torch.float16) for _ in range(3))
    mask = mask_of(*(fusion.input(*each) for each in shapes_and_types))
    p = ops.softmax(ops.where(mask, ops.linear(q, k) * 0.125, -math.inf), -1)
    fusion.output(ops.matmul(ops.cast(p, torch.float16), v))
    return fuser.compile(fusion, arch="sm_90a")


def check(program, mask, *tables):
    """Values in tiles that no row sees are NaN, so visiting one would show."""
    device = support.device_for("sm_90a")
    q, k, v = (support.random(2, n, 64, device="cpu") for n in (ROWS, COLUMNS, COLUMNS))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask
    )
    assert not mask[..., 896:].any()
    v[:, 896:] = math.nan
    with fuser.record() as launched:
        out = program(*(t.to(device) for t in (q, k, v, *tables)))
    torch.testing.assert_close(out.cpu().double(), expected, atol=2e-3, rtol=0)
    assert sum("wgmma" in kernel.cuda for kernel in launched) == 1


def test_a_document_mask_skips_the_other_documents():
    program = masked_attention(ops.eq, ([None, 1], torch.int64), ([None], torch.int64))
    rows = torch.tensor([1] * 130 + [2] * 70)[:, None]
    columns = torch.tensor([0] * 150 + [1] * 400 + [2] * 300 + [3] * 250)
    check(program, rows == columns, rows, columns)


def test_a_boolean_mask_with_holes_and_empty_rows():
    program = masked_attention(lambda mask: mask, ([None] * 3, torch.bool))
    mask = torch.zeros(2, ROWS, COLUMNS, dtype=torch.bool)
    mask[0, :, 100:800] = True
    mask[0, 77, 300] = False
    mask[1, 150:, 129:700] = torch.rand(50, 571) > 0.5
    check(program, mask, mask)
