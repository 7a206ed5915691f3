// Depthwise convolution, with its epilogue. Its time is that of reading x.
//
// A thread keeps the weights of VECTOR channels in registers, and makes ROWS outputs down one
// column. It reads each input under them once, and adds it to every output whose window holds it.
// Macros: KERNEL_ROWS, KERNEL_COLUMNS, ROW_STRIDE, ROW_DILATION, VECTOR, ROWS, and the epilogue's.
#include "common.cuh"
#include "epilogue.cuh"

constexpr int THREADS = 128;
constexpr int TAPS = KERNEL_ROWS * KERNEL_COLUMNS;
constexpr int SPAN = (ROWS - 1) * ROW_STRIDE + (KERNEL_ROWS - 1) * ROW_DILATION + 1;

using Values = float[VECTOR];

struct Depthwise {
  const T* x;
  const T* weight;
  Epilogue epilogue;
  Tensor<T> y;
  Window rows, columns;
  Pixels strips;  // its rows are runs of ROWS rows of y
  Divisor parts;  // vectors in a pixel
  i64 output_rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) depthwise(const Depthwise conv) {
  i64 index = thread_index();
  const i64 channel = conv.parts.split(index) * VECTOR, channels = conv.parts.value * VECTOR;
  if (index >= conv.strips.count) return;
  Pixel pixel = conv.strips[index];
  pixel.row *= ROWS;

  // The weights of VECTOR channels lie together, as TAPS vectors.
  Values weights[TAPS], sums[ROWS] = {};
#pragma unroll
  for (int i = 0; i < TAPS; ++i) load(conv.weight + channel * TAPS + i * VECTOR, weights[i]);

  const i64 top = conv.rows.position(pixel.row, 0), row_size = conv.columns.length * channels;
  const T* first_row = conv.x + (pixel.item * conv.rows.length + top) * row_size + channel;
#pragma unroll
  for (int c = 0; c < KERNEL_COLUMNS; ++c) {
    const i64 column = conv.columns.position(pixel.column, c);
    const bool has_column = conv.columns.holds(column);
#pragma unroll
    for (int row = 0; row < SPAN; ++row) {
      Values input;
      const bool is_there = has_column && conv.rows.holds(top + row);
      load_or_zero(is_there, first_row + row * row_size + column * channels, input);
#pragma unroll
      for (int output = 0; output < ROWS; ++output) {
        const int distance = row - output * ROW_STRIDE, r = distance / ROW_DILATION;
        if (distance < 0 || distance % ROW_DILATION || r >= KERNEL_ROWS) continue;
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) {
          const int at = v * TAPS + r * KERNEL_COLUMNS + c;
          sums[output][v] = fmaf(input[v], weights[at / VECTOR][at % VECTOR], sums[output][v]);
        }
      }
    }
  }

#pragma unroll
  for (int output = 0; output < ROWS; ++output, ++pixel.row) {
    if (pixel.row >= conv.output_rows) return;
    conv.epilogue.apply(pixel, channel, sums[output]);
    store(conv.y.at(pixel) + channel, sums[output]);
  }
}
