// Adding the PARTS of a tile within a cluster, which needs no workspace and no second launch. The
// tile is cut into pieces of 8 pixels by a span, and those are dealt out to the blocks. Each block
// gets every part of its own pieces, and adds them in one order.
#include "../include/pipeline.cuh"

constexpr int TILE_PIECES = TILE_PIXELS / 8 * SPANS;

struct Inbox {
  alignas(16) float values[(TILE_PIECES + PARTS - 1) / PARTS][PARTS][2][32][4];  // by half of a run
  Barrier filled;

  DEVICE static int rank() { return blockIdx.x % PARTS; }
  DEVICE static int own_pieces() { return (TILE_PIECES + PARTS - 1 - rank()) / PARTS; }

  // By one thread, before the ring is opened.
  DEVICE void open() {
    filled.start(1);
    filled.arrive_expecting(own_pieces() * sizeof values[0]);
  }

  // A warp's 16 pixels from this row of the tile.
  DEVICE void share_out(int row, const float (&sums)[TILE_CHANNELS / 2]) {
#pragma unroll
    for (int i = 0; i < SPANS * 4; ++i) {
      const int span = i / 4, octet = i / 2 % 2, half = i % 2;
      const unsigned piece = (row / 8 + octet) * SPANS + span;
      const float* first = sums + span * 16 + half * 8 + octet * 2;
      const float four[4] = {first[0], first[1], first[4], first[5]};
      send(piece % PARTS, values[piece / PARTS][rank()][half][threadIdx.x % 32], filled, four);
    }
  }

  // By all consumers. No block can end before this, so none is sent to after its end.
  DEVICE void add_up(const Output& output, const Round& round, i64 used, const Job& job) {
    const int lane = threadIdx.x % 32;
    filled.wait_for_cluster(0);
    for (int own = threadIdx.x / 32 - 4; own < own_pieces(); own += WARPGROUPS * 4) {
      float sums[1][RUN] = {};
#pragma unroll
      for (int i = 0; i < PARTS * RUN; ++i) {
        sums[0][i % RUN] += values[own][i / RUN][i % RUN / 4][lane][i % 4];
      }
      const int piece = own * PARTS + rank();
      const i64 pixel = job.first_pixel + piece / SPANS * 8 + lane / 4;
      const int channel = job.first_channel + piece % SPANS * SPAN + lane % 4 * RUN;
      const Output::Target to = output.target(round, pixel, used);
      if (to.start) output.write<true>(round, to, channel, sums);
    }
  }
};
