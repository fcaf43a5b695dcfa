"""MXFP8, MXFP4 and NVFP4. Blackwell's MMAs for them run on the emulator."""

import pytest
import torch
import torch.nn.functional as F
from architectures.group_schedules import check_refusal, issue_as, load_together, shared_tile
from architectures.steps import bind
from formats.microscaling import E4M3, E8M0, FP4, KINDS, linear, quantised, scaled, spread
from support import assert_exact, device_for, integers, meta

import fuser
from fuser import LoadStoreOp, MemoryType, MmaMacro, MmaOptions, ops

BLACKWELL = "sm_100a"


def fusion_of(define, inputs, is_fixed=False):
    with fuser.Fusion() as fusion:
        shapes = (list(x.shape) if is_fixed else [None] * x.ndim for x in inputs)
        fusion.output(define(*map(fusion.input, shapes, (x.dtype for x in inputs))))
    return fusion


def check(define, inputs, expected, arch=BLACKWELL, is_fixed=False, **config):
    fusion, inputs = fusion_of(define, inputs, is_fixed), [x.to(device_for(arch)) for x in inputs]
    program = fuser.compile(fusion, arch=arch)
    if config:
        program = fuser.compile(fusion, plan=program.plan(*inputs).with_kernel(0, **config))
    with fuser.record() as kernels:
        assert_exact(program(*inputs), expected)
    return kernels[0].cuda


# ---- The formats ----


def test_every_fp4_and_e8m0():
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    both = torch.stack([numbers[codes.long() & 15], numbers[codes.long() >> 4]], 1).view(32, 16)
    check(lambda x: ops.unpack(x, 0).float(), [codes.view(FP4)], both, "sm_80")
    check(lambda x: x * 1.0, [codes.view(E8M0)], codes.view(E8M0).float(), "sm_80")


def test_a_cast_to_e8m0_rounds_as_torch_does():
    edges = [0.0, 2.0**-127, 1.5 * 2.0**-127, 2.0**-130, 1.5, 3.0, 3e38, torch.inf, torch.nan]
    x = torch.cat([torch.tensor(edges), torch.randn(64) * 100])
    check(lambda x: ops.cast(x, E8M0).float(), [x], x.to(E8M0).float(), "sm_80")


def test_e8m0_has_no_zero_to_pad_a_sum_with():
    x = torch.zeros(3, 37, dtype=torch.uint8).view(E8M0)
    check(lambda x: ops.sum(x * 2.0**127, [1]), [x], torch.full((3,), 37.0), "sm_80")


def test_a_row_of_fp4_out_of_range_is_zero():
    pairs, _, _ = quantised("mxfp4", 4, 32)
    rows, values = torch.tensor([2, 9, -7], dtype=torch.int32), torch.zeros(3, 32)
    values[0] = fuser.fuse(lambda x: ops.unpack(x).float(), arch="sm_80")(pairs)[2]

    def picked(pairs, rows):
        numbers = ops.unpack(pairs)
        return ops.gather(numbers, [rows[:, None], ops.iota(numbers, 1)]).float()

    check(picked, [pairs, rows], values, "sm_80")


@pytest.mark.parametrize(
    "misuse",
    [lambda x: x + 1, lambda x: x.float(), lambda x: x.sum(), lambda x: ops.unpack(x).to(FP4)],
)
def test_pairs_must_be_unpacked_first(misuse):
    with pytest.raises(fuser.DefinitionError, match=r"ops\.unpack gives them"):
        fusion_of(misuse, [meta(4, 4, dtype=FP4)])


# ---- Scheduled automatically ----


@pytest.mark.parametrize(
    ("kind", "arch", "depth", "instruction"),
    [
        ("mxfp8", BLACKWELL, 176, "kind::mxf8f6f4"),  # its scales' rows are not whole words
        ("mxfp4", BLACKWELL, 480, "kind::mxf4."),
        ("nvfp4", BLACKWELL, 320, "kind::mxf4nvf4"),
        ("mxfp8", "sm_90a", 96, "bf16"),
        ("nvfp4", "sm_80", 80, "f16"),
    ],
)
def test_matmul(kind, arch, depth, instruction):
    (a, of_a, x), (b, of_b, y) = (quantised(kind, rows, depth) for rows in (136, 72))
    a, of_a, b, of_b = (each.to(device_for(arch)) for each in (a, of_a, b, of_b))
    with fuser.record() as kernels:
        c = fuser.matmul(a, b.T, scale_a=of_a, scale_b=of_b.T, out_dtype=torch.float32, arch=arch)
    assert_exact(c, x @ y.T)
    assert instruction in kernels[0].cuda


@pytest.mark.parametrize("kind", KINDS)
def test_large_products_take_pairs_of_blocks_and_spill_nothing(kind):
    inputs = [x.to("meta").new_empty(8192, 64 * x.shape[1]) for x in quantised(kind, 1, 128)[:2]]
    (kernel,) = fuser.compile(fusion_of(linear, inputs * 2), arch=BLACKWELL).kernels(*inputs * 2)
    assert "tcgen05_mma_256x" in kernel.cuda and "cp_async_front" in kernel.cuda
    assert not kernel.spill_bytes


def by_a_view(x, scales):
    return (ops.unpack(x).view(*scales.shape, 16) * scales[..., None].abs()).view(x.shape[0], -1)


def with_a_second_scale(x, scales):
    return ops.unpack(x).float() * (scales.float().abs() * 2).repeat_interleave(16, 1)


def from_tiles(x, scales):
    """As cuBLAS stores them."""
    return scaled(x, scales.view(-1, 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128, 16))


@pytest.mark.parametrize("spelling", [by_a_view, with_a_second_scale, from_tiles])
def test_spellings(spelling):
    (a, of_a, x), (b, of_b, y) = (quantised("nvfp4", 128, 256) for _ in "ab")
    if spelling is from_tiles:
        of_a = of_a.view(1, 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128, 16)
    expected = x @ y.T * (2 if spelling is with_a_second_scale else 1)
    cuda = check(
        lambda a, of_a, b, of_b: ops.linear(spelling(a, of_a), scaled(b, of_b)),
        [a, of_a, b, of_b],
        expected,
        is_fixed=True,
    )
    assert "kind::mxf4nvf4" in cuda and cuda.count("cp_async_front(") > 2


def test_a_pair_of_blocks_reads_no_scale_past_the_depth():
    (a, of_a, x), (b, of_b, y) = (quantised("mxfp8", rows, 416) for rows in (136, 24))
    padded = F.pad(of_a.view(torch.uint8), (0, 3), value=255).view(E8M0)  # with NaN

    def define(a, of_a, b, of_b):
        return ops.linear(a * spread(of_a)[:, : a.shape[1]], scaled(b, of_b))

    config = {"tile": (128, 32, 128), "cluster": 2, "stages": 2}
    cuda = check(define, [a, padded, b, of_b], x @ y.T, is_fixed=True, **config)
    assert "cta_group::2.kind::mxf8f6f4" in cuda


def test_a_split_depth():
    (*a, x), (*b, y) = (quantised("nvfp4", rows, 1344) for rows in (8, 40))
    assert "kind::mxf4nvf4" in check(linear, [*a, *b], x @ y.T, split=2)


def test_experts():
    (a, of_a, x), (b, of_b, y) = quantised("mxfp4", 170, 256), quantised("mxfp4", 3, 40, 256)
    cuda = check(
        lambda a, of_a, b, of_b, ends: ops.grouped_matmul(
            scaled(a, of_a), scaled(b, of_b).mT, ends
        ),
        [a, of_a, b, of_b, torch.tensor([30, 30, 165], dtype=torch.int32)],
        torch.cat([x[:30] @ y[0].T, x[30:165] @ y[2].T, torch.zeros(5, 40)]),
    )
    assert "kind::mxf4." in cuda


def test_fp4_weights_beside_16_bit_rows():
    x, (w, of_w, y) = integers(8, 256, dtype=torch.bfloat16), quantised("mxfp4", 72, 256)
    expected = x.float().cpu() @ y.T
    check(lambda x, *w: ops.linear(x, scaled(*w).bfloat16()), [x, w, of_w], expected, "sm_90a")


def test_decoding_overlaps_its_mmas_at_any_depth():
    inputs = meta(512, 8192, dtype=torch.bfloat16), meta(8192, 4096, dtype=FP4)
    inputs += (meta(8192, 256, dtype=E8M0),)
    fusion = fusion_of(lambda x, *w: ops.linear(x, scaled(*w).bfloat16()), inputs)
    (kernel,) = fuser.compile(fusion, arch="sm_90a").kernels(*inputs)
    assert "wgmma" in kernel.cuda and "serialized" not in kernel.log


# ---- Scheduled by hand ----


def by_hand(inputs, macro, block):
    fusion = fusion_of(lambda *x: linear(*x).named("product") + 1, inputs, is_fixed=True)
    sums = fusion["product"].take_scales()
    a, b, *scales = sums.producers
    sums.cache_after()
    for factor in (a, b):
        load_together(shared_tile(factor.producers[0], 128))
    for scale in scales if block else ():
        tile = scale.cache_after(LoadStoreOp.CpAsync)
        tile.set_memory_type(MemoryType.Shared)
        tile.hold_scales(block)
        tile.split(-1, 4)
        bind(tile, Vectorize=-1)
    issue_as(sums, macro)
    for tensor in (x for x in fusion.tensors if x.dtype is torch.float32 and x is not sums):
        tensor.apply_mma_swizzle(MmaOptions(macro))
    return fusion


def test_by_hand():
    (*a, x), (*b, y) = (quantised("nvfp4", rows, 256) for rows in (128, 48))
    fusion = by_hand([*a, *b], MmaMacro.BlackwellNvfp4_128_48_32, 8)
    inputs = (each.to(device_for(BLACKWELL)) for each in (*a, *b))
    assert_exact(fuser.compile(fusion, arch=BLACKWELL)(*inputs), x @ y.T + 1)


def test_refusals():
    inputs = [x for rows in (128, 48) for x in quantised("nvfp4", rows, 256)[:2]]
    other = by_hand(inputs, MmaMacro.BlackwellMxfp4_128_48_32, 8)
    check_refusal(other, BLACKWELL, "needs a scale of .*e8m0fnu for each 16 elements")
    check_refusal(by_hand(inputs, MmaMacro.BlackwellNvfp4_128_48_32, 0), BLACKWELL, "hold_scales")
    with pytest.raises(fuser.ScheduleError, match="not constant on each 16"):
        by_hand(inputs, MmaMacro.BlackwellNvfp4_128_48_32, 16)
    plain = fusion_of(ops.linear, [meta(8, 32, dtype=E4M3)] * 2)
    with pytest.raises(fuser.ScheduleError, match="No MMA takes the scales"):
        plain.outputs[0].take_scales()


@pytest.mark.parametrize("rows", [1, 128])
@pytest.mark.parametrize("is_signed", [True, False])
def test_the_signs_of_nvfp4_scales_count_unless_abs_is_taken(is_signed, rows):
    (a, of_a, x), (b, of_b, y) = (quantised("nvfp4", count, 256) for count in (rows, 48))
    signs = torch.randint(2, of_b.shape) * 2 - 1

    def signed(a, of_a, b, of_b):
        pairs = (a, of_a), (b, of_b)
        return ops.linear(*(ops.unpack(t) * s.repeat_interleave(16, -1) for t, s in pairs))

    inputs = a, of_a, b, (of_b.float() * signs).to(E4M3)
    y = y * signs.repeat_interleave(16, -1) if is_signed else y
    check(signed if is_signed else linear, inputs, x @ y.T)
