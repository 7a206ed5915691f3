// The frame of a product on sm_90. A block stays on its SM and takes tile after tile. One thread
// of its first warpgroup has the copy engine fill a ring of stages, and the other warpgroups
// multiply what lands there. The CLUSTER blocks of a cluster take neighbouring pixels and the same
// channels, so each fetches a share of the weights for all.
// Macros: TILE_PIXELS, TILE_CHANNELS, WARPGROUPS, TEAMS, STAGES, CLUSTER, and the output's.
#include "output.cuh"
#include "ptx/ampere.cuh"
#include "ptx/hopper.cuh"

constexpr int THREADS = (1 + WARPGROUPS) * 128;
constexpr int TEAM_SIZE = WARPGROUPS / TEAMS;  // the warpgroups that share a tile
constexpr int ROW_BYTES = 128, DEPTH = ROW_BYTES / sizeof(T), SLICES = DEPTH / 16;
constexpr int WEIGHT_BYTES = TILE_CHANNELS * ROW_BYTES;

#if CLUSTER > 1
#define PIPELINED __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
#else
#define PIPELINED __launch_bounds__(THREADS, 1)
#endif

struct Job {
  i64 part, first_pixel;
  int first_channel, begin, end;  // the last two in steps of DEPTH
};

struct Jobs {
  Output output;
  Divisor channel_tiles;
  i64 steps;

  // visit(job) for each of this block's, in order.
  template <typename Visit>
  DEVICE void for_each(i64 used, Visit visit) const {
    for (unsigned number = blockIdx.x / CLUSTER;; number += gridDim.x / CLUSTER) {
      i64 tile = number;
      const i64 part = SPLIT ? output.parts.split(tile) : 0;
      const int first_channel = channel_tiles.split(tile) * TILE_CHANNELS;
      if (tile * CLUSTER * TILE_PIXELS >= used) return;
      const int begin = SPLIT ? output.parts.quotient(part * steps) : 0;
      const int end = SPLIT ? output.parts.quotient((part + 1) * steps) : steps;
      visit(Job{part, (tile * CLUSTER + blockIdx.x % CLUSTER) * TILE_PIXELS, first_channel, begin,
                end});
    }
  }
};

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
      for (Barrier& each : barriers().emptied) each.start(TEAM_SIZE * 4 * CLUSTER);
      for (Barrier& each : barriers().turns) each.start(TEAM_SIZE * 4);
    }
    publish_shared();
    if (CLUSTER > 1) sync_cluster();
    else __syncthreads();
  }

  DEVICE void wait_until_empty() const {
    barriers().emptied[count % STAGES].wait(~(count / STAGES) & 1);
  }
  DEVICE void wait_until_full() const { filled().wait(count / STAGES & 1); }

  // Claims the next stage, and starts the copy of its weights from this point of their line.
  DEVICE void begin_stage(const TensorMap& weights, const Job& job, int along) const {
    constexpr int SHARE = TILE_CHANNELS / CLUSTER;
    const int first = blockIdx.x % CLUSTER * SHARE;
    wait_until_empty();
    filled().arrive_expecting(STAGE_BYTES);
    copy_box<CLUSTER>(stage() + first * ROW_BYTES, weights, filled(), along,
                      (job.first_channel + first) / SPAN);
  }

  // By each warp of a team, once its products of the step before this one have ended.
  DEVICE void release_previous() const {
    Barrier& emptied = barriers().emptied[(count - 1) % STAGES];
    const int lane = threadIdx.x % 32;
    if (CLUSTER > 1 && lane < CLUSTER) emptied.arrive_in(lane);
    if (CLUSTER == 1 && lane == 0) emptied.arrive();
  }

  // The first warpgroup's part. `fill(job)` fills the stages of a job.
  template <int REGISTERS, typename Fill>
  DEVICE void produce(const Jobs& jobs, const Round& round, Fill fill) {
    if (WARPGROUPS > 1) shrink_registers<REGISTERS>();
    if (threadIdx.x >= 32 && !SPLIT) jobs.output.write_padding(round, threadIdx.x - 32, 96);
    if (threadIdx.x > 0) return;
    jobs.for_each(jobs.output.used_pixels(round), fill);
    // The block must outlive the last arrivals from its cluster.
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ++count) wait_until_empty();
  }
};

// 0 for the producer's. Read from one lane, it is known to be the same in the whole warp.
DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Three warpgroups start with 168 registers each. The consumers take what the producer gives up.
template <int PRODUCER_REGISTERS>
DEVICE void become_consumer() {
  if (WARPGROUPS > 1) grow_registers<(3 * 168 - PRODUCER_REGISTERS) / 16 * 8>();
}
