"""Two short axes that strides cannot merge share the rows of a tile."""

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.scheduler import kernels, planning


def grouped_attention(size, is_biased=False):
    """Of [batch, key heads, group, queries, size]. Each query sees the keys up to its own."""
    fusion = fuser.Fusion()
    q = fusion.input([None, None, None, None, size], torch.float16, "q")
    k, v = (fusion.input([None, None, 1, None, size], torch.float16, name) for name in "kv")
    s = ops.linear(q * 0.5 if is_biased else q, k) * 0.25
    if is_biased:
        of_queries, of_heads = [None, None], [None, 1, None]
        s = s + fusion.input(of_queries, torch.float16) + fusion.input(of_heads, torch.float16)
        s = s + ops.exp(fusion.input([None, 1, 1], torch.float32)) * ops.iota(s, -1)
    ahead = ops.size(s, -1) - ops.size(s, -2)
    s = ops.where(ops.iota(s, -1) <= ops.iota(s, -2) + ahead, s, -torch.inf)
    fusion.output(ops.cast(ops.cast(ops.softmax(s, -1), torch.float16) @ v, torch.float16))
    return fusion


@pytest.fixture
def packed(monkeypatch):
    """Small calls have processors to spare, and would not pack."""

    def only_packed(*arguments):
        return [x for x in kernels.tiled_choices(*arguments) if x.recipe.packing]

    monkeypatch.setattr(planning, "tiled_choices", only_packed)


@pytest.mark.parametrize(
    ("arch", "group", "queries", "is_biased"),
    [
        ("sm_90a", 3, 21, True),
        ("sm_90a", 21, 3, False),
        ("sm_80", 7, 3, True),
    ],
)
def test_heads_and_queries_share_a_tile(packed, arch, group, queries, is_biased):
    def random(*shape, **options):
        return support.random(*shape, **options, device=support.device_for(arch))

    q = random(1, queries, 1, group, 32).permute(0, 2, 3, 1, 4)
    k, v = random(1, 1, 1, 150, 32), random(1, 1, 1, 150, 32)
    s, biases = q.float() @ k.float().mT * 0.25, []
    if is_biased:
        biases = [random(queries, 150), random(group, 1, 150)]
        biases.append(random(group, 1, 1, dtype=torch.float32) - 5)
        s = s / 2 + biases[0] + biases[1] + biases[2].exp() * torch.arange(150, device=q.device)
    s = s.masked_fill(torch.ones_like(s).triu(151 - queries).bool(), -torch.inf)
    program = fuser.compile(grouped_attention(32, is_biased), arch=arch)
    assert sum(x.config.tile is not None for x in program.plan(q, k, v, *biases).kernels) == 1
    ours = program(q, k, v, *biases).float()
    torch.testing.assert_close(ours, s.softmax(-1) @ v.float(), atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_last_few_rows_of_each_sequence_share_a_tile(packed, arch):
    fusion, device = fuser.Fusion(), support.device_for(arch)
    x, w = fusion.input([None] * 3, torch.float16), fusion.input([None] * 2, torch.float16)
    fusion.output(ops.relu(ops.linear(x, w) + fusion.input([None], torch.float16)))
    x, w, bias = (support.integers(*s, device=device) for s in ((19, 9, 72), (40, 72), (40,)))
    program, inputs = fuser.compile(fusion, arch=arch), (x[:, -5:], w, bias)
    assert program.plan(*inputs).kernels[0].config.tile
    support.assert_exact(program(*inputs), (x[:, -5:].float() @ w.float().T + bias).relu())


@pytest.mark.parametrize(("batch", "key_heads", "group"), [(16, 8, 4), (16, 1, 32)])
def test_four_queries_take_about_as_long_as_one(batch, key_heads, group):
    program = fuser.compile(grouped_attention(128), arch="sm_90a")
    cache = support.meta(batch, key_heads, 1, 16384, 128)

    def arguments(queries):
        q = support.meta(batch, queries, key_heads, group, 128).permute(0, 2, 3, 1, 4)
        return q, cache, cache

    one, four = (sum(x.estimated_us for x in program.plan(*arguments(n)).kernels) for n in (1, 4))
    assert four < 1.2 * one
    assert not any(kernel.spill_bytes for kernel in program.kernels(*arguments(4)))


def mixing():
    """One weight times many narrow matrices, with a value for each row and for each column."""
    fusion = fuser.Fusion()
    shapes = [None] * 3, [None] * 2, [None, 1], [None, 1, None]
    x, w, of_rows, of_columns = (fusion.input(shape, torch.float16) for shape in shapes)
    fusion.output(ops.cast(ops.relu(w @ x + of_rows) + of_columns, torch.float16))
    return fusion


@pytest.mark.parametrize(("arch", "columns"), [("sm_90a", 21), ("sm_90a", 8), ("sm_100a", 12)])
def test_narrow_matrices_that_meet_one_weight_share_a_tile(packed, arch, columns, monkeypatch):
    monkeypatch.setattr("fuser.scheduler.operands.LARGE_PRODUCT", 0)
    shapes = (35, 72, columns), (67, 72), (67, 1), (35, 1, columns)
    x, w, a, b = inputs = [support.integers(*s, device=support.device_for(arch)) for s in shapes]
    large = (2000, 512, columns), (256, 512), (256, 1), (2000, 1, columns)
    plan = fuser.compile(mixing(), arch=arch).plan(*(support.meta(*s) for s in large))
    program = fuser.compile(mixing(), arch=arch, plan=plan)
    assert program.plan(*inputs).kernels[-1].config.tile
    support.assert_exact(program(*inputs), (w.float() @ x.float() + a).relu() + b)


def test_the_weight_is_not_loaded_again_for_each_narrow_matrix():
    inputs = [support.meta(*s) for s in ((2000, 512, 14), (256, 512), (256, 1), (2000, 1, 14))]
    assert fuser.compile(mixing(), arch="sm_90a").plan(*inputs).kernels[-1].config.tile[1] > 32
