// The chunks' moments for attentive statistics pooling, with the 1x1 convolution that makes the
// logits, which are never stored. item_stats.cu joins them.
//
// A block keeps one chunk of x in shared memory. A warp takes a span of channels at a time, with
// its weights in registers, and walks the chunk with a running softmax in each lane.
// Macros: IN_CHANNELS, BIAS, and the moments' and the items'.
#include "../include/fragments.cuh"
#include "moments.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr int ROWS = 4, STEP = 8 * ROWS;  // a lane's pixels, and a warp's
constexpr int WORDS = IN_CHANNELS / RUN, DEPTH = IN_CHANNELS / SPAN;

struct Args {
  const T* x;
  const T* weight;
  const T* bias;
  const T* values;
  float* moments;  // (chunk, plane, channel)
  Items items;
  i64 x_pitch, channels;
  i64 spans;       // for each warp
  Divisor blocks;  // that share a chunk
};

// Two neighbouring pixels' spans lie in different banks.
DEVICE uint4& word_of(int pixel, int word) {
  const int swizzle = DEPTH % 2 ? 0 : pixel % 2 * 4;
  return reinterpret_cast<uint4*>(dynamic_shared())[pixel * WORDS + (word ^ swizzle)];
}

DEVICE void add_logits(int pixel, const uint4 (&weights)[4][DEPTH], float (&acc)[4][4]) {
#pragma unroll
  for (int span = 0; span < DEPTH; ++span) {
    const int word = span * 4 + threadIdx.x % 4;
    const uint4 upper = word_of(pixel, word), lower = word_of(pixel + 8, word);
#pragma unroll
    for (int i = 0; i < 4; ++i) mma_runs(acc[i], upper, lower, weights[i][span]);
  }
}

DEVICE void pool_span(const Args& args, i64 chunk, Span pixels, int first_channel) {
  const int lane = threadIdx.x % 32, channel = first_channel + lane % 4 * RUN;
  const int count = pixels.end - pixels.begin;
  uint4 weights[4][DEPTH], next[ROWS];
#pragma unroll
  for (int i = 0; i < 4 * DEPTH; ++i) {
    const int own = first_channel + channel_in_column(i / DEPTH * 8 + lane / 4);
    weights[i / DEPTH][i % DEPTH] =
        reinterpret_cast<const uint4*>(args.weight)[own * WORDS + i % DEPTH * 4 + lane % 4];
  }
  float bias[RUN];
  load_or_zero(BIAS, args.bias + channel, bias);
  const auto fetch = [&](int first) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const T* source = args.values + (pixels.begin + first + 8 * row) * args.channels + channel;
      next[row] = first + 8 * row < count ? *reinterpret_cast<const uint4*>(source) : uint4{};
    }
  };

  Moments<float> sums[RUN];
  fetch(lane / 4);
#pragma unroll 1
  for (int done = 0; done < count; done += STEP) {
    const int first = done + lane / 4;
    float values[ROWS][RUN], acc[ROWS / 2][4][4];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) load(reinterpret_cast<const T*>(next + row), values[row]);
    fetch(first + STEP);
#pragma unroll
    for (int band = 0; band < ROWS / 2; ++band) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const bool is_there = first + 16 * band + i % 4 / 2 * 8 < count;
        acc[band][i / 4][i % 4] = is_there ? bias[i / 4 * 2 + i % 2] : -infinity();
      }
      add_logits(first + 16 * band, weights, acc[band]);
    }
#pragma unroll
    for (int v = 0; v < RUN; ++v) {
      float own[ROWS], logits[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        own[row] = values[row][v], logits[row] = acc[row / 2][v / 2][row % 2 * 2 + v % 2];
      }
      add_values(sums[v], own, logits, ROWS);
    }
  }

  const Moments<float> sum = join_rows(sums, [](Moments<float> own, const Moments<float>& other) {
    return own.join(other), own;
  });
  float* target = args.moments + chunk * PLANES * args.channels + channel + lane / 4;
  const float planes[PLANES] = {sum.mean, sum.squares, sum.weight, sum.top};
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) target[plane * args.channels] = planes[plane];
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
attentive_stats(const bool triggers, const __grid_constant__ Args args) {
  wait_for_prior_grid(triggers);
  i64 chunk = blockIdx.x;
  const int block = args.blocks.divmod(chunk);
  const Span pixels = args.items.last_from(chunk).aligned_share(chunk);
  if (pixels.end <= pixels.begin) return;

  const int count = pixels.end - pixels.begin;
  for (int i = threadIdx.x; i < (count + STEP - 1) / STEP * STEP * WORDS; i += THREADS) {
    const int pixel = i / WORDS, word = i % WORDS;
    const T* source = args.x + (pixels.begin + min(pixel, count - 1)) * args.x_pitch + word * RUN;
    cp_async_or_zero<16>(pixel < count, &word_of(pixel, word), source);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  for (int turn = 0; turn < args.spans; ++turn) {
    const int channel = ((block * args.spans + turn) * WARPS + threadIdx.x / 32) * SPAN;
    if (channel < args.channels) pool_span(args, chunk, pixels, channel);
  }
}
