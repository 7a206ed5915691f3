// Padding, cropping and the insertion of zeros. When RAGGED, each packed item gets its own, and
// zeros after it. A thread makes VECTOR channels of one pixel of y.
// Macros: MODE, RAGGED, VECTOR, and the epilogue's.
#include "../include/epilogue.cuh"
#include "../include/padding.cuh"
#include "../include/segment_table.cuh"

constexpr int THREADS = 256;

struct Axis {
  i64 length, before;
  Divisor dilation;

  // The index that an output copies from an input of this length, or -1 for a zero.
  DEVICE i64 source(i64 output, i64 length) const {
    i64 at = output - before;
    if (MODE == ZEROS && (at < 0 || dilation.divmod(at))) return -1;
    return padded_source<MODE>(at, length);
  }
};

struct Args {
  Tensor<const T> x;
  Tensor<T> y;
  Pixels pixels;    // of y
  Divisor vectors;  // in a pixel
  Axis rows, columns;
  Packing packing;  // of x
  Divisor y_alignment;
  i64 growth;  // an item has (rows * dilation + growth) / multiple * multiple rows in y
  Divisor multiple;
  Epilogue epilogue;
};

extern "C" __global__ void __launch_bounds__(THREADS) pad(const bool triggers, const Args pad) {
  wait_for_prior_grid(triggers);
  i64 index = thread_index();
  const i64 channel = pad.vectors.divmod(index) * VECTOR;
  if (index >= pad.pixels.count) return;
  const Pixel pixel = pad.pixels[index];
  i64 row = pixel.row, start = 0, length = pad.rows.length;
  bool is_halo = false;
  if (RAGGED) {
    const i64 unit = pad.y_alignment.quotient(row);
    if (unit >= pad.packing.table->units) return;
    const Packing::Item item = pad.packing.in_unit(unit);
    start = item.start, length = item.rows;
    row -= pad.packing.alignment.quotient(start) * pad.y_alignment.value;
    const i64 grown = max(length * pad.rows.dilation.value + pad.growth, i64(0));
    is_halo = length == 0 || row >= pad.multiple.quotient(grown) * pad.multiple.value;
  }
  Number values[VECTOR] = {};
  if (!is_halo) {
    row = pad.rows.source(row, length);
    const i64 column = pad.columns.source(pixel.column, pad.columns.length);
    const T* source = pad.x.at({pixel.item, start + row, column}, channel);
    load_or_zero(row >= 0 && column >= 0, source, values);
    pad.epilogue.apply(pixel, channel, values);
  }
  store(pad.y.at(pixel, channel), values);
}
