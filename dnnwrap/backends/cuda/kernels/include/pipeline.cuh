// The frame of a product on sm_90. A block stays on its SM and takes tile after tile. One thread
// of its first warpgroup has the copy engine fill a ring of stages, and the other warpgroups
// multiply what lands there. With several PARTS, the blocks of a cluster take one tile between
// them, and each a part of its steps.
// Macros: TILE_PIXELS, TILE_CHANNELS, WARPGROUPS, TEAMS, STAGES, PARTS, and the output's.
#include "output.cuh"
#include "ptx/ampere.cuh"
#include "ptx/hopper.cuh"

constexpr int THREADS = (1 + WARPGROUPS) * 128;
constexpr int TEAM_SIZE = WARPGROUPS / TEAMS;  // the warpgroups that share a tile
constexpr int ROW_BYTES = 128, DEPTH = ROW_BYTES / sizeof(T), SLICES = DEPTH / 16;
constexpr int WEIGHT_BYTES = TILE_CHANNELS * ROW_BYTES, SPANS = TILE_CHANNELS / SPAN;

#if PARTS > 1
#define PIPELINED __launch_bounds__(THREADS, 1) __cluster_dims__(PARTS, 1, 1)
#else
#define PIPELINED __launch_bounds__(THREADS, 1)
#endif

struct Job {
  i64 first_pixel;
  int first_channel, begin, end;  // the last two in steps of DEPTH
};

struct Jobs {
  Output output;
  Divisor channel_tiles;
  i64 steps;

  // visit(job) for each of this block's, in order.
  template <typename Visit>
  DEVICE void for_each(i64 used, Visit visit) const {
    const unsigned part = blockIdx.x % PARTS;
    const int begin = part * unsigned(steps) / PARTS, end = (part + 1) * unsigned(steps) / PARTS;
    for (unsigned number = blockIdx.x / PARTS;; number += gridDim.x / PARTS) {
      i64 tile = number;
      const int first_channel = channel_tiles.split(tile) * TILE_CHANNELS;
      if (tile * TILE_PIXELS >= used) return;
      visit(Job{tile * TILE_PIXELS, first_channel, begin, end});
      if (PARTS > 1) return;
    }
  }
};

// A warp's 16 pixels from this row of the tile, whose sums began with `start_tile`.
DEVICE void write_sums(const Output& output, const Round& round, i64 used, const Job& job, int row,
                       const float (&sums)[TILE_CHANNELS / 2], float* results = nullptr) {
  output.write_tile<SPANS, true>(round, used, 0, job.first_pixel + row, job.first_channel,
                                 [&](int i) { return sums[i]; }, results);
}

// Each stage starts with its weights. Producer and consumers count the same steps.
template <int STAGE_BYTES>
struct Ring {
  char* stages;
  unsigned count = 0;

  struct Barriers { Barrier filled[STAGES], emptied[STAGES], turns[TEAMS]; };

  // A kernel's own data may lie at `spare()`.
  DEVICE Ring() : stages(dynamic_shared() + -shared_address(dynamic_shared()) % 1024 + 1024) {}

  DEVICE Barriers& barriers() const { return *reinterpret_cast<Barriers*>(stages - 1024); }
  DEVICE char* spare() const { return stages + STAGES * STAGE_BYTES; }
  DEVICE char* stage() const { return stages + count % STAGES * STAGE_BYTES; }
  DEVICE Barrier& filled() const { return barriers().filled[count % STAGES]; }

  // By all threads, after they have written anything to `spare()`.
  DEVICE void open() const {
    if (threadIdx.x == 0) {
      for (Barrier& each : barriers().filled) each.start(1);
      for (Barrier& each : barriers().emptied) each.start(TEAM_SIZE * 4);
      for (Barrier& each : barriers().turns) each.start(TEAM_SIZE * 4);
    }
    publish_shared();
    if (PARTS > 1) sync_cluster();
    else __syncthreads();
  }

  DEVICE void wait_until_full() const { filled().wait(count / STAGES & 1); }

  // Claims the next stage, and starts the copy of its weights from this point of their line.
  DEVICE void begin_stage(const TensorMap& weights, const Job& job, int along) const {
    barriers().emptied[count % STAGES].wait(~(count / STAGES) & 1);
    filled().arrive_expecting(STAGE_BYTES);
    copy_box(stage(), weights, filled(), along, job.first_channel / SPAN);
  }

  // Where the stages hold nothing else.
  DEVICE void fill_with_weights(const TensorMap& weights, const Job& job) {
    for (int step = job.begin; step < job.end; ++step, ++count) {
      begin_stage(weights, job, step * DEPTH);
    }
  }

  // By each warp of a team, once its products of the step before this one have ended.
  DEVICE void release_previous() const {
    if (threadIdx.x % 32 == 0) barriers().emptied[(count - 1) % STAGES].arrive();
  }

  // Adds the product of these operands and the full stage's weights, and then lets the stage go.
  DEVICE void finish_step(const unsigned (&operands)[SLICES][4], float (&sums)[TILE_CHANNELS / 2]) {
    const Matrix weights(stage());
    pin(sums);
    begin_products();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      start_product(sums, operands[slice], weights.slice(0, slice));
    }
    commit_products();
    wait_for_products<0>();
    ++count;
    release_previous();
  }
};

// 0 for the producer's. Read from one lane, it is known to be the same in the whole warp.
DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Three warpgroups start with 168 registers each. The consumers take what the producer gives up.
template <int PRODUCER_REGISTERS>
DEVICE void become_producer() {
  if (WARPGROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
}
template <int PRODUCER_REGISTERS>
DEVICE void become_consumer() {
  if (WARPGROUPS > 1) grow_registers<(3 * 168 - PRODUCER_REGISTERS) / 16 * 8>();
}
