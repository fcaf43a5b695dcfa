// The helpers that generated kernels call. Each paragraph defines one name, and a kernel's source
// gets only the paragraphs that it needs. No toolkit header is included.

#define INLINE __device__ __forceinline__

#define NOINLINE __device__ __noinline__

#define UNROLL _Pragma("unroll")

#define ROLLED _Pragma("unroll 1")

#define INF __uint_as_float(0x7f800000)

#define NOT_A_NUMBER __uint_as_float(0x7fc00000)

using u32 = unsigned;

using u64 = unsigned long long;

using half = unsigned short;

using bfloat = unsigned short;

using e4m3 = unsigned char;

using e5m2 = unsigned char;

using e8m0 = unsigned char;

using e2m1x2 = unsigned char;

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

// A guarded load without a branch, so that equal ones merge. The tensor is not empty.
template <class T, class I> INLINE T load_if(bool exists, const T* data, I offset) {
  const T x = data[exists ? offset : 0];
  return exists ? x : 0;
}

INLINE float from_half(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}

INLINE float from_bfloat(bfloat x) { return __uint_as_float(u32(x) << 16); }

INLINE half to_half(float x) {
  half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

INLINE bfloat to_bfloat(float x) {
  bfloat y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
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

INLINE u32 to_bfloat_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float from_e5m2(e5m2 x) { return from_half(x << 8); }

INLINE float from_e4m3(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)x));
  return from_half(pair);
#else
  return (x & 0x7f) == 0x7f ? NOT_A_NUMBER : from_half((x & 0x80) << 8 | (x & 0x7f) << 7) * 256.0f;
#endif
}

INLINE float from_e8m0(e8m0 x) {
  return x == 0xff ? NOT_A_NUMBER : __uint_as_float(MAX(u32(x) << 23, 0x400000u));
}

// As in torch, the sign is dropped, and a mantissa of a half or more rounds up.
INLINE e8m0 to_e8m0(float x) {
  const u32 size = __float_as_uint(x) & 0x7fffffff;
  return size == 0x400000 ? 0 : MIN(size + 0x400000 >> 23, 0xffu);
}

INLINE e4m3 float4_to_e4m3(int pair, int which) {
  const u32 code = pair >> 4 * which;
  return __byte_perm(0x3c383000, 0x4c484440, code & 7) | (code & 8) << 4;
}

INLINE float multiply_float4_pairs(e2m1x2 a, e2m1x2 b) {
  const auto part = [](int pair, int which) { return from_e4m3(float4_to_e4m3(pair, which)); };
  return part(a, 0) * part(b, 0) + part(a, 1) * part(b, 1);
}

INLINE float from_small(int x) { return __int_as_float(x + 0x4b400000) - 0x1.8p23f; }

// (field & mask) ^ bits, for two fields. The compiler alone would take twice the instructions.
template <bool OF_BYTES>
INLINE u32 fields_to_halves(u32 low, u32 high, int low_shift, int high_shift, u32 mask, u32 bits) {
  low >>= low_shift;
  if (OF_BYTES) asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(low) : "r"(high), "r"(0x10000 >> high_shift));
  else asm("prmt.b32 %0, %0, %1, 0x5410;" : "+r"(low) : "r"(high >> high_shift));
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(low) : "r"(mask * 0x10001), "r"(bits * 0x10001));
  return low;
}

INLINE u32 choose_halves(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }

INLINE u32 multiply_add_half_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

INLINE u32 multiply_add_bfloat_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

// Signed ones: 128 plus the low seven bits, less 128 or 256.
INLINE u32 bytes_to_bfloat_pair(unsigned char low, unsigned char high) {
  const u32 both = __byte_perm(low | high << 8, 0x43, 0x4140);
  return multiply_add_bfloat_pairs(both & 0xff80ff80, 0xbf80bf80, both & 0xff7fff7f);
}

INLINE u32 e5m2_to_half_pair(e5m2 low, e5m2 high) { return __byte_perm(low | high << 8, 0, 0x1404); }

INLINE u32 e4m3_to_half_pair(e4m3 low, e4m3 high) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(low | high << 8)));
  return pair;
#else
  return to_half_pair(from_e4m3(low), from_e4m3(high));
#endif
}

INLINE u32 half_to_bfloat_pair(u32 x) { return to_bfloat_pair(from_half(x), from_half(x >> 16)); }

// For GPUs without the instruction. Adding a number whose last bit is FP8's does the rounding.
template <int MANTISSA, int BIAS> INLINE u32 to_float8(float x, float greatest) {
  const float size = fminf(fabsf(x), greatest);
  const u32 exponent = max(__float_as_uint(size) >> 23, 128u - BIAS);
  const float rounder = __uint_as_float((exponent + 23 - MANTISSA) << 23);
  const float rebiased = (__fadd_rn(size, rounder) - rounder) * __uint_as_float(BIAS << 23);
  const u32 sign = __float_as_uint(x) >> 31 << 7;
  return x != x ? 0x7f : sign | __float_as_uint(rebiased) >> (23 - MANTISSA);
}

INLINE auto to_e4m3_pair(float low, float high) {
  unsigned short pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
  pair = to_float8<3, 7>(low, 448.0f) | to_float8<3, 7>(high, 448.0f) << 8;
#endif
  return pair;
}

INLINE auto to_e5m2_pair(float low, float high) {
  unsigned short pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
  pair = to_float8<2, 15>(low, 57344.0f) | to_float8<2, 15>(high, 57344.0f) << 8;
#endif
  return pair;
}

INLINE e4m3 to_e4m3(float x) { return to_e4m3_pair(x, 0.0f); }

INLINE e5m2 to_e5m2(float x) { return to_e5m2_pair(x, 0.0f); }

INLINE u32 join_bytes(unsigned char a, unsigned char b, unsigned char c, unsigned char d) {
  return a | b << 8 | c << 16 | u32(d) << 24;
}

// Byte i of a, byte j of b, and so on. Picks of neighbouring bytes share their halves.
INLINE u32 pick_bytes(u32 a, int i, u32 b, int j, u32 c, int k, u32 d, int l) {
  const u32 low = __byte_perm(a, b, 0x5410 + (i & 2) * 0x11 + (j & 2) * 0x1100);
  const u32 high = __byte_perm(c, d, 0x5410 + (k & 2) * 0x11 + (l & 2) * 0x1100);
  return __byte_perm(low, high, 0x6420 | (i & 1) | (j & 1) << 4 | (k & 1) << 8 | (l & 1) << 12);
}

INLINE u32 tf32_bits(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

INLINE float to_tf32(float x) { return __uint_as_float(tf32_bits(x)); }

// The first of two TF32s that add up to x. An infinity goes to the second, so it never meets the
// other factor's second, which may be 0. Large numbers are cut off: their pieces then have one sign,
// and overflow alike.
INLINE float tf32_head(float x) {
  const u32 bits = __float_as_uint(x) + (fabsf(x) < 1024.0f ? 0x1000 : 0);
  return fabsf(x) < INF ? __uint_as_float(bits & 0xffffe000) : copysignf(1.0f, x);
}

// The same in half the instructions, for one MMA's sum. An infinity's head is the greatest TF32,
// and a small number's tail is so small that eight times their product is finite.
INLINE float quick_tf32_head(float x) {
#if __CUDA_ARCH__ >= 860
  const auto clamp = [](float x, float most) {
    asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(most));
    return x;
  };
  const float raised = __fmaf_rn(clamp(x, 256.0f), 0x1.6ap-12f, x);  // by about half a place
  return __uint_as_float(__float_as_uint(clamp(raised, 0x1.ffcp127f)) & 0xffffe000);
#else
  return tf32_head(x);
#endif
}

// Tensor cores cut their sums off, so these start from 0, with the small terms.
template <auto MMA>
INLINE void multiply_exactly(float& d0, float& d1, float& d2, float& d3,
                             float a0, float a1, float a2, float a3, float b0, float b1) {
  const auto head = [](float x) { return __float_as_uint(quick_tf32_head(x)); };
  const auto tail = [](float x) { return __float_as_uint(x - quick_tf32_head(x)); };
  float s0 = 0.0f, s1 = 0.0f, s2 = 0.0f, s3 = 0.0f;
  MMA(s0, s1, s2, s3, tail(a0), tail(a1), tail(a2), tail(a3), head(b0), head(b1));
  MMA(s0, s1, s2, s3, head(a0), head(a1), head(a2), head(a3), tail(b0), tail(b1));
  MMA(s0, s1, s2, s3, head(a0), head(a1), head(a2), head(a3), head(b0), head(b1));
  d0 += s0, d1 += s1, d2 += s2, d3 += s3;
}

// As in torch, NaN wins.
template <class T> INLINE T greater(T a, T b) { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T> INLINE T lesser(T a, T b) { return a < b || a != a ? a : b; }

INLINE int rank_of(float x) {
  int magnitude = __float_as_int(x) & 0x7fffffff;
  return x != x ? 0x7fffffff : x < 0.0f ? -magnitude : magnitude;
}

template <class T> INLINE T floor_divide(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
INLINE float floor_divide(float a, float b) {
  const float rest = fmodf(a, b);
  return b == 0 ? a / b : rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

template <class T> INLINE T floor_remainder(T a, T b) { return a - floor_divide(a, b) * b; }
INLINE float floor_remainder(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// NVRTC 13.0 may widen x + 1 and x + 2 as if one sum were 1 more than the other, even where they
// were added unsigned and have wrapped.
INLINE auto widen(int x) {
  long long y;
  asm("cvt.s64.s32 %0, %1;" : "=l"(y) : "r"(x));
  return y;
}

// NVRTC's time can grow exponentially with the depth of nested minima and maxima that it sees.
template <class T> INLINE T unseen(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else asm("" : "+r"(x));
  return x;
}

// These two give 0 for a divisor of 0. The least number divided by -1 wraps.
template <class T> INLINE T integer_divide(T a, T b) {
  return b == 0 ? 0 : b == -1 ? T(-u64(a)) : floor_divide(a, b);
}

template <class T> INLINE T integer_remainder(T a, T b) {
  const T rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> INLINE T integer_power(T base, T exponent) {
  if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
  T result = 1;
  for (; exponent; exponent >>= 1, base = u64(base) * base) {
    if (exponent & 1) result = u64(result) * base;
  }
  return result;
}

// As in torch, a count that is negative or too large shifts every bit out.
template <class T> INLINE T shift_left(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? u64(a) << count : 0;
}

template <class T> INLINE T shift_right(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? a >> count : a < 0 ? -1 : 0;
}

// Two ulps. IEEE division is a subroutine, and a call serialises wgmma.
INLINE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// These are long, and unrolled over a tile they would keep the compiler busy for minutes.
NOINLINE float sine(float x) { return sinf(x); }

NOINLINE float cosine(float x) { return cosf(x); }

// sin(x + QUARTERS * pi / 2) within two ulps, for |x| up to 32768.
template <int QUARTERS> INLINE float near_sine(float x) {
  const float shifted = __fmaf_rn(x, 0.636619747f, 0x1.8p23f), count = shifted - 0x1.8p23f;
  x = __fmaf_rn(count, -1.57079625f, x);
  x = __fmaf_rn(count, -7.54978942e-8f, x);
  x = __fmaf_rn(count, -5.39030295e-15f, x);
  const float s = x * x;
  const float odd = x * (((-0.0001950524f * s + 0.00833209f) * s - 0.16666654f) * s + 1.0f);
  const float even = (((2.4424922e-5f * s - 0.0013887251f) * s + 0.041666646f) * s - 0.5f) * s + 1.0f;
  const u32 quarters = __float_as_uint(shifted) + QUARTERS;
  return __uint_as_float(__float_as_uint(quarters & 1 ? even : odd) ^ (quarters << 30 & 0x80000000));
}

NOINLINE float power(float base, float exponent) { return powf(base, exponent); }

INLINE float negated(float x) {
  asm("neg.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float square_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float logistic(float x) {
  x = 1.0f + power_of_2(-x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A few ulps. log1pf has a branch, which keeps the elements of a tile from overlapping.
INLINE float log_1_plus(float x) {
  float z = 0.5f * x + 1.0f, far = x + 1.0f;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(z));
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(far));
  z *= x;  // the result is 2 atanh(z / 2)
  const float s = z * z;
  const float series = ((0.0005473527f * s + 0.002187433f) * s + 0.012506781f) * s + 0.083333015f;
  return fabsf(x - 0.25f) <= 0.75f ? z * s * series + z : far * 0.693147182f;
}

// Good to 14 bits, and to 1e-6 absolutely. erff takes twice the instructions and a dozen registers.
INLINE float coarse_erf(float x) {
  const float size = fminf(fabsf(x), 4.0f);
  float slope = 0.000183990662f * size - 0.00382317649f;  // of log2(1 - erf), from the origin
  slope = slope * size + 0.0310638137f;
  slope = slope * size - 0.14972046f;
  slope = slope * size - 0.918201923f;
  slope = slope * size - 1.62791562f;
  const float far = copysignf(1.0f - power_of_2(slope * size), x);
  return fabsf(x) >= 0.0078125f ? far : x * 1.12837917f;
}

INLINE float coarse_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// One word of Philox 2x32 with ten rounds (Salmon et al., 2011). The key is fixed, so that it costs
// nothing; the seed, spread by the golden ratio, picks a stretch of the counters.
INLINE u32 philox(long long seed, u32 high, u32 low, int word) {
  const u64 place = u64(seed) * 0x9e3779b97f4a7c15;
  low ^= u32(place), high ^= u32(place >> 32);
  UNROLL for (u32 round = 1; round <= 10; ++round) {
    const u32 mixed = __umulhi(low, 0xd256d193) ^ round * 0x9e3779b9 ^ high;
    high = low * 0xd256d193;
    low = mixed;
  }
  return word ? high : low;
}

INLINE float philox_uniform(long long seed, long long counter, int word) {
  return (philox(seed, u64(counter) >> 32, counter, word) >> 8) * 0x1p-24f;
}

INLINE int philox_quarter(long long seed, u32 row, u32 column, int quarter) {
  const u32 word = philox(seed, row, column, quarter & 2);
  return quarter & 1 ? word >> 16 : word & 0xffff;
}

template <class T> INLINE T shuffle_xor(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }

INLINE bool bit_of(u32 word, int place) { return word & 1u << place; }

INLINE int with_bit(u32 word, int place, bool x) {
  return x ? word | 1u << place : word & ~(1u << place);
}

INLINE bool any_lane(bool x) { return __any_sync(~0u, x); }

// The lanes that keep their entries add them to the warp's list, in their order.
INLINE void append_if(int* list, int* count, bool keeps, int entry) {
  const u32 keeping = __ballot_sync(~0u, keeps);
  if (keeps) list[*count + __popc(keeping & ((1u << threadIdx.x % 32) - 1))] = entry;
  *count += __popc(keeping);
}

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

template <class T> INLINE T load_fresh(const T* at) { return *(const volatile T*)at; }

// These two leave a count at 0 when they say yes. Through the block's barriers, one thread releases
// and acquires for all.
INLINE bool arrives_last_of(int* arrivals, int blocks) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(arrivals), "r"(blocks - 1) : "memory");
  return before == blocks - 1;
}

INLINE bool others_have_arrived(int* arrivals, int blocks) {
  int before;
  asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], %2, 0;"
               : "=r"(before) : "l"(arrivals), "r"(blocks - 1) : "memory");
  return before == blocks - 1;
}

// `laps` counts those that all blocks have begun, and its top bit tells them to wait no longer.
// It is read two steps early, so that a loader which is not ahead never waits for the answer.
template <int STEPS> INLINE void keep_pace(int* laps, int& seen, int step, int blocks) {
  if (u32(step + 2) % STEPS == 0) seen = load_fresh(laps);
  if (u32(step) % STEPS) return;
  const u32 due = u32(step) / STEPS * blocks;
#pragma unroll 1
  for (int tries = 0; u32(seen) < due && tries < 64; ++tries) seen = load_fresh(laps);
  if (elect_one()) u32(seen) < due ? atomicOr(laps, 1 << 31) : atomicAdd(laps, 1);
  __syncwarp();
}

INLINE void end_pace(int* laps, int blocks) {
  if (elect_one()) {
    atomicOr(laps, 1 << 31);
    if (arrives_last_of(laps + 1, blocks)) *laps = 0;
  }
  __syncwarp();
}

// A block's first tile is its own number, and the later ones come from the counter.
INLINE int draw_tile(int* counter, int round, int block, int blocks) {
  if (round > 0 && threadIdx.x % 32 == 0) block = blocks + atomicAdd(counter, 1);
  return uniform(block);
}

// A tile's counter holds twice the steps that it and all before it in its chain have passed, and 1
// more once it has left. Then the tile before it knows more.
INLINE void await_turn(const int* chain, int& ahead, int& passed, int step) {
  while (passed <= step) {
    int count = 0x7ffffffe;
    if (ahead)
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                   : "=r"(count) : "l"(chain + ahead - 1) : "memory");
    passed = MAX(passed, count >> 1);
    if (count & 1) --ahead;
    else if (passed <= step) asm volatile("nanosleep.u32 20;");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
  }
}

INLINE void pass_turn(int* counter, int steps, bool leaves = false) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;"
               ::"l"(counter), "r"(2 * steps + leaves) : "memory");
}

INLINE void leave_chain(int* counter, int steps) { pass_turn(counter, steps, true); }

// The greatest of some cuts, between 0 and the total.
template <class T> INLINE int edge_of(const T* cuts, long long first, long long stride, int count,
                                      int total) {
  T edge = 0;
  for (int i = 0; i < count; ++i) edge = MAX(edge, cuts[first + i * stride]);
  return MIN(edge, total);
}

template <class T> INLINE int edge_of_warp(const T* cuts, long long first, long long stride,
                                           int count, int total) {
  const int lane = threadIdx.x % 32;
  int edge = edge_of(cuts, first + lane * stride, 32 * stride, (count + 31 - lane) / 32, total);
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, edge);
#else
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) edge = max(edge, shuffle_xor(edge, lanes));
  return edge;
#endif
}

// A warp's way through the tiles of all segments. Each lane holds one of the 32 segments at hand,
// and among those the longest come first.
template <class T, class Count>
struct SegmentWalk {
  const T* cuts;
  long long stride;
  int count, total;
  Count tiles_of;
  int first_segment = -32, last_tile = 0, my_start = 0, my_length = 0, my_first_tile = 0;
  int owner, tile;
  __device__ SegmentWalk(const T* data, long long first, long long stride, int count, int total,
                         Count tiles_of)
      : cuts(data + first), stride(stride), count(count), total(total), tiles_of(tiles_of) {}
  __device__ bool reaches(int wanted) {
    const int lane = threadIdx.x % 32;
    while (wanted >= last_tile) {
      if (first_segment + 32 > count) return false;
      first_segment += 32;
      const int begin = __shfl_sync(~0u, my_start + my_length, 31), mine = first_segment + lane;
      const T cut = mine < count ? cuts[mine * stride] : total;
      int end = MIN(MAX(cut, begin), total);
      UNROLL for (int by = 1; by < 32; by *= 2) end = max(end, __shfl_up_sync(~0u, end, by));
      my_start = __shfl_up_sync(~0u, end, 1);
      my_start = lane ? my_start : begin;
      my_length = end - my_start;
      my_first_tile = last_tile;
      _Pragma("unroll 4") for (int other = 0; other < 32; ++other) {
        const int length = __shfl_sync(~0u, my_length, other), tiles = tiles_of(length);
        my_first_tile += length + (other < lane) > my_length ? tiles : 0;
        last_tile += tiles;
      }
    }
    tile = wanted;
    owner = 31 - __clz(__ballot_sync(~0u, u32(tile - my_first_tile) < u32(tiles_of(my_length))));
    return true;
  }
  __device__ int segment() { return uniform(first_segment + owner); }
  __device__ int place() { return __shfl_sync(~0u, tile - my_first_tile, owner); }
  __device__ int start() { return __shfl_sync(~0u, my_start, owner); }
  __device__ int length() { return __shfl_sync(~0u, my_length, owner); }
};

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

// Relaxed: only mbarriers cross between the blocks, and a release would fence the whole GPU.
INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// It orders all that the blocks have done, too.
INLINE void leave_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <int BYTES> INLINE void zero_shared(u32 at) {
  asm volatile("st.shared.b%1 [%0], 0;" ::"r"(at), "n"(8 * BYTES) : "memory");
}
template <> INLINE void zero_shared<16>(u32 at) {
  asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(at) : "memory");
}

template <int COUNT> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Fills with zeros, and reads nothing, unless valid.
template <int BYTES> INLINE void cp_async(u32 to, const void* from, bool valid) {
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 ::"r"(to), "l"(from), "r"(valid ? BYTES : 0), "n"(BYTES) : "memory");
}

// The first few bytes of a word, and zeros behind them.
INLINE void cp_async_front(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Until the stores have not only read shared memory, but written global memory.
INLINE void tma_store_land() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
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

template <int BLOCKS> INLINE void barrier_release_in_cluster(u32 barrier) {
  const u32 lane = threadIdx.x % 32;
  __syncwarp();
  if (lane < BLOCKS)
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                 ::"r"(barrier), "r"(lane) : "memory");
  __syncwarp();
}

// A store to the same place in another block, whose bytes then count on that block's barrier.
template <class T> INLINE void send_to_block(int rank, u32 at, T value, u32 barrier) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  if constexpr (sizeof(T) == 4)
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(at), "r"((u32&)value), "r"(barrier) : "memory");
  else
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 ::"r"(at), "l"((u64&)value), "r"(barrier) : "memory");
}

// An address in the cluster has its block's rank from bit 24.
INLINE void barrier_release_in_first_of_pair(u32 barrier) {
  __syncwarp();
  if (elect_one())
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                 ::"r"(barrier & ~(1 << 24)) : "memory");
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

// ptxas would make a plain copy an iteration early, and wait there for the value to be loaded.
INLINE float taken_here(float x) {
  asm volatile("add.rn.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// NVRTC would put the work on guarded loads behind the last of them, and keep them all until then.
INLINE float computed_here(float x) {
  asm volatile("" : "+f"(x));
  return x;
}

// ptxas interleaves all the work between two branches, until it spills. This one is never taken.
INLINE void keep_apart() {
  asm volatile("{ .reg .pred p; .reg .u32 n; again: mov.u32 n, %nctaid.x; setp.eq.u32 p, n, 0; "
               "@p bra.uni again; }" ::: "memory");
}

// ptxas 13.0 may give away the registers of a wgmma operand that a loop never changes. So change
// them, by a zero that it cannot see.
template <class T, int N> INLINE void renew(T (&x)[N]) {
  u32 zero;
  asm volatile("{ mov.u32 %0, %%nctaid.x; shr.u32 %0, %0, 31; }" : "=r"(zero));
#pragma unroll
  for (int i = 0; i < N * sizeof(T) / 4; ++i)
    asm volatile("xor.b32 %0, %0, %1;" : "+r"(((u32*)x)[i]) : "r"(zero));
}

template <int N> INLINE void pin(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i]));
}
template <class T, int N> INLINE void pin(T (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N * sizeof(T) / 4; ++i) asm volatile("" : "+r"(((u32*)x)[i]));
}

INLINE void add_pair(float& x, float& y, float a0, float a1, float b0, float b1) {
  asm("{ .reg .b64 a, b; mov.b64 a, {%2, %3}; mov.b64 b, {%4, %5};"
      "  add.rn.f32x2 a, a, b; mov.b64 {%0, %1}, a; }"
      : "=f"(x), "=f"(y) : "f"(a0), "f"(a1), "f"(b0), "f"(b1));
}

INLINE void multiply_add_pair(float& x, float& y, float a0, float a1, float b0, float b1, float c0,
                              float c1) {
  asm("{ .reg .b64 a, b, c; mov.b64 a, {%2, %3}; mov.b64 b, {%4, %5}; mov.b64 c, {%6, %7};"
      "  fma.rn.f32x2 a, a, b, c; mov.b64 {%0, %1}, a; }"
      : "=f"(x), "=f"(y) : "f"(a0), "f"(a1), "f"(b0), "f"(b1), "f"(c0), "f"(c1));
}

INLINE void tcgen05_fence_before() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

INLINE void tcgen05_fence_after() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Writes the first column's address to shared memory, and lets the next block allocate.
template <int COLUMNS, int BLOCKS> INLINE void tcgen05_allocate(u32 at) {
  __syncwarp();
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(at), "n"(COLUMNS), "n"(BLOCKS) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(BLOCKS));
}

template <int COLUMNS, int BLOCKS> INLINE void tcgen05_free(u32 first) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;"
               ::"r"(first), "n"(COLUMNS), "n"(BLOCKS) : "memory");
}

// Each 512 bytes of scales go to four columns, in every quarter of the lanes.
template <int BYTES, int BLOCKS> INLINE void tcgen05_copy_scales(u32 to, u64 from) {
  UNROLL for (int i = 0; i < BYTES / 512; ++i)
    asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;"
                 ::"r"(to + 4 * i), "l"(from + 32 * i), "n"(BLOCKS) : "memory");
}

// One arrival, once all the MMAs that this warp has issued are complete.
INLINE void tcgen05_arrive(u32 barrier) {
  if (elect_one())
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(barrier) : "memory");
}

// The same from the first block of a pair, in each of a group of TOLD blocks.
template <int CLUSTER, int TOLD> INLINE void tcgen05_arrive_for_pair(u32 barrier) {
  const u32 rank = blockIdx.x % CLUSTER;
  const unsigned short ranks = ((1 << TOLD) - 1) << rank / TOLD * TOLD;
  if (rank % 2 == 0 && elect_one())
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster"
                 ".multicast::cluster.b64 [%0], %1;" ::"r"(barrier), "h"(ranks) : "memory");
}

// Until at most PENDING commits are incomplete. Commit n arrives on barrier n % GROUPS.
template <int PENDING, int GROUPS>
INLINE void tcgen05_wait(u32 barriers, int committed, int& finished) {
#pragma unroll 1
  for (; finished + PENDING < committed; ++finished)
    barrier_wait(barriers + u32(finished) % GROUPS * 8, u32(finished) / GROUPS % 2);
  tcgen05_fence_after();
}

template <int GROUPS> INLINE void tcgen05_commit(u32 barriers, int& committed, int& finished) {
  tcgen05_wait<GROUPS - 1, GROUPS>(barriers, committed, finished);
  tcgen05_arrive(barriers + u32(committed++) % GROUPS * 8);
}
