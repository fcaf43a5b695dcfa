"""PTX that Triton generated, exact on integers. make_triton_ptx.py makes the files."""

import json
from pathlib import Path

import numpy as np
import pytest

from emulator.harness import Mapped, integers, launch, product


def fixtures(kernel):
    paths = sorted(Path(__file__).with_name("triton_ptx").glob(f"{kernel}_*.ptx"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def facts_of(path):
    return json.loads(path.read_text().partition("\n")[0].removeprefix("//"))


def run_fixture(path, *arguments, grid=1):
    facts, no_scratch = facts_of(path), np.uint64(0)
    launch(
        path.read_text(),
        *arguments,
        no_scratch,
        no_scratch,
        grid=grid,
        block=facts["threads"],
        shared_bytes=facts["shared_bytes"],
        waive=["tcgen05-fence"],  # Triton emits none
    )


@fixtures("swizzled")
def test_both_majors_in_every_swizzle(path):
    a, b, c = integers(128, 64), integers(64, 64), np.zeros((128, 64), np.float32)
    run_fixture(path, a, b, c)
    np.testing.assert_array_equal(c, product(a, b))


@fixtures("paired")
def test_two_blocks_share_one_product(path):
    a, b, c = integers(256, 32), integers(32, 64), np.zeros((256, 64), np.float32)
    run_fixture(path, a, b, c, grid=2)
    np.testing.assert_array_equal(c, product(a, b))


@fixtures("chained")
def test_a_product_feeds_the_next(path):
    rows = facts_of(path)["M"]
    q, (k, v), out = integers(rows, 32), integers(2, 96, 32), np.zeros((rows, 32), np.float32)
    run_fixture(path, q, k, v, out, 96)
    np.testing.assert_array_equal(out, product(np.maximum(product(q, k.T), 0), v))


@fixtures("mapped")
def test_tensor_maps_on_ragged_shapes(path):
    facts, (m, n, k) = facts_of(path), (136, 40, 200)
    a, b = integers(k, m, dtype=np.float32), integers(n, k, dtype=np.float32)
    c = np.zeros((m, n), np.float32)
    a_bfloat, b_bfloat = ((each.view(np.uint32) >> 16).astype(np.uint16) for each in (a, b))
    arguments = []
    for array, layout in zip((a_bfloat, b_bfloat, c), facts["maps"], strict=True):
        arguments += [Mapped(array, **layout), *array.shape, *np.uint64([array.shape[1], 1])]
    run_fixture(path, *arguments, k, grid=(-(-m // facts["M"]), -(-n // facts["N"])))
    np.testing.assert_array_equal(c, a.T @ b.T)
