// Dense convolution of float32 on sm_90's tensor cores, at float32's accuracy.
//
// A value is its rounding to TF32, `high`, and the rest, `low`. Then x w is high_x high_w, with
// high_x low_w + low_x high_w as a correction. The tensor cores truncate as they add, so each
// step's sums join a total that is kept apart.
//
// `split_weights` writes each step's weights to the workspace as a line of highs and a line of
// lows. TMA gathers x as for hopper_gemm.cu, and the warpgroups split it in their registers.
#include "../include/im2col.cuh"

constexpr int PRODUCER_REGISTERS = 40, SPLIT_THREADS = 256;
constexpr int FLOATS = ROW_BYTES / sizeof(float);  // in a step
using Stages = Ring<2 * WEIGHT_BYTES + BLOCK_M * ROW_BYTES, 0>;

struct Args {
  TileScheduler scheduler;
  Im2col windows;
  const float* weight;
  unsigned* split;
  i64 in_channels;
};

constexpr float LOW_SCALE = 0x1p9f;  // so that the low of a tiny value does not underflow

// The high of an infinity or a NaN is a one of its sign, so its low is the value itself. That
// enters one of the three products, which is then IEEE's and outweighs the others.
// A low has one bit more than TF32, so the tensor cores' truncation is as near as any rounding.
struct Split {
  unsigned high, low;

  DEVICE explicit Split(float value) {
    const float rounded = fabsf(value) < infinity() ? round_to_tf32(value) : copysignf(1, value);
    high = __float_as_uint(rounded), low = __float_as_uint((value - rounded) * LOW_SCALE);
  }
};

extern "C" __global__ void __launch_bounds__(SPLIT_THREADS)
split_weights(const bool triggers, const __grid_constant__ Args conv) {
  wait_for_prior_grid(triggers);
  const i64 line = thread_index() / FLOATS;
  if (line >= conv.scheduler.output.channels * conv.scheduler.steps) return;
  i64 tap = line;  // of all the output channels
  const i64 channel = conv.windows.steps_per_tap.divmod(tap) * FLOATS + threadIdx.x % FLOATS;
  const Split w(channel < conv.in_channels ? conv.weight[tap * conv.in_channels + channel] : 0);
  unsigned* target = conv.split + 2 * line * FLOATS + threadIdx.x % FLOATS;
  target[0] = w.high, target[FLOATS] = w.low;
}

DEVICE void add_step(Stages& ring, int row, float (&total)[BLOCK_N / 2]) {
  unsigned highs[SLICES][4], lows[SLICES][4];
  const int own = row + threadIdx.x % 16;
  ring.wait_until_full();
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const int word = (slice * 2 + threadIdx.x % 32 / 16) ^ (own & 7);
    unsigned values[4];
    ldmatrix(ring.stage() + 2 * WEIGHT_BYTES + own * ROW_BYTES + word * 16, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Split x(__uint_as_float(values[i]));
      highs[slice][i] = x.high, lows[slice][i] = x.low;
    }
    fence_operands(highs[slice]), fence_operands(lows[slice]);
  }

  const MatrixDescriptor weights(ring.stage());
  float sum[BLOCK_N / 2];
  const auto add_sum = [&](float scale) {
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(sum);
#pragma unroll
    for (int i = 0; i < BLOCK_N / 2; ++i) total[i] += sum[i] * scale;
  };
  wgmma_fence();
  wgmma_from_zero(sum, lows[0], weights.slice(0, 0));
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    if (slice) wgmma(sum, lows[slice], weights.slice(0, slice));
    wgmma(sum, highs[slice], weights.slice(BLOCK_N, slice));
  }
  add_sum(1 / LOW_SCALE);
  fence_operands(total);
  wgmma_fence();
  wgmma_from_zero(sum, highs[0], weights.slice(0, 0));
#pragma unroll
  for (int slice = 1; slice < SLICES; ++slice) wgmma(sum, highs[slice], weights.slice(0, slice));
  add_sum(1);
  ++ring.count, ring.release_previous();
}

extern "C" __global__ void PIPELINED
split_gemm(const bool triggers, const __grid_constant__ Args conv,
           const __grid_constant__ SegmentTable header, const __grid_constant__ TensorMap weights,
           const __grid_constant__ TensorMap x) {
  if (threadIdx.x == 32) prefetch(weights), prefetch(x);
  Stages ring;
  ring.open();
  wait_for_prior_grid(triggers);
  const Output& output = conv.scheduler.output;
  const i64 used = output.used_pixels(header);
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x >= 32) output.write_padding(header, threadIdx.x - 32, 96);
    if (threadIdx.x > 0) return;
    conv.scheduler.for_each(used, [&](const WorkTile& work) {
      conv.windows.fill_stages(x, work, ring, 2 * WEIGHT_BYTES, [&](int step, int) {
        ring.begin_stage(weights, work, 2 * step * BLOCK_K);
        tma_load_tile(ring.stage() + WEIGHT_BYTES, weights, ring.full(), (2 * step + 1) * BLOCK_K,
                      work.first_channel / SPAN);
      });
    });
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    const int row = (threadIdx.x - 128) / 32 * 16;
    Expression::Run run = {};
    conv.scheduler.for_each(used, [&](const WorkTile& work) {
      output.expression.advance(run, work.first_pixel);
      float total[BLOCK_N / 2] = {};
#pragma unroll 1
      for (int step = work.begin; step < work.end; ++step) add_step(ring, row, total);
      // Started from a large bias, the total would round every step's sum.
      write_acc<1, false>(output, header, used, work, row, &total, run);
    });
  }
}
