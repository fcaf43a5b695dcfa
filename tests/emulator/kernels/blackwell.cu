// c[128, 16] = a[128, k] b[16, k]ᵀ. Four warps put A in tensor memory and B in shared memory,
// 16 of k at a time, and warp 4 multiplies.
// Deleting a line marked `else:` must bring the fault named there.
#include "device.cuh"

INLINE void fence_before() { PTX("tcgen05.fence::before_thread_sync;"); }
INLINE void fence_after() { PTX("tcgen05.fence::after_thread_sync;"); }

INLINE void commit(u64& barrier) {
  PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];",
      "r"(shared_address(&barrier)));
}

extern "C" __global__ void matmul(const u32* a, const u32* b, u32* c, int k) {
  __shared__ __align__(256) u32 b_tile[16][8];
  __shared__ u64 filled, multiplied;
  __shared__ u32 columns;
  const int t = threadIdx.x, warp = t / 32, steps = k / 16;
  if (warp == 4) allocate_columns(columns, 32);  // else: Tensor-memory misuse
  if (t == 0) init(filled, 128), init(multiplied, 1);
  __syncthreads();  // else: Shared-memory race
  const u32 d = columns, a_tile = columns + 16, my_lanes = 32 * warp << 16;

  if (warp < 4) {
    for (int step = 0; step < steps; ++step) {
      for (int i = 0; i < 8; ++i) store_column(a_tile + my_lanes + i, a[t * k / 2 + 8 * step + i]);
      b_tile[t / 8][t % 8 ^ t / 32 % 2 * 4] = b[t / 8 * k / 2 + 8 * step + t % 8];
      PTX("tcgen05.wait::st.sync.aligned;");  // else: Missing wait: a tcgen05.st
      fence_before();  // else: no fence::before_thread_sync
      fence_proxy();  // else: Missing proxy fence
      arrive(filled);  // else: Deadlock
      wait(multiplied, step % 2);  // else: Missing wait|race
      fence_after();  // else: no fence::after_thread_sync
    }
    for (int i = 0; i < 16; ++i) c[16 * t + i] = load_column(d + my_lanes + i);
    PTX("tcgen05.wait::ld.sync.aligned;");  // else: Missing wait: a tcgen05.ld
    fence_before();  // else: no fence::before_thread_sync
  } else if (t == 128) {
    for (int step = 0; step < steps; ++step) {
      wait(filled, step % 2);  // else: race|Missing
      fence_after();  // else: no fence::after_thread_sync
      multiply_columns(d, a_tile, descriptor(b_tile, 1), step);
      commit(multiplied);  // else: Deadlock
    }
  }
  __syncthreads();  // else: race|Missing|misuse
  fence_after();  // else: no fence::after_thread_sync
  if (warp == 4) free_columns(columns, 32);  // else: without freeing its columns
}
