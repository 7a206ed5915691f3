// The largest value of each window. With windows of size one and ZERO_PADDING, it only pads.
#include "per_vector.cuh"

struct PoolArgs {
  PerVectorArgs out;
  Window rows, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) pool(const PoolArgs pool) {
  const PerVectorArgs& out = pool.out;
  out.write([&](i64 index, i64 channel, Values& values) {
    const Pixel pixel = out.pixels[index];
    const T* item = out.x + pixel.item * pool.rows.length * pool.columns.length * out.channels();
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = ZERO_PADDING ? 0 : -infinity();
    for (int r = 0; r < pool.rows.size; ++r) {
      const i64 row = pool.rows.position(pixel.row, r);
      for (int c = 0; c < pool.columns.size; ++c) {
        const i64 column = pool.columns.position(pixel.column, c);
        if (!pool.rows.holds(row) || !pool.columns.holds(column)) continue;
        Values tap;
        load(item + (row * pool.columns.length + column) * out.channels() + channel, tap);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          values[i] = ZERO_PADDING ? tap[i] : larger(values[i], tap[i]);
        }
      }
    }
  });
}
