"""Products of FP8, int8 and float32, by the planner."""

import contextlib

import pytest
import torch
from support import assert_exact, device_for, integers, meta

import fuser
from fuser import ops

E4M3, E5M2, INT8, FLOAT = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.float32


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def error(actual, expected):
    return ((actual.cpu().double() - expected.cpu()).norm() / expected.cpu().norm()).item()


def normal(*shape, dtype=FLOAT):
    return torch.randn(shape).to(dtype).to(device_for())


def in_blocks(scale, x, block=128):
    for dim in range(scale.ndim):
        if scale.shape[dim] not in (1, x.shape[dim]):
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, x.shape[dim])
    return x.double() * scale


@pytest.mark.parametrize(
    ("arch", "types", "layout", "instruction"),
    [
        ("sm_90a", (E4M3, E5M2), "TN", "wgmma_64x64_e4m3_e5m2_ss"),
        ("sm_90a", (INT8, INT8), "TT", "s8_rs"),
        ("sm_90a", (FLOAT, FLOAT), "NT", "tf32_rs"),
        ("sm_100a", (E5M2, E4M3), "TN", "kind::f8f6f4"),
        ("sm_100a", (FLOAT, FLOAT), "NN", "kind::tf32"),
        ("sm_89", (E4M3, E4M3), "NN", "m16n8k32"),
        ("sm_80", (INT8, INT8), "TN", "m16n8k32"),
        ("sm_80", (FLOAT, FLOAT), "TT", "m16n8k8"),
        ("sm_80", (E4M3, E5M2), "TT", "m16n8k16"),
        ("sm_75", (INT8, INT8), "TN", "m16n8k8"),
    ],
)
def test_each_target_takes_its_best_instruction(arch, types, layout, instruction):
    m, n, k, device = 48, 48, 144, device_for(arch)
    a, b = (
        integers(size, k, dtype=t, device=device) for size, t in zip((m, n), types, strict=True)
    )
    a = a if layout[0] == "T" else a.T.contiguous().T
    b = b.T.contiguous() if layout[1] == "T" else b.T
    with precision("high"), fuser.record() as launched:
        c = fuser.matmul(a, b, out_dtype=None if types[0] is INT8 else FLOAT, arch=arch)
    assert_exact(c, a.double() @ b.double())
    assert instruction in launched[0].cuda


def test_int8_sums_are_exact_beyond_float32():
    a = torch.full((16, 2049), 127, dtype=INT8, device=device_for("sm_75"))
    assert (fuser.matmul(a, a.T, arch="sm_75") == 2049 * 127**2).all()


def test_a_long_fp8_sum_keeps_its_small_terms():
    a, b = (normal(8, 4096).abs().to(E4M3) for _ in "ab")
    (kernel,) = fuser.fuse(lambda a, b: ops.linear(a, b), arch="sm_90a").kernels(
        meta(4096, 4096, dtype=E4M3), meta(4096, 4096, dtype=E4M3)
    )
    assert "_partial" in kernel.cuda
    assert error(fuser.matmul(a, b.T, out_dtype=FLOAT), a.double() @ b.double().T) < 1e-3


@pytest.mark.parametrize(
    ("dtype", "of_a", "of_b"),
    [(E4M3, (), ()), (E4M3, (40, 3), (3, 2)), (INT8, (40, 1), (1, 136))],
    ids=["tensor", "blocks", "rows"],
)
def test_scales(dtype, of_a, of_b):
    a, b = integers(40, 272, dtype=dtype), integers(136, 272, dtype=dtype).T
    scale_a, scale_b = (2.0 ** integers(*shape, dtype=FLOAT) for shape in (of_a, of_b))
    with fuser.record() as launched:
        c = fuser.matmul(a, b, scale_a=scale_a, scale_b=scale_b)
    assert c.dtype is torch.bfloat16 and len(launched) == 1 and "tf32" not in launched[0].cuda
    assert_exact(c, in_blocks(scale_a, a) @ in_blocks(scale_b, b))


def by_repeating(x, scale):
    return x * scale.repeat_interleave(128, 1)


def by_viewing(x, scale):
    return (x.float().view(x.shape[0], -1, 128) * scale[..., None]).view(x.shape)


@pytest.mark.parametrize("scaled", [by_repeating, by_viewing])
def test_a_users_block_scales_move_in_any_spelling(scaled):
    @fuser.fuse(arch="sm_90a")
    def layer(x, w, of_x, of_w):
        return (scaled(x, of_x) @ (w * of_w[:, None]).mT).bfloat16()

    x = meta(4096, 4096, dtype=E4M3)
    (kernel,) = layer.kernels(x, x, meta(4096, 32, dtype=FLOAT), meta(4096, dtype=FLOAT))
    assert "_e4m3_ss" in kernel.cuda


def test_the_scales_of_groups_move_too():
    @fuser.fuse(arch="sm_90a")
    def experts(x, w, ends, of_x, of_w):
        return ops.grouped_matmul(by_repeating(x, of_x), (w * of_w).mT, ends)

    x, w = integers(40, 256, dtype=E4M3), integers(2, 16, 256, dtype=E4M3)
    of_x, of_w = (2.0 ** integers(*shape, dtype=FLOAT, limit=1) for shape in ((40, 2), (2, 16, 1)))
    with fuser.record() as launched:
        y = experts(x, w, torch.tensor([13, 40], dtype=torch.int32, device=x.device), of_x, of_w)
    x, w = in_blocks(of_x, x), w.double() * of_w
    assert_exact(y, torch.cat([x[:13] @ w[0].T, x[13:] @ w[1].T]))
    assert ["_e4m3_ss" in kernel.cuda for kernel in launched] == [True]


def quantised(x, block):
    """FP8 values and their scales, for each block of a row."""
    blocks = x.float().view(x.shape[0], -1, block)
    scale = blocks.abs().amax(-1, keepdim=True) / 448
    return (blocks / scale).to(E4M3).view(x.shape), scale.squeeze(-1)


def test_a_layer_quantises_its_input_and_its_result():
    def layer(x, w):
        x, scale = quantised(x, 128)
        return quantised(by_repeating(x.float(), scale) @ w.float().mT, 128)

    large = meta(8192, 4096, dtype=torch.bfloat16), meta(4096, 4096, dtype=E4M3)
    plan = fuser.fuse(layer, arch="sm_90a").plan(*large)
    assert len(plan.kernels) == 2 and plan.scratch_bytes < 1.1 * 8192 * 4096, plan
    x, w = normal(24, 256, dtype=E4M3).bfloat16(), normal(256, 256, dtype=E4M3)
    x[:, 0], x[:, 128] = 14, 28  # so that no value lies between two of FP8's
    (values, scale), expected = fuser.fuse(layer)(x, w), layer(x, w)
    assert error(scale, expected[1].double()) < 1e-3
    assert error(values, expected[0].double()) < 1e-2


def test_float32_follows_the_precision_at_each_call():
    a, b = normal(24, 64).abs(), normal(24, 64).abs().T
    exact = a.double() @ b.double()
    assert error(fuser.matmul(a, b), exact) <= 2 * error(a @ b, exact)
    with precision("high"):
        rounded = fuser.matmul(a, b)
    assert 1e-6 < error(rounded, exact) < 1e-4  # cut off, the operands would be 7e-4 too small


@pytest.mark.parametrize("in_pieces", [False, True])
def test_exact_float32_keeps_infinities_and_nan(in_pieces, monkeypatch):
    monkeypatch.setattr("fuser.scheduler.planning.AS_IT_STANDS", 1e3 if in_pieces else 0)
    a, b = normal(16, 32), normal(32, 16)
    a[0, 0], a[1, 1], a[2, 2], a[3], b[0, 1], b[1, 2] = torch.inf, -torch.inf, torch.nan, 0, 0, 1
    a[3, 3], b[3, 3], a[4], b[4, 5] = 1e30, 3e30, 0, torch.inf
    a[4, 5], b[5] = torch.finfo(FLOAT).max, 0.5
    fusion = fuser.Fusion()
    fusion.output(ops.matmul(*(fusion.input([None, None], FLOAT) for _ in "ab")))
    with fuser.record() as launched:
        c = fuser.compile(fusion)(a, b)
    assert len(launched) == (3 if in_pieces else 1)
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(c, expected, rtol=2e-6, atol=2e-6, equal_nan=True)


def test_float32_gradients():
    a, b = (normal(*shape).requires_grad_() for shape in ((16, 24), (24, 16)))
    grad = normal(16, 16)
    fuser.matmul(a, b).backward(grad)
    assert error(a.grad, grad.double() @ b.double().T) < 3e-7
    assert error(b.grad, a.double().T @ grad.double()) < 3e-7


def test_attention_in_float32_is_one_exact_kernel():
    q, k, v = (normal(1, 1, 40, 16) for _ in "qkv")
    with fuser.record() as launched:
        out = fuser.attention(q, k, v, is_causal=True)
    wide = (x.double() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True)
    assert len(launched) == 1 and error(out, expected) < 5e-7


def test_gradients_of_float32_attention_store_no_scores():
    attend = fuser.fuse(
        lambda *x: torch.nn.functional.scaled_dot_product_attention(*x), arch="sm_90a"
    )
    operands = [meta(2, 16, 2048, 128, dtype=FLOAT).requires_grad_() for _ in "qkv"]
    assert attend.backward_plan(*operands).scratch_bytes < operands[0].nbytes


@pytest.mark.parametrize(
    ("types", "options", "words"),
    [
        ((E4M3, INT8), {}, "b is torch.int8, but must be torch.float8_e4m3fn or"),
        ((E4M3, E4M3), {"scale_a": torch.ones(16, 5)}, r"\[16, 5\].*blocks of 128, \[1, 2\]"),
        ((E4M3, E4M3), {"scale_b": torch.ones(16)}, "It needs no dimensions, or b's"),
        ((E4M3, E4M3), {"scale_a": torch.ones(()).half()}, "must be torch.float32"),
        ((FLOAT, FLOAT), {"out_dtype": torch.int32}, "out_dtype must be"),
    ],
)
def test_refusals_say_what_would_fit(types, options, words):
    a, b = torch.zeros(16, 256, dtype=types[0]), torch.zeros(256, 16, dtype=types[1])
    with pytest.raises(fuser.InputError, match=words):
        fuser.matmul(a, b, **options)
