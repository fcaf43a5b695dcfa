"""The emulator is held to the hardware: one kernel, whole numbers, and the same bits from both."""

import pytest
import support
import torch

import fuser
from fuser import ops

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("arch", ["sm_70", "sm_75", "sm_80", "sm_90a", "sm_100a"]),
]


def on_both(function, arch, inputs, expected):
    """Gives the kernels' source."""
    if support.device_for(arch) == "cpu":
        pytest.skip(f"this GPU lacks the instructions of {arch}")
    results, sources = [], []
    for device in ("cpu", support.device_for(arch)):
        with fuser.record() as launched:
            results.append(function(*(x.to(device) for x in inputs)).cpu())
        sources.append([kernel.cuda for kernel in launched])
    assert sources[0] == sources[1]
    assert torch.equal(*(result.view(torch.uint8) for result in results))
    support.assert_exact(results[0], expected)
    return "".join(sources[0])


def integers(*shape, **options):
    return support.integers(*shape, device="cpu", **options)


@pytest.mark.parametrize("layout", ["TT", "TN", "NT", "NN"])
def test_a_matmul_whose_tiles_overhang_every_edge(arch, layout):
    m, n, k = 200, 136, 88
    a = integers(m, k) if layout[0] == "T" else integers(k, m).T
    b = integers(k, n) if layout[1] == "T" else integers(n, k).T
    source = on_both(
        lambda a, b: fuser.matmul(a, b, arch=arch), arch, [a, b], a.float() @ b.float()
    )
    if arch == "sm_90a":  # so TMA clips both the loads and the stores
        assert "tma_load" in source and "tma_store" in source


def test_sums_round_to_sixteen_bits_alike(arch):
    dtype = torch.float16 if arch in ("sm_70", "sm_75") else torch.bfloat16
    a, b = integers(2, 72, 136, limit=24, dtype=dtype), integers(2, 136, 40, limit=24, dtype=dtype)
    on_both(lambda a, b: fuser.matmul(a, b, arch=arch), arch, [a, b], a.float() @ b.float())


def test_a_product_fed_by_another(arch):
    with fuser.Fusion() as fusion:
        a, b, c = (fusion.input(s, torch.float16) for s in ([None, 64], [64, None], [None, 64]))
        fusion.output(ops.matmul(ops.cast(ops.relu(ops.matmul(a, b)), torch.float16), c))
    a, b, c = integers(136, 64), integers(64, 200), integers(200, 64)
    expected = (a.float() @ b.float()).relu() @ c.float()
    on_both(fuser.compile(fusion, arch=arch), arch, [a, b, c], expected)


def test_attention_in_which_each_query_picks_one_key(arch):
    k = integers(1, 2, 200, 64).sign()
    picked = torch.randint(200, (136,))
    q, v = 16 * k[:, :, picked], integers(1, 2, 200, 64) + 4
    on_both(lambda *x: fuser.attention(*x, scale=1.0, arch=arch), arch, [q, k, v], v[:, :, picked])
