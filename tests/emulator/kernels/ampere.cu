// c[m, n] = a[m, k] b[k, n] in tiles of 64 x 16, through a ring of two cp.async stages.
// Deleting a line marked `else:` must bring the fault named there.
#include "device.cuh"

INLINE void copy(void* to, const u16* from, bool inside) {
  PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;",
      "r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0));
}

extern "C" __global__ void matmul(const u16* a, const u16* b, float* c, int m, int n, int k) {
  __shared__ __align__(16) u16 a_tiles[2][64][24], b_tiles[2][16][24];
  __shared__ float patches[4][16][16];
  const int t = threadIdx.x, warp = t / 32, lane = t % 32;
  const int top = 64 * blockIdx.x, left = 16 * blockIdx.y;
  const auto load = [&](int step) {
    const int row = t / 2, half = t % 2 * 8, depth = 16 * step;
    copy(&a_tiles[step % 2][row][half], a + (top + row) * k + depth + half,
         top + row < m && depth + half < k);
    if (row < 16)
      copy(&b_tiles[step % 2][row][half], b + (depth + row) * n + left + half,
           depth + row < k && left + half < n);
    PTX("cp.async.commit_group;");  // else: Missing wait
  };

  float sums[2][4] = {};
  load(0);
  for (int step = 0; 16 * step < k; ++step) {
    load(step + 1);
    PTX("cp.async.wait_group 1;");  // else: Missing wait
    __syncthreads();  // else: Missing wait
    u32 x[4], y[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(&a_tiles[step % 2][16 * warp + lane % 16][lane / 16 * 8])));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(y[0]), "=r"(y[1]), "=r"(y[2]), "=r"(y[3])
                 : "r"(shared_address(&b_tiles[step % 2][lane % 16][lane / 16 * 8])));
    for (int j = 0; j < 2; ++j)
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3},"
          " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[2 * j]), "r"(y[2 * j + 1]));
    __syncthreads();  // else: Shared-memory race
  }

  for (int i = 0; i < 8; ++i)
    patches[warp][lane / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  __syncwarp();  // else: Shared-memory race
  for (int i = lane; i < 256; i += 32) {
    const int row = top + 16 * warp + i / 16, column = left + i % 16;
    if (row < m && column < n) c[row * n + column] = patches[warp][i / 16][i % 16];
  }
}
