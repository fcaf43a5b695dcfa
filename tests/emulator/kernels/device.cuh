// Instructions that several test kernels use.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) TensorMap { char opaque[128]; };

#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define MAP const __grid_constant__ TensorMap
#define INLINE __device__ __forceinline__

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
INLINE void fence_proxy() { PTX("fence.proxy.async;"); }
INLINE void cluster_sync() { PTX("barrier.cluster.arrive; barrier.cluster.wait;"); }

INLINE void init(u64& barrier, u32 arrivals) {
  PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(shared_address(&barrier)), "r"(arrivals));
}

INLINE void arrive(u64& barrier) {
  PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(shared_address(&barrier)));
}

INLINE void arrive_in_block(u64& barrier, u32 rank) {
  PTX("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [far]; }",
      "r"(shared_address(&barrier)), "r"(rank));
}

INLINE void expect(u64& barrier, u32 bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;",
      "r"(shared_address(&barrier)), "r"(bytes));
}

INLINE void wait(u64& barrier, u32 parity) {
  PTX("{ .reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "  @!done bra retry; }", "r"(shared_address(&barrier)), "r"(parity));
}

INLINE void load_box(void* to, const TensorMap& map, int column, int row, u64& barrier) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];", "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row),
      "r"(shared_address(&barrier)));
}

INLINE void store_box(const TensorMap& map, int column, int row, const void* from) {
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];",
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(from)));
}

INLINE void commit_stores() { PTX("cp.async.bulk.commit_group;"); }
INLINE void wait_for_stores() { PTX("cp.async.bulk.wait_group.read 0;"); }

// A K-major tile with rows of 32 bytes, swizzled. wgmma has version 0, and tcgen05 version 1.
INLINE u64 descriptor(const void* tile, u64 version) {
  return 6ull << 61 | version << 46 | 16ull << 32 | (shared_address(tile) >> 4 & 0x3fff);
}

INLINE void allocate_columns(u32& result, u32 count) {
  PTX("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;",
      "r"(shared_address(&result)), "r"(count));
}

INLINE void free_columns(u32 address, u32 count) {
  PTX("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;", "r"(address), "r"(count));
}

INLINE u32 load_column(u32 address) {
  u32 word;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=r"(word) : "r"(address));
  return word;
}

INLINE void store_column(u32 address, u32 word) {
  PTX("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};", "r"(address), "r"(word));
}

// d (128 x 16) = a b + (keep ? d : 0), in float16, with A in tensor memory.
INLINE void multiply_columns(u32 d, u32 a, u64 b, u32 keep) {
  PTX("{ .reg .pred keep; setp.ne.u32 keep, %3, 0;"
      "  tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, 0x08040010, keep; }",
      "r"(d), "r"(a), "l"(b), "r"(keep));
}
