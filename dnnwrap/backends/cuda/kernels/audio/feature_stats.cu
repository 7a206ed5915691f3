// Each item's center and scale in two launches, with no atomics, so that the sums have one order.
// `tile_totals` finds each bin's totals in each tile, and `feature_stats` joins those.
// Macros: KIND, IS_PARTIAL, WALKERS, DYNAMIC_RANGE, CORRECTION, VARIANCE_EPS, STD_EPS, the tiles'.
#include "tiles.cuh"

enum Kind { MEAN, VARIANCE, MAXIMUM };

struct GatherArgs {
  Tiles tiles;
  double* moments;  // (tile, 2, bin)
  double* totals;   // (2, bin), of the windows so far
};

// The sum and the sum of squares, or the maximum.
struct Totals {
  double first, squares;

  static DEVICE Totals none() { return {KIND == MAXIMUM ? -infinity() : 0, 0}; }

  DEVICE void join(Totals other) {
    if (KIND == MAXIMUM) first = larger(first, other.first);
    else first += other.first;
    if (KIND == VARIANCE) squares += other.squares;
  }
};

// A bin has WALKERS threads. This leaves the totals of them all in `shared[bin]`.
DEVICE void join_walkers(Totals* shared, Totals own) {
  shared[threadIdx.x] = own;
  for (int half = WALKERS / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half * WIDTH) shared[threadIdx.x].join(shared[threadIdx.x + half * WIDTH]);
  }
  __syncthreads();
}

struct Rows { i64 begin, end; };

DEVICE Rows counted(const Segment& window, i64 rows) {
  return IS_PARTIAL ? Rows{window.skip, min(window.skip + window.valid, rows)} : Rows{0, rows};
}

extern "C" __global__ void __launch_bounds__(THREADS)
tile_totals(const bool triggers, const GatherArgs args,
            const __grid_constant__ SegmentTable given) {
  __shared__ Totals shared[THREADS];
  wait_for_prior_grid(triggers);
  args.tiles.run(given, [&](Tile tile, const Segment& segment) {
    if (tile.valid_rows() == 0) return;
    const Rows rows = counted(segment, tile.rows);
    const i64 row = tile.first + threadIdx.x / WIDTH;
    const i64 packed_row = segment.start * args.tiles.x_alignment + tile.first;
    const float* x = args.tiles.x + packed_row * WIDTH + threadIdx.x;
    float values[TILE / WALKERS];
#pragma unroll
    for (int i = 0; i < TILE / WALKERS; ++i) {
      const i64 own = row + i * WALKERS;
      const bool counts = threadIdx.x < WALKERS * WIDTH && rows.begin <= own && own < rows.end;
      values[i] = counts ? x[i * WALKERS * WIDTH] : float(Totals::none().first);
    }
    Totals own = Totals::none();
#pragma unroll
    for (const double value : values) own.join({value, value * value});
    join_walkers(shared, own);
    if (threadIdx.x >= WIDTH) return;
    double* moments = args.moments + i64(blockIdx.x) * 2 * WIDTH + threadIdx.x;
    moments[0] = shared[threadIdx.x].first, moments[WIDTH] = shared[threadIdx.x].squares;
  });
}

// A block takes one item at a time.
extern "C" __global__ void __launch_bounds__(THREADS)
feature_stats(const bool triggers, const GatherArgs args) {
  __shared__ Totals shared[THREADS];
  wait_for_prior_grid(triggers);
  const SegmentTable& header = *args.tiles.table;
  const int bin = threadIdx.x % WIDTH, walker = threadIdx.x / WIDTH;
  for (i64 number = blockIdx.x; number < header.items; number += gridDim.x) {
    const Segment segment = header.item(args.tiles.table, number);
    const i64 rows = args.tiles.rows_of(segment);
    const double* moments = args.moments + args.tiles.first_tile(header, number) * 2 * WIDTH + bin;
    const i64 earlier = IS_PARTIAL ? segment.position : 0;
    Totals own = Totals::none();
    if (earlier && walker == 0) own = {args.totals[bin], args.totals[WIDTH + bin]};
#pragma unroll 8
    for (i64 i = walker; walker < WALKERS && i * TILE < rows; i += WALKERS) {
      own.join({moments[i * 2 * WIDTH], moments[(i * 2 + 1) * WIDTH]});
    }
    join_walkers(shared, own);
    if (walker == 0) {
      Totals all = shared[bin];
      if (IS_PARTIAL) args.totals[bin] = all.first, args.totals[WIDTH + bin] = all.squares;
      const i64 frames = earlier + counted(segment, rows).end - counted(segment, rows).begin;
      double center = all.first / max(frames, i64(1)), scale = 1;
      if (KIND == MAXIMUM) {
        for (int other = 0; other < WIDTH; ++other) all.join(shared[other]);
        center = all.first - DYNAMIC_RANGE;
      } else if (KIND == VARIANCE) {
        const double squares = all.squares - center * all.first;
        const double variance = squares / max(frames - CORRECTION, i64(1));
        scale = 1 / (sqrt((variance < 0 ? 0 : variance) + VARIANCE_EPS) + STD_EPS);
      }
      float* y = args.tiles.y + number * 2 * WIDTH + bin;
      y[0] = center, y[WIDTH] = scale;
    }
    __syncthreads();
  }
}
