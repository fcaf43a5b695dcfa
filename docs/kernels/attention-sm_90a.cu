#define INLINE __device__ __forceinline__

#define UNROLL _Pragma("unroll")

#define ROLLED _Pragma("unroll 1")

#define INF __uint_as_float(0x7f800000)

using u32 = unsigned;

using u64 = unsigned long long;

using half = unsigned short;

struct alignas(64) TensorMap { u64 opaque[16]; };

// For a power of two.
template <int N> constexpr int LOG2 = 1 + LOG2<N / 2>;
template <> constexpr int LOG2<1> = 0;
template <int SIZE, class T> INLINE auto ceil_divide(T n) {
  return (n + (SIZE - 1)) >> LOG2<SIZE>;
}

// A macro, as ptxas keeps a loop's bounds in uniform registers with this and not with min().
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Rounds down, given 2^63 / divisor rounded up. A division takes ten times as long.
template <bool MAY_BE_NEGATIVE = false> INLINE int quotient_by(int n, u64 reciprocal) {
  const u32 sign = MAY_BE_NEGATIVE ? n >> 31 : 0, twice = 2 * (n ^ sign);
  return (u64(twice) * u32(reciprocal >> 32) + __umulhi(twice, u32(reciprocal))) >> 32 ^ sign;
}

template <bool MAY_BE_NEGATIVE = false> INLINE int remainder_by(int n, u32 by, u64 reciprocal) {
  return n - quotient_by<MAY_BE_NEGATIVE>(n, reciprocal) * by;
}

INLINE half to_half(float x) {
  half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

INLINE u32 join_halves(unsigned short low, unsigned short high) { return low | u32(high) << 16; }

INLINE u32 to_half_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return join_halves(to_half(low), to_half(high));
#endif
}

// As in torch, NaN wins.
template <class T> INLINE T greater(T a, T b) { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Two ulps. IEEE division is a subroutine, and a call serialises wgmma.
INLINE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T> INLINE T shuffle_xor(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

INLINE bool any_lane(bool x) { return __any_sync(~0u, x); }

// Tells the compiler that all lanes agree, which keeps what follows in uniform registers.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// A number below LIMIT, which NVRTC takes for a new one.
template <u32 LIMIT> INLINE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x % LIMIT;
}

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A block's first tile is its own number, and the later ones come from the counter.
INLINE int draw_tile(int* counter, int round, int block, int blocks) {
  if (round > 0 && threadIdx.x % 32 == 0) block = blocks + atomicAdd(counter, 1);
  return uniform(block);
}

template <int THREADS> INLINE void sync_named(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

template <int THREADS> INLINE void arrive_named(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// A launch may begin before the stream's earlier kernels end. The loop runs once; without it, loads
// of read-only memory could move above the wait.
INLINE void await_earlier_kernels() {
  u32 blocks;
  do asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.x;" : "=r"(blocks) :: "memory");
  while (blocks == 0);
}

template <int COUNT> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One arrival for the whole warp.
INLINE void barrier_release(u32 barrier) {
  __syncwarp();
  if (elect_one()) barrier_arrive(barrier);
}

// The spin is inside the asm, or the address would be computed again on every try.
INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
               "  @!p bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// A tile in shared memory: its leading and stride offsets in bytes, and the bits of its swizzle.
// `start` and `step` count 16 bytes from the buffer's address. Added in 64 bits, a step lets ptxas
// move one descriptor on, where it would build each anew.
template <int LEADING, int STRIDE, u32 MODE>
INLINE u64 descriptor(u32 buffer, int start, int step) {
  const u32 low = start + (LEADING / 16 << 16);
  return (u64(MODE | STRIDE / 16) << 32 | (((buffer & 0x3ffff) >> 4) + low)) + step;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int N> INLINE void pin(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i]));
}
template <class T, int N> INLINE void pin(T (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N * sizeof(T) / 4; ++i) asm volatile("" : "+r"(((u32*)x)[i]));
}

INLINE void wgmma_64x128_f16_ss_kk(float* d, u64 a, u64 b, int continues) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %66, 0; "
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8,"
      " %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, "
      "%26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, "
      "%43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, "
      "%60, %61, %62, %63}, %64, %65, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]),
        "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]),
        "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]),
        "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]),
        "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]),
        "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]),
        "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]),
        "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]),
        "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
      : "l"(a), "l"(b), "r"(continues));
}

INLINE void wgmma_64x128_f16_rs_t(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u64 b, int continues) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %69, 0; "
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8,"
      " %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, "
      "%26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, "
      "%43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, "
      "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, p, 1, 1, 1; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]),
        "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]),
        "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]),
        "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]),
        "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]),
        "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]),
        "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]),
        "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]),
        "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "r"(continues));
}

INLINE void stmatrix_x4(u32 at, u32 r0, u32 r1, u32 r2, u32 r3) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
      :
      : "r"(at), "r"(r0), "r"(r1), "r"(r2), "r"(r3)
      : "memory");
}

INLINE void tma_store_3d(u32 at, const TensorMap& map, int i0, int i1, int i2) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      :
      : "l"(&map), "r"(i0), "r"(i1), "r"(i2), "r"(at)
      : "memory");
}

INLINE void tma_load_3d(u32 at, const TensorMap& map, int i0, int i1, int i2, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3, %4}], [%5];"
      :
      : "r"(at), "l"(&map), "r"(i0), "r"(i1), "r"(i2), "r"(barrier)
      : "memory");
}

// Computes out from q, k, v. A size or stride ending in _byN is divided by N.
extern "C" __global__ void __launch_bounds__(384, 1)
fuser_attention(int q_size0, int q_size1, int k_size1, const __grid_constant__ TensorMap q_map,
    const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map,
    const __grid_constant__ TensorMap out_map, int* tiles_drawn, u64 reciprocal, u64 reciprocal_2,
    u64 reciprocal_3) {
  const int thread = threadIdx.x;
  const int warp = uniform(thread >> 5);
  const int tx = thread & 31;
  const int ty = warp & 3;
  const int tz = warp >> 2;
  const int block = blockIdx.x;
  const int blocks = gridDim.x;
  extern __shared__ __align__(1024) char shared[];
  const u32 shared_at = __cvta_generic_to_shared(shared);
  const u32 q_tile_at = shared_at + 0;  // 2 stages of half[128][128], swizzled
  const u32 k_tile_at = shared_at + 65536;  // 2 stages of half[128][128], swizzled
  const u32 v_tile_at = shared_at + 131072;  // 2 stages of half[128][128], swizzled
  const u32 out_patch_at = shared_at + 196608;  // 2 stages of half[2][64][64], swizzled
  const u32 k_tile_full_at = shared_at + 229376;
  const u32 k_tile_empty_at = shared_at + 229392;
  const u32 v_tile_full_at = shared_at + 229408;
  const u32 v_tile_empty_at = shared_at + 229424;
  const u32 q_tile_full_at = shared_at + 229440;
  const u32 q_tile_empty_at = shared_at + 229456;
  const u32 tile_numbers_full_at = shared_at + 229472;
  const u32 tile_numbers_empty_at = shared_at + 229488;
  int* const tile_numbers = (int*)(shared + 229504);

  if (thread < 1) {
    prefetch_map(q_map);
    prefetch_map(k_map);
    prefetch_map(v_map);
    prefetch_map(out_map);
    UNROLL for (int stage = 0; stage < 2; ++stage) {
      barrier_init(k_tile_full_at + stage * 8, 1);
      barrier_init(k_tile_empty_at + stage * 8, 8);
    }
    UNROLL for (int stage = 0; stage < 2; ++stage) {
      barrier_init(v_tile_full_at + stage * 8, 1);
      barrier_init(v_tile_empty_at + stage * 8, 8);
    }
    UNROLL for (int stage = 0; stage < 2; ++stage) {
      barrier_init(q_tile_full_at + stage * 8, 1);
      barrier_init(q_tile_empty_at + stage * 8, 8);
    }
    UNROLL for (int stage = 0; stage < 2; ++stage) {
      barrier_init(tile_numbers_full_at + stage * 8, 1);
      barrier_init(tile_numbers_empty_at + stage * 8, 9);
    }
    fence_async_proxy();
  }
  __syncthreads();
  await_earlier_kernels();
  int k_tile_filled = 0;
  int k_tile_taken = 0;
  int v_tile_filled = 0;
  int v_tile_taken = 0;
  int out_patch_stored = 0;
  int q_tile_filled = 0;
  int q_tile_taken = 0;
  int tile_numbers_filled = 0;
  int tile_numbers_taken = 0;
  // These warps compute, and each of the others has a role.
  if (warp < 8) {
    grow_registers<240>();
    const auto upper = MAX(q_size0 & 7, 1);
    if (tz > 0) arrive_named<256>(((tz + 1) & 1) + 4);
    float new_max[2];
    while (true) {
      barrier_wait(tile_numbers_full_at + (tile_numbers_taken & 1) * 8,
          (tile_numbers_taken >> 1) & 1);
      const int drawn = uniform(tile_numbers[tile_numbers_taken & 1]);
      barrier_release(tile_numbers_empty_at + (tile_numbers_taken & 1) * 8);
      ++tile_numbers_taken;
      if (ceil_divide<128>(q_size1) * q_size0 <= drawn) break;
      const int group = opaque<2>(tz);
      const int member = opaque<4>(ty);
      const int lane = opaque<32>(tx);
      const int tile = drawn;
      const auto place_in_band = remainder_by(tile, ceil_divide<128>(q_size1) * 8, reciprocal);
      const auto quotient = quotient_by(place_in_band, reciprocal_2);
      const auto remainder = remainder_by(tile >> 3, ceil_divide<128>(q_size1), reciprocal_3);
      const auto band = quotient_by(tile, reciprocal);
      const auto band_column = (band * 8 + 7 < q_size0) ? remainder : quotient;
      const auto dim1_tile = remainder_by(band_column, ceil_divide<128>(q_size1), reciprocal_3);
      const auto dim1_tile2 =
          remainder_by<true>(-dim1_tile - 1, ceil_divide<128>(q_size1), reciprocal_3);
      const auto lower = MIN(ceil_divide<128>(k_size1), dim1_tile2 + 1);
      const auto visible_steps = MIN(ceil_divide<128>(k_size1), lower);
      const auto remainder2 = remainder_by(place_in_band, upper, reciprocal_2);
      const auto band_row = (band * 8 + 7 < q_size0) ? (tile & 7) : remainder2;
      float old_reference[2];
      UNROLL for (int i = 0; i < 2; ++i) old_reference[i] = -INF;
      float matmul_rolled[64];
      UNROLL for (int i = 0; i < 64; ++i) matmul_rolled[i] = 0.0f;
      float old_max[2];
      UNROLL for (int i = 0; i < 2; ++i) old_max[i] = -INF;
      float softmax_sum_rolled[2];
      UNROLL for (int i = 0; i < 2; ++i) softmax_sum_rolled[i] = 0.0f;
      barrier_wait(q_tile_full_at + (q_tile_taken & 1) * 8, (q_tile_taken >> 1) & 1);
      barrier_wait(k_tile_full_at + (k_tile_taken & 1) * 8, (k_tile_taken >> 1) & 1);
      float scores[64];
      pin(scores);
      sync_named<256>(group + 4);
      wgmma_fence();
      UNROLL for (int i = 0; i < 8; ++i) {
        wgmma_64x128_f16_ss_kk(&scores[0],
            descriptor<16,1024,0x40000000>(q_tile_at, group * 512 + (q_tile_taken & 1) * 2048,
                (i >> 2) * 1024 + (i & 3) * 2),
            descriptor<16,1024,0x40000000>(k_tile_at, (k_tile_taken & 1) * 2048,
                (i >> 2) * 1024 + (i & 3) * 2), i > 0);
      }
      wgmma_commit();
      arrive_named<256>(((group + 1) & 1) + 4);
      wgmma_wait<0>();
      pin(scores);
      barrier_release(k_tile_empty_at + (k_tile_taken & 1) * 8);
      ++k_tile_taken;
      float masked[64];
      // Where the whole tile passes, no element needs a test.
      if ((dim1_tile2 > 0) & (k_size1 >= 128)) {
        UNROLL for (int i = 0; i < 64; ++i) masked[i] = scores[i];
      } else {
        UNROLL for (int i = 0; i < 8; ++i) {
          UNROLL for (int j = 0; j < 8; ++j) {
            float where = i * 16 + (j >> 2) * 8 + (j & 1) - ((j >> 1) & 1) * 8 - 1 <
                (lane >> 2) - (lane & 3) * 2 + group * 64 + member * 16 + dim1_tile2 * 128 ?
                scores[i * 8 + j] : -INF;
            masked[i * 8 + j] = i * 16 + (j >> 2) * 8 + (j & 1) < k_size1 - (lane & 3) * 2 ? where :
                -INF;
          }
        }
      }
      float tile_max[2];
      UNROLL for (int i = 0; i < 2; ++i) tile_max[i] = -INF;
      UNROLL for (int i = 0; i < 64; ++i) {
        tile_max[(i >> 1) & 1] = greater(tile_max[(i >> 1) & 1], masked[i]);
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        tile_max[i] = greater(tile_max[i], shuffle_xor(tile_max[i], 1));
        tile_max[i] = greater(tile_max[i], shuffle_xor(tile_max[i], 2));
      }
      float threshold[2];
      UNROLL for (int i = 0; i < 2; ++i) threshold[i] = old_reference[i] + 62.736523f;
      bool has_moved[2];
      UNROLL for (int i = 0; i < 2; ++i) has_moved[i] = tile_max[i] > threshold[i];
      float reference[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        reference[i] = has_moved[i] ? tile_max[i] : old_reference[i];
      }
      bool is_empty[2];
      UNROLL for (int i = 0; i < 2; ++i) is_empty[i] = reference[i] == -INF;
      float origin[2];
      UNROLL for (int i = 0; i < 2; ++i) origin[i] = is_empty[i] ? 0.0f : reference[i];
      float scaled_origin[2];
      UNROLL for (int i = 0; i < 2; ++i) scaled_origin[i] = origin[i] * 0.12751743f;
      float magnitude[2];
      UNROLL for (int i = 0; i < 2; ++i) magnitude[i] = fabsf(scaled_origin[i]);
      bool is_huge[2];
      UNROLL for (int i = 0; i < 2; ++i) is_huge[i] = magnitude[i] > 4096.0f;
      float centred[64];
      // This is rare.
      if (any_lane(is_huge[0] || is_huge[1])) {
        UNROLL for (int i = 0; i < 64; ++i) {
          float sub = masked[i] - origin[(i >> 1) & 1];
          centred[i] = is_huge[(i >> 1) & 1] ? sub : masked[i];
        }
      } else {
        UNROLL for (int i = 0; i < 64; ++i) centred[i] = masked[i];
      }
      float offset[2];
      UNROLL for (int i = 0; i < 2; ++i) offset[i] = is_huge[i] ? 0.0f : scaled_origin[i];
      float weights[64];
      UNROLL for (int i = 0; i < 64; ++i) {
        weights[i] = power_of_2(centred[i] * 0.12751743f - offset[(i >> 1) & 1]);
      }
      alignas(16) half p_rolled[64];
      UNROLL for (int i = 0; i < 32; ++i) {
        (u32&)p_rolled[i * 2] = to_half_pair(weights[i * 2], weights[i * 2 + 1]);
      }
      float fall[2];
      UNROLL for (int i = 0; i < 2; ++i) fall[i] = old_reference[i] - origin[i];
      UNROLL for (int i = 0; i < 2; ++i) old_reference[i] = reference[i];
      float log_shrink[2];
      UNROLL for (int i = 0; i < 2; ++i) log_shrink[i] = fall[i] * 0.12751743f;
      float shrink[2];
      UNROLL for (int i = 0; i < 2; ++i) shrink[i] = power_of_2(log_shrink[i]);
      float rescale[2];
      UNROLL for (int i = 0; i < 2; ++i) rescale[i] = is_empty[i] ? 1.0f : shrink[i];
      // Usually every factor is 1.
      if (any_lane(rescale[0] != 1.0f || rescale[1] != 1.0f)) {
        UNROLL for (int i = 0; i < 16; ++i) {
          UNROLL for (int j = 0; j < 2; ++j) {
            UNROLL for (int l = 0; l < 2; ++l) matmul_rolled[i * 4 + j * 2 + l] *= rescale[j];
          }
        }
      }
      UNROLL for (int i = 0; i < 2; ++i) softmax_sum_rolled[i] *= rescale[i];
      UNROLL for (int i = 0; i < 64; ++i) softmax_sum_rolled[(i >> 1) & 1] += weights[i];
      UNROLL for (int i = 0; i < 2; ++i) new_max[i] = greater(old_max[i], tile_max[i]);
      UNROLL for (int i = 0; i < 2; ++i) old_max[i] = new_max[i];
      // The first step is done. Each further one overlaps with the MMA of the one before.
      ROLLED for (int step = 1; step < visible_steps; ++step) {
        barrier_wait(k_tile_full_at + (k_tile_taken & 1) * 8, (k_tile_taken >> 1) & 1);
        float scores[64];
        pin(scores);
        sync_named<256>(group + 4);
        wgmma_fence();
        UNROLL for (int i = 0; i < 8; ++i) {
          wgmma_64x128_f16_ss_kk(&scores[0],
              descriptor<16,1024,0x40000000>(q_tile_at, group * 512 + (q_tile_taken & 1) * 2048,
                  (i >> 2) * 1024 + (i & 3) * 2),
              descriptor<16,1024,0x40000000>(k_tile_at, (k_tile_taken & 1) * 2048,
                  (i >> 2) * 1024 + (i & 3) * 2), i > 0);
        }
        wgmma_commit();
        barrier_wait(v_tile_full_at + (v_tile_taken & 1) * 8, (v_tile_taken >> 1) & 1);
        pin(p_rolled);
        pin(matmul_rolled);
        wgmma_fence();
        UNROLL for (int i = 0; i < 8; ++i) {
          wgmma_64x128_f16_rs_t(&matmul_rolled[0], (u32&)p_rolled[i * 8], (u32&)p_rolled[i * 8 + 2],
              (u32&)p_rolled[i * 8 + 4], (u32&)p_rolled[i * 8 + 6],
              descriptor<16384,1024,0x40000000>(v_tile_at, (v_tile_taken & 1) * 2048, i * 128), 1);
        }
        wgmma_commit();
        arrive_named<256>(((group + 1) & 1) + 4);
        wgmma_wait<1>();
        pin(scores);
        barrier_release(k_tile_empty_at + (k_tile_taken & 1) * 8);
        ++k_tile_taken;
        float masked[64];
        // Where the whole tile passes, no element needs a test.
        if ((step < dim1_tile2) & (step * 128 + 127 < k_size1)) {
          UNROLL for (int i = 0; i < 64; ++i) masked[i] = scores[i];
        } else {
          UNROLL for (int i = 0; i < 8; ++i) {
            UNROLL for (int j = 0; j < 8; ++j) {
              float where = i * 16 + (j >> 2) * 8 + (j & 1) - ((j >> 1) & 1) * 8 - 1 <
                  (lane >> 2) - (lane & 3) * 2 + group * 64 + member * 16 + dim1_tile2 * 128 -
                  step * 128 ? scores[i * 8 + j] : -INF;
              masked[i * 8 + j] = i * 16 + (j >> 2) * 8 + (j & 1) <
                  k_size1 - (lane & 3) * 2 - step * 128 ? where : -INF;
            }
          }
        }
        float tile_max[2];
        UNROLL for (int i = 0; i < 2; ++i) tile_max[i] = -INF;
        UNROLL for (int i = 0; i < 64; ++i) {
          tile_max[(i >> 1) & 1] = greater(tile_max[(i >> 1) & 1], masked[i]);
        }
        UNROLL for (int i = 0; i < 2; ++i) {
          tile_max[i] = greater(tile_max[i], shuffle_xor(tile_max[i], 1));
          tile_max[i] = greater(tile_max[i], shuffle_xor(tile_max[i], 2));
        }
        float threshold[2];
        UNROLL for (int i = 0; i < 2; ++i) threshold[i] = old_reference[i] + 62.736523f;
        bool has_moved[2];
        UNROLL for (int i = 0; i < 2; ++i) has_moved[i] = tile_max[i] > threshold[i];
        float reference[2];
        UNROLL for (int i = 0; i < 2; ++i) {
          reference[i] = has_moved[i] ? tile_max[i] : old_reference[i];
        }
        bool is_empty[2];
        UNROLL for (int i = 0; i < 2; ++i) is_empty[i] = reference[i] == -INF;
        float origin[2];
        UNROLL for (int i = 0; i < 2; ++i) origin[i] = is_empty[i] ? 0.0f : reference[i];
        float scaled_origin[2];
        UNROLL for (int i = 0; i < 2; ++i) scaled_origin[i] = origin[i] * 0.12751743f;
        float magnitude[2];
        UNROLL for (int i = 0; i < 2; ++i) magnitude[i] = fabsf(scaled_origin[i]);
        bool is_huge[2];
        UNROLL for (int i = 0; i < 2; ++i) is_huge[i] = magnitude[i] > 4096.0f;
        float centred[64];
        // This is rare.
        if (any_lane(is_huge[0] || is_huge[1])) {
          UNROLL for (int i = 0; i < 64; ++i) {
            float sub = masked[i] - origin[(i >> 1) & 1];
            centred[i] = is_huge[(i >> 1) & 1] ? sub : masked[i];
          }
        } else {
          UNROLL for (int i = 0; i < 64; ++i) centred[i] = masked[i];
        }
        float offset[2];
        UNROLL for (int i = 0; i < 2; ++i) offset[i] = is_huge[i] ? 0.0f : scaled_origin[i];
        float weights[64];
        UNROLL for (int i = 0; i < 64; ++i) {
          weights[i] = power_of_2(centred[i] * 0.12751743f - offset[(i >> 1) & 1]);
        }
        float fall[2];
        UNROLL for (int i = 0; i < 2; ++i) fall[i] = old_reference[i] - origin[i];
        UNROLL for (int i = 0; i < 2; ++i) old_reference[i] = reference[i];
        float log_shrink[2];
        UNROLL for (int i = 0; i < 2; ++i) log_shrink[i] = fall[i] * 0.12751743f;
        float shrink[2];
        UNROLL for (int i = 0; i < 2; ++i) shrink[i] = power_of_2(log_shrink[i]);
        float rescale[2];
        UNROLL for (int i = 0; i < 2; ++i) rescale[i] = is_empty[i] ? 1.0f : shrink[i];
        UNROLL for (int i = 0; i < 2; ++i) softmax_sum_rolled[i] *= rescale[i];
        UNROLL for (int i = 0; i < 64; ++i) softmax_sum_rolled[(i >> 1) & 1] += weights[i];
        UNROLL for (int i = 0; i < 2; ++i) new_max[i] = greater(old_max[i], tile_max[i]);
        UNROLL for (int i = 0; i < 2; ++i) old_max[i] = new_max[i];
        wgmma_wait<0>();
        pin(p_rolled);
        pin(matmul_rolled);
        barrier_release(v_tile_empty_at + (v_tile_taken & 1) * 8);
        ++v_tile_taken;
        UNROLL for (int i = 0; i < 32; ++i) {
          (u32&)p_rolled[i * 2] = to_half_pair(weights[i * 2], weights[i * 2 + 1]);
        }
        // Usually every factor is 1.
        if (any_lane(rescale[0] != 1.0f || rescale[1] != 1.0f)) {
          UNROLL for (int i = 0; i < 16; ++i) {
            UNROLL for (int j = 0; j < 2; ++j) {
              UNROLL for (int l = 0; l < 2; ++l) matmul_rolled[i * 4 + j * 2 + l] *= rescale[j];
            }
          }
        }
      }
      barrier_wait(v_tile_full_at + (v_tile_taken & 1) * 8, (v_tile_taken >> 1) & 1);
      pin(p_rolled);
      pin(matmul_rolled);
      sync_named<256>(group + 4);
      wgmma_fence();
      UNROLL for (int i = 0; i < 8; ++i) {
        wgmma_64x128_f16_rs_t(&matmul_rolled[0], (u32&)p_rolled[i * 8], (u32&)p_rolled[i * 8 + 2],
            (u32&)p_rolled[i * 8 + 4], (u32&)p_rolled[i * 8 + 6],
            descriptor<16384,1024,0x40000000>(v_tile_at, (v_tile_taken & 1) * 2048, i * 128), 1);
      }
      wgmma_commit();
      arrive_named<256>(((group + 1) & 1) + 4);
      wgmma_wait<0>();
      pin(p_rolled);
      pin(matmul_rolled);
      barrier_release(v_tile_empty_at + (v_tile_taken & 1) * 8);
      ++v_tile_taken;
      barrier_release(q_tile_empty_at + (q_tile_taken & 1) * 8);
      ++q_tile_taken;
      float row_max[2];
      UNROLL for (int i = 0; i < 2; ++i) row_max[i] = __fmul_rn(old_max[i], 0.088388346f);
      float softmax_max_b[2];
      UNROLL for (int i = 0; i < 2; ++i) softmax_max_b[i] = row_max[i];
      float correction[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        bool eq = old_max[i] == -INF;
        float mul3 = (old_reference[i] - old_max[i]) * 0.088388346f;
        bool softmax_eq = softmax_max_b[i] == -INF;
        float exp =
            power_of_2((mul3 + (row_max[i] - (softmax_eq ? 0.0f : softmax_max_b[i]))) *
            1.4426950408889634f);
        correction[i] = eq ? 0.0f : exp;
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        softmax_sum_rolled[i] += shuffle_xor(softmax_sum_rolled[i], 1);
        softmax_sum_rolled[i] += shuffle_xor(softmax_sum_rolled[i], 2);
      }
      float softmax_sum_b[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        softmax_sum_b[i] = softmax_sum_rolled[i] * (1.0f * correction[i]);
      }
      float factor3[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        float factor2 = 1.0f * correction[i];
        bool softmax_eq2 = softmax_sum_b[i] == 0.0f;
        float softmax_reciprocal = divide(1.0f, softmax_sum_b[i]);
        factor3[i] = factor2 * (softmax_eq2 ? 0.0f : softmax_reciprocal);
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        tma_store_wait<1>();
        __syncwarp();
        UNROLL for (int j = 0; j < 4; ++j) {
          alignas(16) half out_local[8];
          UNROLL for (int l = 0; l < 4; ++l) {
            float out_local_pair[2];
            UNROLL for (int m = 0; m < 2; ++m) {
              out_local_pair[m] = matmul_rolled[i * 32 + j * 8 + l * 2 + m] * factor3[l & 1];
            }
            (u32&)out_local[l * 2] = to_half_pair(out_local_pair[0], out_local_pair[1]);
          }
          stmatrix_x4(out_patch_at + ((lane >> 3) & 1) * 1024 + (lane & 7) * 128 + group * 8192 +
              member * 2048 + (((lane >> 4) + j * 2) ^ (lane & 7)) * 16 +
              (out_patch_stored & 1) * 16384, (u32&)out_local[0], (u32&)out_local[2],
              (u32&)out_local[4], (u32&)out_local[6]);
        }
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) {
          tma_store_3d(out_patch_at + group * 8192 + member * 2048 + (out_patch_stored & 1) * 16384,
              out_map, i * 64, group * 64 + member * 16 + dim1_tile2 * 128, band_row + band * 8);
        }
        tma_store_commit();
        ++out_patch_stored;
      }
    }
    tma_store_wait<0>();
  } else {
    shrink_registers<24>();
    const auto upper = MAX(q_size0 & 7, 1);
    // Role: loader.
    if (warp == 8) {
      while (true) {
        const int drawn = draw_tile(&tiles_drawn[0], tile_numbers_filled, block, blocks);
        barrier_wait(tile_numbers_empty_at + (tile_numbers_filled & 1) * 8,
            ((tile_numbers_filled >> 1) + 1) & 1);
        if (elect_one()) {
          tile_numbers[tile_numbers_filled & 1] = drawn;
          barrier_arrive(tile_numbers_full_at + (tile_numbers_filled & 1) * 8);
        }
        ++tile_numbers_filled;
        if (ceil_divide<128>(q_size1) * q_size0 <= drawn) break;
        const int tile = drawn;
        const auto place_in_band = remainder_by(tile, ceil_divide<128>(q_size1) * 8, reciprocal);
        const auto quotient = quotient_by(place_in_band, reciprocal_2);
        const auto remainder = remainder_by(tile >> 3, ceil_divide<128>(q_size1), reciprocal_3);
        const auto band = quotient_by(tile, reciprocal);
        const auto band_column = (band * 8 + 7 < q_size0) ? remainder : quotient;
        const auto dim1_tile = remainder_by(band_column, ceil_divide<128>(q_size1), reciprocal_3);
        const auto dim1_tile2 =
            remainder_by<true>(-dim1_tile - 1, ceil_divide<128>(q_size1), reciprocal_3);
        const auto remainder2 = remainder_by(place_in_band, upper, reciprocal_2);
        const auto band_row = (band * 8 + 7 < q_size0) ? (tile & 7) : remainder2;
        const auto lower = MIN(ceil_divide<128>(k_size1), dim1_tile2 + 1);
        const auto visible_steps = MIN(ceil_divide<128>(k_size1), lower);
        barrier_wait(q_tile_empty_at + (q_tile_filled & 1) * 8, ((q_tile_filled >> 1) + 1) & 1);
        if (elect_one()) barrier_expect(q_tile_full_at + (q_tile_filled & 1) * 8, 32768);
        if (elect_one()) {
          UNROLL for (int piece = 0; piece < 2; ++piece) {
            tma_load_3d(q_tile_at + (q_tile_filled & 1) * 32768 + piece * 16384, q_map, piece * 64,
                dim1_tile2 * 128, band_row + band * 8, q_tile_full_at + (q_tile_filled & 1) * 8);
          }
        }
        ++q_tile_filled;
        ROLLED for (int step = 0; step < visible_steps; ++step) {
          barrier_wait(k_tile_empty_at + (k_tile_filled & 1) * 8, ((k_tile_filled >> 1) + 1) & 1);
          if (elect_one()) barrier_expect(k_tile_full_at + (k_tile_filled & 1) * 8, 32768);
          if (elect_one()) {
            UNROLL for (int piece = 0; piece < 2; ++piece) {
              tma_load_3d(k_tile_at + (k_tile_filled & 1) * 32768 + piece * 16384, k_map,
                  piece * 64, step * 128, band_row + band * 8,
                  k_tile_full_at + (k_tile_filled & 1) * 8);
            }
          }
          ++k_tile_filled;
        }
      }
    } else if (warp == 9) {  // Role: second_loader.
      while (true) {
        barrier_wait(tile_numbers_full_at + (tile_numbers_taken & 1) * 8,
            (tile_numbers_taken >> 1) & 1);
        const int drawn = uniform(tile_numbers[tile_numbers_taken & 1]);
        barrier_release(tile_numbers_empty_at + (tile_numbers_taken & 1) * 8);
        ++tile_numbers_taken;
        if (ceil_divide<128>(q_size1) * q_size0 <= drawn) break;
        const int tile = drawn;
        const auto place_in_band = remainder_by(tile, ceil_divide<128>(q_size1) * 8, reciprocal);
        const auto quotient = quotient_by(place_in_band, reciprocal_2);
        const auto remainder = remainder_by(tile >> 3, ceil_divide<128>(q_size1), reciprocal_3);
        const auto band = quotient_by(tile, reciprocal);
        const auto band_column = (band * 8 + 7 < q_size0) ? remainder : quotient;
        const auto dim1_tile = remainder_by(band_column, ceil_divide<128>(q_size1), reciprocal_3);
        const auto dim1_tile2 =
            remainder_by<true>(-dim1_tile - 1, ceil_divide<128>(q_size1), reciprocal_3);
        const auto lower = MIN(ceil_divide<128>(k_size1), dim1_tile2 + 1);
        const auto visible_steps = MIN(ceil_divide<128>(k_size1), lower);
        const auto remainder2 = remainder_by(place_in_band, upper, reciprocal_2);
        const auto band_row = (band * 8 + 7 < q_size0) ? (tile & 7) : remainder2;
        ROLLED for (int step = 0; step < visible_steps; ++step) {
          barrier_wait(v_tile_empty_at + (v_tile_filled & 1) * 8, ((v_tile_filled >> 1) + 1) & 1);
          if (elect_one()) barrier_expect(v_tile_full_at + (v_tile_filled & 1) * 8, 32768);
          if (elect_one()) {
            UNROLL for (int piece = 0; piece < 2; ++piece) {
              tma_load_3d(v_tile_at + (v_tile_filled & 1) * 32768 + piece * 16384, v_map,
                  piece * 64, step * 128, band_row + band * 8,
                  v_tile_full_at + (v_tile_filled & 1) * 8);
            }
          }
          ++v_tile_filled;
        }
      }
    }
  }
}
