// Group norm in three launches, with no atomics, so that the sums have one order.
//
// Each item's pixels are cut into chunks.
// `chunk_moments` finds each channel's mean and squared deviation in each chunk. `item_statistics`
// joins those in float64, and leaves each channel's mean and scale in place of the moments of the
// item's first chunk. `standardize` applies them. Partial statistics stop before that.
// Macros: VECTOR, and the items' and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"
#include "../include/items.cuh"

constexpr int THREADS = 128;
constexpr int LANES = 32, WALKERS = 16;  // of item_statistics, across channels and along chunks
constexpr int IN_FLIGHT = 4;             // loads that a thread issues before it uses one

using Values = float[VECTOR];

struct Args {
  const T* x;
  T* y;
  float* moments;  // (chunk, 2, channel)
  const float* scale;
  const float* shift;
  double* totals;  // (2, group)
  Items items;
  Divisor vectors;  // in a pixel
  i64 group_width;  // in channels
  i64 tile_width;   // the channels of one block of item_statistics: whole groups
  Divisor tiles;
  double eps;
  Epilogue epilogue;

  DEVICE i64 channels() const { return vectors.value * VECTOR; }
  DEVICE float* moments_of(i64 chunk) const { return moments + chunk * 2 * channels(); }
};

// What a thread of the first or the last launch takes: some channels of one chunk.
struct Strip {
  i64 chunk, channel;
  Item item;
  Span pixels;

  DEVICE explicit Strip(const Args& norm)
      : chunk(thread_index()),
        channel(norm.vectors.divmod(chunk) * VECTOR),
        item(norm.items.last_from(chunk)),
        pixels(item.share(chunk)) {}

  template <typename Visit>
  DEVICE void for_each_pixel(const Args& norm, Visit visit) const {
    for (i64 pixel = pixels.begin; pixel < pixels.end; pixel += IN_FLIGHT) {
      Values values[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        load(norm.x + min(pixel + i, pixels.end - 1) * norm.channels() + channel, values[i]);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (pixel + i < pixels.end) visit(pixel + i, values[i]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
chunk_moments(const bool triggers, const Args norm) {
  wait_for_prior_grid(triggers);
  const Strip strip(norm);
  const i64 count = strip.pixels.end - strip.pixels.begin;
  if (count <= 0) return;
  // Sums around one of the values do not cancel, however far from zero those lie.
  Values pivot, sums = {}, squares = {};
  load(norm.x + strip.pixels.begin * norm.channels() + strip.channel, pivot);
  strip.for_each_pixel(norm, [&](i64, Values& values) {
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      sums[v] += values[v] - pivot[v];
      squares[v] += (values[v] - pivot[v]) * (values[v] - pivot[v]);
    }
  });
  float* moments = norm.moments_of(strip.chunk) + strip.channel;
#pragma unroll
  for (int v = 0; v < VECTOR; ++v) {
    const float shift = sums[v] / count;
    moments[v] = pivot[v] + shift;
    moments[norm.channels() + v] = squares[v] - sums[v] * shift;
  }
}

struct Sums { double values, squares; };

// A block takes a tile of channels, of one item at a time.
extern "C" __global__ void __launch_bounds__(LANES * WALKERS)
item_statistics(const bool triggers, const Args norm) {
  __shared__ Sums partial[WALKERS][LANES];
  __shared__ float means[LANES], factors[LANES];  // of the tile's groups
  wait_for_prior_grid(triggers);

  const int lane = threadIdx.x % LANES, walker = threadIdx.x / LANES;
  i64 number = blockIdx.x;
  const i64 first = norm.tiles.divmod(number) * norm.tile_width;
  const i64 width = min(norm.tile_width, norm.channels() - first);

  for (; number < norm.items.count(); number += gridDim.x / norm.tiles.value) {
    const Item item = norm.items[number];
    i64 pixels = item.pixels.end - item.pixels.begin;
    if (pixels == 0) continue;
    Sums sums = {};
    for (i64 channel = first + lane; channel < first + width; channel += LANES) {
#pragma unroll 4
      for (i64 i = walker; i * CHUNK < pixels; i += WALKERS) {
        const int count = min(i64(CHUNK), pixels - i * CHUNK);
        const float* moments = norm.moments_of(item.first_chunk + i) + channel;
        const double mean = moments[0];
        sums.values += count * mean;
        sums.squares += count * mean * mean + moments[norm.channels()];
      }
    }
    partial[walker][lane] = sums;
    __syncthreads();

    if (threadIdx.x * norm.group_width < width) {
      const int lanes = min(norm.group_width, i64(LANES));
      Sums total = {};
      for (int i = 0; i < WALKERS * lanes; ++i) {
        const Sums& part = partial[i % WALKERS][threadIdx.x * lanes + i / WALKERS];
        total = {total.values + part.values, total.squares + part.squares};
      }
      if (ITEMS == WINDOW) {
        const i64 rows_before = norm.items.packing.table->first.position;
        double* values = norm.totals + first / norm.group_width + threadIdx.x;
        double* squares = values + norm.channels() / norm.group_width;
        if (rows_before) total = {total.values + *values, total.squares + *squares};
        *values = total.values;
        *squares = total.squares;
        pixels += rows_before * norm.items.pixels.columns.value;
      }
      const double count = double(pixels) * norm.group_width, mean = total.values / count;
      means[threadIdx.x] = mean;
      factors[threadIdx.x] = rsqrtf(larger(total.squares / count - mean * mean, 0) + norm.eps);
    }
    __syncthreads();

    float* statistics =
        ITEMS == WINDOW ? reinterpret_cast<float*>(norm.y) : norm.moments_of(item.first_chunk);
    for (i64 i = threadIdx.x; i < width; i += LANES * WALKERS) {
      const i64 channel = first + i, group = i / norm.group_width;
      statistics[channel] = means[group];
      statistics[norm.channels() + channel] = factors[group] * norm.scale[channel];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
standardize(const bool triggers, const Args norm) {
  wait_for_prior_grid(triggers);
  const Strip strip(norm);
  if (strip.pixels.end <= strip.pixels.begin) return;
  const float* statistics = norm.moments_of(strip.item.first_chunk);
  Values mean, scale, shift;
  load(statistics + strip.channel, mean);
  load(statistics + norm.channels() + strip.channel, scale);
  load(norm.shift + strip.channel, shift);
  strip.for_each_pixel(norm, [&](i64 pixel, Values& values) {
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) values[v] = (values[v] - mean[v]) * scale[v] + shift[v];
    norm.epilogue.apply(norm.items.pixels[pixel], strip.channel, values);
    store(norm.y + pixel * norm.channels() + strip.channel, values);
  });
}
