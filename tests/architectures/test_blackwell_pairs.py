"""sm_100a: one MMA for two blocks, and tiles of 64 rows. This runs on the emulator."""

import pytest
import support
import torch
from architectures.group_schedules import check_exact_matmul, check_refusal, tiled_matmul
from architectures.steps import matmul_fusion

import fuser
from fuser import MmaLayout, MmaMacro, ParallelType, ops

ARCH, MMA = "sm_100a", "tcgen05.mma.cta_group::2"
PAIR = MmaMacro.BlackwellPair_128_128_16
DEVICE = support.device_for(ARCH)


def by_hand(layout=MmaLayout.TN, issuer="issuer", **options):
    return tiled_matmul(PAIR, layout, loader="loader", issuer=issuer, **options)


def test_a_pair_by_hand():
    fusion = by_hand(MmaLayout.NT, accumulators=2, blocks=ParallelType.Persistent)
    check_exact_matmul(fusion, ARCH, MmaLayout.NT, [MMA, "tcgen05_mma_256x128"])


def test_a_pair_needs_an_issuing_warp():
    check_refusal(by_hand(issuer=None), ARCH, "for two neighbours in a cluster.* needs a role")


def test_only_a_load_has_a_pair_axis():
    with fuser.Fusion() as fusion:
        fusion.output(y := fusion.input([2], torch.float32) + 1)
    y.axis(0).parallelize(ParallelType.Pair)
    check_refusal(fusion, ARCH, "Pair axis of .* must cut a TMA load in two")


def multiplied(a, b, **config):
    with fuser.Fusion() as fusion:
        fusion.output(ops.matmul(*(fusion.input([None, None], x.dtype) for x in (a, b))))
    plan = fuser.compile(fusion, arch=ARCH).plan(a, b).with_kernel(0, **config)
    with fuser.record() as kernels:
        support.assert_exact(fuser.compile(fusion, plan=plan)(a, b), a.float() @ b.float())
    assert not kernels[0].spill_bytes
    return kernels[0].cuda


@pytest.mark.parametrize(("cluster", "dtype"), [(2, torch.float8_e4m3fn), (4, torch.float16)])
def test_pairs_and_two_pairs_that_share_their_rows(cluster, dtype):
    a, b = (support.integers(rows, 208, device=DEVICE).to(dtype) for rows in (264, 72))
    cuda = multiplied(a, b.T, tile=(128, 32, 128 // dtype.itemsize), cluster=cluster, stages=2)
    assert MMA in cuda and ("tma_load_2d_to" in cuda) == (cluster == 4)


def test_few_columns_take_tiles_of_64_rows():
    plan = fuser.compile(matmul_fusion(), arch=ARCH).plan(
        support.meta(8192, 4096), support.meta(16, 4096)
    )
    assert plan.kernels[0].config.tile[:2] == (64, 16)


@pytest.mark.parametrize(("m", "n", "columns"), [(136, 8, 16), (40, 136, 64)])
def test_tiles_of_64_rows(m, n, columns):
    a, b = (support.integers(*shape, device=DEVICE) for shape in ((m, 264), (264, n)))
    assert "16x32bx2" in multiplied(a, b, tile=(64, columns, 128))
