// A convolution that reads a stem's result, which is never stored. Its padding, and with HALO the
// rows between packed items, become patches of zeros: the stem's activation must keep zero.
// Macros: HALO, STEM_ACTIVATION, STEM_RELU, KERNEL_ROWS, KERNEL_COLUMNS, and the stem's.
#include "../include/epilogue.cuh"
#include "stem.cuh"

constexpr int READER_TAPS = KERNEL_ROWS * KERNEL_COLUMNS;

// Two of the stem's accumulators as the next MMA takes them.
DEVICE unsigned stem_pair(float low, float high) {
  if (STEM_RELU) return round_relu_pair(low, high, AS<T>);
  return round_pair(activation::STEM_ACTIVATION(low), activation::STEM_ACTIVATION(high), AS<T>);
}

struct StemReader {
  Stem stem;
  Window rows, columns;
  Pixels pixels;
  Packing packing;    // of the stem's result
  Divisor alignment;  // the reader's rows in a unit

  // An output's window, and the rows of the stem's result that it may read.
  struct ReceptiveField { int item, top, left, begin, end; };

  DEVICE ReceptiveField receptive_field(i64 index, i64 used) const {
    if (index >= used) return {};
    const Pixel pixel = pixels[index];
    i64 begin = 0, end = stem.height;
    if (HALO) {
      const Packing::Item item = packing.in_unit(alignment.quotient(pixel.row));
      begin = item.start;
      end = min(end, begin + item.rows);
    }
    return {int(pixel.item), int(rows.position(pixel.row, 0)),
            int(columns.position(pixel.column, 0)), int(begin), int(end)};
  }

  DEVICE Stem::Spot spot(const ReceptiveField& field, int tap) const {
    const int row = field.top + tap / KERNEL_COLUMNS * int(rows.dilation);
    const int column = field.left + tap % KERNEL_COLUMNS * int(columns.dilation);
    const bool is_there =
        field.begin <= row && row < field.end && unsigned(column) < unsigned(stem.width);
    return stem.spot({field.item, row, column}, is_there);
  }
};
