// Any convolution, one output at a time, by its definition. Macros: OPERAND, and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"

struct DirectArgs {
  Tensor<const OPERAND> x;
  const OPERAND* weight;
  Epilogue epilogue;
  Tensor<T> y;
  Window rows, columns;
  Pixels pixels;
  Divisor channels;
  i64 group_inputs, group_outputs;

  DEVICE i64 outputs() const { return pixels.count * channels.value; }

  DEVICE T* target(i64 index) const {
    const i64 channel = channels.divmod(index);
    return y.at(pixels[index]) + channel;
  }

  template <typename Acc>
  DEVICE Number output(i64 index) const {
    const i64 channel = channels.divmod(index);
    const Pixel pixel = pixels[index];
    const OPERAND* taps = weight + channel * rows.size * columns.size * group_inputs;
    const i64 first_input = channel / group_outputs * group_inputs;
    Acc acc = 0;
    for (i64 r = 0; r < rows.size; ++r) {
      for (i64 c = 0; c < columns.size; ++c, taps += group_inputs) {
        const i64 row = rows.position(pixel.row, r), column = columns.position(pixel.column, c);
        if (!rows.holds(row) || !columns.holds(column)) continue;
        const OPERAND* inputs = x.at({pixel.item, row, column}) + first_input;
        for (i64 i = 0; i < group_inputs; ++i) acc += Acc(widened(inputs[i])) * widened(taps[i]);
      }
    }
    Number value[1] = {Number(acc)};
    epilogue.apply(pixel, channel, value);
    return value[0];
  }
};
