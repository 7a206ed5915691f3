// Put padding in the halo: the rows between the items of a packed tensor. Macros: T, VECTOR.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

constexpr int THREADS = 256, SLICES = 4;  // blocks that share an item

struct Args {
  T* y;
  i64 rows, columns, pitch;
  Divisor vectors;  // in a pixel
  Packing packing;
  double value;
};

// The grid cannot depend on the items, since a replay keeps it.
extern "C" __global__ void __launch_bounds__(THREADS)
fill_halo(const bool triggers, const Args halo) {
  wait_for_prior_grid(triggers);
  float values[VECTOR];
  for (float& each : values) each = halo.value;
  const i64 row_size = halo.columns * halo.vectors.value, items = halo.packing.table->items;
  for (i64 number = blockIdx.x / SLICES; number < items; number += gridDim.x / SLICES) {
    const Packing::Item item = halo.packing[number];
    i64 index = (item.start + item.rows) * row_size + blockIdx.x % SLICES * THREADS + threadIdx.x;
    for (; index < min(item.end, halo.rows) * row_size; index += SLICES * THREADS) {
      i64 pixel = index;
      const i64 channel = halo.vectors.divmod(pixel) * VECTOR;
      store(halo.y + pixel * halo.pitch + channel, values);
    }
  }
}
