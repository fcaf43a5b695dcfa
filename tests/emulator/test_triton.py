"""PTX that Triton generated, exact on integers. make_triton_ptx.py makes the files."""

import json
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
import torch

from emulator.harness import Mapped, integers, launch, product


def fixtures(kernel):
    paths = sorted(Path(__file__).with_name("triton_ptx").glob(f"{kernel}_*.ptx"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def facts_of(path):
    return json.loads(path.read_text().partition("\n")[0].removeprefix("//"))


def run_fixture(path, *arguments, grid=1):
    facts, no_scratch = facts_of(path), np.uint64(0)
    waived = ["tcgen05-fence"]  # Triton emits none
    if facts["maps"] and "sm100" in path.name:  # nor any before TMA overwrites the columns' address
        waived.append("proxy-fence")
    launch(
        path.read_text(),
        *arguments,
        no_scratch,
        no_scratch,
        grid=grid,
        block=facts["threads"],
        shared_bytes=facts["shared_bytes"],
        waive=waived,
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


@fixtures("scaled")
def test_scales_on_blocks_of_the_depth(path):
    facts, random = facts_of(path), np.random.default_rng(0)
    count, is_e4m3 = facts["COUNT"], facts["COUNT"] == 16
    factors, scales, values = [], [], []
    for rows in (128, facts["N"]):
        exponents = random.integers(-1, 2, (rows, count))
        if facts["FORMAT"] == "e2m1":
            codes = random.integers(0, 16, (rows, 256), np.uint8)
            numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (-1.0) ** (codes >> 3)
            factors.append(codes[:, ::2] | codes[:, 1::2] << 4)
        else:
            numbers = integers(rows, 128, dtype=np.float32) * random.integers(1, 3, (rows, 1))
            factors.append(torch.tensor(numbers).to(torch.float8_e4m3fn).view(torch.uint8).numpy())
        values.append(numbers * (2.0**exponents).repeat(numbers.shape[1] // count, 1))
        codes = (exponents + 7 << 3 if is_e4m3 else exponents + 127).astype(np.uint8)
        tiles = codes.reshape(rows // 128, 4, 32, count // 4, 4).transpose(0, 3, 2, 1, 4)
        scales.append(tiles.reshape(1, rows // 128, -1, 2, 256) if facts["IN_TILES"] else codes)
    arguments, c = [], np.zeros((128, facts["N"]), np.float32)
    for array, layout in zip_longest([*factors, *scales], facts["maps"]):
        described = [*array.shape, *np.uint64(array.strides)]
        arguments += [Mapped(array, **layout), *described] if layout else [array]
    run_fixture(path, *arguments, c)
    np.testing.assert_array_equal(c, values[0] @ values[1].T)
