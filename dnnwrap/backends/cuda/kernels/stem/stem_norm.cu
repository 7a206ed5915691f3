// A stem with the norm that follows it and that norm's epilogue, in the time of writing y.
//
// A block gathers the patches of a chunk. Each of its WARPS makes SPANS spans of the channels. A
// group norm's factors come from stem_statistics.cu. A layer norm makes each value twice, which is
// cheaper than keeping it: first for its pixel's moments.
// Macros: LAYER_NORM, WARPS, SPANS, and the stem's, the items' and the output's.
#include "../include/items.cuh"
#include "../include/output.cuh"
#include "../include/ptx/ampere.cuh"
#include "stem.cuh"

constexpr int THREADS = WARPS * 32;
constexpr int OCTETS = SPANS * SPAN / 8, WARP_CHANNELS = SPANS * SPAN;

struct Args {
  Stem stem;
  Items items;
  const float* scale;  // of a group norm, (item, 2, channel): its factors, then its terms
  const float* shift;
  double eps;
  Output output;
};

using Weights = unsigned[OCTETS][2];
using Values = float[2][SPANS][RUN];  // a lane's share of two pixels

DEVICE void convolve(const void* patch_row, const Weights& weights, Values& values) {
  unsigned patch[4];
  ldmatrix(patch_row, patch);
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    float acc[4] = {};
    mma(acc, patch, weights[octet], AS<T>);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i / 2][octet / 4][octet % 4 * 2 + i % 2] = acc[i];
  }
}

DEVICE float sum_of_pixel(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

struct alignas(8) Moments { float mean, deviation; };  // the latter is a sum of squares

DEVICE Moments moments_of(const float (&values)[SPANS][RUN]) {
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < SPANS * RUN; ++i) sum += values[i / RUN][i % RUN];
  const float mean = sum_of_pixel(sum) / WARP_CHANNELS;
#pragma unroll
  for (int i = 0; i < SPANS * RUN; ++i) {
    squares += (values[i / RUN][i % RUN] - mean) * (values[i / RUN][i % RUN] - mean);
  }
  return {mean, sum_of_pixel(squares)};
}

struct alignas(8) Affine { float factor, term; };

DEVICE Affine standardizing(const Moments (&of_warps)[WARPS][CHUNK], int pixel, float eps) {
  float mean = 0, squares = 0;
  for (const auto& of_warp : of_warps) mean += of_warp[pixel].mean;
  mean /= WARPS;
  for (const auto& of_warp : of_warps) {
    const Moments part = of_warp[pixel];
    squares += part.deviation + WARP_CHANNELS * (part.mean - mean) * (part.mean - mean);
  }
  const float factor = rsqrtf(squares / (WARPS * WARP_CHANNELS) + eps);
  return {factor, -mean * factor};
}

extern "C" __global__ void __launch_bounds__(THREADS)
stem_norm(const bool triggers, const Args norm, const SegmentTable header) {
  __shared__ Patches<CHUNK> patches;
  __shared__ Moments moments[LAYER_NORM ? WARPS : 1][CHUNK];
  __shared__ Affine of_pixels[CHUNK];
  wait_for_prior_grid(triggers);

  const Item item = norm.items.last_from(blockIdx.x);
  const Span chunk = item.share(blockIdx.x);
  const i64 end = min(chunk.end, norm.output.used_pixels(header));
  if (end <= chunk.begin) return;
  const int count = end - chunk.begin, warp = threadIdx.x / 32, own = threadIdx.x % 32 / 4;
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) {
    patches.gather(i, norm.stem, norm.stem.spot(norm.items.pixels[chunk.begin + i], i < count));
  }

  const int channel = warp * WARP_CHANNELS + threadIdx.x % 4 * RUN;
  const float* scales = norm.scale + (LAYER_NORM ? 0 : item.number() * 2 * norm.stem.channels);
  const float* shifts = LAYER_NORM ? norm.shift : scales + norm.stem.channels;
  Weights weights;
  float scale[SPANS][RUN], shift[SPANS][RUN];
#pragma unroll
  for (int i = 0; i < OCTETS; ++i) {
    norm.stem.load_weights<RUN>(warp * WARP_CHANNELS + i / 4 * SPAN, i % 4 * 2, weights[i]);
  }
#pragma unroll
  for (int span = 0; span < SPANS; ++span) {
    load(scales + channel + span * SPAN, scale[span]);
    load(shifts + channel + span * SPAN, shift[span]);
  }
  __syncthreads();

  Values values;
#if LAYER_NORM
  for (int band = 0; band < count; band += 16) {
    convolve(patches.row(band), weights, values);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Moments found = moments_of(values[half]);
      if (threadIdx.x % 4 == 0) moments[warp][band + half * 8 + own] = found;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    of_pixels[i] = standardizing(moments, i, norm.eps);
  }
  __syncthreads();
#endif

  for (int band = 0; band < count; band += 16) {
    convolve(patches.row(band), weights, values);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pixel = band + half * 8 + own;
      if (pixel >= count) continue;
#pragma unroll
      for (int i = 0; i < SPANS * RUN; ++i) {
        float& value = values[half][i / RUN][i % RUN];
        if (LAYER_NORM) value = fmaf(value, of_pixels[pixel].factor, of_pixels[pixel].term);
        value = fmaf(value, scale[i / RUN][i % RUN], shift[i / RUN][i % RUN]);
      }
      const Output::Target to = norm.output.target(header, chunk.begin + pixel, end);
      norm.output.write(header, to, channel, values[half]);
    }
  }
}
