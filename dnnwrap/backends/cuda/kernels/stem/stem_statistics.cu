// A group norm's statistics of a stem's result, without that result. A stem is linear in its
// patches, so each channel's mean and variance follow from the sums of the patches' products.
// Those are float64: a filter may pass a millionth of its input's power, and the rest must cancel.
//
// `patch_moments` sums the products in each chunk. `stem_statistics` joins an item's chunks, always
// in the same order, and leaves each channel's factor and term for stem_norm.cu.
// Macros: the stem's and the items'.
#include "../include/items.cuh"
#include "stem.cuh"

constexpr int THREADS = 256;
constexpr int SIZE = TAPS + 1, PRODUCTS = SIZE * (SIZE + 1) / 2;
constexpr int WALKERS = THREADS / PRODUCTS, MOST_CHANNELS = 1024;

struct StatisticsArgs {
  Stem stem;
  Items items;
  const float* scale;
  const float* shift;
  float* affine;  // (item, 2, channel), and then the chunks' products
  i64 most_items, group_width;
  double eps;

  DEVICE double* products_of(i64 chunk) const {
    return reinterpret_cast<double*>(affine + most_items * 2 * stem.channels) + chunk * PRODUCTS;
  }
};

DEVICE constexpr int product(int i, int j) { return i * (i + 1) / 2 + j; }  // where j <= i

DEVICE double from_bits(unsigned bits) { return to_float(T{static_cast<unsigned short>(bits)}); }

extern "C" __global__ void __launch_bounds__(THREADS)
patch_moments(const bool triggers, const StatisticsArgs norm) {
  __shared__ double of_warps[THREADS / 32][PRODUCTS];
  wait_for_prior_grid(triggers);
  const Span chunk = norm.items.last_from(blockIdx.x).share(blockIdx.x);
  if (chunk.end <= chunk.begin) return;

  double sums[PRODUCTS] = {};
#pragma unroll 2
  for (i64 pixel = chunk.begin + threadIdx.x; pixel < chunk.end; pixel += THREADS) {
    const Stem::Spot spot = norm.stem.spot(norm.items.pixels[pixel], true);
    double patch[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      patch[i] = from_bits(norm.stem.patch_value(spot, i));
#pragma unroll
      for (int j = 0; j <= i; ++j) sums[product(i, j)] += patch[i] * patch[j];
    }
  }
#pragma unroll
  for (int i = 0; i < PRODUCTS; ++i) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    }
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32][i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= PRODUCTS) return;
  double total = 0;
  for (const auto& of_warp : of_warps) total += of_warp[threadIdx.x];
  norm.products_of(blockIdx.x)[threadIdx.x] = total;
}

// A block takes an item at a time.
extern "C" __global__ void __launch_bounds__(THREADS)
stem_statistics(const bool triggers, const StatisticsArgs norm) {
  __shared__ double partial[WALKERS][PRODUCTS], averages[PRODUCTS];
  __shared__ double means[MOST_CHANNELS], squares[MOST_CHANNELS];
  wait_for_prior_grid(triggers);
  const int channels = norm.stem.channels, width = norm.group_width;

  for (int number = blockIdx.x; number < norm.items.count(); number += gridDim.x) {
    const Item item = norm.items[number];
    const i64 pixels = item.pixels.end - item.pixels.begin;
    if (pixels <= 0) continue;
    if (const int walker = threadIdx.x / PRODUCTS; walker < WALKERS) {
      double sum = 0;
#pragma unroll 4
      for (i64 i = walker; i * CHUNK < pixels; i += WALKERS) {
        sum += norm.products_of(item.first_chunk + i)[threadIdx.x % PRODUCTS];
      }
      partial[walker][threadIdx.x % PRODUCTS] = sum;
    }
    __syncthreads();
    if (threadIdx.x < PRODUCTS) {
      double sum = 0;
      for (const auto& part : partial) sum += part[threadIdx.x];
      averages[threadIdx.x] = sum / pixels;
    }
    __syncthreads();

    for (int channel = threadIdx.x; channel < channels; channel += THREADS) {
      double weights[SIZE], mean = 0, square = 0;
#pragma unroll
      for (int i = 0; i < SIZE; ++i) {
        weights[i] = from_bits(norm.stem.weight_value(channel, i));
        mean += weights[i] * averages[product(TAPS, i)];  // a patch ends in a one
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          square += (j < i ? 2 : 1) * weights[i] * weights[j] * averages[product(i, j)];
        }
      }
      means[channel] = mean;
      squares[channel] = square;
    }
    __syncthreads();

    float* affine = norm.affine + i64(number) * 2 * channels;
    for (int channel = threadIdx.x; channel < channels; channel += THREADS) {
      double mean = 0, square = 0;
      for (int i = channel / width * width, end = i + width; i < end; ++i) {
        mean += means[i];
        square += squares[i];
      }
      mean /= width;
      const float variance = larger(square / width - mean * mean, 0);
      const float factor = rsqrtf(variance + norm.eps) * norm.scale[channel];
      affine[channel] = factor;
      affine[channels + channel] = norm.shift[channel] - mean * factor;
    }
  }
}
