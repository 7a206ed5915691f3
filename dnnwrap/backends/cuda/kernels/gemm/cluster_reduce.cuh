// Split-K's reduction within a cluster, which needs no workspace and no second launch. The
// tile is cut into fragments of 8 pixels by a span, and those are dealt out to the blocks. Each
// block gets every split of its own fragments, and adds them in one order.
#include "../include/pipeline.cuh"

constexpr int FRAGMENTS = BLOCK_M / 8 * SPANS;

struct ClusterReduce {
  // By fragment, split, half of a run, and lane.
  alignas(16) float values[(FRAGMENTS + SPLIT_K - 1) / SPLIT_K][SPLIT_K][2][32][4];
  Barrier full;

  DEVICE static int rank() { return blockIdx.x % SPLIT_K; }
  DEVICE static int own_fragments() { return (FRAGMENTS + SPLIT_K - 1 - rank()) / SPLIT_K; }

  // By one thread, before the ring is opened.
  DEVICE void open() {
    full.init(1);
    full.arrive_expecting(own_fragments() * sizeof values[0]);
  }

  // A warp's 16 pixels from this row of the tile.
  DEVICE void scatter(int row, const float (&acc)[BLOCK_N / 2]) {
#pragma unroll
    for (int i = 0; i < SPANS * 4; ++i) {
      const int span = i / 4, octet = i / 2 % 2, half = i % 2;
      const unsigned fragment = (row / 8 + octet) * SPANS + span;
      const float* first = acc + span * 16 + half * 8 + octet * 2;
      const float four[4] = {first[0], first[1], first[4], first[5]};
      st_async(fragment % SPLIT_K, values[fragment / SPLIT_K][rank()][half][threadIdx.x % 32], full,
               four);
    }
  }

  // By all consumers. No block can end before this, so none is sent to after its end.
  DEVICE void reduce(const Output& output, const SegmentTable& header, i64 used,
                     const WorkTile& work) {
    const int lane = threadIdx.x % 32;
    full.wait_for_cluster(0);
    for (int own = threadIdx.x / 32 - 4; own < own_fragments(); own += WARPGROUPS * 4) {
      float acc[1][RUN] = {};
#pragma unroll
      for (int i = 0; i < SPLIT_K * RUN; ++i) {
        acc[0][i % RUN] += values[own][i / RUN][i % RUN / 4][lane][i % 4];
      }
      const int fragment = own * SPLIT_K + rank();
      const i64 pixel = work.first_pixel + fragment / SPANS * 8 + lane / 4;
      const int channel = work.first_channel + fragment % SPANS * SPAN + lane % 4 * RUN;
      const Output::Target to = output.target(header, pixel, used);
      if (to.start) output.write<true>(header, to, channel, acc);
    }
  }
};
