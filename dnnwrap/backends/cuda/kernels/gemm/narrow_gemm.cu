// Dense convolution of few channels on sm_90, with stride 1. A block keeps all the weights in
// shared memory, and loads each tile of x once, with its halo, for all the taps. x and y number
// their pixels alike, so a tap is a constant distance within the tile.
//
// The warpgroups take bands of 64 pixels, and drift apart as far as the ring lets them. One's
// epilogue then runs beside the others' wgmmas.
// Macros: IN_CHANNELS, KERNEL_ROWS, KERNEL_COLUMNS, MASKS_ROWS, MASKS_COLUMNS, TILE_ROWS (of x, in
// BOXES equal parts), and the pipeline's.
#include "../include/pipeline.cuh"

constexpr int PRODUCER_REGISTERS = 32;
constexpr int TAP_SLICES = IN_CHANNELS / 16, ALL_SLICES = KERNEL_ROWS * KERNEL_COLUMNS * TAP_SLICES;
constexpr int STEPS = (ALL_SLICES + SLICES - 1) / SLICES;
// A stage has one plane for each BLOCK_K channels of x.
constexpr int PLANES = (TAP_SLICES + SLICES - 1) / SLICES, PLANE_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int ALL_WEIGHTS = STEPS * WEIGHT_BYTES;
using Stages = Ring<PLANES * PLANE_BYTES, ALL_WEIGHTS + ROW_BYTES>;  // the last row is zeros

struct Args {
  TileScheduler scheduler;
  Window rows, columns;
  Pixels pixels;
};

DEVICE void produce(const Args& conv, i64 used, const TensorMap& x, const TensorMap& weights,
                    Stages& ring) {
  const int lead = conv.rows.before * conv.columns.length + conv.columns.before;
  conv.scheduler.for_each(used, [&](const WorkTile& work) {
    ring.claim(PLANES * PLANE_BYTES + (ring.count ? 0 : ALL_WEIGHTS));
#pragma unroll 1
    for (int step = 0; step < STEPS && !ring.count; ++step) {
      tma_load_tile(ring.spare() + step * WEIGHT_BYTES, weights, ring.full(), step * BLOCK_K, 0);
    }
#pragma unroll
    for (int i = 0; i < PLANES * BOXES; ++i) {
      const int plane = i / BOXES, row = i % BOXES * (TILE_ROWS / BOXES);
      tma_load_tile(ring.stage() + plane * PLANE_BYTES + row * ROW_BYTES, x, ring.full(),
                    plane * BLOCK_K, int(work.first_pixel) - lead + row);
    }
    ++ring.count;
  });
}

// The pixel whose address a lane gives to ldmatrix.
struct Lane {
  int row;  // of its first tap, in the tile
  int top, left;

  DEVICE Lane(const Args& conv, const WorkTile& work, int first_row)
      : row(first_row + threadIdx.x % 16) {
    const Pixel pixel = conv.pixels[work.first_pixel + row];
    top = pixel.row - conv.rows.before, left = pixel.column - conv.columns.before;
  }

  // Padding within the tensor holds the neighbouring row's or item's pixels.
  DEVICE const char* slice(const Args& conv, const Stages& ring, int number) const {
    const int tap = number / TAP_SLICES, own = number % TAP_SLICES;
    const int down = tap / KERNEL_COLUMNS * int(conv.rows.dilation);
    const int right = tap % KERNEL_COLUMNS * int(conv.columns.dilation);
    const int at = row + down * int(conv.columns.length) + right;
    const bool is_padding =
        (MASKS_ROWS && unsigned(top + down) >= unsigned(conv.rows.length)) ||
        (MASKS_COLUMNS && unsigned(left + right) >= unsigned(conv.columns.length));
    const int word = (own % SLICES * 2 + threadIdx.x % 32 / 16) ^ (at & 7);
    const char* start = ring.stage() + own / SLICES * PLANE_BYTES + at * ROW_BYTES;
    return (is_padding ? ring.spare() + ALL_WEIGHTS : start) + word * 16;
  }
};

DEVICE void multiply(const Args& conv, const Stages& ring, Lane lane, float (&acc)[BLOCK_N / 2]) {
  const MatrixDescriptor weights(ring.spare());
  unsigned operands[2][SLICES][4];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int count = min(SLICES, ALL_SLICES - step * SLICES);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      ldmatrix(lane.slice(conv, ring, step * SLICES + i), operands[step % 2][i]);
    }
    fence_operands(acc);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < count; ++i) {
      wgmma(acc, operands[step % 2][i], weights.slice(step * BLOCK_N, i));
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  fence_operands(acc);
}

DEVICE void consume(const Args& conv, const SegmentTable& header, Stages& ring) {
  const Output& output = conv.scheduler.output;
  const i64 used = output.used_pixels(header);
  Expression::Run run = {};
  conv.scheduler.for_each(used, [&](const WorkTile& work) {
    output.expression.advance(run, work.first_pixel);
    ring.wait_until_full();
#pragma unroll 1
    for (int band = warpgroup() - 1; band < BLOCK_M / 64; band += WARPGROUPS) {
      const int row = band * 64 + threadIdx.x % 128 / 32 * 16;
      float acc[BLOCK_N / 2];
      output.start_tile<SPANS>(0, acc);
      multiply(conv, ring, Lane(conv, work, row), acc);
      if (band + WARPGROUPS >= BLOCK_M / 64) ++ring.count, ring.release_previous();
      write_acc(output, header, used, work, row, acc, run);
    }
  });
}

extern "C" __global__ void PIPELINED
narrow_gemm(const __grid_constant__ Args conv, const __grid_constant__ SegmentTable header,
            const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x) {
  if (threadIdx.x == 32) prefetch(weights), prefetch(x);
  Stages ring;
  if (threadIdx.x < ROW_BYTES) ring.spare()[ALL_WEIGHTS + threadIdx.x] = 0;
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x > 0) return;
    produce(conv, conv.scheduler.output.used_pixels(header), x, weights, ring);
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    consume(conv, header, ring);
  }
}
