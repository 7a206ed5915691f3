// Dense convolution on the tensor cores of any GPU from sm_80 on, as an implicit GEMM.
//
// A block computes a tile of pixels by channels. It walks each window's taps and channels as one
// line, a row of 128 bytes at a time, so a channel count such as 3 or 24 wastes nothing. The rows
// are copied CHUNK bytes at once, STAGES - 1 steps ahead of their use.
// Macros: OPERAND, HALF_ACC, CHUNK, BLOCK_M, BLOCK_N, WARP_M, WARP_N,
// STAGES, SHARED_BYTES, and the output's.
#include "../include/output.cuh"
#include "../include/ptx/ampere.cuh"

constexpr int WARPS_ACROSS = BLOCK_N / WARP_N;
constexpr int THREADS = BLOCK_M / WARP_M * WARPS_ACROSS * 32;
constexpr int ROW_BYTES = 128, BLOCK_K = ROW_BYTES / sizeof(OPERAND);
constexpr int STAGE_BYTES = (BLOCK_M + BLOCK_N) * ROW_BYTES;
constexpr int BANDS = WARP_M / 16, OCTETS = WARP_N / 8;

#if HALF_ACC
using Acc = unsigned[2];
DEVICE float acc_at(const Acc& pairs, int i) {
  return to_float(float16{static_cast<unsigned short>(pairs[i / 2] >> i % 2 * 16)});
}
#else
using Acc = Number[4];
DEVICE Number acc_at(const Acc& acc, int i) { return acc[i]; }
#endif

struct Args {
  const OPERAND* x;
  const OPERAND* weight;
  Window rows, columns;
  Pixels pixels;
  Divisor in_channels, kernel_columns, channel_tiles;
  i64 fan_in, x_pitch;
  Output output;
};

// Where a pixel's window begins.
struct alignas(16) Corner {
  const OPERAND* address;
  int row, column;
};

static_assert(STAGES * STAGE_BYTES + BLOCK_M * sizeof(Corner) <= SHARED_BYTES,
              "the launch gives too little shared memory");

// Eight rows of one 16-byte column then lie in different banks.
DEVICE int swizzled(int row, int byte) { return row * ROW_BYTES + (byte ^ row % 8 * 16); }

template <int BYTES = CHUNK>
DEVICE void fetch(bool is_there, char* target, const OPERAND* source) {
  if constexpr (BYTES >= 4) {
    cp_async_or_zero<BYTES>(is_there, target, source);
  } else {
    using Word = typename WordOf<BYTES>::Type;
    *reinterpret_cast<Word*>(target) = is_there ? *reinterpret_cast<const Word*>(source) : 0;
  }
}

DEVICE void fetch_step(const Args& conv, const Corner* corners, int first_channel, int step,
                       char* stage) {
  constexpr int LANES = ROW_BYTES / CHUNK < THREADS ? ROW_BYTES / CHUNK : THREADS;
  constexpr int ROWS_TOGETHER = THREADS / LANES;
  static_assert(BLOCK_M % ROWS_TOGETHER == 0 && BLOCK_N % ROWS_TOGETHER == 0);
#pragma unroll
  for (int start = 0; start < ROW_BYTES; start += LANES * CHUNK) {
    const int byte = start + threadIdx.x % LANES * CHUNK, first_row = threadIdx.x / LANES;
    const i64 along = i64(step) * BLOCK_K + byte / sizeof(OPERAND);
    const bool is_in_line = along < conv.fan_in;
    i64 tap = along;
    const int channel = conv.in_channels.divmod(tap);
    const int right = conv.kernel_columns.divmod(tap) * conv.columns.dilation;
    const int down = tap * conv.rows.dilation;
    const i64 offset = (down * conv.columns.length + right) * conv.x_pitch + channel;
#pragma unroll 8
    for (int i = 0; i < BLOCK_M / ROWS_TOGETHER; ++i) {
      const int row = first_row + i * ROWS_TOGETHER;
      const Corner corner = corners[row];
      const bool is_there = is_in_line &&
                            unsigned(corner.row) + down < unsigned(conv.rows.length) &&
                            unsigned(corner.column) + right < unsigned(conv.columns.length);
      fetch(is_there, stage + swizzled(row, byte), is_there ? corner.address + offset : conv.x);
    }
#pragma unroll 8
    for (int i = 0; i < BLOCK_N / ROWS_TOGETHER; ++i) {
      const int row = first_row + i * ROWS_TOGETHER;
      const int output = first_channel + channel_in_column(row);
      const bool is_there = is_in_line && output < int(conv.output.channels);
      fetch(is_there, stage + swizzled(BLOCK_M + row, byte),
            conv.weight + (is_there ? output * conv.fan_in + along : 0));
    }
  }
}

DEVICE void mma_step(const char* stage, int pixel, int channel, Acc (&acc)[BANDS][OCTETS]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int byte = 0; byte < ROW_BYTES; byte += 32) {
    unsigned windows[BANDS][4];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const int row = pixel + band * 16 + lane % 16;
      ldmatrix(stage + swizzled(row, byte + lane / 16 * 16), windows[band]);
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet += 2) {
      unsigned weights[4];
      const int row = BLOCK_M + channel + (octet + lane / 16) * 8 + lane % 8;
      ldmatrix(stage + swizzled(row, byte + lane / 8 % 2 * 16), weights);
#pragma unroll
      for (int i = 0; i < 2 * BANDS; ++i) {
        mma(acc[i / 2][octet + i % 2], windows[i / 2], weights + i % 2 * 2, AS<OPERAND>);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
tensor_gemm(const bool triggers, const Args conv, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  char* stages = dynamic_shared();
  Corner* corners = reinterpret_cast<Corner*>(stages + STAGES * STAGE_BYTES);
  const Output& output = conv.output;
  if (!WRITES_PARTIALS) output.write_padding(header, threadIdx.x, THREADS);

  i64 tile = blockIdx.x;
  const i64 split = WRITES_PARTIALS ? output.split_k.divmod(tile) : 0;
  const i64 used = output.used_pixels(header);
  const int first_channel = conv.channel_tiles.divmod(tile) * BLOCK_N;
  const i64 first_pixel = tile * BLOCK_M, steps = (conv.fan_in + BLOCK_K - 1) / BLOCK_K;
  if (first_pixel >= used) return;
  const int begin = output.split_k.quotient(split * steps);
  const int count = output.split_k.quotient((split + 1) * steps) - begin;

  for (int i = threadIdx.x; i < BLOCK_M; i += THREADS) {
    const Pixel pixel = conv.pixels[min(first_pixel + i, used - 1)];
    const i64 row = conv.rows.position(pixel.row, 0);
    const i64 column = conv.columns.position(pixel.column, 0);
    const i64 index = (pixel.item * conv.rows.length + row) * conv.columns.length + column;
    corners[i] = {conv.x + index * conv.x_pitch, int(row), int(column)};
  }
  __syncthreads();

  const int warp = threadIdx.x / 32;
  const int pixel = warp / WARPS_ACROSS * WARP_M;
  const int channel = warp % WARPS_ACROSS * WARP_N;
  Acc acc[BANDS][OCTETS] = {};
#pragma unroll 1
  for (int ahead = 0; ahead < count + STAGES - 1; ++ahead) {
    const int step = ahead - (STAGES - 1);
    if (step >= 0) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // this step has landed, and no warp still reads the one before it
    }
    char* next = stages + unsigned(ahead) % STAGES * STAGE_BYTES;
    if (ahead < count) fetch_step(conv, corners, first_channel, begin + ahead, next);
    cp_async_commit();
    if (step < 0) continue;
    mma_step(stages + unsigned(step) % STAGES * STAGE_BYTES, pixel, channel, acc);
  }

  const i64 first = first_pixel + pixel + threadIdx.x % 32 / 4;
  output.write_tile<BANDS, WARP_N / SPAN, false>(
      header, used, split, [&](int row) { return first + row_offset<16>(row); },
      first_channel + channel, [&](int band, int i) { return acc_at(acc[band][i / 4], i % 4); });
}
