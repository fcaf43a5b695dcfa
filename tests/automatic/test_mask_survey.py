"""Masks read from tensors: the tiles that they leave are listed on the device."""

import math

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.scheduler import mask_survey

ROWS, COLUMNS, SEEN = 200, 700, 512  # no row sees a column from SEEN on
DOCUMENTS = (
    torch.tensor([1] * 130 + [2] * 70),
    torch.tensor([0] * 50 + [1] * 300 + [2] * 150 + [3] * 200),
)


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


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"] if support.HAS_GPU else ["sm_80"])
def test_a_document_mask_skips_the_other_documents(small_masks_too, arch):
    check(in_one_document, *DOCUMENTS, arch=arch, launches=3)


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


def test_a_split_kernel_lists_the_tiles_of_each_part(monkeypatch):
    monkeypatch.setattr(mask_survey, "_saving", lambda work, call: math.inf)
    monkeypatch.setattr("fuser.scheduler.kernels._MARGIN", 0.1)  # so that a split wins
    # In another type, or it would find the plan of an earlier test.
    check(in_one_document, *(x.int() for x in DOCUMENTS), launches=5)


def test_gradients_walk_the_lists_of_the_keys(small_masks_too):
    device = support.device_for("sm_90a")
    document = torch.tensor([0] * 140 + [1] * 160, device=device)
    mask = (document[:, None] == document).tril()
    operands = [support.random(1, 1, 300, 64, device=device).requires_grad_() for _ in range(3)]
    with fuser.record() as launched:
        out = fuser.attention(
            *operands,
            mask_mod=lambda b, h, i, j: (document[i] == document[j]) & (j <= i),
            arch="sm_90a",
        )
        ours = torch.autograd.grad(out.sum(), operands)
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in operands), mask)
    torch.testing.assert_close(ours, torch.autograd.grad(exact.sum(), operands), atol=1e-2, rtol=0)
    assert sum(kernel.name.endswith("_lists") for kernel in launched) >= 2


# ---- Plans ----


def plan_under(mask_of, *tables, length=8192, size=128):
    operands = [torch.empty(32, length, size, dtype=torch.bfloat16, device="meta")] * 3
    return attention_under(mask_of).plan(*operands, *(x.to("meta") for x in tables))


def test_heads_that_share_a_mask_share_its_lists():
    mask = torch.empty(8192, 8192, dtype=torch.bool, device="meta").expand(32, -1, -1)
    assert [x.blocks for x in plan_under(lambda h, i, j, mask: mask, mask).kernels][1] == 64


def test_a_short_call_is_not_surveyed():
    document = torch.empty(256, dtype=torch.int64)
    assert len(plan_under(in_one_document, document, document, length=256).kernels) == 1


@pytest.mark.parametrize("depth", [40, 104])
def test_a_long_condition_is_planned_quickly_and_stored_at_most_once_for_all_heads(depth):
    def mask_of(h, i, j, document):
        visible = document[i] == document[j]
        for step in range(depth // 2):
            visible = visible & (visible | (j > step))
        return visible

    plan = plan_under(mask_of, torch.empty(8192, dtype=torch.int32))
    assert len(plan.kernels) == 3 if depth == 40 else plan.scratch_bytes < 5 * 8192**2


def test_tiles_keep_within_the_blocks_of_a_table():
    plan = plan_under(in_blocks_of(128), torch.empty(32, 64, 64, dtype=torch.bool), size=64)
    assert [x.config.tile for x in plan.kernels] == [None, (128, 128, 64)]


# ---- By hand ----


def listed_sums(filler=0.0, tile=(1, 4)):
    fusion = fuser.Fusion()
    x, lists = fusion.input([None, None], torch.float32), fusion.input([None, None], torch.int32)
    masked = ops.where(x > 0, x, filler)
    fusion.output(total := ops.sum(masked, 1))
    total.split(1, 4)
    x.compute_at(total, 2)
    masked.visit(1, lists, tile)
    return fuser.compile(fusion)


def test_no_list_leads_outside_a_tensor():
    x = torch.tensor(
        [[1.0, 1, -1, -1, 10, 10, -10, -10, 100, -50]] * 4, device=support.device_for()
    )
    lists = [[2, 0, 5], [-1, 0, 0], [2**31 - 1, -7, 2**31 - 2], [1, 2, 0]]
    sums = listed_sums()(x, torch.tensor(lists, dtype=torch.int32, device=x.device))
    assert sums.tolist() == [2 + 50, 0, 2 + 100 + 2, 20]  # past a list's end, entries are 0


@pytest.mark.parametrize("change", [{"filler": 1.0}, {"tile": (1, 8)}])
def test_lists_that_no_loop_can_follow_are_refused(change):
    inputs = (torch.empty(4, 32, dtype=x, device="meta") for x in (torch.float32, torch.int32))
    with pytest.raises(fuser.ScheduleError, match="No loop can follow the lists"):
        listed_sums(**change).plan(*inputs)
