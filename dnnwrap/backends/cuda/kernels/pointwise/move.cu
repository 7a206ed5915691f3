// y = epilogue((x - mean) * scale), between any strides.
// Macros: SOURCE, NORMALIZE, VECTOR, SOURCE_PLANAR, TARGET_PLANAR, and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"

constexpr int THREADS = 256;
constexpr int TILE = 64;

struct Args {
  Tensor<const SOURCE> x;
  Tensor<T> y;
  Pixels pixels;
  i64 channels;
  Divisor parts;  // of a pixel's channels: vectors, or tiles
  const float* mean;
  const float* scale;
  Epilogue epilogue;

  template <int N>
  DEVICE void transform(Pixel pixel, i64 channel, Number (&values)[N]) const {
    const i64 in_row = pixel.column * channels + channel;
    if (NORMALIZE) normalize(mean + in_row, scale + in_row, values);
    epilogue.apply(pixel, channel, values);
  }
};

// A thread moves VECTOR channels of one pixel.
extern "C" __global__ void __launch_bounds__(THREADS)
move_vectors(const bool triggers, const Args move) {
  wait_for_prior_grid(triggers);
  i64 index = thread_index();
  const i64 channel = move.parts.divmod(index) * VECTOR;
  if (index >= move.pixels.count) return;
  const Pixel pixel = move.pixels[index];
  Number values[VECTOR];
  load(move.x.at(pixel, channel), values);
  move.transform(pixel, channel, values);
  store(move.y.at(pixel, channel), values);
}

// The element of a tile that a thread takes in a step. Neighbouring threads take neighbouring
// pixels of a planar tensor, and neighbouring channels of any other.
template <bool PLANAR>
struct Cell {
  int pixel, channel;

  DEVICE explicit Cell(int step) {
    const int fast = threadIdx.x % TILE, slow = threadIdx.x / TILE + step * (THREADS / TILE);
    pixel = PLANAR ? fast : slow;
    channel = PLANAR ? slow : fast;
  }
};

// A block moves TILE pixels by TILE channels, turning them in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS)
move_tiles(const bool triggers, const Args move) {
  constexpr int STEPS = TILE * TILE / THREADS;
  __shared__ Number tile[TILE][TILE + 1];
  __shared__ Pixel pixels[TILE];
  __shared__ const SOURCE* sources[TILE];  // both null past the end of y
  __shared__ T* targets[TILE];
  wait_for_prior_grid(triggers);

  i64 pixel_tile = blockIdx.x;
  const i64 first_channel = move.parts.divmod(pixel_tile) * TILE;
  const int channels = min(i64(TILE), move.channels - first_channel);
  if (threadIdx.x < TILE) {
    const i64 index = pixel_tile * TILE + threadIdx.x;
    const Pixel pixel = pixels[threadIdx.x] = move.pixels[index];
    const bool exists = index < move.pixels.count;
    sources[threadIdx.x] = exists ? move.x.at(pixel, first_channel) : nullptr;
    targets[threadIdx.x] = exists ? move.y.at(pixel, first_channel) : nullptr;
  }
  __syncthreads();

  // All loads are issued before any is used.
  SOURCE loaded[STEPS] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Cell<SOURCE_PLANAR> cell(step);
    const SOURCE* source = sources[cell.pixel];
    if (source && cell.channel < channels) {
      loaded[step] = source[cell.channel * move.x.channel_stride];
    }
  }
  // The transform's tables are channels-last, so it goes on the side that is too.
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Cell<SOURCE_PLANAR> cell(step);
    Number value[1] = {widened(loaded[step])};
    if (!SOURCE_PLANAR && sources[cell.pixel] && cell.channel < channels) {
      move.transform(pixels[cell.pixel], first_channel + cell.channel, value);
    }
    tile[cell.pixel][cell.channel] = value[0];
  }
  __syncthreads();

#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Cell<TARGET_PLANAR> cell(step);
    T* target = targets[cell.pixel];
    if (!target || cell.channel >= channels) continue;
    Number value[1] = {tile[cell.pixel][cell.channel]};
    if (SOURCE_PLANAR) move.transform(pixels[cell.pixel], first_channel + cell.channel, value);
    store(target + cell.channel * move.y.channel_stride, value);
  }
}
