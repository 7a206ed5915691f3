// A depthwise convolution of one packed item, inside the pointwise one that reads it, on sm_90.
//
// The rows under a tile lie together in x, so a stage takes them whole, BLOCK_K channels a step,
// and each is fetched once. Rows outside x land as zeros. A warp makes the depthwise result of its
// 16 pixels in registers, just as the pointwise wgmma wants its operand.
// Macros: IN_CHANNELS (a multiple of BLOCK_K), KERNEL_ROWS, KERNEL_COLUMNS, BOXES, BOX_PIXELS,
// EVEN_STRIDE, DEPTHWISE_BIAS, DEPTHWISE_ACTIVATION, and the pipeline's.
#include "../include/pipeline.cuh"

constexpr int TAPS = KERNEL_ROWS * KERNEL_COLUMNS, BOX_BYTES = BOX_PIXELS * ROW_BYTES;
constexpr int CONSUMERS = WARPGROUPS * 128, PRODUCER_REGISTERS = 40;
static_assert(PINGPONG_GROUPS == 1 && BLOCK_M == 64 * WARPGROUPS && SPLIT_K == 1 &&
              BOX_PIXELS % 8 == 0);

struct Args {
  TileScheduler scheduler;
  Window rows, columns;
  const T* depthwise_weight;
  const T* depthwise_bias;

  // The last tile comes first, since the end of x may still be in L2 from being written.
  template <typename Visit>
  DEVICE void for_each_tile(i64 used, Visit visit) const {
    scheduler.for_each(used, [&](WorkTile work) {
      work.first_pixel = (used - 1) / BLOCK_M * BLOCK_M - work.first_pixel;
      visit(work);
    });
  }

  // The pixel of x that starts the first row under this output.
  DEVICE int top_of(i64 pixel) const {
    return rows.position(scheduler.output.columns.quotient(pixel), 0) * columns.length;
  }
};

struct Shared {
  uint4 padding[ROW_BYTES / 16];       // a pixel of zeros
  float terms[TAPS + 1][IN_CHANNELS];  // the depthwise weights, then the bias
  Barrier laid_out;
};

using Stages = Ring<WEIGHT_BYTES + BOXES * BOX_BYTES, sizeof(Shared)>;

// By the consumers, while the first stage lands.
DEVICE void lay_out_terms(const Args& conv, Shared& shared) {
  const int thread = threadIdx.x - 128;
  if (thread < ROW_BYTES / 16) shared.padding[thread] = {};
  for (int channel = thread; channel < IN_CHANNELS; channel += CONSUMERS) {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      shared.terms[tap][channel] = to_float(conv.depthwise_weight[channel * TAPS + tap]);
    }
    shared.terms[TAPS][channel] = DEPTHWISE_BIAS ? to_float(conv.depthwise_bias[channel]) : 0;
  }
  shared.laid_out.arrive();
  shared.laid_out.wait(0);
}

DEVICE void fill_stages(const Args& conv, const TensorMap& x, const TensorMap& weights,
                        const WorkTile& work, Stages& ring) {
  const int top = conv.top_of(work.first_pixel);
  for (int channel = 0; channel < IN_CHANNELS; channel += BLOCK_K, ++ring.count) {
    ring.begin_stage(weights, work, channel);
    for (int box = 0; box < BOXES; ++box) {
      char* target = ring.stage() + WEIGHT_BYTES + box * BOX_BYTES;
      tma_load_tile(target, x, ring.full(), channel, top + box * BOX_PIXELS);
    }
  }
}

// Eight pixels an even number apart would share four banks. So the last four of each eight take
// the two octets of a slice in the other order, and `convolve` crosses their results back.
DEVICE bool is_crossed(int pixel) { return EVEN_STRIDE && pixel % 8 >= 4; }

// A window's first column, and its first pixel counted from the stage's. Both may be negative.
struct Corner { int column, pixel; };

DEVICE Corner corner_of(const Args& conv, const WorkTile& work, int pixel) {
  i64 row = work.first_pixel + pixel;
  const int column = conv.columns.position(conv.scheduler.output.columns.divmod(row), 0);
  return {column, conv.top_of(work.first_pixel + pixel) - conv.top_of(work.first_pixel) + column};
}

// A lane's share of BLOCK_K depthwise channels. It names the rows of `corner`'s window.
DEVICE void convolve(const Args& conv, const char* pixels, Corner corner, const Shared& shared,
                     int first_channel, unsigned (&results)[SLICES][4]) {
  const int lane = threadIdx.x % 32, named_octet = lane / 16 ^ is_crossed(lane);
  const bool crosses = is_crossed(lane / 4);
  const auto load_term = [&](int term, int slice, int octet, float (&pair)[2]) {
    const int channel = first_channel + slice * 16 + (octet ^ crosses) * 8 + lane % 4 * 2;
    load(shared.terms[term] + channel, pair);
  };

  float acc[SLICES][4][2];
#pragma unroll
  for (int i = 0; i < SLICES * 4; ++i) load_term(TAPS, i / 4, i / 2 % 2, acc[i / 4][i % 4]);
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const int right = tap % KERNEL_COLUMNS * int(conv.columns.dilation);
    const int down = tap / KERNEL_COLUMNS * int(conv.rows.dilation);
    const int pixel = corner.pixel + down * int(conv.columns.length) + right;
    const bool is_there = unsigned(corner.column + right) < unsigned(conv.columns.length);
    const char* row =
        is_there ? pixels + pixel * ROW_BYTES : reinterpret_cast<const char*>(shared.padding);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      unsigned words[4];
      T values[4][2];
      float weights[2][2];
      ldmatrix(row + ((2 * slice + named_octet) ^ (pixel & 7)) * 16, words);
      memcpy(values, words, sizeof values);
      for (int octet = 0; octet < 2; ++octet) load_term(tap, slice, octet, weights[octet]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = acc[slice][i / 2][i % 2];
        sum = fmaf(to_float(values[i / 2][i % 2]), weights[i / 4][i % 2], sum);
      }
    }
  }

#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    unsigned pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = round_pair(activation::DEPTHWISE_ACTIVATION(acc[slice][i][0]),
                            activation::DEPTHWISE_ACTIVATION(acc[slice][i][1]), AS<T>);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) results[slice][i] = crosses ? pairs[i ^ 2] : pairs[i];
  }
}

DEVICE void consume(const Args& conv, const SegmentTable& header, i64 used, Stages& ring,
                    const Shared& shared) {
  const Output& output = conv.scheduler.output;
  const int row = (threadIdx.x - 128) / 32 * 16;
  conv.for_each_tile(used, [&](const WorkTile& work) {
    const Corner corner = corner_of(conv, work, row + threadIdx.x % 16);
    float acc[BLOCK_N / 2];
    start_acc(output, used, work, row, acc);
#pragma unroll 1
    for (int channel = 0; channel < IN_CHANNELS; channel += BLOCK_K) {
      unsigned operands[SLICES][4];
      ring.wait_until_full();
      convolve(conv, ring.stage() + WEIGHT_BYTES, corner, shared, channel, operands);
      for (auto& slice : operands) fence_operands(slice);
      ring.finish_step(operands, acc);
    }
    fence_operands(acc);
    write_acc(output, header, used, work, row, &acc);
  });
}

extern "C" __global__ void PIPELINED
separable(const bool triggers, const __grid_constant__ Args conv,
          const __grid_constant__ SegmentTable header, const __grid_constant__ TensorMap weights,
          const __grid_constant__ TensorMap x) {
  if (threadIdx.x == 32) prefetch(weights), prefetch(x);
  wait_for_prior_grid(triggers);
  Stages ring;
  Shared& shared = *reinterpret_cast<Shared*>(ring.spare());
  const Output& output = conv.scheduler.output;
  const i64 used = output.used_pixels(header);
  if (threadIdx.x == 0) shared.laid_out.init(CONSUMERS);
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x >= 32) output.write_padding(header, threadIdx.x - 32, 96);
    if (threadIdx.x > 0) return;
    conv.for_each_tile(used,
                       [&](const WorkTile& work) { fill_stages(conv, x, weights, work, ring); });
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    lay_out_terms(conv, shared);
    consume(conv, header, used, ring, shared);
  }
}
