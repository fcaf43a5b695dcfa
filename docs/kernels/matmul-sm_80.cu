#define INLINE __device__ __forceinline__

#define UNROLL _Pragma("unroll")

#define ROLLED _Pragma("unroll 1")

using u32 = unsigned;

using u64 = unsigned long long;

using half = unsigned short;

// For a power of two.
template <int N> constexpr int LOG2 = 1 + LOG2<N / 2>;
template <> constexpr int LOG2<1> = 0;
template <int SIZE, class T> INLINE auto ceil_divide(T n) {
  return (n + (SIZE - 1)) >> LOG2<SIZE>;
}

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

// NVRTC's time can grow exponentially with the depth of nested minima and maxima that it sees.
template <class T> INLINE T unseen(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else asm("" : "+r"(x));
  return x;
}

// Tells the compiler that all lanes agree, which keeps what follows in uniform registers.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// Fills with zeros, and reads nothing, unless valid.
template <int BYTES> INLINE void cp_async(u32 to, const void* from, bool valid) {
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 ::"r"(to), "l"(from), "r"(valid ? BYTES : 0), "n"(BYTES) : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void ldmatrix_x4(u32& r0, u32& r1, u32& r2, u32& r3, u32 at) {
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3)
      : "r"(at)
      : "memory");
}

INLINE void mma_m16n8k16_row_col_f16_f16(float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1,
    u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Computes c from a, b. A size or stride ending in _byN is divided by N.
extern "C" __global__ void __launch_bounds__(256)
fuser_matmul(int a_size0, int a_size1_by8, int b_size0_by8, int a_stride0_by8,
    const half* __restrict__ a, int b_stride0_by8, const half* __restrict__ b, int c_stride0_by8,
    half* __restrict__ c, u64 reciprocal, u64 reciprocal_2, u64 reciprocal_3) {
  const int thread = threadIdx.x;
  const int warp = uniform(thread >> 5);
  const int tx = thread & 31;
  const int ty = warp & 3;
  const int tz = warp >> 2;
  const int bx = blockIdx.x;
  extern __shared__ __align__(1024) char shared[];
  const u32 shared_at = __cvta_generic_to_shared(shared);
  const u32 a_tile_at = shared_at + 0;  // 3 stages of half[128][64], swizzled
  const u32 b_tile_at = shared_at + 49152;  // 3 stages of half[256][64], swizzled
  half* const c_patch = (half*)(shared + 49152);  // half[2][4][16][64], swizzled

  const auto band = quotient_by(bx, reciprocal);
  const auto upper = MAX(ceil_divide<128>(a_size0) & 15, 1);
  const auto place_in_band = remainder_by(bx, ceil_divide<32>(b_size0_by8) * 16, reciprocal);
  const auto remainder = remainder_by(place_in_band, upper, reciprocal_2);
  const auto band_row = (band * 16 + 15 < ceil_divide<128>(a_size0)) ? (bx & 15) : remainder;
  const auto quotient = quotient_by(place_in_band, reciprocal_2);
  const auto remainder2 = remainder_by(bx >> 4, ceil_divide<32>(b_size0_by8), reciprocal_3);
  const auto band_column = (band * 16 + 15 < ceil_divide<128>(a_size0)) ? remainder2 : quotient;
  const auto dim1_tile = remainder_by(band_column, ceil_divide<32>(b_size0_by8), reciprocal_3);
  float sums[128];
  UNROLL for (int i = 0; i < 128; ++i) sums[i] = 0.0f;
  // Fill the first stages.
  UNROLL for (int stage = 0; stage < 2; ++stage) {
    if (stage < ceil_divide<8>(a_size1_by8)) {
      // Where the whole tile passes, no element needs a test.
      if ((band_row * 128 + band * 2048 + ty * 4 + tz * 16 + 99 < a_size0) &
          (stage * 8 + 7 < a_size1_by8)) {
        UNROLL for (int i = 0; i < 4; ++i) {
          cp_async<16>(a_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + stage * 16384 + i * 4096,
              &(&a[band_row * a_stride0_by8 * 1024 + band * a_stride0_by8 * 16384 +
                      (tx >> 3) * a_stride0_by8 * 8 + (tx & 7) * 8 + a_stride0_by8 * ty * 32 +
                      a_stride0_by8 * tz * 128 + i * a_stride0_by8 * 256])[stage * 64], 1);
        }
      } else {
        UNROLL for (int i = 0; i < 4; ++i) {
          cp_async<16>(a_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + stage * 16384 + i * 4096,
              &(&a[band_row * a_stride0_by8 * 1024 + band * a_stride0_by8 * 16384 +
                      (tx >> 3) * a_stride0_by8 * 8 + (tx & 7) * 8 + a_stride0_by8 * ty * 32 +
                      a_stride0_by8 * tz * 128 + i * a_stride0_by8 * 256])[stage * 64],
              (i * 32 < a_size0 - band_row * 128 - band * 2048 - (tx >> 3) - ty * 4 - tz * 16) &
              (stage * 8 < a_size1_by8 - (tx & 7)));
        }
      }
    }
    if (stage < ceil_divide<8>(a_size1_by8)) {
      // Where the whole tile passes, no element needs a test.
      if ((dim1_tile * 64 + ty + tz * 4 + 56 < b_size0_by8 * 2) & (stage * 8 + 7 < a_size1_by8)) {
        UNROLL for (int i = 0; i < 8; ++i) {
          cp_async<16>(b_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + stage * 32768 + i * 4096,
              &(&b[dim1_tile * b_stride0_by8 * 2048 + (tx >> 3) * b_stride0_by8 * 8 + (tx & 7) * 8 +
                      b_stride0_by8 * ty * 32 + b_stride0_by8 * tz * 128 +
                      i * b_stride0_by8 * 256])[stage * 64], 1);
        }
      } else {
        UNROLL for (int i = 0; i < 8; ++i) {
          cp_async<16>(b_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + stage * 32768 + i * 4096,
              &(&b[dim1_tile * b_stride0_by8 * 2048 + (tx >> 3) * b_stride0_by8 * 8 + (tx & 7) * 8 +
                      b_stride0_by8 * ty * 32 + b_stride0_by8 * tz * 128 +
                      i * b_stride0_by8 * 256])[stage * 64],
              (i * 8 < b_size0_by8 * 2 - dim1_tile * 64 - ty - tz * 4) &
              (stage * 8 < a_size1_by8 - (tx & 7)));
        }
      }
    }
    cp_async_commit();
  }
  alignas(16) half a_fragments[64];
  alignas(16) half b_fragments[64];
  ROLLED for (int step = 0; step < ceil_divide<8>(a_size1_by8); ++step) {
    const auto remainder3 = (int)(u32(step) % 3);
    const auto remainder4 = (int)(u32(step + 2) % 3);
    cp_async_wait<1>();
    __syncthreads();
    UNROLL for (int i = 0; i < 4; ++i) {
      ldmatrix_x4((u32&)a_fragments[i * 8], (u32&)a_fragments[i * 8 + 2],
          (u32&)a_fragments[i * 8 + 4], (u32&)a_fragments[i * 8 + 6],
          a_tile_at + ((tx >> 3) & 1) * 1024 + (tx & 7) * 128 + ((tx >> 4) ^ (tx & 7)) * 16 +
          tz * 8192 + remainder3 * 16384 + i * 2048);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      ldmatrix_x4((u32&)b_fragments[i * 8], (u32&)b_fragments[i * 8 + 2],
          (u32&)b_fragments[i * 8 + 4], (u32&)b_fragments[i * 8 + 6],
          b_tile_at + (tx >> 4) * 1024 + (tx & 7) * 128 + (((tx >> 3) & 1) ^ (tx & 7)) * 16 +
          ty * 8192 + remainder3 * 32768 + i * 2048);
    }
    if (step > 0) {
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int j = 0; j < 4; ++j) {
          mma_m16n8k16_row_col_f16_f16(sums[i * 32 + j * 8], sums[i * 32 + j * 8 + 1],
              sums[i * 32 + j * 8 + 2], sums[i * 32 + j * 8 + 3], (u32&)a_fragments[i * 8 + 32],
              (u32&)a_fragments[i * 8 + 34], (u32&)a_fragments[i * 8 + 36],
              (u32&)a_fragments[i * 8 + 38], (u32&)b_fragments[j * 8 + 32],
              (u32&)b_fragments[j * 8 + 34]);
          mma_m16n8k16_row_col_f16_f16(sums[i * 32 + j * 8 + 4], sums[i * 32 + j * 8 + 5],
              sums[i * 32 + j * 8 + 6], sums[i * 32 + j * 8 + 7], (u32&)a_fragments[i * 8 + 32],
              (u32&)a_fragments[i * 8 + 34], (u32&)a_fragments[i * 8 + 36],
              (u32&)a_fragments[i * 8 + 38], (u32&)b_fragments[j * 8 + 36],
              (u32&)b_fragments[j * 8 + 38]);
        }
      }
    }
    if (step + 2 < ceil_divide<8>(a_size1_by8)) {
      // Where the whole tile passes, no element needs a test.
      if ((band_row * 128 + band * 2048 + ty * 4 + tz * 16 + 99 < a_size0) &
          (step * 8 + 23 < a_size1_by8)) {
        UNROLL for (int i = 0; i < 4; ++i) {
          cp_async<16>(a_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + remainder4 * 16384 + i * 4096,
              &a[band_row * a_stride0_by8 * 1024 + band * a_stride0_by8 * 16384 +
                  (tx >> 3) * a_stride0_by8 * 8 + (tx & 7) * 8 + a_stride0_by8 * ty * 32 +
                  a_stride0_by8 * tz * 128 + step * 64 + i * a_stride0_by8 * 256 + 128], 1);
        }
      } else {
        UNROLL for (int i = 0; i < 4; ++i) {
          cp_async<16>(a_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + remainder4 * 16384 + i * 4096,
              &a[band_row * a_stride0_by8 * 1024 + band * a_stride0_by8 * 16384 +
                  (tx >> 3) * a_stride0_by8 * 8 + (tx & 7) * 8 + a_stride0_by8 * ty * 32 +
                  a_stride0_by8 * tz * 128 + step * 64 + i * a_stride0_by8 * 256 + 128],
              (i * 32 < a_size0 - band_row * 128 - band * 2048 - (tx >> 3) - ty * 4 - tz * 16) &
              ((tx & 7) + step * 8 + 16 < a_size1_by8));
        }
      }
    }
    if (step + 2 < ceil_divide<8>(a_size1_by8)) {
      // Where the whole tile passes, no element needs a test.
      if ((dim1_tile * 64 + ty + tz * 4 + 56 < b_size0_by8 * 2) & (step * 8 + 23 < a_size1_by8)) {
        UNROLL for (int i = 0; i < 8; ++i) {
          cp_async<16>(b_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + remainder4 * 32768 + i * 4096,
              &b[dim1_tile * b_stride0_by8 * 2048 + (tx >> 3) * b_stride0_by8 * 8 + (tx & 7) * 8 +
                  b_stride0_by8 * ty * 32 + b_stride0_by8 * tz * 128 + step * 64 +
                  i * b_stride0_by8 * 256 + 128], 1);
        }
      } else {
        UNROLL for (int i = 0; i < 8; ++i) {
          cp_async<16>(b_tile_at + (tx >> 3) * 128 + ((tx & 7) ^ ((tx >> 3) + (ty & 1) * 4)) * 16 +
              ty * 512 + tz * 2048 + remainder4 * 32768 + i * 4096,
              &b[dim1_tile * b_stride0_by8 * 2048 + (tx >> 3) * b_stride0_by8 * 8 + (tx & 7) * 8 +
                  b_stride0_by8 * ty * 32 + b_stride0_by8 * tz * 128 + step * 64 +
                  i * b_stride0_by8 * 256 + 128],
              (i * 8 < b_size0_by8 * 2 - dim1_tile * 64 - ty - tz * 4) &
              ((tx & 7) + step * 8 + 16 < a_size1_by8));
        }
      }
    }
    cp_async_commit();
    UNROLL for (int i = 0; i < 3; ++i) {
      UNROLL for (int j = 0; j < 4; ++j) {
        ldmatrix_x4((u32&)a_fragments[((i + 1) & 1) * 32 + j * 8],
            (u32&)a_fragments[((i + 1) & 1) * 32 + j * 8 + 2],
            (u32&)a_fragments[((i + 1) & 1) * 32 + j * 8 + 4],
            (u32&)a_fragments[((i + 1) & 1) * 32 + j * 8 + 6],
            a_tile_at + ((tx >> 3) & 1) * 1024 + (tx & 7) * 128 + tz * 8192 + remainder3 * 16384 +
            (((tx >> 4) + i * 2 + 2) ^ (tx & 7)) * 16 + j * 2048);
      }
      UNROLL for (int j = 0; j < 4; ++j) {
        ldmatrix_x4((u32&)b_fragments[((i + 1) & 1) * 32 + j * 8],
            (u32&)b_fragments[((i + 1) & 1) * 32 + j * 8 + 2],
            (u32&)b_fragments[((i + 1) & 1) * 32 + j * 8 + 4],
            (u32&)b_fragments[((i + 1) & 1) * 32 + j * 8 + 6],
            b_tile_at + (tx >> 4) * 1024 + (tx & 7) * 128 + ty * 8192 + remainder3 * 32768 +
            ((((tx >> 3) & 1) + i * 2 + 2) ^ (tx & 7)) * 16 + j * 2048);
      }
      UNROLL for (int j = 0; j < 4; ++j) {
        UNROLL for (int k = 0; k < 4; ++k) {
          mma_m16n8k16_row_col_f16_f16(sums[j * 32 + k * 8], sums[j * 32 + k * 8 + 1],
              sums[j * 32 + k * 8 + 2], sums[j * 32 + k * 8 + 3],
              (u32&)a_fragments[(i & 1) * 32 + j * 8], (u32&)a_fragments[(i & 1) * 32 + j * 8 + 2],
              (u32&)a_fragments[(i & 1) * 32 + j * 8 + 4],
              (u32&)a_fragments[(i & 1) * 32 + j * 8 + 6], (u32&)b_fragments[(i & 1) * 32 + k * 8],
              (u32&)b_fragments[(i & 1) * 32 + k * 8 + 2]);
          mma_m16n8k16_row_col_f16_f16(sums[j * 32 + k * 8 + 4], sums[j * 32 + k * 8 + 5],
              sums[j * 32 + k * 8 + 6], sums[j * 32 + k * 8 + 7],
              (u32&)a_fragments[(i & 1) * 32 + j * 8], (u32&)a_fragments[(i & 1) * 32 + j * 8 + 2],
              (u32&)a_fragments[(i & 1) * 32 + j * 8 + 4],
              (u32&)a_fragments[(i & 1) * 32 + j * 8 + 6],
              (u32&)b_fragments[(i & 1) * 32 + k * 8 + 4],
              (u32&)b_fragments[(i & 1) * 32 + k * 8 + 6]);
        }
      }
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    UNROLL for (int j = 0; j < 4; ++j) {
      mma_m16n8k16_row_col_f16_f16(sums[i * 32 + j * 8], sums[i * 32 + j * 8 + 1],
          sums[i * 32 + j * 8 + 2], sums[i * 32 + j * 8 + 3], (u32&)a_fragments[i * 8 + 32],
          (u32&)a_fragments[i * 8 + 34], (u32&)a_fragments[i * 8 + 36],
          (u32&)a_fragments[i * 8 + 38], (u32&)b_fragments[j * 8 + 32],
          (u32&)b_fragments[j * 8 + 34]);
      mma_m16n8k16_row_col_f16_f16(sums[i * 32 + j * 8 + 4], sums[i * 32 + j * 8 + 5],
          sums[i * 32 + j * 8 + 6], sums[i * 32 + j * 8 + 7], (u32&)a_fragments[i * 8 + 32],
          (u32&)a_fragments[i * 8 + 34], (u32&)a_fragments[i * 8 + 36],
          (u32&)a_fragments[i * 8 + 38], (u32&)b_fragments[j * 8 + 36],
          (u32&)b_fragments[j * 8 + 38]);
    }
  }
  __syncthreads();
  UNROLL for (int i = 0; i < 4; ++i) {
    __syncwarp();
    UNROLL for (int j = 0; j < 4; ++j) {
      alignas(16) half c_local[8];
      UNROLL for (int k = 0; k < 4; ++k) {
        (u32&)c_local[k * 2] =
            to_half_pair(sums[i * 32 + j * 8 + k * 2], sums[i * 32 + j * 8 + k * 2 + 1]);
      }
      UNROLL for (int k = 0; k < 4; ++k) {
        (u32&)(&c_patch[unseen((tx >> 2) * 64 + (tx & 3) * 2 + ty * 1024 + tz * 4096 +
                    ((j * 2 + (k >> 1)) ^ (tx >> 2)) * 8)])[(k & 1) * 512] = (u32&)c_local[k * 2];
      }
    }
    __syncwarp();
    // Where the whole tile passes, no element needs a test.
    if ((i * 16 + 15 < a_size0 - band_row * 128 - band * 2048 - tz * 64) &
        (dim1_tile * 32 + ty * 8 + 7 < b_size0_by8)) {
      UNROLL for (int j = 0; j < 4; ++j) {
        (uint4&)c[band_row * c_stride0_by8 * 1024 + band * c_stride0_by8 * 16384 + dim1_tile * 256 +
            (tx >> 3) * c_stride0_by8 * 8 + (tx & 7) * 8 + c_stride0_by8 * tz * 512 + ty * 64 +
            i * c_stride0_by8 * 128 + j * c_stride0_by8 * 32] =
            (uint4&)(&c_patch[unseen((tx >> 3) * 64 + ty * 1024 + tz * 4096 +
                    ((tx & 7) ^ ((tx >> 3) + (j & 1) * 4)) * 8)])[j * 256];
      }
    } else {
      UNROLL for (int j = 0; j < 4; ++j) {
        if ((i * 16 + j * 4 < a_size0 - band_row * 128 - band * 2048 - (tx >> 3) - tz * 64) &
            (dim1_tile * 32 + (tx & 7) + ty * 8 < b_size0_by8)) {
          (uint4&)c[band_row * c_stride0_by8 * 1024 + band * c_stride0_by8 * 16384 +
              dim1_tile * 256 + (tx >> 3) * c_stride0_by8 * 8 + (tx & 7) * 8 +
              c_stride0_by8 * tz * 512 + ty * 64 + i * c_stride0_by8 * 128 +
              j * c_stride0_by8 * 32] =
              (uint4&)(&c_patch[unseen((tx >> 3) * 64 + ty * 1024 + tz * 4096 +
                      ((tx & 7) ^ ((tx >> 3) + (j & 1) * 4)) * 8)])[j * 256];
        }
      }
    }
  }
}
