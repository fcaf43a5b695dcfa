"""The tiling helpers' axis order, MmaBuilder, and what schedule_matmul takes and refuses."""

import re

import pytest
import support
import torch
from architectures.harness import bank_conflicts, run
from architectures.steps import (
    DIMENSIONS,
    by_schedule_matmul,
    matmul_fusion,
    multiply,
    operand_shapes,
    pick,
)
from ir.notation import loops

import fuser
from fuser import LoadStoreOp, MmaLayout, MmaMacro, Operand, ops
from fuser.language.handles import graph_of
from fuser.scheduler import (
    GemmTile,
    MatmulParams,
    MatMulTileOptions,
    MmaBuilder,
    schedule_contiguous_vector_load,
    schedule_matmul,
    schedule_warp_tile_with_no_reduction,
    schedule_warp_tile_with_reduction,
)

MACRO = MmaMacro.Ampere_16_8_16
WHOLE_K = MatMulTileOptions(GemmTile(96, 160, 112), GemmTile(32, 32, 112))
SHARED_K = MatMulTileOptions(GemmTile(96, 160, 672), GemmTile(32, 32, 112))


@pytest.mark.parametrize(
    ("tiles", "with_reduction", "without", "load"),
    [
        (WHOLE_K, "3 5 r7 2 4 16 8 r16", "3 5 2 4 16 8", "96 1 3:z 5:y 32:x 8:v"),
        (SHARED_K, "15 r6 2 4 r7 16 8 r16", "15 2 4 16 8", "96 1 15:z 6:y 32:x 8:v"),
    ],
)
def test_the_tiling_helpers_order_axes_so(tiles, with_reduction, without, load):
    a, c = pick(matmul_fusion(MmaLayout.TN, *tiles.cta_tile), "a c")
    accumulator, tile = c.cache_before(), a.cache_after()
    schedule_warp_tile_with_reduction(accumulator, tiles)
    schedule_warp_tile_with_no_reduction(c, tiles)
    schedule_contiguous_vector_load(tile, tiles, 8)
    assert (loops(accumulator), loops(c), loops(tile)) == (with_reduction, without, load)


def test_a_vector_load_can_stay_scalar():
    a = matmul_fusion(MmaLayout.TN, 1, 1, 4096)["a"].cache_after()
    schedule_contiguous_vector_load(a, MatMulTileOptions(), 4, vectorize=False)
    assert loops(a) == "b1 8 2:z 2:y 32:x 4"


@pytest.mark.parametrize(
    ("layout", "transposed"), {"TT": "B", "TN": "", "NT": "AB", "NN": "A"}.items()
)
def test_ldmatrix_transposes_an_operand_whose_k_is_not_fastest(layout, transposed):
    builder = MmaBuilder(MACRO, MatMulTileOptions()).layout(MmaLayout[layout])
    for name in "AB":
        expected = LoadStoreOp.LdMatrixTranspose if name in transposed else LoadStoreOp.LdMatrix
        assert builder.operand(Operand[name]).ld_matrix() is expected


def test_build_takes_a_snapshot():
    builder = MmaBuilder(MACRO, MatMulTileOptions())
    builder.accumulator_tv(matmul_fusion()["c"].cache_before())
    options = builder.build()
    builder.layout(MmaLayout.NT).operand(Operand.B)
    assert options == fuser.MmaOptions(MACRO, MmaLayout.TT, Operand.A)


def test_schedule_matmul_carries_a_prologue_and_an_epilogue():
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], torch.float16) for _ in range(2))
    bias = fusion.input([None], torch.float16)
    c = ops.cast(ops.relu(ops.matmul(a + 1, b) + bias), torch.float16)
    fusion.output(c)
    tiles = MatMulTileOptions(GemmTile(64, 32, 32), GemmTile(32, 16, 32))
    schedule_matmul(c, a, b, MatmulParams(MmaBuilder(MACRO, tiles)))

    device = support.device_for("sm_80")
    x, y, z = (support.integers(*shape, device=device) for shape in [(70, 40), (40, 56), (56,)])
    actual = fuser.compile(fusion, arch="sm_80")(x, y, z)
    support.assert_exact(actual, ((x.float() + 1) @ y.float() + z).relu())


RING = {"async_gmem_load_operands": True, "double_buffer_smem_write": True}
EVERYTHING = RING | {"smem_double_buffer_stage": 3, "persistent": True, "use_smem_epilogue": True}
FOUR_GROUPS = GemmTile(128, 128, 32), GemmTile(64, 64, 32)
TWO_GROUPS = GemmTile(256, 128, 64), GemmTile(128, 128, 64)


@pytest.mark.parametrize(
    ("macro", "layout", "tiles", "options", "words"),
    [
        ("Hopper_64_24_16", "NT", None, {}, "wgmma"),
        ("Hopper_64_256_16", "TN", None, EVERYTHING | {"cluster": 2}, "multicast stmatrix_x4"),
        ("Hopper_64_32_16", "NN", FOUR_GROUPS, EVERYTHING, "wgmma_wait<1> tma_store"),
        ("Blackwell_64_64_16", "TT", None, {}, "tcgen05.mma"),
        ("Blackwell_128_64_16", "NT", TWO_GROUPS, EVERYTHING, "issuer tma_store"),
        ("BlackwellPair_128_128_16", "TN", None, RING, "cta_group::2"),
    ],
)
def test_schedule_matmul_takes_macros_that_read_shared_memory(macro, layout, tiles, options, words):
    macro, layout = MmaMacro[macro], MmaLayout[layout]
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], torch.float16) for _ in range(2))
    bias = fusion.input([None], torch.float16)
    product = multiply(a, b, layout)[0]
    fusion.output(c := ops.cast(ops.relu(product + bias), torch.float16))
    tiles = tiles and MatMulTileOptions(*tiles, GemmTile(*macro.shape))
    schedule_matmul(c, a, b, MatmulParams(MmaBuilder(macro, tiles).layout(layout), **options))

    m, n, k = (200, 136, 200) if options else (70, 35, 77)  # only TMA needs aligned rows
    shapes = *operand_shapes(layout, m, n, k), [n]
    x, y, z = inputs = [support.integers(*shape, device="cpu") for shape in shapes]
    arch = "sm_90a" if macro.family == "Hopper" else "sm_100a"
    sums = torch.einsum("{1},{2}->mn".format(*DIMENSIONS[layout]), x.float(), y.float())
    support.assert_exact(run(fusion, arch, inputs, words.split()), (sums + z).relu())


@pytest.mark.parametrize("layout", [MmaLayout.TN, MmaLayout.NT])
def test_schedule_matmul_swizzles_its_tiles(layout):
    assert bank_conflicts(by_schedule_matmul(MACRO, layout), "sm_80", layout, (128, 128, 32)) == 0


def builder(macro=MACRO, **tiles):
    return MmaBuilder(macro, MatMulTileOptions(**tiles)).layout(MmaLayout.TN)


def schedule(f, names="c a b", chosen=None, **options):
    schedule_matmul(*pick(f, names), MatmulParams(chosen or builder(), **options))


def hopper():
    return MmaBuilder(MmaMacro.Hopper_64_64_16).layout(MmaLayout.TN)


def too_many_sums():
    tile, macro = GemmTile(128, 256, 64), MmaMacro.Hopper_64_256_16
    return builder(macro, cta_tile=tile, warp_tile=tile, instruction_tile=GemmTile(*macro.shape))


def with_a_prologue(_):
    f = fuser.Fusion()
    a, b = (f.input([64, 64], torch.float16, name) for name in "ab")
    f.output(ops.linear((a * 2).named("doubled"), b).named("c"))
    schedule(f, chosen=hopper())


def with_a_row_sum(f):
    f.output(ops.sum(f["c"], [1]))
    schedule(f)


def from_float32(_):
    f = fuser.Fusion()
    a, b = f.input([8, 8], torch.float32, "a"), f.input([8, 8], torch.float16, "b")
    f.output(ops.linear(ops.cast(a, torch.float16), b).named("c"))
    schedule(f)


REFUSALS = {
    "MmaBuilder takes an MmaMacro": lambda f: builder("Ampere"),
    "Tiles are given as a MatMulTileOptions": lambda f: MmaBuilder(MACRO, GemmTile(8, 8, 8)),
    "cta_tile must be a GemmTile of positive": lambda f: builder(cta_tile=GemmTile(0, 64, 32)),
    "cta_tile (96, 64, 32) must be a multiple of warp_tile (64, 64, 32)": (
        lambda f: builder(cta_tile=GemmTile(96, 64, 32))
    ),
    "layout takes an MmaLayout": lambda f: builder().layout("TN"),
    "operand takes an Operand": lambda f: builder().operand("A"),
    "a is not the result of an MMA": lambda f: builder().accumulator_tv(f["a"]),
    "Pass the result of c.cache_before()": lambda f: builder().accumulator_tv(f["c"]),
    "Call accumulator_tv with the MMA's result before build": lambda f: builder().build(),
    "ldmatrix loads operands": lambda f: builder().operand(Operand.Accumulator).ld_matrix(),
    "must end in axes of the cta tile's extents, [128, 128, 32]": (
        lambda f: schedule_warp_tile_with_reduction(f["c"], MatMulTileOptions())
    ),
    "vector_word must be a positive integer": (
        lambda f: schedule_contiguous_vector_load(f["a"], MatMulTileOptions(), 0)
    ),
    "MatmulParams takes an MmaBuilder": lambda f: MatmulParams(MACRO),
    "schedule_matmul takes a MatmulParams": lambda f: schedule_matmul(*pick(f, "c a b"), builder()),
    "are for Hopper's and Blackwell's macros, not for Ampere_16_8_16": (
        lambda f: schedule(f, persistent=True)
    ),
    "A cluster's size must be an integer": lambda f: schedule(f, chosen=hopper(), cluster=0),
    "double_buffer_smem_read has nothing to buffer": (
        lambda f: schedule(f, chosen=hopper(), double_buffer_smem_read=True)
    ),
    "does not take B from registers": lambda f: hopper().operand(Operand.B).ld_matrix(),
    "cannot compute doubled on the way": with_a_prologue,
    "computes a tile of (16, 16, 4), but instruction_tile is (16, 8, 16)": (
        lambda f: schedule(f, chosen=builder(MmaMacro.Volta_16_16_4))
    ),
    "To share K among warps, use rfactor": (
        lambda f: schedule(f, chosen=builder(warp_tile=GemmTile(64, 64, 16)))
    ),
    "take 256 registers a thread": lambda f: schedule(f, chosen=too_many_sums()),
    "3 stages needs async_gmem_load_operands": (
        lambda f: schedule(f, double_buffer_smem_write=True, smem_double_buffer_stage=3)
    ),
    "c must be an output of the fusion with 2 dimensions": lambda f: schedule(f, "a b c"),
    "a must be an input of the fusion with 2 dimensions": lambda f: schedule(f, "c a_wide b"),
    "one product and no other reduction, but this has: c, sum": with_a_row_sum,
    "c is not the product of a and b in layout NT": (
        lambda f: schedule(f, chosen=builder().layout(MmaLayout.NT))
    ),
    "Are a and b in the right order?": lambda f: schedule(f, "c b a"),
    "loads 16-bit inputs; a is torch.float32": from_float32,
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusal(words):
    fusion = matmul_fusion()
    with pytest.raises(fuser.ScheduleError, match=re.escape(words)):
        REFUSALS[words](fusion)
    assert not graph_of(fusion).calls
