// A depthwise convolution of one packed item, inside the pointwise one that reads it, on sm_90.
//
// The rows under a tile lie together in x, so a stage takes them whole, DEPTH channels a step, and
// each is fetched once. Rows outside x land as zeros. A warp makes the depthwise result of its 16
// pixels in registers, just as the pointwise product wants its operand.
// Macros: IN_CHANNELS (a multiple of DEPTH), KERNEL_ROWS, KERNEL_COLUMNS, BOXES, BOX_PIXELS,
// EVEN_STRIDE, DEPTHWISE_BIAS, DEPTHWISE_ACTIVATION, and the pipeline's.
#include "../include/pipeline.cuh"

constexpr int TAPS = KERNEL_ROWS * KERNEL_COLUMNS, BOX_BYTES = BOX_PIXELS * ROW_BYTES;
constexpr int CONSUMERS = WARPGROUPS * 128, PRODUCER_REGISTERS = 40;
using Stages = Ring<WEIGHT_BYTES + BOXES * BOX_BYTES>;
static_assert(TEAMS == 1 && TILE_PIXELS == 64 * WARPGROUPS && PARTS == 1 && BOX_PIXELS % 8 == 0);

struct Separable {
  Jobs jobs;
  Window rows, columns;
  const T* depthwise_weight;
  const T* depthwise_bias;

  // The last tile comes first, since the end of x may still be in L2 from being written.
  template <typename Visit>
  DEVICE void for_each_job(i64 used, Visit visit) const {
    jobs.for_each(used, [&](Job job) {
      job.first_pixel = (used - 1) / TILE_PIXELS * TILE_PIXELS - job.first_pixel;
      visit(job);
    });
  }

  // The pixel of x that starts the first row under this output.
  DEVICE int top_of(i64 pixel) const {
    return rows.position(jobs.output.columns.quotient(pixel), 0) * columns.length;
  }
};

struct Shared {
  uint4 padding[ROW_BYTES / 16];       // a pixel of zeros
  float terms[TAPS + 1][IN_CHANNELS];  // the depthwise weights, then the bias
  Barrier laid_out;
};

// By the consumers, while the first stage lands.
DEVICE void lay_out_terms(const Separable& conv, Shared& shared) {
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

DEVICE void fill_stages(const Separable& conv, const TensorMap& x, const TensorMap& weights,
                        const Job& job, Stages& ring) {
  const int top = conv.top_of(job.first_pixel);
  for (int channel = 0; channel < IN_CHANNELS; channel += DEPTH, ++ring.count) {
    ring.begin_stage(weights, job, channel);
    for (int box = 0; box < BOXES; ++box) {
      char* target = ring.stage() + WEIGHT_BYTES + box * BOX_BYTES;
      copy_box(target, x, ring.filled(), channel, top + box * BOX_PIXELS);
    }
  }
}

// Eight pixels an even number apart would share four banks. So the last four of each eight take
// the two octets of a slice in the other order, and `convolve` crosses their results back.
DEVICE bool is_crossed(int pixel) { return EVEN_STRIDE && pixel % 8 >= 4; }

// A window's first column, and its first pixel counted from the stage's. Both may be negative.
struct Corner { int column, pixel; };

DEVICE Corner corner_of(const Separable& conv, const Job& job, int pixel) {
  i64 row = job.first_pixel + pixel;
  const int column = conv.columns.position(conv.jobs.output.columns.split(row), 0);
  return {column, conv.top_of(job.first_pixel + pixel) - conv.top_of(job.first_pixel) + column};
}

// A lane's share of DEPTH channels of the depthwise result. It names the rows of `corner`'s window.
DEVICE void convolve(const Separable& conv, const char* pixels, Corner corner, const Shared& shared,
                     int first_channel, unsigned (&results)[SLICES][4]) {
  const int lane = threadIdx.x % 32, named_octet = lane / 16 ^ is_crossed(lane);
  const bool crosses = is_crossed(lane / 4);
  const auto load_term = [&](int term, int slice, int octet, float (&pair)[2]) {
    const int channel = first_channel + slice * 16 + (octet ^ crosses) * 8 + lane % 4 * 2;
    load(shared.terms[term] + channel, pair);
  };

  float sums[SLICES][4][2];
#pragma unroll
  for (int i = 0; i < SLICES * 4; ++i) load_term(TAPS, i / 4, i / 2 % 2, sums[i / 4][i % 4]);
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
      load_matrices(row + ((2 * slice + named_octet) ^ (pixel & 7)) * 16, words);
      memcpy(values, words, sizeof values);
      for (int octet = 0; octet < 2; ++octet) load_term(tap, slice, octet, weights[octet]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[slice][i / 2][i % 2];
        sum = fmaf(to_float(values[i / 2][i % 2]), weights[i / 4][i % 2], sum);
      }
    }
  }

#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    unsigned pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = round_pair(activation::DEPTHWISE_ACTIVATION(sums[slice][i][0]),
                            activation::DEPTHWISE_ACTIVATION(sums[slice][i][1]), AS<T>);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) results[slice][i] = crosses ? pairs[i ^ 2] : pairs[i];
  }
}

DEVICE void consume(const Separable& conv, const Round& round, i64 used, Stages& ring,
                    const Shared& shared) {
  const Output& output = conv.jobs.output;
  const int row = (threadIdx.x - 128) / 32 * 16;
  conv.for_each_job(used, [&](const Job& job) {
    const Corner corner = corner_of(conv, job, row + threadIdx.x % 16);
    float sums[TILE_CHANNELS / 2];
    output.start_tile<SPANS>(job.first_channel, sums);
#pragma unroll 1
    for (int channel = 0; channel < IN_CHANNELS; channel += DEPTH) {
      unsigned operands[SLICES][4];
      ring.wait_until_full();
      convolve(conv, ring.stage() + WEIGHT_BYTES, corner, shared, channel, operands);
      for (auto& slice : operands) pin(slice);
      ring.finish_step(operands, sums);
    }
    pin(sums);
    write_sums(output, round, used, job, row, sums);
  });
}

extern "C" __global__ void PIPELINED
separable(const __grid_constant__ Separable conv, const __grid_constant__ Round round,
          const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x) {
  if (threadIdx.x == 32) prefetch(weights), prefetch(x);
  Stages ring;
  Shared& shared = *reinterpret_cast<Shared*>(ring.spare());
  const Output& output = conv.jobs.output;
  const i64 used = output.used_pixels(round);
  if (threadIdx.x == 0) shared.laid_out.start(CONSUMERS);
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x >= 32) output.write_padding(round, threadIdx.x - 32, 96);
    if (threadIdx.x > 0) return;
    conv.for_each_job(used, [&](const Job& job) { fill_stages(conv, x, weights, job, ring); });
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    lay_out_terms(conv, shared);
    consume(conv, round, used, ring, shared);
  }
}
