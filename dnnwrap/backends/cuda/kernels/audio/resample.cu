// Polyphase resampling. A thread makes PHASES neighbouring outputs, which share each input that it
// loads. Neighbouring threads lie a whole period of the filter apart, and so share their weights.
// Macros: UP, DOWN, REACH, PHASES, GROUPS (in a period), TAPS, PERIODS (in a tile), SPAN (the
// inputs under a tile), SHARED_BYTES, and the tiles'.
#include "tiles.cuh"
#include "../include/ptx/ampere.cuh"

constexpr int RUN = 4;  // inputs that a thread loads together
constexpr int TILE_GROUPS = TILE / PHASES;
// Where a period's inputs are even in number, its threads would meet in few banks.
constexpr bool IS_SKEWED = i64(GROUPS) * PHASES * DOWN / UP % 2 == 0;

static_assert(SHARED_BYTES >= 4 * (TILE + SPAN + SPAN / 32));

struct Args {
  Tiles tiles;
  const float* weight;  // (group, tap, phase)
};

DEVICE unsigned place(unsigned input) { return input + IS_SKEWED * (input / 32); }

extern "C" __global__ void __launch_bounds__(THREADS)
resample(const bool triggers, const Args args, const __grid_constant__ SegmentTable given) {
  float* outputs = reinterpret_cast<float*>(dynamic_shared());
  float* inputs = outputs + TILE;
  wait_for_prior_grid(triggers);
  args.tiles.run(given, [&](Tile tile, const Segment& segment) {
    const Segment source = args.tiles.samples(segment);
    const i64 origin = i64(tile.first) * DOWN / UP, begin = origin + 1 - REACH;
    // The silence that fills a chunk follows the resampled sound, and so does not ring.
    const i64 sound = segment.sounding();
    const LengthRule::Stage& rule = args.tiles.y_rule;
    const i64 sounding = rule.stride.quotient(sound * rule.scale + rule.offset) - tile.first;
    for (int first = threadIdx.x; first < SPAN && sounding > 0; first += RUN * THREADS) {
      float values[RUN];
      const auto cell = [&](int i) {
        const i64 at = begin + first + i * THREADS;
        return Cell{at, 0, u64(at) < u64(sound)};
      };
      source.read(cell, 1, values);
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (first + i * THREADS < SPAN) inputs[place(first + i * THREADS)] = values[i];
      }
    }
    __syncthreads();
    for (int job = threadIdx.x; job < TILE_GROUPS; job += THREADS) {
      const int own = job % PERIODS * (TILE_GROUPS / PERIODS) + job / PERIODS;
      if (own * PHASES >= sounding) continue;
      const i64 group = tile.first / PHASES + own;
      const unsigned first = group * PHASES * DOWN / UP - origin;
      const float* weight = args.weight + group % GROUPS * (TAPS * PHASES);
      float sums[PHASES] = {};
#pragma unroll 8
      for (int tap = 0; tap < TAPS; ++tap) {
        float weights[PHASES];
        load(weight + tap * PHASES, weights);
        const float input = inputs[place(first + tap)];
#pragma unroll
        for (int i = 0; i < PHASES; ++i) sums[i] += weights[i] * input;
      }
#pragma unroll
      for (int i = 0; i < PHASES; ++i) outputs[own * PHASES + i] = sums[i];
    }
    __syncthreads();
    args.tiles.write(given, tile, [&](int row, int, float (&values)[1]) {
      values[0] = row < sounding ? outputs[row] : 0;
    });
  });
}
