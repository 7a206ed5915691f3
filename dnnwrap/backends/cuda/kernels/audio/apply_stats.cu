// (x - center) * scale with each item's own, or the larger of x and the center.
// Macros: IS_FLOOR, and the tiles'.
#include "tiles.cuh"

struct ApplyArgs {
  Tiles tiles;
  const float* stats;  // (item, 2, bin)
};

extern "C" __global__ void __launch_bounds__(THREADS)
apply_stats(const bool triggers, const ApplyArgs args, const __grid_constant__ SegmentTable given) {
  wait_for_prior_grid(triggers);
  args.tiles.run(given, [&](Tile tile, const Segment& segment) {
    const float* x = args.tiles.x + (segment.start * args.tiles.x_alignment + tile.first) * WIDTH;
    const float* stats = args.stats + tile.item * 2 * WIDTH;
    args.tiles.write(given, tile, [&](int row, int inner, float (&values)[VECTOR]) {
      float center[VECTOR], scale[VECTOR];
      load(x + row * WIDTH + inner, values);
      load(stats + inner, center);
      load_or_zero(!IS_FLOOR, stats + WIDTH + inner, scale);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        values[i] = IS_FLOOR ? larger(values[i], center[i]) : (values[i] - center[i]) * scale[i];
      }
    });
  });
}
