"""What the tiled scheduler makes one kernel of, around one or several products."""

import pytest
import support
import torch
import torch.nn.functional as F

import fuser
from fuser import ops

HALF = torch.float16
ARCHS = ["sm_90a", "sm_80"]
M, N, K = 150, 136, 200


def in_one_kernel(define, arch, *arguments):
    """Run `define` on inputs like these, with symbolic extents."""
    fusion = fuser.Fusion()
    results = define(*(fusion.input([None] * t.ndim, t.dtype) for t in arguments))
    for result in results if isinstance(results, tuple) else [results]:
        fusion.output(result)
    device = support.device_for(arch)
    with fuser.record() as launched:
        results = fuser.compile(fusion, arch=arch)(*(t.to(device) for t in arguments))
    (kernel,) = launched
    assert ("wgmma" if arch == "sm_90a" else "mma.sync") in kernel.cuda
    results = results if isinstance(results, tuple) else (results,)
    return *(result.cpu() for result in results), kernel


def integers(*shape, dtype=HALF):
    return support.integers(*shape, dtype=dtype, device="cpu")


def random(*shape):
    return support.random(*shape, device="cpu")


@pytest.mark.parametrize("arch", ARCHS)
def test_an_epilogue_takes_broadcast_and_full_inputs_and_gives_several_outputs(arch):
    def define(a, b, column, row, full):
        c = ops.linear(a, b, column) * ops.broadcast(row, [False, True])
        return ops.cast(ops.relu(c + full), HALF), c

    a, b, full = integers(M, K), integers(N, K), integers(M, N)
    column, row = integers(N), integers(M)
    first, second, _ = in_one_kernel(define, arch, a, b, column, row, full)
    c = (a.float() @ b.float().T + column) * row[:, None]
    support.assert_exact(second, c)
    support.assert_exact(first, (c + full).relu().half())


@pytest.mark.parametrize("arch", [*ARCHS, "sm_75", "sm_70"])
def test_prologues_that_do_not_keep_zero_are_masked_past_the_depth(arch):
    def define(a, shift, b):
        return ops.linear(a + shift + 1.0, b * b + 2.0)

    a, shift, b = integers(M, K), integers(K), integers(N, K)
    c, _ = in_one_kernel(define, arch, a, shift, b)
    support.assert_exact(c, (a + shift + 1).float() @ (b * b + 2).float().T)


@pytest.mark.parametrize("arch", ARCHS)
def test_int8_weights_are_dequantised_on_the_way_in(arch):
    def define(x, w, scale):
        return ops.linear(x, ops.cast(w, HALF) * ops.broadcast(scale, [False, True]))

    x, w, scale = integers(M, 208), integers(N, 208, dtype=torch.int8), integers(N)
    y, _ = in_one_kernel(define, arch, x, w, scale)
    support.assert_exact(y, x.float() @ (w * scale[:, None]).float().T)


@pytest.mark.parametrize("arch", ARCHS)
def test_swiglu_loads_the_shared_operand_once(arch):
    def define(x, gate, up):
        return ops.silu(ops.linear(x, gate)) * ops.linear(x, up)

    x, gate, up = random(M, K), random(N, K), random(N, K)
    y, kernel = in_one_kernel(define, arch, x, gate, up)
    expected = F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    torch.testing.assert_close(y.double(), expected, atol=2e-3, rtol=1e-4)
    assert kernel.schedule.count("_tile.set_memory_type") == 3


@pytest.mark.parametrize("arch", ARCHS)
def test_rows_of_a_product_that_fit_a_tile_are_normalised_in_it(arch):
    a, b = random(M, K), random(N, K)
    y, _ = in_one_kernel(lambda a, b: ops.layer_norm(ops.linear(a, b)), arch, a, b)
    expected = F.layer_norm(a.double() @ b.double().T, [N])
    torch.testing.assert_close(y.double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_scale_on_the_queries_and_a_gate_on_the_output(arch):
    def define(q, k, v, gate):
        p = ops.softmax(ops.linear(q * 0.125, k), -1)
        return ops.matmul(ops.cast(p, HALF), v) * ops.sigmoid(gate)

    q, k, v, gate = random(2, M, 64), random(2, K, 64), random(2, K, 64), random(2, M, 64)
    out, kernel = in_one_kernel(define, arch, q, k, v, gate)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(out.double(), expected * gate.double().sigmoid(), atol=1e-3, rtol=0)
    assert (".overlap()" in kernel.schedule) == (arch == "sm_90a")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("columns", [201, 70])
def test_rows_that_are_not_aligned_leave_through_patches(dtype, columns):
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, 64], torch.float16) for _ in "ab")
    fusion.output(ops.cast(ops.linear(a, b), dtype))
    program, a, b = fuser.compile(fusion), support.integers(150, 64), support.integers(columns, 64)
    support.assert_exact(program(a, b), a.float() @ b.float().T)
    large = fuser.compile(fusion, arch="sm_90a").kernels(
        *(support.meta(n, 64) for n in (8192, 9001))
    )
    assert "_patch" in large[0].cuda


def test_a_temporary_is_stored_with_the_padding_that_tma_needs(monkeypatch, free_launches):
    monkeypatch.setattr("fuser.scheduler.operands.LARGE_PRODUCT", 0)
    fusion = fuser.Fusion()
    x, w = fusion.input([2, 70, 75], torch.float16), fusion.input([75, 72], torch.float16)
    hidden = ops.cast(x - ops.max(x, 1, keepdim=True), torch.float16)
    fusion.output(ops.matmul(hidden, w))
    fusion.output(ops.matmul(ops.permute(hidden, [0, 2, 1]), hidden))
    program, x, w = fuser.compile(fusion), support.integers(2, 70, 75), support.integers(75, 72)
    hidden = (x - x.amax(1, keepdim=True)).float()
    for actual, expected in zip(
        program(x, w), (hidden @ w.float(), hidden.mT @ hidden), strict=True
    ):
        support.assert_exact(actual, expected)
    assert "TMA needs" not in str(program.plan(x, w))


def test_tma_stores_a_product_into_padded_rows(monkeypatch, free_launches):
    monkeypatch.setattr("fuser.scheduler.operands.LARGE_PRODUCT", 0)
    fusion = fuser.Fusion()
    x, w = (fusion.input([rows, 64], torch.float16) for rows in (520, 203))
    hidden = ops.cast(ops.linear(x, w), torch.float16)
    fusion.output(ops.matmul(ops.permute(hidden, [1, 0]), hidden))
    x, w = support.integers(520, 64), support.integers(203, 64)
    with fuser.record() as launched:
        result = fuser.compile(fusion, arch="sm_90a")(x, w)
    hidden = (x.float() @ w.float().T).half().float()
    support.assert_exact(result, hidden.T @ hidden)
    assert "tma_store_2d" in launched[0].cuda


def test_second_products_of_different_widths_each_store_by_their_own_rows(monkeypatch):
    monkeypatch.setattr("fuser.scheduler.planning.Refusal.__init__", pytest.fail)
    fusion = fuser.Fusion()
    shapes = (130, 16), (200, 16), (200, 32), (200, 12)
    q, k, *values = (fusion.input(shape, torch.float16) for shape in shapes)
    weights = ops.cast(ops.relu(ops.linear(q, k)), torch.float16)
    for v in values:
        fusion.output(ops.cast(ops.matmul(weights, v), torch.float16))
    q, k, *values = inputs = [support.integers(*shape).sign() for shape in shapes]
    with fuser.record() as launched:
        results = fuser.compile(fusion, arch="sm_90a")(*inputs)
    for result, v in zip(results, values, strict=True):
        support.assert_exact(result, (q.float() @ k.float().T).relu() @ v.float())
    assert len(launched) == 1
