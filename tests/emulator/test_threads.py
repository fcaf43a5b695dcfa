"""Control flow, exchanges between threads, and the state spaces."""

import numpy as np
import pytest

from emulator.harness import integers, kernel, product, run


def test_threads_part_and_meet_again():
    body = """
    if (t % 7 == 6) return;
    int steps = 0;
    for (u32 n = 64 * blockIdx.x + t + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    __shared__ int counts[64];
    counts[t] = steps;
    __syncthreads();
    out[64 * blockIdx.x + t] = counts[t / 7 * 7] + 1000 * steps;"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros((3, 64), np.int32)
    run(kernel("int* out", body), out, grid=3, block=64)
    steps, t = np.array([collatz(n + 1) for n in range(192)]).reshape(3, 64), np.arange(64)
    np.testing.assert_array_equal(out, (steps[:, t // 7 * 7] + 1000 * steps) * (t % 7 != 6))


def test_a_function_that_is_not_inlined():
    function = """
    __device__ __noinline__ int2 order(int a, short b) {
      if (a > b) return {b, a};
      return {a, b};
    }"""
    body = "out[t] = order(order(t, 20).x, t % 2 * 9);"
    out, t = np.zeros((32, 2), np.int32), np.arange(32)
    run(function + "\n" + kernel("int2* out", body), out)
    np.testing.assert_array_equal(out, np.sort(np.c_[np.minimum(t, 20), t % 2 * 9]))


def test_indices_of_a_grid_that_takes_several_batches():
    body = """
    const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const u32 id = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + t;
    out[id] = id;"""
    out = np.zeros(10 * 6 * 5 * 30, np.int32)
    source = kernel("int* out", body, "__cluster_dims__(2, 3, 1)")
    run(source, out, grid=(10, 6, 5), block=(5, 3, 2))
    np.testing.assert_array_equal(out, np.arange(len(out)))


def test_shuffles_and_votes():
    t = np.arange(64)
    cases = {
        "__shfl_xor_sync(~0u, t, 5)": t ^ 5,
        "__shfl_sync(~0u, t, 3, 8)": t // 8 * 8 + 3,
        "__shfl_up_sync(~0u, t, 2, 16)": np.where(t % 16 < 2, t, t - 2),
        "__shfl_down_sync(~0u, t, 3)": np.where(t % 32 > 28, t, t + 3),
        "t % 32 < 8 ? __shfl_xor_sync(0xff, t, 1) : 0": (t ^ 1) * (t % 32 < 8),
        "__ballot_sync(~0u, t < 3 || t == 40)": np.where(t < 32, 7, 256),
        "__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40)": np.where(t < 32, 2, 1),
        "__reduce_max_sync(~0u, t)": t | 31,
        "__syncthreads_count(t % 3 == 0)": 22,
        "__syncthreads_or(t == 40) + 2 * __syncthreads_and(t != 40)": 1,
    }
    body = "".join(f"out[{64 * row} + t] = {text};\n" for row, text in enumerate(cases))
    out = np.zeros((len(cases), 64), np.int32)
    run(kernel("int* out", body), out, block=64)
    for results, (text, expected) in zip(out, cases.items(), strict=True):
        np.testing.assert_array_equal(results, expected, err_msg=text)


def test_the_last_block_to_arrive_sums_for_all():
    body = """
    __shared__ int total;
    __shared__ bool last;
    if (t == 0) total = 0;
    __syncthreads();
    atomicAdd(&total, 32 * blockIdx.x + t);
    atomicAdd(out + 1, 0.5f);
    __syncthreads();
    if (t == 0) {
      parts[blockIdx.x] = total;
      __threadfence();
      last = atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1;
    }
    __syncthreads();
    for (int i = t; last && i < gridDim.x; i += 32) atomicAdd(out, (float)parts[i]);"""
    parts, arrived, out = np.zeros(40, np.int32), np.zeros(1, np.uint32), np.zeros(2, np.float32)
    source = kernel("volatile int* parts, u32* arrived, float* out", body)
    run(source, parts, arrived, out, grid=40, unwritten=[0])
    assert (arrived[0], *out) == (0, sum(range(1280)), 640)


def test_a_spinning_warp_lets_the_others_run():
    body = """
    if (t < 32) { while (!flag[0]) {} flag[1] = 2; }
    else { for (int i = 0; i < n; ++i) flag[2] = i; flag[0] = 1; }"""
    flag = np.zeros(3, np.int32)
    run(kernel("volatile int* flag, int n", body), flag, 5, block=64)
    assert flag.tolist() == [1, 2, 4]


def test_one_generic_pointer_reaches_each_space():
    body = """
    __shared__ short near[32];
    short own[5];
    for (int i = 0; i < 5; ++i) own[(i + t) % 5] = -i;
    near[t] = 100 + t;
    const short* pointer = t % 3 == 0 ? own + t % 5 : t % 3 == 1 ? near + t : far + t;
    asm volatile("" : "+l"(pointer) :: "memory");
    out[t] = *pointer;"""
    t, out = np.arange(32), np.ones(32, np.int64)
    run(kernel("const short* far, long long* out", body), -t.astype(np.int16), out)
    np.testing.assert_array_equal(out, np.choose(t % 3, [0, 100 + t, -t]))


def test_a_block_reads_the_shared_memory_of_its_neighbour():
    body = """
    __shared__ u32 words[32];
    words[t] = 100 * blockIdx.x + t;
    cluster_sync();
    asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %1, %2;"
                 "  ld.shared::cluster.u32 %0, [far]; }" : "=r"(out[32 * blockIdx.x + t])
                 : "r"(shared_address(words + t)), "r"(blockIdx.x % 2 ^ 1));
    cluster_sync();"""
    out = np.zeros((4, 32), np.int32)
    run(kernel("u32* out", body, "__cluster_dims__(2, 1, 1)"), out, grid=4)
    np.testing.assert_array_equal(out, 100 * (np.arange(4)[:, None] ^ 1) + np.arange(32))


@pytest.mark.parametrize("a_order", ["row", "col"])
@pytest.mark.parametrize("b_order", ["row", "col"])
def test_four_products_of_8x8x4(a_order, b_order):
    a_index = "(q + h) * 4 + i" if a_order == "row" else "(i + h) * 4 + q"
    b_index = "q * 8 + i + h" if b_order == "row" else "i * 8 + q + h"
    body = f"""
    const int p = t / 4 % 4, q = t % 4, h = t / 16 * 4;
    u32 x[2] = {{}}, y[2] = {{}};
    float d[8] = {{}};
    for (int i = 0; i < 4; ++i) {{
      x[i / 2] |= a[32 * p + {a_index}] << i % 2 * 16;
      y[i / 2] |= b[32 * p + {b_index}] << i % 2 * 16;
    }}
    asm("mma.sync.aligned.m8n8k4.{a_order}.{b_order}.f32.f16.f16.f32 {{%0,%1,%2,%3,%4,%5,%6,%7}},"
        " {{%8,%9}}, {{%10,%11}}, {{%0,%1,%2,%3,%4,%5,%6,%7}};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
          "+f"(d[7]) : "r"(x[0]), "r"(x[1]), "r"(y[0]), "r"(y[1]));
    for (int i = 0; i < 8; ++i)
      c[64 * p + 8 * (t % 2 + (i & 2) + h) + (i & 4) + (t & 2) + i % 2] = d[i];"""
    a, b, c = integers(4, 8, 4), integers(4, 4, 8), np.zeros((4, 8, 8), np.float32)
    run(kernel("u16* a, u16* b, float* c", body), a, b, c, arch="sm_75")
    np.testing.assert_array_equal(c, product(a, b))


def test_a_product_of_16x8x8_with_b_transposed_in_registers():
    body = """
    u32 y;
    float2 top, bottom;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y) : "r"(b[t]));
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6},"
        " {%7,%7,%7,%7};" : "=f"(top.x), "=f"(top.y), "=f"(bottom.x), "=f"(bottom.y)
        : "r"(a[t]), "r"(a[t + 32]), "r"(y), "f"(1.f));
    c[t] = top, c[t + 32] = bottom;"""
    a, b, c = integers(16, 8), integers(8, 8), np.zeros((16, 8), np.float32)
    run(kernel("u32* a, u32* b, float2* c", body), a, b, c, arch="sm_75")
    np.testing.assert_array_equal(c, product(a, b) + 1)


def test_stmatrix_can_transpose():
    body = """
    __shared__ __align__(16) u32 tiles[64];
    PTX("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};",
        "r"(shared_address(tiles + 4 * t)), "r"(in[t]), "r"(in[t + 32]));
    __syncwarp();
    out[t] = tiles[t], out[t + 32] = tiles[t + 32];"""
    tiles, out = integers(2, 8, 8), np.zeros((2, 8, 8), np.float16)
    run(kernel("u32* in, u32* out", body), tiles, out)
    np.testing.assert_array_equal(out, tiles.transpose(0, 2, 1))
