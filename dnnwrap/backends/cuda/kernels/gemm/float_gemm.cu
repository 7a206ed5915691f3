// Convolution in true float32, as an implicit GEMM on channels-last data. cuDNN's fast
// engines for this transpose x and y into their workspace first; this does not.
//
// A block computes a tile of pixels by channels. It walks the taps BLOCK_K input channels at a
// time, fetching the next slice into registers while it multiplies the one in shared memory. Where
// there are too few tiles to fill the GPU, split-K gives several blocks a part of the walk each,
// and a second launch adds their sums, always in the same order.
// Macros: BLOCK_M, BLOCK_N (multiples of SPAN), and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"

constexpr int THREADS = 256;  // 16 by 16
constexpr int BLOCK_K = 16;
constexpr int SPAN = 64;  // what 16 threads cover with 4 values each
constexpr int PIXEL_SPANS = BLOCK_M / SPAN, CHANNEL_SPANS = BLOCK_N / SPAN;

struct Args {
  Tensor<const float> x;
  const float* weight;
  Epilogue epilogue;
  Tensor<float> y;
  Window rows, columns;
  Pixels pixels;
  i64 in_channels, out_channels;
  Divisor channel_tiles, split_k;
  float* partial_sums;  // one y for each split, where there are several

  DEVICE float* partial_sum(i64 split, i64 pixel, i64 channel) const {
    return partial_sums + (split * pixels.count + pixel) * out_channels + channel;
  }

  DEVICE void finish(Pixel pixel, i64 channel, float (&acc)[4]) const {
    epilogue.apply(pixel, channel, acc);
    store(y.at(pixel) + channel, acc);
  }
};

// BLOCK_K values of each of SIZE pixels or channels, stored depth-major.
template <int SIZE>
struct alignas(16) Slice {
  static constexpr int SPANS = SIZE / SPAN;
  float values[BLOCK_K][SIZE];

  // The four threads that fetch one line then write to different banks.
  static DEVICE int swizzled(int depth, int line) { return line ^ (depth / 4 * 8); }

  DEVICE void write(int depth, int line, const float (&fetched)[SPANS][4]) {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[depth + i][swizzled(depth, line) + span * SPAN] = fetched[span][i];
      }
    }
  }

  DEVICE void read(int depth, int line, float (&fragment)[SPANS][4]) const {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      load(&values[depth][swizzled(depth, line) + span * SPAN], fragment[span]);
    }
  }
};

// A thread's share of the fetching: four input channels of one pixel and one filter in each span.
struct Fetcher {
  const Args& conv;
  const i64 first_pixel;
  const int depth;
  const float* pixels[PIXEL_SPANS];  // null in the padding
  const float* filters[CHANNEL_SPANS];
  int tap, channel;
  float x[PIXEL_SPANS][4], weights[CHANNEL_SPANS][4];

  DEVICE Fetcher(const Args& conv, i64 first_pixel, i64 first_filter, int start, int depth)
      : conv(conv), first_pixel(first_pixel), depth(depth) {
    tap = start / int(conv.in_channels);
    channel = start % int(conv.in_channels);
    if (channel) find_tap();
    const i64 fan_in = conv.rows.size * conv.columns.size * conv.in_channels;
#pragma unroll
    for (int span = 0; span < CHANNEL_SPANS; ++span) {
      // Past an edge of y, the last line is computed again and not stored.
      const i64 filter = min(first_filter + span * SPAN, conv.out_channels - 1);
      filters[span] = conv.weight + filter * fan_in + start + depth;
    }
  }

  DEVICE void find_tap() {
    const int tap_row = tap / int(conv.columns.size), tap_column = tap % int(conv.columns.size);
#pragma unroll
    for (int span = 0; span < PIXEL_SPANS; ++span) {
      const Pixel pixel = conv.pixels[min(first_pixel + span * SPAN, conv.pixels.count - 1)];
      const i64 row = conv.rows.position(pixel.row, tap_row);
      const i64 column = conv.columns.position(pixel.column, tap_column);
      const bool is_inside = conv.rows.holds(row) && conv.columns.holds(column);
      pixels[span] = is_inside ? conv.x.at({pixel.item, row, column}) + depth : nullptr;
    }
  }

  DEVICE void fetch() {
    if (channel == 0) find_tap();
#pragma unroll
    for (int span = 0; span < PIXEL_SPANS; ++span) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x[span][i] = 0;
      if (pixels[span]) load(pixels[span] + channel, x[span]);
    }
#pragma unroll
    for (int span = 0; span < CHANNEL_SPANS; ++span) {
      load(filters[span], weights[span]);
      filters[span] += BLOCK_K;
    }
    channel += BLOCK_K;
    if (channel == int(conv.in_channels)) channel = 0, ++tap;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, PIXEL_SPANS * CHANNEL_SPANS > 4 ? 1 : 2)
float_gemm(const bool triggers, const __grid_constant__ Args conv) {
  __shared__ Slice<BLOCK_M> x_slices[2];
  __shared__ Slice<BLOCK_N> weight_slices[2];
  wait_for_prior_grid(triggers);

  i64 pixel_tile = blockIdx.x;
  const int split = conv.split_k.divmod(pixel_tile);
  const i64 first_channel = conv.channel_tiles.divmod(pixel_tile) * BLOCK_N;
  const i64 first_pixel = pixel_tile * BLOCK_M;
  const int line = threadIdx.x / 4, depth = threadIdx.x % 4 * 4;
  const i64 slices = conv.rows.size * conv.columns.size * conv.in_channels / BLOCK_K;
  const int first = slices * split / conv.split_k.value;
  const int end = slices * (split + 1) / conv.split_k.value;
  Fetcher fetcher(conv, first_pixel + line, first_channel + line, first * BLOCK_K, depth);
  // A warp takes 4 by 8 of the 16 by 16 threads, so that each of its reads is one transaction.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int my_pixel = (warp / 2 * 4 + lane % 2 + lane / 16 * 2) * 4;
  const int my_channel = (warp % 2 * 8 + lane / 2 % 8) * 4;

  float acc[PIXEL_SPANS * 4][CHANNEL_SPANS][4] = {};
  fetcher.fetch();
  for (int slice = first; slice < end; ++slice) {
    x_slices[slice & 1].write(depth, line, fetcher.x);
    weight_slices[slice & 1].write(depth, line, fetcher.weights);
    __syncthreads();
    if (slice + 1 < end) fetcher.fetch();
#pragma unroll
    for (int k = 0; k < BLOCK_K; ++k) {
      float x[PIXEL_SPANS][4], weights[CHANNEL_SPANS][4];
      x_slices[slice & 1].read(k, my_pixel, x);
      weight_slices[slice & 1].read(k, my_channel, weights);
#pragma unroll
      for (int p = 0; p < PIXEL_SPANS * 4; ++p) {
#pragma unroll
        for (int c = 0; c < CHANNEL_SPANS * 4; ++c) {
          float& sum = acc[p][c / 4][c % 4];
          sum = fmaf(x[p / 4][p % 4], weights[c / 4][c % 4], sum);
        }
      }
    }
  }

#pragma unroll
  for (int p = 0; p < PIXEL_SPANS * 4; ++p) {
    const i64 index = first_pixel + p / 4 * SPAN + my_pixel + p % 4;
    const Pixel pixel = conv.pixels[index];
#pragma unroll
    for (int span = 0; span < CHANNEL_SPANS; ++span) {
      const i64 channel = first_channel + span * SPAN + my_channel;
      if (index >= conv.pixels.count || channel >= conv.out_channels) continue;
      if (conv.split_k.value > 1) {
        store(conv.partial_sum(split, index, channel), acc[p][span]);
      } else {
        conv.finish(pixel, channel, acc[p][span]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
split_k_reduce(const bool triggers, const Args conv) {
  wait_for_prior_grid(triggers);
  const i64 element = thread_index() * 4;
  const i64 index = element / conv.out_channels, channel = element % conv.out_channels;
  if (index >= conv.pixels.count) return;
  float acc[4] = {};
#pragma unroll 8
  for (i64 split = 0; split < conv.split_k.value; ++split) {
    add(conv.partial_sum(split, index, channel), acc);
  }
  conv.finish(conv.pixels[index], channel, acc);
}
