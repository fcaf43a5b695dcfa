"""How the operands of products, and the sources of their prologues, reach the tensor cores."""

import pytest
import support
import torch
from support import meta

import fuser
from fuser import ops
from fuser.language.ops import window
from fuser.scheduler import operands

HALF = torch.float16
ARCHS = ["sm_90a", "sm_80"]
M, N, K = 150, 200, 336


def program_of(define, arch, arguments):
    fusion = fuser.Fusion()
    results = define(*(fusion.input(list(t.shape), t.dtype) for t in arguments))
    for result in results if isinstance(results, tuple) else [results]:
        fusion.output(result)
    return fuser.compile(fusion, arch=arch)


def in_one_kernel(define, arch, *arguments):
    device = support.device_for(arch)
    with fuser.record() as launched:
        result = program_of(define, arch, arguments)(*(t.to(device) for t in arguments))
    (kernel,) = launched
    return result, kernel


def integers(*shape, dtype=HALF):
    return support.integers(*shape, dtype=dtype, device="cpu")


def tiles_by(instruction, kernel):
    lines = kernel.schedule.splitlines()
    return sum(f"cache_after(op=LoadStoreOp.{instruction}" in line for line in lines)


def assert_all_arrive_in_the_background(kernel, arch, tiles):
    assert tiles_by("Tma" if arch == "sm_90a" else "CpAsync", kernel) == tiles
    assert ("Role: loader" in kernel.cuda) == (arch == "sm_90a")


@pytest.mark.parametrize("arch", ARCHS)
def test_every_source_of_a_prologue_has_a_tile(arch):
    def define(x, y, z, shift, w):
        return ops.linear(x * y + x + ops.permute(z, [1, 0]) + shift + 1.0, w)

    x, y, z, shift, w = (
        integers(M, K),
        integers(M, K),
        integers(K, 152),
        integers(K),
        integers(N, K),
    )
    z = z[:, :M]
    result, kernel = in_one_kernel(define, arch, x, y, z, shift, w)
    support.assert_exact(result, (x * y + x + z.T + shift + 1).float() @ w.float().T)
    if support.device_for(arch) == "cpu":  # a copy to the GPU would not keep the padding of z
        assert_all_arrive_in_the_background(kernel, arch, tiles=4)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.uint8])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_sources_of_other_sizes_arrive_as_they_are(arch, dtype, is_transposed):
    x, w = integers(80, K, dtype=dtype), integers(N, K)
    x = x.T.contiguous().T if is_transposed else x
    result, kernel = in_one_kernel(lambda x, w: ops.linear(ops.cast(x, HALF), w), arch, x, w)
    support.assert_exact(result, x.float() @ w.float().T)
    assert_all_arrive_in_the_background(kernel, arch, tiles=2)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_prologue_on_the_weights_swaps_the_sides(arch):
    def define(x, a, b, bias):
        return ops.cast(ops.linear(x, a - b, bias), HALF)

    x, a, b, bias = integers(13, K), integers(136, K), integers(136, K), integers(136)
    result, kernel = in_one_kernel(define, arch, x, a, b, bias)
    support.assert_exact(result, x.float() @ (a - b).float().T + bias)
    assert_all_arrive_in_the_background(kernel, arch, tiles=3)


@pytest.mark.parametrize("arch", ARCHS)
def test_sources_may_each_lack_a_batch_dimension(arch):
    x, y, w = integers(2, 1, 70, K), integers(2, 70, K), integers(N, K)
    result, kernel = in_one_kernel(lambda x, y, w: ops.linear(x * y, w), arch, x, y, w)
    support.assert_exact(result, (x * y).float() @ w.float().T)
    assert_all_arrive_in_the_background(kernel, arch, tiles=3)


def scaled_in_groups(x, w, scale):
    rows, depth = w.shape
    groups = ops.cast(ops.view(w, [rows, depth // 128, 128]), HALF)
    scaled = groups * ops.broadcast(scale, [False, False, True])
    return ops.cast(ops.linear(x, ops.view(scaled, [rows, depth])), HALF)


def test_int8_weights_take_a_scale_for_each_group():
    x, w, scale = integers(9, 256), integers(N, 256, dtype=torch.int8), integers(N, 2)
    result, kernel = in_one_kernel(scaled_in_groups, "sm_90a", x, w, scale)
    support.assert_exact(result, x.float() @ (w * scale.repeat_interleave(128, 1)).float().T)
    assert_all_arrive_in_the_background(kernel, "sm_90a", tiles=2)


def gated(x, y, w):
    return ops.cast(ops.linear(ops.silu(x) * y, w), HALF)


def gated_by_halves(h, w):
    depth = w.shape[1]
    return gated(ops.slice(h, 1, 0, depth), ops.slice(h, 1, depth, 2 * depth), w)


REAL_SIZES = {
    gated: [meta(32768, 4096), meta(32768, 4096), meta(256, 4096)],
    gated_by_halves: [meta(32768, 8192), meta(256, 4096)],
    scaled_in_groups: [meta(16, 4096), meta(14336, 4096, dtype=torch.int8), meta(14336, 32)],
}


@pytest.mark.parametrize("define", REAL_SIZES)
def test_prologues_keep_loader_warps_and_stages_at_real_sizes(define):
    arguments = REAL_SIZES[define]
    program = program_of(define, "sm_90a", arguments)
    (planned,), (kernel,) = program.plan(*arguments).kernels, program.kernels(*arguments)
    assert planned.config.stages >= 3 and kernel.spill_bytes == 0
    assert_all_arrive_in_the_background(kernel, "sm_90a", 3)


# ---- Operands that TMA cannot load as they are ----


@pytest.mark.parametrize("stored", [(1, 1, 1), (1, 1, 512), (1, 520, 1), (2, 1, 512), (2, 520, 1)])
def test_an_expanded_operand_keeps_the_loader_warps(stored):
    w = meta(4096, 512)
    x = meta(*stored).expand(2, 520, 512)
    *_, kernel = program_of(ops.linear, "sm_90a", [x, w]).kernels(x, w)
    assert_all_arrive_in_the_background(kernel, "sm_90a", tiles=2)


@pytest.mark.parametrize("stored", [(1, 1, 1), (2, 1, 520), (2, 70, 1)])
def test_the_copy_of_an_expanded_operand_has_its_values(stored, monkeypatch):
    monkeypatch.setattr(operands, "LARGE_PRODUCT", 0)
    device = support.device_for("sm_90a")
    x, w = integers(*stored).to(device).expand(2, 70, 520), integers(520, 520).to(device)
    with fuser.record() as launched:
        result = program_of(ops.linear, "sm_90a", [x, w])(x, w)
    support.assert_exact(result, x.float() @ w.float().T)
    assert len(launched) == 2


@pytest.mark.parametrize(
    ("function", "shapes", "kernels"),
    [(fuser.matmul, [(264, 328), (328, 264)], 2), (fuser.attention, [(1, 1, 128, 64)] * 3, 1)],
)
def test_the_gradient_of_a_sum_keeps_the_loader_warps(function, shapes, kernels, monkeypatch):
    monkeypatch.setattr(operands, "LARGE_PRODUCT", 0)
    arguments = [support.integers(*shape).requires_grad_() for shape in shapes]
    result = function(*arguments)
    expected = torch.autograd.grad(result, arguments, torch.ones_like(result), retain_graph=True)
    with fuser.record() as launched:
        result.sum().backward()
    for argument, gradient in zip(arguments, expected, strict=True):
        # A row of an expanded gradient is summed in another order, which may change a last bit.
        torch.testing.assert_close(argument.grad, gradient, rtol=2**-10, atol=1e-6)
    products = [kernel for kernel in launched if "wgmma" in kernel.cuda]
    assert len(products) == kernels and all("Role: loader" in kernel.cuda for kernel in products)


def test_rows_with_windows_of_their_own_are_not_loaded_as_boxes():
    def define(x, start, length, w):
        return ops.linear(window(x, 1, start, length, 64), w)

    x, w = integers(136, 72).T, integers(N, 64)
    start, length = torch.arange(72).int()[:, None] % 9, torch.full((72, 1), 64).int()
    result, kernel = in_one_kernel(define, "sm_90a", x, start, length, w)
    support.assert_exact(result, x.gather(1, start + torch.arange(64)).float() @ w.float().T)
    assert "wgmma" in kernel.cuda


# ---- Results ----


@pytest.mark.parametrize(("arch", "rows"), [("sm_90a", 136), ("sm_90a", 264), ("sm_100a", 136)])
def test_a_result_and_its_transpose_both_leave_by_tma(arch, rows):
    def define(x, w):
        y = ops.cast(ops.linear(x, w), HALF)
        return y, ops.permute(y, [0, 2, 1])

    x, w = integers(2, rows, K), integers(136, K)
    (y, transposed), kernel = in_one_kernel(define, arch, x, w)
    support.assert_exact(y, x.float() @ w.float().T)
    support.assert_exact(transposed, y.mT)
    assert kernel.schedule.count("cache_before(op=LoadStoreOp.Tma") == 2
    assert ("stmatrix_x4_trans" in kernel.cuda) == (arch == "sm_90a")


@pytest.mark.parametrize("rows, columns, depth", [(152, 200, 64), (152, 200, K)])
def test_what_each_step_reads_beside_the_operands_has_a_tile(rows, columns, depth):
    def define(x, w, pairs, of_columns):
        scores = x @ ops.permute(w, [0, 2, 1])
        return ops.max(scores * ops.abs(of_columns) + ops.permute(pairs, [1, 0]), -1)

    x, w = integers(2, rows, depth), integers(2, columns, depth)
    pairs, of_columns = integers(columns, rows), integers(columns)
    arguments = [t.to(support.device_for("sm_90a")) for t in (x, w, pairs, of_columns)]
    with fuser.record() as launched:
        result = program_of(define, "sm_90a", arguments)(*arguments)
    scores = x.float() @ w.float().mT * of_columns.abs() + pairs.T
    support.assert_exact(result, scores.amax(-1))
    assert max(tiles_by("Tma", kernel) for kernel in launched) == 4


@pytest.mark.gpu
def test_no_stage_is_refilled_while_reads_of_it_queue_behind_global_loads():
    fusion = fuser.Fusion()
    shapes = [64, 784, 768], [768], [64, 1, 768], [768], [192, 768], [64, 784, 192]
    x, gain, scale, shift, w, skip = (fusion.input(shape, torch.float16) for shape in shapes)
    fusion.output(skip + ops.linear(ops.cast(gain * x * scale + shift + x, torch.float16), w))
    inputs = x, gain, scale, shift, w, skip = [support.integers(*shape) for shape in shapes]
    expected = skip + (gain * x * scale + shift + x).double() @ w.double().T
    program = fuser.compile(fusion)
    for _ in range(50):
        support.assert_exact(program(*inputs), expected)
