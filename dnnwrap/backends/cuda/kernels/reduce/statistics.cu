// Each channel's sum and sum of squares, with no atomics, so that the sums have one order.
//
// A block takes LANES vectors of channels over a slice of the pixels. With more than one slice, it
// leaves its sums in the workspace, and `add_slices` adds them. Macros: T, VECTOR and LANES.
#include "../include/common.cuh"

constexpr int THREADS = 256, WALKERS = THREADS / LANES, WIDTH = LANES * VECTOR;
constexpr int IN_FLIGHT = 8;  // loads that a thread adds in float32, before it goes on in float64

struct Args {
  const T* x;
  float* results[2];  // the sums, and those of the squares
  double* partial;    // (2, channel, slice)
  i64 pixels, channels;
  Divisor slices;
};

extern "C" __global__ void __launch_bounds__(THREADS)
sum_slices(const bool triggers, const Args task) {
  __shared__ double shares[WALKERS][2 * WIDTH];
  wait_for_prior_grid(triggers);
  i64 tile = blockIdx.x;
  const i64 slice = task.slices.divmod(tile), step = task.slices.value * WALKERS;
  const int lane = threadIdx.x % LANES, walker = threadIdx.x / LANES;
  const i64 channel = tile * WIDTH + lane * VECTOR;

  double sums[VECTOR] = {}, squares[VECTOR] = {};
  for (i64 first = slice * WALKERS + walker; first < task.pixels; first += step * IN_FLIGHT) {
    float values[IN_FLIGHT][VECTOR];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const i64 pixel = first + i * step;
      const bool exists = pixel < task.pixels && channel < task.channels;
      load_or_zero(exists, task.x + pixel * task.channels + channel, values[i]);
    }
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      float sum = 0, square = 0;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        sum += values[i][v];
        square += values[i][v] * values[i][v];
      }
      sums[v] += sum;
      squares[v] += square;
    }
  }
#pragma unroll
  for (int v = 0; v < VECTOR; ++v) {
    shares[walker][lane * VECTOR + v] = sums[v];
    shares[walker][WIDTH + lane * VECTOR + v] = squares[v];
  }
  __syncthreads();

  const int kind = threadIdx.x / WIDTH;
  const i64 own = tile * WIDTH + threadIdx.x % WIDTH;
  if (kind > 1 || own >= task.channels) return;
  double total = 0;
  for (int i = 0; i < WALKERS; ++i) total += shares[i][threadIdx.x];
  if (task.slices.value == 1) (kind ? task.results[1] : task.results[0])[own] = total;
  else task.partial[(kind * task.channels + own) * task.slices.value + slice] = total;
}

// A warp takes one result.
extern "C" __global__ void __launch_bounds__(THREADS)
add_slices(const bool triggers, const Args task) {
  wait_for_prior_grid(triggers);
  const i64 result = thread_index() / 32;
  if (result >= 2 * task.channels) return;
  double total = 0;
  for (i64 slice = threadIdx.x % 32; slice < task.slices.value; slice += 32) {
    total += task.partial[result * task.slices.value + slice];
  }
  for (int apart = 16; apart; apart /= 2) total += __shfl_xor_sync(0xffffffff, total, apart);
  if (threadIdx.x % 32) return;
  if (result < task.channels) task.results[0][result] = total;
  else task.results[1][result - task.channels] = total;
}
