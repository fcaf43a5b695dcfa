"""fuser.matmul, on small whole numbers, where every result is exact."""

import pytest
import support
import torch
from attention_reference import MAIN_TARGETS, OTHER_TARGETS, main_targets_or

import fuser

LAYOUTS = ["TT", "TN", "NT", "NN"]
main_targets = pytest.mark.parametrize("arch", MAIN_TARGETS)


def integers(arch, *shape, **options):
    return support.integers(*shape, device=support.device_for(arch), **options)


def laid_out(arch, layout, m, n, k, **options):
    a = integers(arch, m, k, **options) if layout[0] == "T" else integers(arch, k, m, **options).T
    b = integers(arch, k, n, **options) if layout[1] == "T" else integers(arch, n, k, **options).T
    return a, b


def check(arch, a, b, out_dtype=None):
    with fuser.record() as launched:
        c = fuser.matmul(a, b, out_dtype=out_dtype, arch=arch)
    assert c.dtype is (out_dtype or a.dtype)
    support.assert_exact(c, a.double() @ b.double())
    return launched


@main_targets
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_one_tensor_core_kernel(arch, layout):
    dtype = torch.bfloat16 if layout in ("TN", "NT") else torch.float16
    (kernel,) = check(arch, *laid_out(arch, layout, 136, 200, 72, dtype=dtype))
    instructions = {
        "sm_90a": ["wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier", "stmatrix"],
        "sm_80": ["mma.sync.aligned.m16n8k16", "cp.async", "ldmatrix"],
    }
    assert [name for name in instructions[arch] if name not in kernel.ptx] == []
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize("arch", OTHER_TARGETS)
@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_other_targets(arch, layout):
    (kernel,) = check(arch, *laid_out(arch, layout, 136, 72, 104))
    assert kernel.arch == arch
    assert "mma" in kernel.cuda


@main_targets
@pytest.mark.parametrize("sizes", [(137, 51, 65), (1, 1, 1), (3, 264, 8), (1, 72, 200)], ids=str)
def test_ragged_sizes(arch, sizes):
    check(arch, *laid_out(arch, "TT", *sizes))


@main_targets
def test_float32_result_is_not_rounded(arch):
    a, b = laid_out(arch, "TN", 72, 72, 136, dtype=torch.bfloat16, limit=100)
    check(arch, a, b, torch.float32)


@main_targets
@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 40, 24), (3, 24, 56)),
        ((2, 3, 40, 24), (2, 3, 24, 56)),
        ((2, 3, 40, 24), (24, 56)),
        ((40, 24), (3, 24, 56)),
        ((2, 1, 40, 24), (1, 3, 24, 56)),
        ((24,), (24,)),
        ((24,), (3, 24, 56)),
        ((3, 40, 24), (24,)),
    ],
    ids=str,
)
def test_batches_and_vectors(arch, shapes):
    check(arch, *(integers(arch, *shape) for shape in shapes))


@main_targets
def test_batches_that_do_not_fold(arch):
    check(arch, integers(arch, 2, 1, 2, 1, 8, 16), integers(arch, 2, 1, 2, 16, 8))


@main_targets
def test_strides_do_not_change_the_result(arch):
    b = integers(arch, 40, 48)
    for a in (
        integers(arch, 56, 40),
        integers(arch, 40, 56).T,
        integers(arch, 60, 64)[2:58, 8:48],
        integers(arch, 112, 120)[::2, ::3],
        integers(arch, 1, 40).expand(56, 40),
        integers(arch, 56, 1).expand(56, 40),
    ):
        check(arch, a, b)


def test_expanded_and_permuted_batches():
    a, b = integers(None, 16, 24).expand(3, 16, 24), integers(None, 24, 8).expand(3, 24, 8)
    check(None, a, b)
    check(None, a, integers(None, 3, 24, 8))
    check(None, integers(None, 16, 3, 24).transpose(0, 1), b)


@main_targets
@pytest.mark.parametrize("k", [64, 65])
def test_unaligned_start(arch, k):
    buffer = integers(arch, 64 * k + 1)
    for start in (0, 1):
        a = buffer[start : start + 64 * k].view(64, k)
        check(arch, a, a.T)


@main_targets
def test_offsets_past_32_bits(arch):
    device = support.device_for(arch)
    a = torch.empty_strided((3, 64), (2**30, 1), dtype=torch.float16, device=device)
    a.copy_(torch.tensor([[1.0], [2.0], [3.0]]))
    c = fuser.matmul(a, torch.ones(64, 8, dtype=torch.float16, device=device), arch=arch)
    assert c.tolist() == [[64] * 8, [128] * 8, [192] * 8]


@main_targets
@pytest.mark.parametrize(
    "shapes",
    [((4, 0), (0, 5)), ((0, 8), (8, 5)), ((0, 4, 8), (8, 5)), ((2, 0, 4, 8), (2, 1, 8, 5))],
    ids=str,
)
def test_size_zero(arch, shapes):
    check(arch, *(integers(arch, *shape) for shape in shapes))


@main_targets
def test_short_pipelines(arch):
    for k in (8, 64, 65, 128):
        ones = torch.ones(64, k, dtype=torch.float16, device=support.device_for(arch))
        assert fuser.matmul(ones, ones.T, arch=arch).unique().tolist() == [k]


@main_targets_or("sm_90a")
def test_deep_products_give_the_same_bits_every_time(arch):
    a, b = laid_out(arch, "TN", 16, 16, 4104)
    check(arch, a, b, torch.float32)
    a, b = a * 0.1, b * 0.3
    assert torch.equal(fuser.matmul(a, b, arch=arch), fuser.matmul(a, b, arch=arch))


@main_targets
def test_new_lengths_compile_a_handful_of_kernels(arch):
    b = integers(arch, 16, 16)
    lengths = range(1, 2001) if support.HAS_GPU else (1, 2, 7, 16, 33, 64, 100, 129, 250, 300)
    kernels = {k.cuda for m in lengths for k in check(arch, integers(arch, m, 16), b)}
    assert len(kernels) <= 6


def test_inputs_are_left_alone_and_results_are_new():
    a, b = integers(None, 16, 16), integers(None, 16, 16)
    before = a.clone(), b.clone()
    first, second = fuser.matmul(a, b), fuser.matmul(a, b)
    assert first.data_ptr() != second.data_ptr()
    assert torch.equal(a, before[0]) and torch.equal(b, before[1])


def test_parameters_serve_without_grad_mode():
    weight = torch.nn.Parameter(integers(None, 16, 16))
    with torch.no_grad():
        check(None, weight, weight)


@pytest.mark.gpu
@main_targets
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "sizes", [(4088, 4104, 1032), (16, 14336, 4096), (512, 512, 32768), (1001, 1003, 1005)], ids=str
)
def test_large(arch, layout, sizes):
    check(arch, *laid_out(arch, layout, *sizes, dtype=torch.bfloat16))


@pytest.mark.gpu
@main_targets
def test_batch_past_the_grid_limit(arch):
    check(arch, integers(arch, 70_000, 8, 16), integers(arch, 70_000, 16, 8))


@pytest.mark.gpu
@main_targets
def test_shared_memory_is_never_reused_too_early(arch):
    a, b = laid_out(arch, "TN", 2048, 2048, 1088, limit=1)
    expected = a.float() @ b.float()
    for _ in range(200):
        assert torch.equal(fuser.matmul(a, b, out_dtype=torch.float32, arch=arch), expected)


@pytest.mark.gpu
def test_graph_replays_follow_the_input():
    a, b = laid_out(None, "TN", 128, 128, 16384)
    check(None, a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = fuser.matmul(a, b)
    for _ in range(100):
        a.random_(-3, 4)
        graph.replay()
        support.assert_exact(c, a.float() @ b.float())
