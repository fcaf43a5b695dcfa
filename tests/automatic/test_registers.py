"""No automatic kernel spills at real sizes."""

import re
from functools import partial

import pytest
import support
import torch
from support import meta

import fuser
from fuser import ops
from fuser.benchmark import rows
from fuser.benchmark.setting import Setting

HALF, FLOAT = torch.bfloat16, torch.float32
M, N = 8192, 4096
BIAS, TILE = meta(N, dtype=HALF), meta(M, N, dtype=HALF)
SCALES, ROW_SCALES = meta(N, dtype=FLOAT), meta(M, 1, dtype=FLOAT)


def half(tensor):
    return ops.cast(tensor, HALF)


def transposed(tensor):
    return ops.permute(tensor, [1, 0])


EPILOGUES = {
    "gelu": (lambda y, b: [half(ops.gelu(y + b))], BIAS),
    "tanh gelu": (lambda y, b: [half(ops.gelu(y + b, "tanh"))], BIAS),
    "gelu and its input": (lambda y, b: [half(ops.gelu(y + b)), half(y + b)], BIAS),
    "gelu and a residual": (lambda y, b, r: [half(ops.gelu(y + b) + r)], BIAS, TILE),
    "gelu in float32": (lambda y: [ops.gelu(y)],),
    "transposed": (lambda y, b: [half(transposed(ops.relu(y + b)))], BIAS),
    "both ways": (lambda y: [half(y), transposed(half(y))],),
    "residual": (lambda y, b, r: [half(y + b + r)], BIAS, TILE),
    "residual in float32": (lambda y, b, r: [y + b + r], BIAS, meta(M, N, dtype=FLOAT)),
    "gate": (lambda y, b, g, r: [half(ops.sigmoid(y + b) * g + r)], BIAS, TILE, TILE),
    "scales": (lambda y, a, s, b: [half(y * a * s + b)], ROW_SCALES, SCALES, BIAS),
    "softplus": (lambda y, b: [half(ops.log(ops.exp(y + b) + 1.0))], BIAS),
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(EPILOGUES)))
def test_an_ordinary_epilogue_does_not_spill(number, name):
    """Extents are symbolic, which takes more registers. The depth decides for or against teams."""
    epilogue, *sides = EPILOGUES[name]
    depth = 4096 if number % 2 else 1024
    arguments = [meta(M, depth, dtype=HALF), meta(N, depth, dtype=HALF), *sides]
    fusion = fuser.Fusion()
    x, w, *others = (
        fusion.input([1 if size == 1 else None for size in t.shape], t.dtype) for t in arguments
    )
    for result in epilogue(ops.linear(x, w), *others):
        fusion.output(result)
    (kernel,) = fuser.compile(fusion, arch="sm_90a").kernels(*arguments)
    assert "wgmma" in kernel.cuda and kernel.spill_bytes == 0


def test_the_short_erf_is_within_the_rounding_of_its_result():
    fusion = fuser.Fusion()
    fusion.output(ops.cast(ops.erf(fusion.input([None], FLOAT)), torch.float16))
    sizes = torch.cat(
        [torch.logspace(-4, 0.8, 4000), torch.tensor([0, 1e30, torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes]).to(support.device_for())
    with fuser.record() as launched:
        result = fuser.compile(fusion)(x)
    assert "coarse_erf" in launched[0].cuda
    most = 2**-11 + 2**-14
    torch.testing.assert_close(result.double(), x.double().erf(), rtol=most, atol=0, equal_nan=True)


def in_float32(function, x):
    fusion = fuser.Fusion()
    fusion.output(function(fusion.input([None], FLOAT)))
    with fuser.record() as launched:
        result = fuser.compile(fusion)(x.to(support.device_for()))
    return result.cpu(), launched[0].cuda


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_wave_is_accurate_near_zero_and_far_from_it(name):
    zeros = torch.arange(0, 21000, 37) * (torch.pi / 2)
    far = torch.tensor([0, 32768, 32769, 1e7, 3e38, torch.inf, torch.nan, 1])
    x = torch.cat([torch.logspace(-30, 4.5, 1500), torch.linspace(0, 7, 1500), zeros, far])
    x = torch.cat([x, -x])
    result, cuda = in_float32(getattr(ops, name), x)
    exact = getattr(torch, name)(x.double())
    assert "near_sine" in cuda and result.nan_to_num().abs().max() == 1
    assert torch.equal(result[x == 0].signbit(), exact[x == 0].signbit())
    torch.testing.assert_close(result.double(), exact, rtol=2**-22, atol=0, equal_nan=True)


def test_log1p_is_accurate_everywhere():
    ends = torch.tensor([0, 1e-42, 0.5, 1, 3.4e38, torch.inf, torch.nan])
    sizes = torch.cat([torch.logspace(-30, 30, 1000), torch.linspace(0, 2, 1001), ends])
    x = torch.cat([sizes, -sizes])
    result, _ = in_float32(ops.log1p, x)
    exact = x.double().log1p()
    torch.testing.assert_close(result.double(), exact, rtol=2**-21, atol=0, equal_nan=True)


def spills_of(function, *shapes, trains=True):
    inputs = [meta(*shape, dtype=HALF).requires_grad_(trains) for shape in shapes]
    with fuser.building_for("H100") as kernels:
        result = function(*inputs)
        if trains:
            result.backward(torch.empty_like(result))
    assert any("wgmma" in kernel.cuda for kernel in kernels)
    return sum(kernel.spill_bytes for kernel in kernels if "wgmma" in kernel.cuda)


def test_the_gradients_of_causal_attention_do_not_spill():
    attend = partial(fuser.attention, is_causal=True)
    assert spills_of(attend, *[(4, 32, 4096, 64)] * 3) == 0


def test_the_gradients_of_attention_without_guards_do_not_spill():
    attend = fuser.fuse(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v)
    assert spills_of(attend, *[(2, 16, 4096, 64)] * 3) == 0


def test_dropout_does_not_spill():
    attend = partial(fuser.attention, dropout_p=0.1)
    assert spills_of(attend, *[(4, 32, 4096, 64)] * 3, trains=False) == 0


def test_a_centred_product_does_not_spill():
    @fuser.fuse
    def layer(x, w, gain):
        shuffled = (x @ w.mT).view(16, 64, 64, 2, 2, 256).transpose(2, 3).reshape(16, 128, 128, 256)
        return torch.nn.functional.layer_norm(shuffled, (256,), gain)

    assert spills_of(layer, (16, 64, 64, 256), (1024, 256), (256,), trains=False) == 0


def test_slabs_of_rows_do_not_keep_all_their_biases():
    layer = fuser.fuse(lambda x, w, b: torch.tanh(torch.nn.functional.linear(x, w, b)))
    assert spills_of(layer, (16, 1024, 768), (768, 768), (768,), trains=False) == 0


def test_a_loader_of_two_sets_of_gathered_rows_does_not_spill():
    fusion, inputs = rows.definition("unseen/edge-messages")
    kernels = fuser.compile(fusion, arch="sm_90a").kernels(*inputs)
    assert not any(kernel.spill_bytes for kernel in kernels)


@pytest.mark.parametrize("name", ["convnext-mlp", "edge-messages", "interest-pooling"])
def test_the_gradients_of_a_layer_do_not_spill(name):
    """They have an exact erf between products, two scattered tiles, and two prologues."""
    with fuser.building_for("H100") as kernels:
        rows.ROWS[f"trained/{name}"](Setting("meta")).ours["fuser"]()
    assert kernels and not any(kernel.spill_bytes for kernel in kernels)


@pytest.mark.parametrize("size", [128, 256])
def test_a_loader_that_looks_up_packed_sequences_does_not_spill(size):
    cuts = meta(17, dtype=torch.int32)
    attend = partial(fuser.attention, cu_seqlens_q=cuts, cu_seqlens_k=cuts, is_causal=True)
    assert spills_of(attend, *[(32768, 16, size)] * 3, trains=False) == 0


def test_the_gradients_of_packed_sequences_with_small_heads_do_not_spill():
    cuts = meta(17, dtype=torch.int32)
    attend = partial(fuser.attention, cu_seqlens_q=cuts, cu_seqlens_k=cuts, is_causal=True)
    assert spills_of(attend, *[(32768, 16, 64)] * 3) == 0


@pytest.mark.parametrize("key_heads", [16, 4])
def test_the_gradients_of_attention_under_a_dense_mask_do_not_spill(key_heads):
    """With shared heads there are three helper roles."""
    mask = meta(2, 1, 4096, 4096, dtype=torch.bool)
    attend = partial(fuser.attention, attn_mask=mask, enable_gqa=True)
    assert spills_of(attend, (2, 16, 4096, 128), *[(2, key_heads, 4096, 128)] * 2) == 0


def test_attention_under_a_dense_mask_in_odd_rows_does_not_spill():
    attend = partial(fuser.attention, attn_mask=meta(4, 1, 1001, 1001, dtype=torch.bool))
    assert spills_of(attend, *[(4, 16, 1001, 128)] * 3, trains=False) == 0


@pytest.mark.parametrize("gpu", ["A100", "H100"])
def test_causal_attention_by_warps_does_not_spill(gpu):
    q = meta(4, 16, 4096, 128, dtype=HALF)
    with fuser.building_for(gpu) as kernels:
        fuser.attention(q, q, q, is_causal=True, arch="sm_80")
    assert [kernel.spill_bytes for kernel in kernels] == [0]


def test_tiles_without_negative_indices_read_a_table_without_tests():
    """The first tiles of keys have no negative index for the last queries, and the others some."""
    q, k, v = (
        support.random(1, 1, 256, 32, dtype=HALF, device=support.device_for()) for _ in "qkv"
    )
    table = support.random(512, dtype=FLOAT, device=q.device)
    with fuser.record() as launched:
        result = fuser.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[i - j])
    places = torch.arange(256, device=q.device)
    scores = q.double() @ k.double().mT / 32**0.5 + table[places[:, None] - places]
    torch.testing.assert_close(result.double(), scores.softmax(-1) @ v.double(), rtol=0, atol=2**-7)
    assert re.search(r"=\s+\(&score_mod_0\[", launched[0].cuda)


def test_the_gradients_of_a_loss_with_many_conditions_do_not_spill():
    @fuser.fuse
    def loss(x, w, targets):
        logits = (x @ w.mT).float()
        return (torch.nn.functional.softplus(logits) - logits * targets.detach()).sum(-1)

    assert spills_of(loss, (65536, 256), (1203, 256), (65536, 1203)) == 0


def in_tiles_of_a_large_call(fusion, large, small):
    """The result and the kernel, at sizes that suit the emulator."""
    plan = fuser.compile(fusion, arch="sm_90a").plan(*large)
    with fuser.record() as launched:
        result = fuser.compile(fusion, plan=plan)(*small)
    return result, launched[0]


def test_a_parted_sweep_loads_each_fragment_ahead():
    def slope(where, y, t):
        return where(
            y > 2,
            t,
            where(y > 1, y * t, where(y > 0, y, where(y > -1, -t, where(y > -2, y + t, y - t)))),
        )

    fusion = fuser.Fusion()
    x, w = (fusion.input([None, 256], HALF) for _ in "xw")
    fusion.output(half(slope(ops.where, ops.linear(x, w), fusion.input([None, None], HALF))) @ w)
    large = [meta(*shape, dtype=HALF) for shape in ((65536, 256), (1203, 256), (65536, 1203))]
    device = support.device_for("sm_90a")
    x, w, t = (
        torch.randint(-1, 2, shape).to(device, HALF)
        for shape in ((130, 256), (139, 256), (130, 139))
    )
    result, kernel = in_tiles_of_a_large_call(fusion, large, (x, w, t))
    exact = slope(torch.where, x.double() @ w.double().T, t.double()) @ w.double()
    support.assert_exact(result, exact)
    assert "keep_apart();" in kernel.cuda and re.search(r"_cache\[32\];", kernel.cuda)


def test_attention_with_a_bias_in_odd_rows_does_not_spill():
    attend = fuser.fuse(lambda q, k, v, bias: (q @ k.mT / 8 + bias).softmax(-1) @ v)
    assert spills_of(attend, *[(8, 16, 1001, 64)] * 3, (16, 1001, 1001)) == 0


def test_guarded_loads_that_are_used_in_order_give_the_same_values():
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, None, 64], HALF) for _ in "qkv")
    scores = q @ ops.permute(k, [0, 2, 1]) / 8 + fusion.input([None, None], HALF)
    fusion.output(half(ops.softmax(scores, -1)) @ v)
    large = [*[meta(128, 1001, 64, dtype=HALF)] * 3, meta(1001, 1001, dtype=HALF)]
    device = support.device_for("sm_90a")
    q, k, v = (support.random(1, 139, 64, dtype=HALF, device=device) for _ in "qkv")
    bias = support.random(139, 139, dtype=HALF, device=device)
    result, kernel = in_tiles_of_a_large_call(fusion, large, (q, k, v, bias))
    exact = (q.double() @ k.double().mT / 8 + bias).softmax(-1) @ v.double()
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=2**-7)
    assert "computed_here" in kernel.cuda


def test_a_mask_that_is_read_in_parts_gives_the_same_values(monkeypatch):
    monkeypatch.setattr("fuser.scheduler.mask_survey._saving", lambda work, call: torch.inf)
    large = [*[meta(4, 16, 1001, 128, dtype=HALF)] * 3, meta(4, 1, 1001, 1001, dtype=torch.bool)]
    plan = fuser.attention.plan(*large, arch="sm_90a")
    device = support.device_for("sm_90a")
    q, k, v = (support.random(2, 2, 139, 128, dtype=HALF, device=device) for _ in "qkv")
    mask = support.random(2, 1, 139, 139, dtype=HALF, device=device) > 0
    with fuser.record() as launched:
        result = fuser.attention(q, k, v, mask, arch="sm_90a", plan=plan)
    scores = (q.double() @ k.double().mT / 128**0.5).where(mask, -torch.inf)
    torch.testing.assert_close(result.double(), scores.softmax(-1) @ v.double(), rtol=0, atol=2**-7)
    assert re.search(r"keep_apart\(\);[^}]*load_if", launched[-1].cuda)


def test_float32_attention_does_not_spill():
    q = meta(4, 16, 2048, 64, dtype=FLOAT)
    with fuser.building_for("H100") as kernels:
        fuser.attention(q, q, q)
    assert [kernel.spill_bytes for kernel in kernels] == [0]


def test_a_parted_exact_product_is_as_accurate():
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, None, 64], FLOAT) for _ in "qkv")
    fusion.output(ops.softmax(q @ ops.permute(k, [0, 2, 1]) / 8, -1) @ v)
    q, k, v = (
        support.random(1, 70, 64, dtype=FLOAT, device=support.device_for("sm_90a")) for _ in "qkv"
    )
    large = [meta(128, 1500, 64, dtype=FLOAT)] * 3
    result, kernel = in_tiles_of_a_large_call(fusion, large, (q, k, v))
    exact = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=2**-19)
    assert "keep_apart();" in kernel.cuda
