// mbarriers, TMA and wgmma, which only sm_90a has.
// An instruction names each of its accumulators, so pipeline.py spells those lists out as macros.

struct alignas(64) TensorMap { u64 opaque[16]; };

DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A phase ends once all have arrived and all the expected bytes have landed.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // At the same address in a block of the cluster.
  DEVICE void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "  mapa.shared::cluster.u32 remote, %0, %1;\n"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     shared_address(this)), "r"(bytes) : "memory");
  }

  // Until the phase of this parity has ended. At first, an odd one counts as just ended.
  // After three ticks of 4.3 s it traps, so that a copy that never lands is an error and no hang.
  DEVICE void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred ended, late; .reg .u32 start, ticks;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @ended bra DONE;\n"
        "  mov.u32 start, %%globaltimer_hi;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @ended bra DONE;\n"
        "  mov.u32 ticks, %%globaltimer_hi; sub.u32 ticks, ticks, start;\n"
        "  setp.ge.u32 late, ticks, 3;\n"
        "  @!late bra AGAIN;\n"
        "  trap;\n"
        "DONE: }" ::"r"(shared_address(this)), "r"(parity)
        : "memory");
  }

  // The same, for what other blocks of the cluster have sent.
  DEVICE void wait_for_cluster(unsigned parity) {
    wait(parity);
    asm volatile(
        "{ .reg .pred ended;\n"
        "  mbarrier.test_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1; }" ::"r"(
            shared_address(this)), "r"(parity)
        : "memory");
  }
};

// Lets the tensor cores and TMA see this thread's barriers and shared stores.
DEVICE void publish_shared() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Of all the warpgroups but the first.
DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(WARPGROUPS * 128) : "memory"); }

DEVICE void sync_warpgroup(int number) {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + number) : "memory");
}

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// One tap of consecutive windows, from the window whose corner is (column, row, item). It lands at
// the same addresses in so many BLOCKS of the cluster.
template <int BLOCKS>
DEVICE void tma_load_im2col(void* target, const TensorMap& map, Barrier& done, int channel,
                            int column, int row, int item, unsigned short right,
                            unsigned short down) {
  constexpr unsigned short MASK = (1 << BLOCKS) - 1;
#define LOAD(MODIFIER, LAST)                                                                    \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col"                          \
               ".mbarrier::complete_tx::bytes" MODIFIER                                         \
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}" LAST ";"                         \
               ::"r"(shared_address(target)), "l"(&map), "r"(shared_address(&done)),            \
               "r"(channel), "r"(column), "r"(row), "r"(item), "h"(right), "h"(down), "h"(MASK) \
               : "memory")
  if constexpr (BLOCKS > 1) LOAD(".multicast::cluster", ", %9");
  else LOAD("", "");
#undef LOAD
}

// The box at (first, 0, 0, 0, last).
DEVICE void tma_load_tile(void* target, const TensorMap& map, Barrier& done, int first, int last) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %4, %4, %5}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(first), "r"(0), "r"(last)
      : "memory");
}

// The box at this corner of a channels-last tensor.
DEVICE void tma_load_rows(void* target, const TensorMap& map, Barrier& done, int channel,
                          int column, int row, int item) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(channel), "r"(column), "r"(row), "r"(item)
      : "memory");
}

// Starts a store of four values in a block of the cluster. Both addresses are this block's.
DEVICE void st_async(int rank, void* target, Barrier& done, const float* values) {
  asm volatile(
      "{ .reg .b32 target, done;\n"
      "  mapa.shared::cluster.u32 target, %1, %0; mapa.shared::cluster.u32 done, %2, %0;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [target], {%3, %4, %5, %6}, [done]; }" ::"r"(rank), "r"(shared_address(target)),
      "r"(shared_address(&done)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

// Rows of 128 or 64 swizzled bytes in shared memory, from a multiple of eight rows.
template <int BYTES = 128>
struct MatrixDescriptor {
  unsigned start;

  DEVICE explicit MatrixDescriptor(const void* first)
      : start((shared_address(first) & 0x3ffff) / 16 | 1 << 16) {}

  // The 16 halves that one instruction reads, from any row: the swizzle goes by the address.
  DEVICE u64 slice(int row, int number) const {
    constexpr u64 SWIZZLE = u64(128 / BYTES) << 62, EIGHT_ROWS = u64(8 * BYTES / 16) << 32;
    return SWIZZLE | EIGHT_ROWS | (start + row * (BYTES / 16) + number * 2);
  }
};

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LEFT_RUNNING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT_RUNNING) : "memory");
}

// Keeps the compiler from moving a use of these registers across a wgmma_wait or a wgmma_fence.
template <int N>
DEVICE void fence_operands(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int N>
DEVICE void fence_operands(unsigned (&words)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// Starts acc += a b^T for 64 rows of a. Each warp holds 16 rows, laid out as `mma` has them.
DEVICE void wgmma(float (&acc)[BLOCK_N / 2], u64 a, u64 b) {
  asm volatile(TILE_WGMMA TILE_FROM_SHARED ", 1, 1, 1" UNTRANSPOSED UNTRANSPOSED ";"
               : TILE_ACC("+f", acc)
               : "l"(a), "l"(b));
}
DEVICE void wgmma(float (&acc)[BLOCK_N / 2], const unsigned* a, u64 b) {
  asm volatile(TILE_WGMMA TILE_FROM_REGISTERS ", 1, 1, 1" UNTRANSPOSED ";"
               : TILE_ACC("+f", acc)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// The same for a second size of tile.
#ifdef OTHER_WGMMA
DEVICE void wgmma(float (&acc)[OTHER_N / 2], u64 a, u64 b) {
  asm volatile(OTHER_WGMMA OTHER_FROM_SHARED ", 1, 1, 1, 0, 0;"
               : OTHER_ACC("+f", acc)
               : "l"(a), "l"(b));
}
DEVICE void wgmma_from_zero(float (&acc)[OTHER_N / 2], const unsigned* a, u64 b) {
  asm volatile(OTHER_WGMMA OTHER_FROM_REGISTERS ", 0, 1, 1, 0;"
               : OTHER_ACC("=f", acc)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
#endif

// Starts acc = a b^T.
DEVICE void wgmma_from_zero(float (&acc)[BLOCK_N / 2], const unsigned* a, u64 b) {
  asm volatile(TILE_WGMMA TILE_FROM_REGISTERS ", 0, 1, 1" UNTRANSPOSED ";"
               : TILE_ACC("=f", acc)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Of a finite value, in a third of `cvt`'s instructions. Added toward zero, the half step never
// overflows. A subnormal is truncated.
DEVICE float round_to_tf32(float value) {
  const float power = __uint_as_float(__float_as_uint(value) & 0xff800000);
  return __uint_as_float(__float_as_uint(__fmaf_rz(power, 0x1p-11f, value)) & 0xffffe000);
}
