// Any convolution, one output at a time, by its definition.
#include "common.cuh"
#include "epilogue.cuh"

struct Direct {
  Tensor<const T> x;
  const T* weight;
  Epilogue epilogue;
  T* y;
  Window rows, columns;
  Pixels pixels;
  Divisor channels;
  i64 group_inputs, group_outputs;

  DEVICE i64 outputs() const { return pixels.count * channels.value; }

  template <typename Sum>
  DEVICE float output(i64 index) const {
    const i64 channel = channels.split(index);
    const Pixel pixel = pixels[index];
    const T* taps = weight + channel * rows.size * columns.size * group_inputs;
    Sum sum = 0;
    for (i64 r = 0; r < rows.size; ++r) {
      for (i64 c = 0; c < columns.size; ++c, taps += group_inputs) {
        const i64 row = rows.position(pixel.row, r), column = columns.position(pixel.column, c);
        if (!rows.holds(row) || !columns.holds(column)) continue;
        const T* inputs = x.at({pixel.item, row, column}) + channel / group_outputs * group_inputs;
        for (i64 i = 0; i < group_inputs; ++i) sum += Sum(to_float(inputs[i])) * to_float(taps[i]);
      }
    }
    float value[1] = {float(sum)};
    epilogue.apply(pixel, channel, value);
    return value[0];
  }
};
