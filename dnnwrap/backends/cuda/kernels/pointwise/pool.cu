// The largest value or the mean of each window. With RAGGED, `avg_pool` counts a window's taps
// within its own packed item.
#include "per_vector.cuh"
#include "../include/segment_table.cuh"

struct PoolArgs {
  PerVectorArgs out;
  Window rows, columns;

  // values = combine(values, tap), for each tap of a pixel's window that lies in x.
  template <typename Combine>
  DEVICE void fold(Pixel pixel, i64 channel, Values& values, Combine combine) const {
    const T* item = out.x + pixel.item * rows.length * columns.length * out.channels();
    for (int r = 0; r < rows.size; ++r) {
      const i64 row = rows.position(pixel.row, r);
      for (int c = 0; c < columns.size; ++c) {
        const i64 column = columns.position(pixel.column, c);
        if (!rows.holds(row) || !columns.holds(column)) continue;
        Values tap;
        load(item + (row * columns.length + column) * out.channels() + channel, tap);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) values[i] = combine(values[i], tap[i]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
pool(const bool triggers, const PoolArgs args) {
  wait_for_prior_grid(triggers);
  args.out.write([&](i64 index, i64 channel, Values& values) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = -infinity();
    args.fold(args.out.pixels[index], channel, values,
              [](float most, float tap) { return larger(most, tap); });
  });
}

// The padding that counts toward a window's divisor, along one axis.
struct Counted {
  i64 before, after;

  DEVICE i64 taps(const Window& window, i64 output, i64 length) const {
    const i64 start = window.position(output, 0);
    return min(start + window.size, length + after) - max(start, -before);
  }
};

struct AvgPoolArgs {
  PoolArgs pool;
  Counted rows, columns;
  i64 divisor;  // of every window, unless it is zero
  Packing packing;    // of x
  Divisor alignment;  // rows of y in a unit
};

extern "C" __global__ void __launch_bounds__(THREADS)
avg_pool(const bool triggers, const AvgPoolArgs args) {
  wait_for_prior_grid(triggers);
  const PoolArgs& pool = args.pool;
  pool.out.write([&](i64 index, i64 channel, Values& values) {
    const Pixel pixel = pool.out.pixels[index];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = 0;
    pool.fold(pixel, channel, values, [](float sum, float tap) { return sum + tap; });

    i64 row = pixel.row, length = pool.rows.length;
    if (RAGGED) {
      const Packing::Item item = args.packing.in_unit(args.alignment.quotient(row));
      row -= args.packing.alignment.quotient(item.start) * args.alignment.value;
      length = item.rows;
    }
    const i64 taps = args.rows.taps(pool.rows, row, length) *
                     args.columns.taps(pool.columns, pixel.column, pool.columns.length);
    const float divisor = args.divisor ? args.divisor : max(taps, i64(1));  // none in a halo
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] /= divisor;
  });
}
