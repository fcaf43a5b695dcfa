#define INLINE __device__ __forceinline__

#define UNROLL _Pragma("unroll")

using u32 = unsigned;

using half = unsigned short;

INLINE float from_half(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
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

// Two ulps. IEEE division is a subroutine, and a call serialises wgmma.
INLINE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T> INLINE T shuffle_xor(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

// A launch may begin before the stream's earlier kernels end. The loop runs once; without it, loads
// of read-only memory could move above the wait.
INLINE void await_earlier_kernels() {
  u32 blocks;
  do asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.x;" : "=r"(blocks) :: "memory");
  while (blocks == 0);
}

// Computes y from x, weight. A size or stride ending in _byN is divided by N.
extern "C" __global__ void __launch_bounds__(128)
fuser_rms_norm(int x_size1_by8, int x_stride0_by8, const half* __restrict__ x,
    const half* __restrict__ weight, int y_stride0_by8, half* __restrict__ y) {
  const int thread = threadIdx.x;
  const int tx = thread & 127;
  const int bx = gridDim.x - 1 - blockIdx.x;
  extern __shared__ __align__(1024) char shared[];
  float* const rms_norm_sum_parts = (float*)(shared + 0);

  await_earlier_kernels();
  alignas(16) half x_cache[32];
  // Where the whole tile passes, no element needs a test.
  if (x_size1_by8 >= 512) {
    UNROLL for (int i = 0; i < 4; ++i) {
      (uint4&)x_cache[i * 8] = (uint4&)(&x[bx * x_stride0_by8 * 8 + tx * 8])[i * 1024];
    }
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      (uint4&)x_cache[i * 8] = i * 128 < x_size1_by8 - tx ?
          (uint4&)(&x[bx * x_stride0_by8 * 8 + tx * 8])[i * 1024] : uint4{};
    }
  }
  float rms_norm_sum_partial = 0.0f;
  UNROLL for (int i = 0; i < 32; ++i) {
    rms_norm_sum_partial += from_half(x_cache[i]) * from_half(x_cache[i]);
  }
  float rms_norm_sum = 0.0f;
  rms_norm_sum += tx < x_size1_by8 ? rms_norm_sum_partial : 0.0f;
  rms_norm_sum += shuffle_xor(rms_norm_sum, 1);
  rms_norm_sum += shuffle_xor(rms_norm_sum, 2);
  rms_norm_sum += shuffle_xor(rms_norm_sum, 4);
  rms_norm_sum += shuffle_xor(rms_norm_sum, 8);
  rms_norm_sum += shuffle_xor(rms_norm_sum, 16);
  if ((tx & 31) < 1) rms_norm_sum_parts[tx >> 5] = rms_norm_sum;
  rms_norm_sum = 0.0f;
  __syncthreads();
  UNROLL for (int peer = 0; peer < 4; ++peer) rms_norm_sum += rms_norm_sum_parts[peer];
  float rms_norm_rsqrt = rsqrtf(divide(rms_norm_sum, (float)(x_size1_by8 * 8)) + 1e-06f);
  // Where the whole tile passes, no element needs a test.
  if (x_size1_by8 >= 512) {
    UNROLL for (int i = 0; i < 4; ++i) {
      alignas(16) half weight_cache[8];
      (uint4&)weight_cache[0] = (uint4&)(&weight[tx * 8])[i * 1024];
      alignas(16) half y_local[8];
      UNROLL for (int j = 0; j < 4; ++j) {
        float y_local_pair[2];
        UNROLL for (int k = 0; k < 2; ++k) {
          y_local_pair[k] =
              (from_half(x_cache[i * 8 + j * 2 + k]) * rms_norm_rsqrt) *
              from_half(weight_cache[j * 2 + k]);
        }
        (u32&)y_local[j * 2] = to_half_pair(y_local_pair[0], y_local_pair[1]);
      }
      (uint4&)(&y[bx * y_stride0_by8 * 8 + tx * 8])[i * 1024] = (uint4&)y_local[0];
    }
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      alignas(16) half weight_cache[8];
      (uint4&)weight_cache[0] = i * 128 < x_size1_by8 - tx ? (uint4&)(&weight[tx * 8])[i * 1024] :
          uint4{};
      alignas(16) half y_local[8];
      UNROLL for (int j = 0; j < 4; ++j) {
        float y_local_pair[2];
        UNROLL for (int k = 0; k < 2; ++k) {
          y_local_pair[k] =
              (from_half(x_cache[i * 8 + j * 2 + k]) * rms_norm_rsqrt) *
              from_half(weight_cache[j * 2 + k]);
        }
        (u32&)y_local[j * 2] = to_half_pair(y_local_pair[0], y_local_pair[1]);
      }
      if (i * 128 < x_size1_by8 - tx) {
        (uint4&)(&y[bx * y_stride0_by8 * 8 + tx * 8])[i * 1024] = (uint4&)y_local[0];
      }
    }
  }
}
