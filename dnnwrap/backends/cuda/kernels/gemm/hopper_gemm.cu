// Dense convolution on sm_90, as an implicit matrix product. The copy engine gathers each tap of a
// tile's windows, with its padding, DEPTH channels a step.
//
// With two TEAMS, the warpgroups take tiles in turns, so that one's epilogue runs beside the
// other's products. With one they share a tile, which fetches less for each product.
// With STATISTICS, it also gives each channel's sum and sum of squares.
#include "inbox.cuh"
#include "../include/pipeline.cuh"
#include "statistics.cuh"

constexpr int BANDS = TILE_PIXELS / TEAM_SIZE / 64;  // of 64 pixels, for each warpgroup
constexpr int PRODUCER_REGISTERS = 40;
using Stages = Ring<WEIGHT_BYTES + TILE_PIXELS * ROW_BYTES>;

struct HopperGemm {
  Jobs jobs;
  Window rows, columns;
  Pixels pixels;
  i64 in_channels;
  Divisor steps_a_tap, kernel_columns;
  Statistics statistics;
};

DEVICE Inbox& inbox_of(const Stages& ring) { return *reinterpret_cast<Inbox*>(ring.spare()); }
DEVICE Tallies& tallies_of(const Stages& ring) { return *reinterpret_cast<Tallies*>(ring.spare()); }

DEVICE void fill_stages(const HopperGemm& conv, const TensorMap& x, const TensorMap& weights,
                        const Job& job, Stages& ring) {
  const Pixel first = conv.pixels[job.first_pixel];
  const int top = conv.rows.position(first.row, 0), left = conv.columns.position(first.column, 0);
  const int item = first.item, channels = conv.in_channels, width = conv.columns.size;
  i64 tap = job.begin;
  int channel = conv.steps_a_tap.split(tap) * DEPTH;
  int column = conv.kernel_columns.split(tap), row = tap;
  for (int step = job.begin; step < job.end; ++step, ++ring.count) {
    ring.begin_stage(weights, job, (row * width + column) * channels + channel);
    copy_windows(ring.stage() + WEIGHT_BYTES, x, ring.filled(), channel, left, top, item,
                 column * int(conv.columns.dilation), row * int(conv.rows.dilation));
    if ((channel += DEPTH) < channels) continue;
    channel = 0;
    if (++column == width) column = 0, ++row;
  }
}

DEVICE void consume(const HopperGemm& conv, const Round& round, Stages& ring) {
  const int team = (warpgroup() - 1) / TEAM_SIZE;
  const int first_row = (warpgroup() - 1) % TEAM_SIZE * BANDS * 64;
  const Output& output = conv.jobs.output;
  const i64 used = output.used_pixels(round);
  unsigned turn = 0;
  if (STATISTICS) tallies_of(ring).open();
  conv.jobs.for_each(used, [&](const Job& job) {
    if (turn++ % TEAMS != team) {
      ring.count += job.end - job.begin;
      return;
    }
    float sums[BANDS][TILE_CHANNELS / 2] = {};
    for (auto& band : sums) {
      if (job.begin == 0) output.start_tile<SPANS>(job.first_channel, band);
    }
    // A stage's parity tells only its next filling from its last, so a team must not wait ahead.
    if (TEAMS > 1 && turn > 1) ring.barriers().turns[team].wait((turn - 2) / TEAMS & 1);

    int step = job.begin;
#pragma unroll 1
    do {  // if the loop could be skipped, the assembler would not let the products overlap
      const Matrix weights(ring.stage()), windows(ring.stage() + WEIGHT_BYTES);
      ring.wait_until_full();
      for (auto& band : sums) pin(band);
      begin_products();
#pragma unroll
      for (int i = 0; i < SLICES * BANDS; ++i) {
        const int slice = i / BANDS, band = i % BANDS;
        start_product(sums[band], windows.slice(first_row + band * 64, slice),
                      weights.slice(0, slice));
      }
      commit_products();
      wait_for_products<1>();
      if (step > job.begin) ring.release_previous();
      ++ring.count;
    } while (++step < job.end);
    if (TEAMS > 1 && threadIdx.x % 32 == 0) ring.barriers().turns[turn % TEAMS].arrive();
    wait_for_products<0>();
    ring.release_previous();

#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      pin(sums[band]);
      const int row = first_row + band * 64 + threadIdx.x % 128 / 32 * 16;
      if (PARTS > 1) inbox_of(ring).share_out(row, sums[band]);
      else write_sums(output, round, used, job, row, sums[band], STATISTICS ? sums[band] : nullptr);
      if (STATISTICS) tallies_of(ring).add(used - job.first_pixel - row, sums[band]);
    }
    if (PARTS > 1) inbox_of(ring).add_up(output, round, used, job);
  });
  if (STATISTICS) tallies_of(ring).close(conv.statistics, conv.jobs);
}

extern "C" __global__ void PIPELINED
hopper_gemm(const __grid_constant__ HopperGemm conv, const __grid_constant__ Round round,
            const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x) {
  if (threadIdx.x == 32) prefetch(weights), prefetch(x);
  Stages ring;
  if (PARTS > 1 && threadIdx.x == 0) inbox_of(ring).open();
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    const Output& output = conv.jobs.output;
    if (threadIdx.x >= 32) output.write_padding(round, threadIdx.x - 32, 96);
    if (threadIdx.x > 0) return;
    conv.jobs.for_each(output.used_pixels(round), [&](const Job& job) {
      fill_stages(conv, x, weights, job, ring);
    });
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    consume(conv, round, ring);
  }
}
