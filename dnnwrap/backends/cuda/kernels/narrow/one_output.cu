// A 1-D convolution of halves to one channel, with stride 1. Its time is that of reading x once.
//
// The tensor cores multiply each row of x, straight from memory, with every tap's weights. An
// output is then the sum of one such product from each row of its window.
// Macros: IN_CHANNELS, TAPS, and the output's.
#include "../include/output.cuh"

constexpr int THREADS = 256, ROWS = 512;  // of x, for a block
constexpr int TAP_GROUPS = (TAPS + 7) / 8, SPANS = IN_CHANNELS / SPAN;
constexpr int BANDS = ROWS / (THREADS / 32) / 16;      // for each warp
constexpr int TOGETHER = SPANS == 1 ? 4 : SPANS < 4 ? 2 : 1;  // bands whose loads go out at once

struct Args {
  Output output;
  const T* x;
  const T* weight;
  i64 x_pitch, y_rows;
  Window rows;
  Divisor tiles;  // in an item
};

DEVICE uint4 run_or_zero(bool is_there, const T* row, int span) {
  return is_there ? reinterpret_cast<const uint4*>(row)[span * 4 + threadIdx.x % 4] : uint4{};
}

extern "C" __global__ void __launch_bounds__(THREADS)
one_output(const bool triggers, const __grid_constant__ Args conv,
           const __grid_constant__ SegmentTable header) {
  __shared__ float products[TAP_GROUPS * 8][ROWS + 4];  // which spreads a band over the banks
  wait_for_prior_grid(triggers);
  const Output& output = conv.output;
  output.write_padding(header, threadIdx.x, THREADS);
  const int dilation = conv.rows.dilation, outputs = ROWS - (TAPS - 1) * dilation;
  i64 item = blockIdx.x;
  const i64 top = conv.tiles.divmod(item) * outputs, first_pixel = item * conv.y_rows + top;
  const i64 used = output.used_pixels(header);
  if (first_pixel >= used) return;

  const int octet = threadIdx.x % 32 / 4;
  uint4 weights[TAP_GROUPS][SPANS];
#pragma unroll
  for (int i = 0; i < TAP_GROUPS * SPANS; ++i) {
    const int tap = i / SPANS * 8 + octet;
    weights[i / SPANS][i % SPANS] =
        run_or_zero(tap < TAPS, conv.weight + tap * IN_CHANNELS, i % SPANS);
  }

#pragma unroll 1
  for (int band = 0; band < BANDS; band += TOGETHER) {
    const int first = (threadIdx.x / 32 * BANDS + band) * 16 + octet;
    uint4 runs[2 * TOGETHER][SPANS];
#pragma unroll
    for (int i = 0; i < 2 * TOGETHER * SPANS; ++i) {
      const i64 row = top - conv.rows.before + first + i / SPANS * 8;
      const T* source = conv.x + (item * conv.rows.length + row) * conv.x_pitch;
      runs[i / SPANS][i % SPANS] = run_or_zero(conv.rows.holds(row), source, i % SPANS);
    }
#pragma unroll
    for (int i = 0; i < TOGETHER * TAP_GROUPS; ++i) {
      const int own = i / TAP_GROUPS, group = i % TAP_GROUPS;
      float acc[4] = {};
#pragma unroll
      for (int span = 0; span < SPANS; ++span) {
        mma_runs(acc, runs[2 * own][span], runs[2 * own + 1][span], weights[group][span]);
      }
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        products[group * 8 + threadIdx.x % 4 * 2 + v % 2][first + own * 16 + v / 2 * 8] = acc[v];
      }
    }
  }
  __syncthreads();

  for (int row = threadIdx.x; row < min(i64(outputs), conv.y_rows - top); row += THREADS) {
    float sum[1][1] = {};
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) sum[0][0] += products[tap][row + tap * dilation];
    const Output::Target to = output.target(header, first_pixel + row, used);
    if (to.start) output.write(header, to, 0, sum);
  }
}
