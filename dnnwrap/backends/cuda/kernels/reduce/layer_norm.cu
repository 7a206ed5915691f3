// Standardize each pixel's channels, then scale and shift them. With RMS, scale them by the root
// mean square of their distances from `shift`, and subtract nothing.
// LANES threads of one warp share a pixel. Each keeps its first KEPT vectors in registers, and
// reads any further ones again from the cache.
// Macros: RMS, VECTOR, LANES, KEPT, and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"

constexpr int THREADS = 128;
constexpr int STEP = LANES * VECTOR;

using Values = float[VECTOR];

struct Args {
  const T* x;
  T* y;
  Pixels pixels;
  i64 channels;
  const float* scale;
  const float* shift;
  double eps;
  Epilogue epilogue;
};

DEVICE float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

// A thread's vectors of one pixel.
struct Share {
  const T* source;
  i64 channels;
  int first = threadIdx.x % LANES * VECTOR;
  Values kept[KEPT];

  DEVICE Share(const T* source, i64 channels) : source(source), channels(channels) {
#pragma unroll
    for (int i = 0; i < KEPT; ++i) {
      load_or_zero(first + i * STEP < channels, source + first + i * STEP, kept[i]);
    }
  }

  template <typename Visit>
  DEVICE void for_each_vector(Visit visit) {
#pragma unroll
    for (int i = 0; i < KEPT; ++i) {
      if (first + i * STEP < channels) visit(first + i * STEP, kept[i]);
    }
    for (i64 channel = first + KEPT * STEP; channel < channels; channel += STEP) {
      Values values;
      load(source + channel, values);
      visit(channel, values);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
layer_norm(const bool triggers, const Args norm) {
  wait_for_prior_grid(triggers);
  const i64 pixel = thread_index() / LANES;
  // Threads past the end have no channels, but still take part in their warp's sums.
  const i64 channels = pixel < norm.pixels.count ? norm.channels : 0;
  Share share(norm.x + pixel * channels, channels);

  float sum = 0, squares = 0;
  share.for_each_vector([&](i64, Values& values) {
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) sum += values[v];
  });
  const float mean = RMS ? 0 : sum_of_lanes(sum) / norm.channels;
  share.for_each_vector([&](i64 channel, Values& values) {
    Values centers;
    load_or_zero(RMS, norm.shift + channel, centers);
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      const float distance = values[v] - (RMS ? centers[v] : mean);
      squares += distance * distance;
    }
  });
  const float factor = rsqrtf(sum_of_lanes(squares) / norm.channels + float(norm.eps));

  share.for_each_vector([&](i64 channel, Values& values) {
    Values scale;
    load(norm.scale + channel, scale);
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) values[v] = (values[v] - mean) * factor * scale[v];
    if (!RMS) add(norm.shift + channel, values);
    norm.epilogue.apply(norm.pixels[pixel], channel, values);
    store(norm.y + pixel * channels + channel, values);
  });
}
