// Depthwise convolution, with its epilogue. Its time is that of reading x.
//
// A thread keeps the weights of VECTOR channels in registers, and makes strips of ROWS outputs down
// one column. It reads each input under a strip once, and adds it to every output whose window
// holds it. The weights cost more to fetch than a strip's inputs, so large work takes several.
// Macros: KERNEL_ROWS, KERNEL_COLUMNS, ROW_STRIDE, ROW_DILATION, VECTOR, ROWS, and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"

constexpr int THREADS = 128;
constexpr int TAPS = KERNEL_ROWS * KERNEL_COLUMNS;
constexpr int SPAN = (ROWS - 1) * ROW_STRIDE + (KERNEL_ROWS - 1) * ROW_DILATION + 1;

using Values = float[VECTOR];

struct Args {
  const T* x;
  const T* weight;
  Epilogue epilogue;
  Tensor<T> y;
  Window rows, columns;
  Pixels shares;    // its rows are runs of `share_rows` rows of y
  Divisor vectors;  // in a pixel
  i64 share_rows, output_rows;
};

DEVICE void convolve_strip(const Args& conv, const Values (&weights)[TAPS], const Values& bias,
                           Pixel pixel, i64 channel) {
  const i64 channels = conv.vectors.value * VECTOR, row_size = conv.columns.length * channels;
  const i64 top = conv.rows.position(pixel.row, 0);
  const i64 left = conv.columns.position(pixel.column, 0);
  const T* line =
      conv.x + (pixel.item * conv.rows.length + top) * row_size + left * channels + channel;
  Values acc[ROWS];
  for (Values& each : acc) memcpy(each, bias, sizeof each);
#pragma unroll
  for (int row = 0; row < SPAN; ++row, line += row_size) {
    const bool has_row = conv.rows.holds(top + row);
#pragma unroll
    for (int c = 0; c < KERNEL_COLUMNS; ++c) {
      const i64 right = c * conv.columns.dilation;
      Values input;
      load_or_zero(has_row && conv.columns.holds(left + right), line + right * channels, input);
#pragma unroll
      for (int output = 0; output < ROWS; ++output) {
        const int distance = row - output * ROW_STRIDE, r = distance / ROW_DILATION;
        if (distance < 0 || distance % ROW_DILATION || r >= KERNEL_ROWS) continue;
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) {
          const int at = v * TAPS + r * KERNEL_COLUMNS + c;
          acc[output][v] = fmaf(input[v], weights[at / VECTOR][at % VECTOR], acc[output][v]);
        }
      }
    }
  }

#pragma unroll
  for (int output = 0; output < ROWS; ++output, ++pixel.row) {
    if (pixel.row >= conv.output_rows) return;
    if (RESIDUAL) add(conv.epilogue.residual.at(pixel) + channel, acc[output]);
    activate(acc[output]);
    store(conv.y.at(pixel) + channel, acc[output]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
depthwise(const bool triggers, const Args conv) {
  wait_for_prior_grid(triggers);
  i64 index = thread_index();
  const i64 channel = conv.vectors.divmod(index) * VECTOR;
  if (index >= conv.shares.count) return;

  // The weights of VECTOR channels lie together, as TAPS vectors.
  Values weights[TAPS], bias;
#pragma unroll
  for (int i = 0; i < TAPS; ++i) load(conv.weight + channel * TAPS + i * VECTOR, weights[i]);
  load_or_zero(BIAS, conv.epilogue.bias + channel, bias);

  Pixel pixel = conv.shares[index];
  pixel.row *= conv.share_rows;
  const i64 end = min(pixel.row + conv.share_rows, conv.output_rows);
#pragma unroll 1
  for (; pixel.row < end; pixel.row += ROWS) convolve_strip(conv, weights, bias, pixel, channel);
}
