// A depthwise convolution over each stream's state and new rows, perhaps a layer norm, and the
// pointwise convolution after them. Then it moves the state on.
// Macros: TAPS, DILATION, HISTORY, DEPTHWISE_BIAS, DEPTHWISE_ACTIVATION, NORMALIZES,
// NORM_ACTIVATION, OUT_CHANNELS, SHARED_BYTES, and those of few_rows.cuh and output.cuh.
#include "../include/output.cuh"
#include "few_rows.cuh"
#include "push.cuh"

// A warp convolves one row of a band, and then multiplies the band for 16 of the channels.
constexpr int THREADS = BAND * 32, WARP_CHANNELS = 16, BLOCK_CHANNELS = BAND * WARP_CHANNELS;
constexpr int LANE_RUNS = (RUNS + 31) / 32;
constexpr int DEPTH = SPANS < 8 ? SPANS : 8;
constexpr bool KEEPS_WEIGHTS = DEPTH == SPANS && OUT_CHANNELS <= BLOCK_CHANNELS;

struct Args {
  Gather gather;
  Output output;
  const T* depthwise_weight;
  const T* depthwise_bias;
  const float* scale;
  const float* shift;
  double eps;
  const T* weights;
};

struct Shared {
  Row band[BAND];
  T taps[TAPS][IN_CHANNELS];
  Output::Target targets[BAND];
  Push<RUN> starting[BAND];  // of each stream that starts in the band
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "too little shared memory");

using Values = float[LANE_RUNS][RUN];

// visit(i, run) for each of a lane's runs of a row.
template <typename Visit>
DEVICE void for_each_run(Visit visit) {
#pragma unroll
  for (int i = 0; i < LANE_RUNS; ++i) {
    const int run = i * 32 + threadIdx.x % 32;
    if (RUNS % 32 == 0 || run < RUNS) visit(i, run);
  }
}

// The weights lie by channel, and a lane wants a tap of neighbouring channels.
DEVICE void transpose_taps(const T* weights, Shared& shared) {
  for (int run = threadIdx.x; run < TAPS * RUNS; run += THREADS) {
    const uint4 word = reinterpret_cast<const uint4*>(weights)[run];
    T values[RUN];
    memcpy(values, &word, sizeof values);
    int tap = run * RUN % TAPS, channel = run * RUN / TAPS;
    for (T each : values) {
      shared.taps[tap][channel] = each;
      if (++tap == TAPS) tap = 0, ++channel;
    }
  }
}

DEVICE void convolve(const Args& args, const Shared& shared, const Push<RUN>& push, int output,
                     Values& values) {
  for_each_run([&](int i, int run) {
    load_or_zero(DEPTHWISE_BIAS, args.depthwise_bias + run * RUN, values[i]);
    const auto read = push.reader(push.origin + output, run);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const uint4 word = read(tap * DILATION);
      T x[RUN];
      memcpy(x, &word, sizeof x);
      float weights[RUN];
      load(&shared.taps[tap][run * RUN], weights);
#pragma unroll
      for (int v = 0; v < RUN; ++v) values[i][v] = fmaf(to_float(x[v]), weights[v], values[i][v]);
    }
    for (float& each : values[i]) each = activation::DEPTHWISE_ACTIVATION(each);
  });
}

template <typename Term>
DEVICE float mean_of_row(const Values& values, Term term) {
  float sum = 0;
  for_each_run([&](int i, int) {
    for (float each : values[i]) sum += term(each);
  });
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum / IN_CHANNELS;
}

DEVICE void layer_norm(const Args& args, Values& values) {
  Values scale, shift;
  for_each_run([&](int i, int run) {
    load(args.scale + run * RUN, scale[i]);
    load(args.shift + run * RUN, shift[i]);
  });
  const float mean = mean_of_row(values, [](float x) { return x; });
  const float variance = mean_of_row(values, [&](float x) { return (x - mean) * (x - mean); });
  const float factor = rsqrtf(variance + float(args.eps));
  for_each_run([&](int i, int) {
#pragma unroll
    for (int v = 0; v < RUN; ++v) {
      const float standard = (values[i][v] - mean) * factor;
      values[i][v] = activation::NORM_ACTIVATION(standard * scale[i][v] + shift[i][v]);
    }
  });
}

// A lane has its runs of every row, and rows only move to earlier places.
DEVICE void move_state(Push<RUN> push) {
  constexpr int TOGETHER = 16;
  push.words = RUNS, push.history = HISTORY;  // which the compiler then knows
  for_each_run([&](int, int run) {
#pragma unroll 1
    for (int top = 0; top < HISTORY; top += TOGETHER) {
      const auto read = push.reader(push.end_row - HISTORY + top, run);
      uint4 words[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        if (top + i < HISTORY) words[i] = read(i);
      }
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        if (top + i < HISTORY) push.state[(top + i) * RUNS + run] = words[i];
      }
    }
  });
}

// A block takes a band of the packed rows. Those that may read a stream's state go with its first,
// so the one block that reads a state can move it on in place.
extern "C" __global__ void __launch_bounds__(THREADS)
stream_separable(const bool triggers, const __grid_constant__ Args args,
                 const __grid_constant__ SegmentTable header) {
  wait_for_prior_grid(triggers);
  const Gather& gather = args.gather;
  const Output& output = args.output;
  const SegmentTable& table = UNPACK ? header : *gather.packing.table;
  const int used = output.used_pixels(header), alignment = gather.packing.alignment.value;
  const int band_start = blockIdx.x * BAND, warp = threadIdx.x / 32;
  output.write_padding(header, threadIdx.x, THREADS);
  if (band_start >= used) return;

  // In this order of the weights, a lane's sums are of four neighbouring channels.
  Weights<DEPTH> weights;
  const auto fetch = [&](int first, int span) {
    weights.fetch(args.weights, [&](int tile, int column) {
      const int channel = first + column / 2 * 4 + tile * 2 + column % 2;
      return channel < OUT_CHANNELS ? channel : -1;
    }, span);
  };
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  transpose_taps(args.depthwise_weight, shared);
  if (KEEPS_WEIGHTS) fetch(warp * WARP_CHANNELS, 0);

  const auto holding = [&](int row) {
    return table.holding(gather.packing.table, gather.packing.alignment.quotient(row));
  };
  int boundary = min(band_start + int(threadIdx.x % 2) * BAND, used);
  if (boundary < used) {
    const Segment segment = holding(boundary);
    const int start = segment.start * alignment, rows = segment.padded_length * alignment;
    const int near_state = min(HISTORY + max(int(gather.before), 0), rows);
    if (boundary > start) boundary = min(max(boundary, start + near_state), used);
  }
  const int begin = __shfl_sync(~0u, boundary, 0), end = __shfl_sync(~0u, boundary, 1);
  __syncthreads();

  bool moves_state = false;
  for (int top = begin; top < end; top += BAND) {
    if (const int row = top + warp; row < end) {
      const Segment segment = holding(row);
      const Push<RUN> push(gather, segment, RUNS);
      const int within = row - segment.start * alignment;
      const bool moves = within == 0 && push.is_kept && push.end_row > push.first_row;
      moves_state |= moves;
      if (threadIdx.x % 32 == 0) {
        shared.targets[warp] = output.target(header, row, used);
        if (moves) shared.starting[warp] = push;
      }
      Values values;
      convolve(args, shared, push, within, values);
      if (NORMALIZES) layer_norm(args, values);
      Row& own = shared.band[warp];
      for_each_run([&](int i, int run) { own.runs[run] = rounded_word<T>(values[i]); });
    }
    __syncthreads();
    for (int first = warp * WARP_CHANNELS; first < OUT_CHANNELS; first += BLOCK_CHANNELS) {
      float acc[2][4] = {};
#pragma unroll
      for (int span = 0; span < SPANS; span += DEPTH) {
        if (!KEEPS_WEIGHTS) fetch(first, span);
        weights.multiply(acc, shared.band, span);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = row_offset<BAND>(half) + threadIdx.x % 32 / 4, i = 2 * half;
        const Number sums[1][4] = {{acc[0][i], acc[0][i + 1], acc[1][i], acc[1][i + 1]}};
        if (top + row >= end || !shared.targets[row].start) continue;
        output.write(header, shared.targets[row], first + threadIdx.x % 4 * 4, sums);
      }
    }
    __syncthreads();
  }
  if (moves_state) move_state(shared.starting[warp]);
}
