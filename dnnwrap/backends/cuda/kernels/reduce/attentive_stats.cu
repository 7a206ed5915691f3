// The chunks' moments for attentive statistics pooling on sm_90, with the 1x1 convolution that makes
// the logits, which are never stored. item_stats.cu joins them.
//
// As in flash attention, the softmax runs along the rows of the product, so the weights are its
// first operand. They stay in registers: a block keeps its channels, and takes chunk after chunk.
// Macros: IN_CHANNELS, BIAS, WARPGROUPS, STAGES, BLOCK_N (pixels of a step), and the moments' and
// the items'.
#include "../include/warpgroups.cuh"
#include "moments.cuh"

constexpr int THREADS = (1 + WARPGROUPS) * 128, PRODUCER_REGISTERS = 32;
constexpr int BOX_CHANNELS = 64, BOX_WORDS = BOX_CHANNELS / 8, SLICES = IN_CHANNELS / 16;
constexpr int X_BOXES = (IN_CHANNELS + BOX_CHANNELS - 1) / BOX_CHANNELS;
constexpr int OWN = BLOCK_N / 4;  // a lane's pixels of a step, in each of its two channels

struct Args {
  const T* weight;
  const T* bias;
  float* moments;  // (chunk, plane, channel)
  Items items;
  i64 channels;
  Divisor tiles;  // of a pixel's channels
};

struct Ring {
  using Box = uint4[BLOCK_N][BOX_WORDS];  // swizzled
  struct Stage { Box x[X_BOXES], values[WARPGROUPS]; } stages[STAGES];
  Barrier full[STAGES], empty[STAGES];
};

// visit(chunk, its first pixel, how many it has) for each of this block's. They go backward, since
// the end of the values is what the L2 cache still holds.
template <typename Visit>
DEVICE void for_each_chunk(const Args& args, Visit visit) {
  const int last = args.items[args.items.count() - 1].pixels.end / CHUNK;
  const int step = args.tiles.quotient(gridDim.x) * CHUNK;
  for (int pixel = (last - args.tiles.quotient(blockIdx.x)) * CHUNK; pixel >= 0; pixel -= step) {
    args.items.for_each_share(
        pixel, [&](int chunk, int begin, int count) { visit(chunk, pixel + begin, count); });
  }
}

DEVICE void produce(const Args& args, Ring& ring, int channel, const TensorMap& x,
                    const TensorMap& values) {
  unsigned step = 0;
  for_each_chunk(args, [&](int, int first, int count) {
#pragma unroll 1
    for (int pixel = first; pixel < first + count; pixel += BLOCK_N, ++step) {
      Ring::Stage& stage = ring.stages[step % STAGES];
      Barrier& full = ring.full[step % STAGES];
      ring.empty[step % STAGES].wait(~(step / STAGES) & 1);
      full.arrive_expecting(sizeof stage);
      for (int i = 0; i < X_BOXES; ++i) {
        tma_load_rows(stage.x[i], x, full, i * BOX_CHANNELS, pixel, 0, 0);
      }
      for (int i = 0; i < WARPGROUPS; ++i) {
        tma_load_rows(stage.values[i], values, full, channel + i * BOX_CHANNELS, pixel, 0, 0);
      }
    }
  });
}

// Adds a step's pixels, as far as the chunk has any left, to a lane's two channels.
DEVICE void add_step(const Ring::Stage& stage, const unsigned (&weights)[SLICES][4], int left,
                     Moments<float> (&sums)[2]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const MatrixDescriptor x(stage.x);
  float acc[BLOCK_N / 2];
  wgmma_fence();
  wgmma_from_zero(acc, weights[0], x.slice(0, 0));
#pragma unroll
  for (int i = 1; i < SLICES; ++i) wgmma(acc, weights[i], x.slice(i / 4 * BLOCK_N, i % 4));
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(acc);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    unsigned pairs[BLOCK_N / 32][4];
#pragma unroll
    for (int i = 0; i < BLOCK_N / 32; ++i) {
      const int word = (warp % 4 * 2 + half) ^ lane % 8;
      ldmatrix_transposed(&stage.values[warp / 4 - 1][32 * i + lane][word], pairs[i]);
    }
    T halves[OWN];
    memcpy(halves, pairs, sizeof halves);
    float values[OWN], logits[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      values[i] = to_float(halves[i]), logits[i] = acc[i / 2 * 4 + half * 2 + i % 2];
    }
    if (left < BLOCK_N) {
      __syncwarp();  // keeps this a branch, so that whole steps pay for no selects
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        if (i / 2 * 8 + lane % 4 * 2 + i % 2 >= left) values[i] = 0, logits[i] = -infinity();
      }
    }
    add_values(sums[half], values, logits, OWN);
  }
}

DEVICE Moments<float> swapped(const Moments<float>& own, int lanes) {
  const auto other = [&](float value) { return __shfl_xor_sync(~0u, value, lanes); };
  return {other(own.mean), other(own.squares), other(own.weight), other(own.top)};
}

// Joins the four lanes that have these two channels, the second 8 after the first.
DEVICE void write_moments(const Args& args, i64 chunk, int channel,
                          const Moments<float> (&sums)[2]) {
  const bool is_second = threadIdx.x % 2;
  Moments<float> sum = sums[0], given = sums[1];
  if (is_second) sum = sums[1], given = sums[0], channel += 8;
  sum.join(swapped(given, 1));
  sum.join(swapped(sum, 2));
  if (threadIdx.x % 4 > 1 || channel >= args.channels) return;
  // A finite bias changes no weight. With any other, bias - bias is NaN, as the softmax would be.
  const float bias = BIAS ? to_float(args.bias[channel]) : 0;
  const float planes[PLANES] = {sum.mean, sum.squares, sum.weight, sum.top + (bias - bias)};
  float* target = args.moments + chunk * PLANES * args.channels + channel;
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) target[plane * args.channels] = planes[plane];
}

DEVICE void consume(const Args& args, Ring& ring, int channel) {
  const int lane = threadIdx.x % 32;
  channel += (threadIdx.x - 128) / 32 * 16 + lane / 4;
  unsigned weights[SLICES][4], step = 0;
#pragma unroll
  for (int i = 0; i < 4 * SLICES; ++i) {
    const T* row = args.weight + min(i64(channel + i % 2 * 8), args.channels - 1) * IN_CHANNELS;
    weights[i / 4][i % 4] = reinterpret_cast<const unsigned*>(row)[i / 2 * 4 + lane % 4];
  }
  for_each_chunk(args, [&](int chunk, int, int count) {
    Moments<float> sums[2];
#pragma unroll 1
    for (; count > 0; count -= BLOCK_N, ++step) {
      ring.full[step % STAGES].wait(step / STAGES & 1);
      add_step(ring.stages[step % STAGES], weights, count, sums);
      __syncwarp();
      if (lane == 0) ring.empty[step % STAGES].arrive();
    }
    write_moments(args, chunk, channel, sums);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attentive_stats(const bool triggers, const __grid_constant__ Args args,
                const __grid_constant__ SegmentTable header, const __grid_constant__ TensorMap x,
                const __grid_constant__ TensorMap values) {
  char* start = dynamic_shared() + -shared_address(dynamic_shared()) % 1024;
  Ring& ring = *reinterpret_cast<Ring*>(start);
  if (threadIdx.x == 0) {
    prefetch(x), prefetch(values);
    for (Barrier& each : ring.full) each.init(1);
    for (Barrier& each : ring.empty) each.init(WARPGROUPS * 4);
  }
  publish_shared();
  __syncthreads();
  wait_for_prior_grid(triggers);
  i64 block = blockIdx.x;
  const int channel = args.tiles.divmod(block) * WARPGROUPS * BOX_CHANNELS;
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) produce(args, ring, channel, x, values);
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    consume(args, ring, channel);
  }
}
