"""cp.async and TMA, at the edges of tensors above all."""

import numpy as np
import pytest

from emulator.harness import Mapped, kernel, run
from fuser.emulator import encode_tensor_map
from fuser.errors import EmulationError


@pytest.mark.parametrize("size", [4, 8, 16])
def test_cp_async_fills_with_zeros(size):
    body = f"""
    __shared__ __align__(16) char rows[32][{size}];
    PTX("cp.async.ca.shared.global [%0], [%1], {size}, %2; cp.async.wait_all;",
        "r"(shared_address(rows[t])), "l"(in + {size} * t), "r"(t % {size + 1}));
    for (int i = 0; i < {size}; ++i) out[{size} * t + i] = rows[t][i];"""
    rows = (np.arange(32 * size) % 100 + 1).astype(np.uint8).reshape(32, size)
    out = np.ones_like(rows)
    run(kernel("char* in, char* out", body), rows, out, arch="sm_80")
    np.testing.assert_array_equal(out, rows * (np.arange(size) < np.c_[:32] % (size + 1)))


def box_copy(corner, box_bytes, store):
    """Load a box, show the raw shared memory, and store the box through another map."""
    rank, place = len(corner), "{" + ", ".join(map(str, corner)) + "}"
    body = f"""
    __shared__ __align__(1024) char box[{box_bytes}];
    __shared__ u64 loaded;
    init(loaded, 1);
    expect(loaded, {box_bytes});
    PTX("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {place}], [%2];", "r"(shared_address(box)), "l"(&from),
        "r"(shared_address(&loaded)));
    wait(loaded, 0);
    for (int i = 0; i < {box_bytes // 16}; ++i) raw[i] = ((int4*)box)[i];
    PTX("{store.format(rank=rank)} [%0, {place}], [%1];", "l"(&to), "r"(shared_address(box)));
    commit_stores();
    wait_for_stores();"""
    return kernel("MAP from, MAP to, int4* raw", body)


STORE = "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
ADD = "cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add.tile.bulk_group"


@pytest.mark.parametrize(("rank", "swizzle"), [(1, 0), (2, 128), (3, 64), (4, 32), (5, 0)])
@pytest.mark.parametrize("store", [STORE, ADD], ids=["store", "add"])
def test_a_box_is_clipped_and_swizzled(rank, swizzle, store):
    width = (swizzle or 48) // 4
    box, corner = [width, 8, 2, 2, 1][:rank], [4, 1, 2, 0, 1][:rank]
    shape = [2, 3, 3, 7, 40][-rank:]
    source = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 1
    target, raw = np.full_like(source, 0.5), np.zeros(np.prod(box), np.float32)
    extent = width + 1  # the edge cuts through 16 bytes
    maps = [Mapped(array[..., :extent], box, swizzle) for array in (source, target)]
    run(box_copy(corner, raw.nbytes, store), *maps, raw, block=1)

    window = tuple(slice(at, at + size) for at, size in zip(corner, box, strict=True))[::-1]
    padded = np.pad(source[..., :extent], [(0, 8)] * rank)[window]
    lines = np.arange(raw.size) // 32
    np.testing.assert_array_equal(
        raw[np.arange(raw.size) ^ 4 * (lines % max(swizzle // 16, 1))], padded.ravel()
    )
    expected = np.full_like(source, 0.5)
    expected[..., :extent][window] = source[..., :extent][window] + 0.5 * (store == ADD)
    np.testing.assert_array_equal(target, expected)


def test_a_box_must_start_on_16_bytes():
    array = np.zeros(64, np.float32)
    with pytest.raises(EmulationError, match="box must start at a multiple of 16 bytes"):
        run(box_copy([1], 16, STORE), Mapped(array, [4]), Mapped(array, [4]), array, block=1)


def test_bulk_copies_without_a_map():
    body = """
    __shared__ __align__(16) float words[12];
    __shared__ u64 loaded;
    init(loaded, 1);
    expect(loaded, 48);
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 48, [%2];",
        "r"(shared_address(words)), "l"(in), "r"(shared_address(&loaded)));
    wait(loaded, 0);
    PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 48;",
        "l"(out), "r"(shared_address(words)));
    commit_stores();
    wait_for_stores();"""
    words, out = np.arange(12, dtype=np.float32), np.ones(12, np.float32)
    run(kernel("float* in, float* out", body), words, out, grid=3, block=1)
    np.testing.assert_array_equal(out, 3 * words + 1)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "address that is a multiple of 16"),
        ({"strides": [136]}, "strides that are multiples of 16"),
        ({"strides": []}, "one stride fewer"),
        ({"extents": [64, 0]}, "extents from 1"),
        ({"box": [64, 257]}, "box extents from 1 to 256"),
        ({"box": [4, 8]}, "rows that are multiples of 16 bytes"),
        ({"swizzle": 64}, "no wider than the swizzle"),
        ({"swizzle": 256}, "swizzle of 0, 32, 64 or 128"),
    ],
)
def test_a_map_that_the_driver_would_refuse(change, rule):
    legal = dict(address=0, element_bytes=2, extents=[64, 9], strides=[128], box=[64, 8], swizzle=0)
    with pytest.raises(EmulationError, match=rule):
        encode_tensor_map(**legal | change)


@pytest.mark.parametrize("rank", ["blockIdx.x", "blockIdx.x ^ 1"])
def test_a_load_to_shared_cta_stays_in_its_block(rank):
    body = f"""
    __shared__ __align__(16) float words[4];
    __shared__ u64 loaded;
    init(loaded, 1);
    expect(loaded, 16);
    u32 at;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(at) : "r"(shared_address(words)), "r"({rank}));
    PTX("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];",
        "r"(at), "l"(in), "r"(shared_address(&loaded)));
    wait(loaded, 0);
    out[blockIdx.x] = words[3];"""
    source = kernel("float* in, float* out", body, "__cluster_dims__(2, 1, 1)")
    words, out = np.arange(4, dtype=np.float32), np.zeros(2, np.float32)
    if rank == "blockIdx.x":
        run(source, words, out, grid=2, block=1)
        assert out.tolist() == [3, 3]
    else:
        with pytest.raises(EmulationError, match="names another block's memory"):
            run(source, words, out, grid=2, block=1)
