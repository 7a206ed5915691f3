// Dense convolution on the tensor cores of any GPU from sm_80 on, as an implicit matrix product.
//
// A block computes a tile of pixels by channels. It walks each window's taps and channels as one
// line, a row of 128 bytes at a time, so a channel count such as 3 or 24 wastes nothing. The rows
// are copied CHUNK bytes at once, STAGES - 1 steps ahead of their use.
// Macros: OPERAND, HALF_SUMS, CHUNK, TILE_PIXELS, TILE_CHANNELS, WARP_PIXELS, WARP_CHANNELS,
// STAGES, and the output's.
#include "../include/output.cuh"
#include "../include/ptx/ampere.cuh"

constexpr int WARPS_ACROSS = TILE_CHANNELS / WARP_CHANNELS;
constexpr int THREADS = TILE_PIXELS / WARP_PIXELS * WARPS_ACROSS * 32;
constexpr int ROW_BYTES = 128, DEPTH = ROW_BYTES / sizeof(OPERAND);
constexpr int STAGE_BYTES = (TILE_PIXELS + TILE_CHANNELS) * ROW_BYTES;
constexpr int BANDS = WARP_PIXELS / 16, OCTETS = WARP_CHANNELS / 8;

#if HALF_SUMS
using Sums = unsigned[2];
DEVICE float sum_of(const Sums& pairs, int i) {
  return to_float(float16{static_cast<unsigned short>(pairs[i / 2] >> i % 2 * 16)});
}
#else
using Sums = Number[4];
DEVICE Number sum_of(const Sums& sums, int i) { return sums[i]; }
#endif

struct TensorGemm {
  const OPERAND* x;
  const OPERAND* weight;
  Window rows, columns;
  Pixels pixels;
  Divisor in_channels, kernel_columns, channel_tiles;
  i64 fan_in;
  Output output;
};

// Where a pixel's window begins.
struct alignas(16) Corner {
  const OPERAND* address;
  int row, column;
};

// Eight rows of one 16-byte column then lie in different banks.
DEVICE int swizzled(int row, int byte) { return row * ROW_BYTES + (byte ^ row % 8 * 16); }

template <int BYTES = CHUNK>
DEVICE void fetch(bool is_there, char* target, const OPERAND* source) {
  if constexpr (BYTES >= 4) {
    copy_or_zero<BYTES>(is_there, target, source);
  } else {
    using Word = typename WordOf<BYTES>::Type;
    *reinterpret_cast<Word*>(target) = is_there ? *reinterpret_cast<const Word*>(source) : 0;
  }
}

DEVICE void fetch_step(const TensorGemm& conv, const Corner* corners, int first_channel, int step,
                       char* stage) {
  constexpr int LANES = ROW_BYTES / CHUNK < THREADS ? ROW_BYTES / CHUNK : THREADS;
  constexpr int ROWS_TOGETHER = THREADS / LANES;
  static_assert(TILE_PIXELS % ROWS_TOGETHER == 0 && TILE_CHANNELS % ROWS_TOGETHER == 0);
#pragma unroll
  for (int start = 0; start < ROW_BYTES; start += LANES * CHUNK) {
    const int byte = start + threadIdx.x % LANES * CHUNK, first_row = threadIdx.x / LANES;
    const i64 along = i64(step) * DEPTH + byte / sizeof(OPERAND);
    const bool is_in_line = along < conv.fan_in;
    i64 tap = along;
    const int channel = conv.in_channels.split(tap);
    const int right = conv.kernel_columns.split(tap) * conv.columns.dilation;
    const int down = tap * conv.rows.dilation;
    const i64 offset = (down * conv.columns.length + right) * conv.in_channels.value + channel;
#pragma unroll 8
    for (int i = 0; i < TILE_PIXELS / ROWS_TOGETHER; ++i) {
      const int row = first_row + i * ROWS_TOGETHER;
      const Corner corner = corners[row];
      const bool is_there = is_in_line &&
                            unsigned(corner.row) + down < unsigned(conv.rows.length) &&
                            unsigned(corner.column) + right < unsigned(conv.columns.length);
      fetch(is_there, stage + swizzled(row, byte), is_there ? corner.address + offset : conv.x);
    }
#pragma unroll 8
    for (int i = 0; i < TILE_CHANNELS / ROWS_TOGETHER; ++i) {
      const int row = first_row + i * ROWS_TOGETHER;
      const int output = first_channel + channel_in_column(row);
      const bool is_there = is_in_line && output < int(conv.output.channels);
      fetch(is_there, stage + swizzled(TILE_PIXELS + row, byte),
            conv.weight + (is_there ? output * conv.fan_in + along : 0));
    }
  }
}

DEVICE void multiply_step(const char* stage, int pixel, int channel, Sums (&sums)[BANDS][OCTETS]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int byte = 0; byte < ROW_BYTES; byte += 32) {
    unsigned windows[BANDS][4];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const int row = pixel + band * 16 + lane % 16;
      load_matrices(stage + swizzled(row, byte + lane / 16 * 16), windows[band]);
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet += 2) {
      unsigned weights[4];
      const int row = TILE_PIXELS + channel + (octet + lane / 16) * 8 + lane % 8;
      load_matrices(stage + swizzled(row, byte + lane / 8 % 2 * 16), weights);
#pragma unroll
      for (int i = 0; i < 2 * BANDS; ++i) {
        multiply(sums[i / 2][octet + i % 2], windows[i / 2], weights + i % 2 * 2, AS<OPERAND>);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
tensor_gemm(const TensorGemm conv, const Round round) {
  char* stages = dynamic_shared();
  Corner* corners = reinterpret_cast<Corner*>(stages + STAGES * STAGE_BYTES);
  const Output& output = conv.output;
  if (!SPLIT) output.write_padding(round, threadIdx.x, THREADS);

  i64 tile = blockIdx.x;
  const i64 part = SPLIT ? output.parts.split(tile) : 0, used = output.used_pixels(round);
  const int first_channel = conv.channel_tiles.split(tile) * TILE_CHANNELS;
  const i64 first_pixel = tile * TILE_PIXELS, steps = (conv.fan_in + DEPTH - 1) / DEPTH;
  if (first_pixel >= used) return;
  const int begin = output.parts.quotient(part * steps);
  const int count = output.parts.quotient((part + 1) * steps) - begin;

  for (int i = threadIdx.x; i < TILE_PIXELS; i += THREADS) {
    const Pixel pixel = conv.pixels[min(first_pixel + i, used - 1)];
    const i64 row = conv.rows.position(pixel.row, 0);
    const i64 column = conv.columns.position(pixel.column, 0);
    const i64 index = (pixel.item * conv.rows.length + row) * conv.columns.length + column;
    corners[i] = {conv.x + index * conv.in_channels.value, int(row), int(column)};
  }
  __syncthreads();

  const int warp = threadIdx.x / 32;
  const int pixel = warp / WARPS_ACROSS * WARP_PIXELS;
  const int channel = warp % WARPS_ACROSS * WARP_CHANNELS;
  Sums sums[BANDS][OCTETS] = {};
#pragma unroll 1
  for (int ahead = 0; ahead < count + STAGES - 1; ++ahead) {
    const int step = ahead - (STAGES - 1);
    if (step >= 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // this step has landed, and no warp still reads the one before it
    }
    char* next = stages + unsigned(ahead) % STAGES * STAGE_BYTES;
    if (ahead < count) fetch_step(conv, corners, first_channel, begin + ahead, next);
    commit_copies();
    if (step < 0) continue;
    multiply_step(stages + unsigned(step) % STAGES * STAGE_BYTES, pixel, channel, sums);
  }

#pragma unroll
  for (int band = 0; band < BANDS; ++band) {
    output.write_tile<WARP_CHANNELS / SPAN>(
        round, used, part, first_pixel + pixel + band * 16, first_channel + channel,
        [&](int i) { return sum_of(sums[band][i / 4], i % 4); });
  }
}
