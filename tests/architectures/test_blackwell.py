"""sm_100a: tcgen05.mma into tensor memory. With no Blackwell at hand, this runs on the emulator."""

import pytest
import support
import torch
from architectures.group_schedules import (
    chained,
    changed,
    check_chained,
    check_exact_matmul,
    check_refusal,
    check_scores,
    issue_as,
    scaled_scores,
    tiled_matmul,
)
from architectures.harness import ALL_LAYOUTS
from architectures.steps import matmul_fusion, multiply

import fuser
from fuser import LoadStoreOp, MemoryType, MmaLayout, MmaMacro, MmaOptions, ParallelType, ops
from fuser.scheduler import schedule_attention

ARCH, MMA = "sm_100a", "tcgen05.mma.cta_group::1.kind::f16"
TALL, SHORT = MmaMacro.Blackwell_128_64_16, MmaMacro.Blackwell_64_64_16
DEVICE = support.device_for(ARCH)
ROLES = {"loader": "loader", "issuer": "issuer"}


@pytest.fixture(autouse=True)
def launched():
    """Every kernel of every case builds a cubin for sm_100a, and spills nothing."""
    with fuser.record() as kernels:
        yield kernels
    for kernel in kernels:
        assert kernel.built_for == ARCH and kernel.cubin.startswith(b"\x7fELF")
        assert kernel.spill_bytes == 0


# ---- Scheduled by hand ----


def test_scaled_scores_from_unswizzled_k_major_tiles():
    macro = MmaMacro.Blackwell_128_128_16
    check_scores(macro, ARCH, [MMA, "0x08200490", "tcgen05.ld.sync.aligned.32x32b"])


def test_64_rows_take_half_of_each_warps_lanes():
    check_scores(MmaMacro.Blackwell_64_72_16, ARCH, [MMA, "16x32bx2"], dtype=torch.float16)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzled_tiles(swizzle):
    check_scores(MmaMacro.Blackwell_128_16_16, ARCH, [MMA], depth=64, swizzle=swizzle)


@pytest.mark.parametrize(("macro", "layout"), [(TALL, MmaLayout.TT), (SHORT, MmaLayout.NN)])
def test_the_main_threads_issue_behind_cp_async(macro, layout):
    fusion = tiled_matmul(macro, layout, LoadStoreOp.CpAsync)
    check_exact_matmul(fusion, ARCH, layout, [MMA, "cp.async.cg", "tcgen05_wait"])


def test_the_main_threads_issue_behind_tma():
    check_exact_matmul(tiled_matmul(TALL), ARCH, MmaLayout.TN, [MMA, "tcgen05_wait"])


@pytest.mark.parametrize(("macro", "blocks"), [(TALL, "Persistent"), (SHORT, "Queue")])
def test_an_issuing_warp_fills_two_accumulators(macro, blocks):
    fusion = tiled_matmul(macro, MmaLayout.NT, accumulators=2, blocks=ParallelType[blocks], **ROLES)
    check_exact_matmul(fusion, ARCH, MmaLayout.NT, [MMA, "tcgen05_allocate<128, 1>"])


@pytest.mark.parametrize(("macro", "memory"), [(SHORT, "Tensor"), (TALL, "Shared")])
def test_a_product_feeds_another(macro, memory):
    check_chained(chained(macro, MemoryType[memory]), ARCH, [MMA])


@pytest.mark.parametrize(("macro", "groups"), [(TALL, 1), (SHORT, 2)])
def test_a_rolled_softmax_rescales_tensor_memory(macro, groups):
    fusion = chained(macro, MemoryType.Tensor, softmax=True, groups=groups)
    check_chained(fusion, ARCH, [MMA, "tcgen05.st"], softmax=True)


def round_trip(dtype):
    """From registers to tensor memory and back."""
    fusion = fuser.Fusion()
    x = fusion.input([128, 48], dtype, "x")
    fusion.output(y := x * 2.0)
    stored = (loaded := x.cache_after()).cache_after()
    held = stored.cache_after()
    stored.set_memory_type(MemoryType.Tensor)
    for tensor in (loaded, stored, held, y):
        tensor.apply_mma_swizzle(MmaOptions(MmaMacro.Blackwell_128_48_16))
    return fusion


def test_floats_come_back_from_tensor_memory():
    x = support.random(128, 48, dtype=torch.float32, device=DEVICE)
    support.assert_exact(fuser.compile(round_trip(x.dtype), arch=ARCH)(x), 2 * x)


# ---- Refusals ----


def refused(fusion, words):
    check_refusal(fusion, ARCH, words)


def test_hopper_has_no_tcgen05():
    check_refusal(scaled_scores(TALL), "sm_90a", "sm_90a has no Blackwell_128_64_16")


def test_the_accumulator_is_in_tensor_memory():
    fusion = changed(scaled_scores(TALL), "scores", "set_memory_type", MemoryType.Local)
    refused(fusion, r"sums into tensor memory.*set_memory_type\(MemoryType.Tensor\)")


def test_the_operands_are_not_in_registers():
    refused(chained(TALL, MemoryType.Local), "and A from there or from Tensor memory")


def test_tensor_memory_holds_only_products_and_copies():
    fusion = changed(chained(TALL, MemoryType.Tensor), "relu", "set_memory_type", MemoryType.Tensor)
    refused(fusion, "relu .* cannot be in Tensor memory: only a product")


def test_tensor_memory_has_one_layout():
    refused(changed(scaled_scores(TALL), "scores", "set_storage", None, 32), "layout is fixed")


def test_tensor_memory_is_read_into_registers():
    fusion = changed(scaled_scores(TALL), "scores_cache", "set_memory_type", MemoryType.Shared)
    refused(fusion, "scores is in Tensor memory, which only an MMA or a copy")


def test_four_warps_reach_tensor_memory():
    fusion = scaled_scores(TALL, lay_out=False)
    fusion["scaled"].axis(0).parallelize(ParallelType.TIDx)
    refused(fusion, "TIDx must be 32 and TIDy 4, not 128 and 4")


def test_a_warp_reaches_only_its_own_lanes():
    fusion = scaled_scores(TALL, lay_out=False)
    for tensor in (fusion["scores_cache"], fusion["scaled"]):
        tensor.split(0, 4)  # neighbouring rows go to different warps
        for axis, kind in enumerate((ParallelType.TIDx, ParallelType.TIDy, ParallelType.Vectorize)):
            tensor.axis(axis).parallelize(kind)
    refused(fusion, "cannot reach scores in Tensor memory: each warp must take a quarter")


def test_only_blackwell_has_tensor_memory():
    check_refusal(round_trip(torch.float32), "sm_90a", "which needs sm_100a, not sm_90a")


@pytest.mark.parametrize(
    ("dtype", "words"), [(torch.int8, "holds floats"), (torch.float16, "must be float32")]
)
def test_what_tensor_memory_takes_and_gives(dtype, words):
    refused(round_trip(dtype), words)


def test_one_thread_issues():
    fusion = chained(SHORT, MemoryType.Tensor, groups=2)
    fusion["scores"].axis(2).parallelize(ParallelType.TIDz)
    refused(fusion, "One thread issues the MMA scores .* no TID axis")


def test_an_instructions_columns_are_neighbours():
    fusion = matmul_fusion(m=128, n=128, k=16)
    total = fusion["c"].cache_before()
    total.split(1, 2)
    total.reorder({2: 0})
    issue_as(total, TALL)
    fusion["c"].apply_mma_swizzle(MmaOptions(MmaMacro.Blackwell_128_128_16))
    refused(fusion, "The N of c_local .* must be neighbouring columns")


def test_a_block_has_512_columns():
    fusion = tiled_matmul(MmaMacro.Blackwell_128_256_16, accumulators=3, **ROLES)
    refused(fusion, r"needs 768 columns of tensor memory \(c_local 768\), and a block has 512")


def test_two_accumulators_need_an_issuing_warp():
    refused(tiled_matmul(TALL, accumulators=2), "2 stages in Tensor memory.*specialize")


def test_an_issuing_warp_needs_tma():
    fusion = tiled_matmul(TALL, op=LoadStoreOp.CpAsync, issuer="issuer")
    refused(fusion, "'issuer' reads a_cache, which must therefore arrive by TMA")


def test_an_issuing_warp_does_not_lag():
    refused(changed(tiled_matmul(TALL, **ROLES), "c_local", "overlap"), "only a plain MMA can")


def test_warpgroups_do_not_take_turns():
    refused(changed(tiled_matmul(TALL), "c_local", "take_turns"), "no take_turns with it")


# ---- Scheduled automatically ----


def integers(*shape, **options):
    return support.integers(*shape, device=DEVICE, **options)


@ALL_LAYOUTS
def test_automatic_matmul(layout, launched):
    m, n, k = 264, 136, 200
    a = integers(m, k) if layout.a_is_k_major else integers(k, m).T
    b = integers(n, k).T if layout.b_is_k_major else integers(k, n)
    support.assert_exact(fuser.matmul(a, b, arch=ARCH), a.float() @ b.float())
    (kernel,) = launched
    for text in ("specialize('loader')", "specialize('issuer')", "Persistent"):
        assert text in kernel.schedule
    assert "tcgen05.mma" in kernel.cuda and "tma_store" in kernel.cuda


def test_a_large_matmul_fills_tensor_memory_with_two_accumulators():
    big = support.meta(8192, 8192)
    (kernel,) = fuser.compile(matmul_fusion(), arch=ARCH).kernels(big, big)
    assert "tcgen05_mma_256x256" in kernel.cuda and "tcgen05_allocate<512, 2>" in kernel.cuda
    assert kernel.spill_bytes == 0


def test_odd_sizes_and_addresses(launched):
    a = integers(2, 131, 78, dtype=torch.bfloat16)[..., 1:]
    b = integers(77, 45, dtype=torch.bfloat16)
    support.assert_exact(fuser.matmul(a, b, arch=ARCH), a.float() @ b.float())
    assert MMA in launched[0].cuda and "tma_load" not in launched[0].cuda


def run_as_one_kernel(define, inputs, launched):
    with fuser.Fusion() as fusion:
        fusion.output(define(*(fusion.input([None] * x.ndim, x.dtype) for x in inputs)))
    result = fuser.compile(fusion, arch=ARCH)(*inputs)
    (kernel,) = launched
    assert "tcgen05.mma" in kernel.cuda
    return result


def test_two_products_and_an_epilogue(launched):
    def gated(x, w, u, bias):
        return ops.relu(ops.matmul(x, w) + bias) * ops.matmul(x, u)

    inputs = integers(136, 72), integers(72, 200), integers(72, 200), integers(200)
    x, w, u, bias = (each.float() for each in inputs)
    support.assert_exact(
        run_as_one_kernel(gated, inputs, launched), (x @ w + bias).relu() * (x @ u)
    )


def test_a_prologue_that_is_not_zero_past_the_end(launched):
    a, b = integers(136, 72), integers(72, 40, dtype=torch.int8)
    result = run_as_one_kernel(
        lambda a, b: ops.matmul(a + 1, ops.cast(b, torch.float16) - 2), [a, b], launched
    )
    support.assert_exact(result, (a.float() + 1) @ (b.float() - 2))


PROLOGUES = {  # the layer on x and y, what its first factor is, and how they lie
    "two sources": (lambda x, y: ops.relu(x) * y, lambda x, y: x.relu() * y, lambda t: t),
    "transposed": (lambda x, y: x + y + 1, lambda x, y: x + y + 1, lambda t: t.T.contiguous().T),
    "bytes": (lambda x, y: ops.cast(x, torch.float16), lambda x, y: x, lambda t: t.to(torch.int8)),
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_a_prologue_goes_from_tma_through_registers_to_tensor_memory(name):
    prologue, expected, stored = PROLOGUES[name]
    inputs = x, y, w = stored(integers(136, 208)), stored(integers(136, 208)), integers(40, 208)
    with fuser.Fusion() as fusion:
        a, b, c = (fusion.input([None, None], each.dtype) for each in inputs)
        fusion.output(ops.linear(prologue(a, b), c))
    schedule_attention(fusion, *inputs, arch=ARCH)
    with fuser.record() as launched:
        result = fuser.compile(fusion, arch=ARCH)(*inputs)
    support.assert_exact(result, expected(x.float(), y.float()) @ w.float().T)
    assert "_ts_" in launched[0].cuda.partition("Role: issuer")[2]


def test_a_row_reduction_of_a_product(launched):
    a, b = integers(136, 64), integers(200, 64)
    result = run_as_one_kernel(lambda a, b: ops.max(multiply(a, b)[0], [1]), [a, b], launched)
    support.assert_exact(result, (a.float() @ b.float().T).amax(1))


def test_rows_too_long_for_a_thread_go_to_mma_sync():
    with fuser.Fusion() as fusion:
        a, b = (fusion.input(shape, torch.float16) for shape in ([None, 64], [64, 192]))
        fusion.output(ops.softmax(ops.matmul(a, b), -1))
    (kernel,) = fuser.compile(fusion, arch=ARCH).kernels(
        support.meta(512, 64), support.meta(64, 192)
    )
    assert "mma.sync" in kernel.cuda


@pytest.mark.parametrize("size", [64, 128])
def test_long_attention_has_two_warpgroups_that_only_compute(size):
    with fuser.Fusion() as fusion:
        q, k, v = (fusion.input([None, None, size], torch.float16) for _ in "qkv")
        fusion.output(ops.cast(ops.softmax(ops.linear(q, k), -1), torch.float16) @ v)
    (kernel,) = fuser.compile(fusion, arch=ARCH).kernels(*[support.meta(64, 4096, size)] * 3)
    main, _, helpers = kernel.cuda.partition("__global__")[2].partition("// Role")
    assert "if (warp < 8)" in main and not kernel.spill_bytes
    assert "tcgen05_mma" in helpers and "tcgen05_mma" not in main and "sync_named" not in main
    assert "fma.rn.f32x2" in kernel.cuda and "tile_max_chains" in main


@pytest.mark.parametrize(("size", "is_causal"), [(128, True), (36, False)])
def test_automatic_attention(size, is_causal, launched):
    """Heads of 36 are not aligned for TMA."""
    q, k, v = (support.random(1, 2, length, size, device=DEVICE) for length in (264, 264, 264))
    k = k * torch.linspace(1, 6, 264).to(k)[:, None]  # so that the maximum keeps moving
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=is_causal
    )
    actual = fuser.attention(q, k, v, is_causal=is_causal, arch=ARCH)
    torch.testing.assert_close(actual.double(), expected, atol=1e-3, rtol=1e-3)
    (kernel,) = launched
    assert "_ts_" in kernel.cuda and ("issuer" in kernel.schedule) == (size == 128)
