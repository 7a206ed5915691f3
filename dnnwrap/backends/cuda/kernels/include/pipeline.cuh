// A persistent, warp-specialized GEMM on sm_90: a block takes tile after tile. One thread
// of its first warpgroup has TMA fill a ring of stages, and the other warpgroups
// multiply what lands there. With SPLIT_K above one, the blocks of a cluster take one tile between
// them, and each a part of its steps. With MULTICAST above one, they take tiles of the same pixels,
// and each loads a part of those for all.
// Macros: BLOCK_M, BLOCK_N, WARPGROUPS, PINGPONG_GROUPS, STAGES, SPLIT_K, MULTICAST, CLUSTER (their
// product), SHARED_BYTES, and the output's.
#include "output.cuh"
#include "ptx/ampere.cuh"
#include "ptx/hopper.cuh"
#include "warpgroups.cuh"

constexpr int THREADS = (1 + WARPGROUPS) * 128;
constexpr int WARPGROUPS_PER_TILE = WARPGROUPS / PINGPONG_GROUPS;
constexpr int ROW_BYTES = 128, BLOCK_K = ROW_BYTES / 2, SLICES = BLOCK_K / 16;  // in halves
constexpr int WEIGHT_BYTES = BLOCK_N * ROW_BYTES, SPANS = BLOCK_N / SPAN;

#if CLUSTER > 1
#define PIPELINED __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
#else
#define PIPELINED __launch_bounds__(THREADS, 1)
#endif

struct WorkTile {
  i64 first_pixel;
  int first_channel, begin, end;  // the last two in steps of BLOCK_K
};

struct TileScheduler {
  Output output;
  Divisor channel_tiles;
  i64 steps;

  // visit(work) for each of this block's, in order.
  template <typename Visit>
  DEVICE void for_each(i64 used, Visit visit) const {
    const unsigned split = blockIdx.x % SPLIT_K;
    const int begin = split * unsigned(steps) / SPLIT_K;
    const int end = (split + 1) * unsigned(steps) / SPLIT_K;
    for (unsigned number = blockIdx.x / SPLIT_K;; number += gridDim.x / SPLIT_K) {
      i64 tile = number;
      const int first_channel = channel_tiles.divmod(tile) * BLOCK_N;
      if (tile * BLOCK_M >= used) return;
      visit(WorkTile{tile * BLOCK_M, first_channel, begin, end});
      if (SPLIT_K > 1) return;
    }
  }
};

// These take a warp's 16 pixels from this row of the tile, and in each later band of 64.
DEVICE void start_acc(const Output& output, i64 used, const WorkTile& work, int row,
                      float (&acc)[BLOCK_N / 2]) {
  output.start_band<SPANS>(used, work.first_pixel + row, work.first_channel, acc);
}

// With KEEPS, the accumulators become the results.
template <int BANDS = 1, bool IS_STARTED = true, bool KEEPS = false>
DEVICE void write_acc(const Output& output, const SegmentTable& header, i64 used,
                      const WorkTile& work, int row, float (*acc)[BLOCK_N / 2],
                      Expression::Run run = {}) {
  const i64 first = work.first_pixel + row + threadIdx.x % 32 / 4;
  output.write_tile<BANDS, SPANS, IS_STARTED>(
      header, used, 0, [&](int own) { return first + row_offset<64>(own); }, work.first_channel,
      [&](int band, int i) { return acc[band][i]; }, run,
      [&](int band, int i, float result) { if (KEEPS) acc[band][i] = result; });
}

// Producer and consumers count the same steps.
// The kernel has SPARE_BYTES of its own at `spare()`.
template <int STAGE_BYTES, int SPARE_BYTES>
struct Ring {
  char* stages;
  unsigned count = 0;

  struct Barriers { Barrier full[STAGES], empty[STAGES], turns[PINGPONG_GROUPS]; };

  // Up to 1024 bytes go to alignment, and as many to the barriers.
  static_assert(2048 + STAGES * STAGE_BYTES + SPARE_BYTES <= SHARED_BYTES,
                "the launch gives too little shared memory");

  DEVICE Ring() : stages(dynamic_shared() + -shared_address(dynamic_shared()) % 1024 + 1024) {}

  DEVICE Barriers& barriers() const { return *reinterpret_cast<Barriers*>(stages - 1024); }
  DEVICE char* spare() const { return stages + STAGES * STAGE_BYTES; }
  DEVICE char* stage() const { return stages + count % STAGES * STAGE_BYTES; }
  DEVICE Barrier& full() const { return barriers().full[count % STAGES]; }

  // By all threads, after they have written anything to `spare()`.
  DEVICE void open() const {
    if (threadIdx.x == 0) {
      for (Barrier& each : barriers().full) each.init(1);
      for (Barrier& each : barriers().empty) each.init(WARPGROUPS_PER_TILE * 4 * MULTICAST);
      for (Barrier& each : barriers().turns) each.init(WARPGROUPS_PER_TILE * 4);
    }
    publish_shared();
    if (CLUSTER > 1) sync_cluster();
    else __syncthreads();
  }

  DEVICE void wait_until_full() const { full().wait(count / STAGES & 1); }
  DEVICE void wait_until_empty() const {
    barriers().empty[count % STAGES].wait(~(count / STAGES) & 1);
  }

  // The next stage, which is full once so many bytes have landed.
  DEVICE void claim(int bytes) const {
    wait_until_empty();
    full().arrive_expecting(bytes);
  }

  // Keeps the producer, and so its block, until the others have made their last arrivals here.
  DEVICE void drain() {
    for (int stage = 0; stage < STAGES; ++stage, ++count) wait_until_empty();
  }

  // Claims a stage that starts with its weights, and copies those from this point of their line.
  DEVICE void begin_stage(const TensorMap& weights, const WorkTile& work, int along) const {
    claim(STAGE_BYTES);
    tma_load_tile(stage(), weights, full(), along, work.first_channel / SPAN);
  }

  // Where the stages hold nothing else.
  DEVICE void fill_with_weights(const TensorMap& weights, const WorkTile& work) {
    for (int step = work.begin; step < work.end; ++step, ++count) {
      begin_stage(weights, work, step * BLOCK_K);
    }
  }

  // By each warp that shares the tile, once its wgmmas of the step before this one have ended.
  DEVICE void release_previous() const {
    Barrier& empty = barriers().empty[(count - 1) % STAGES];
    if (threadIdx.x % 32 >= MULTICAST) return;
    if (MULTICAST > 1) empty.arrive_in(threadIdx.x % 32);
    else empty.arrive();
  }

  // Adds the product of these operands and the full stage's weights, and then lets the stage go.
  DEVICE void finish_step(const unsigned (&operands)[SLICES][4], float (&acc)[BLOCK_N / 2]) {
    const MatrixDescriptor weights(stage());
    fence_operands(acc);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      wgmma(acc, operands[slice], weights.slice(0, slice));
    }
    wgmma_commit();
    wgmma_wait<0>();
    ++count;
    release_previous();
  }
};
