// c[m, n] = a[m, k] b[n, k]ᵀ in tiles of 64 x 8. The two blocks of a cluster share B by multicast.
// Warp 4 fills a ring of two stages, and the first warpgroup drains it with wgmma.
// Deleting a line marked `else:` must bring the fault named there.
#include "device.cuh"

extern "C" __global__ void __cluster_dims__(2, 1, 1) matmul(MAP a, MAP b, MAP c, int k) {
  __shared__ __align__(256) u16 a_tiles[2][64][16], b_tiles[2][8][16];
  __shared__ __align__(128) float c_tile[64][8];
  __shared__ u64 full[2], empty[2];
  const int t = threadIdx.x, top = 64 * blockIdx.x, left = 8 * blockIdx.y, steps = (k + 15) / 16;
  if (t < 2) init(full[t], 1), init(empty[t], 2);  // else: not initialized
  cluster_sync();  // else: no barrier separates this from mbarrier.init

  if (t == 128) {
    for (int step = 0; step < steps; ++step) {
      const int stage = step % 2;
      wait(empty[stage], step / 2 % 2 ^ 1);  // else: Missing wait
      expect(full[stage], sizeof a_tiles[0] + sizeof b_tiles[0]);  // else: Deadlock
      load_box(a_tiles[stage], a, 16 * step, top, full[stage]);  // else: Deadlock
      if (blockIdx.x % 2 == 0)
        PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;",
            "r"(shared_address(b_tiles[stage])), "l"(&b), "r"(16 * step), "r"(left),
            "r"(shared_address(&full[stage])));
    }
  } else if (t < 128) {
    float d[4];
    for (int step = 0; step < steps; ++step) {
      const int stage = step % 2;
      wait(full[stage], step / 2 % 2);  // else: Missing wait
      PTX("wgmma.fence.sync.aligned;");  // else: Missing wgmma fence
      asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %6, 0;"
                   "  wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
                   "  {%0, %1, %2, %3}, %4, %5, keep, 1, 1, 0, 0; }"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                   : "l"(descriptor(a_tiles[stage], 0)), "l"(descriptor(b_tiles[stage], 0)),
                     "r"(step));
      PTX("wgmma.commit_group.sync.aligned;");  // else: Missing wait
      PTX("wgmma.wait_group.sync.aligned 1;");  // else: Missing wait
      if (step > 0 && t < 2) arrive_in_block(empty[stage ^ 1], t);  // else: Deadlock
    }
    PTX("wgmma.wait_group.sync.aligned 0;");  // else: result of a wgmma before its wait
    for (int i = 0; i < 4; ++i) {
      asm volatile("" : "+f"(d[i]));
      c_tile[t / 32 * 16 + t % 32 / 4 + i / 2 * 8][t % 4 * 2 + i % 2] = d[i];
    }
    fence_proxy();  // else: Missing proxy fence
    PTX("bar.sync 1, 128;");  // else: Shared-memory race
    if (t == 0) {
      store_box(c, left, top, c_tile);
      commit_stores();  // else: exits while the bulk store
      wait_for_stores();  // else: exits while the bulk store
    }
  }
  cluster_sync();  // else: block exits while|block that has exited
}
