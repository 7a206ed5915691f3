// Each item's mean and standard deviation in two launches, with no atomics, so that the sums have
// one order. `chunk_stats` finds each channel's moments in each chunk of an item's pixels, unless a
// GEMM has, and `item_stats` joins those.
// Macros: T, MOMENT (wider than T), VECTOR, HAS_MEAN, HAS_STD, WEIGHTED, PLANES, and the items'.
#include "moments.cuh"

constexpr int THREADS = 128;
constexpr int LANES = 32, WALKERS = 4;       // of item_stats, across channels and along chunks
constexpr int IN_FLIGHT = WEIGHTED ? 4 : 8;  // pixels that a thread loads before it uses one

struct Args {
  const T* values;
  const T* logits;
  MOMENT* moments;  // (chunk, plane, channel)
  double* totals;   // (plane, channel), of the windows so far
  T* y;
  Items items;
  i64 channels;
  Divisor vectors, tiles;  // of a pixel's channels
  i64 correction;
  double eps, least_variance;
};

// A thread takes VECTOR channels of one chunk.
extern "C" __global__ void __launch_bounds__(THREADS)
chunk_stats(const bool triggers, const Args args) {
  wait_for_prior_grid(triggers);
  i64 chunk = thread_index();
  const i64 channel = args.vectors.divmod(chunk) * VECTOR;
  const Span pixels = args.items.last_from(chunk).aligned_share(chunk);
  if (pixels.end <= pixels.begin) return;
  Moments<MOMENT> sums[VECTOR];
  for (i64 pixel = pixels.begin; pixel < pixels.end; pixel += IN_FLIGHT) {
    float values[IN_FLIGHT][VECTOR], logits[IN_FLIGHT][VECTOR];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const i64 at = min(pixel + i, pixels.end - 1) * args.channels + channel;
      load(args.values + at, values[i]);
      load_or_zero(WEIGHTED, args.logits + at, logits[i]);
    }
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      float own[IN_FLIGHT], own_logits[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) own[i] = values[i][v], own_logits[i] = logits[i][v];
      add_values(sums[v], own, own_logits, pixels.end - pixel);
    }
  }
  struct alignas(VECTOR * sizeof(MOMENT)) Plane { MOMENT values[VECTOR]; };
  MOMENT* moments = args.moments + chunk * PLANES * args.channels + channel;
#pragma unroll
  for (int number = 0; number < PLANES; ++number) {
    Plane plane;
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      const MOMENT all[] = {sums[v].mean, sums[v].squares, sums[v].weight, sums[v].top};
      plane.values[v] = all[number];
    }
    *reinterpret_cast<Plane*>(moments + number * args.channels) = plane;
  }
}

DEVICE void write_result(const Args& args, i64 item, i64 channel, const Moments<double>& sum) {
  T* y = args.y + item * (HAS_MEAN + HAS_STD) * args.channels + channel;
  const float variance = sum.squares / (sum.weight - args.correction);
  const float mean[1] = {float(sum.mean * (sum.weight / sum.weight))};  // NaN with no weight at all
  const float deviation[1] = {sqrtf(larger(variance, args.least_variance) + float(args.eps))};
  if (HAS_MEAN) store(y, mean);
  if (HAS_STD) store(y + HAS_MEAN * args.channels, deviation);
}

// A block takes LANES channels, of one item at a time.
extern "C" __global__ void __launch_bounds__(LANES * WALKERS)
item_stats(const bool triggers, const Args args) {
  __shared__ MOMENT shares[WALKERS][4][LANES];
  wait_for_prior_grid(triggers);
  const int lane = threadIdx.x % LANES, walker = threadIdx.x / LANES;
  i64 number = blockIdx.x;
  const i64 channel = args.tiles.divmod(number) * LANES + lane, step = args.channels;
  for (; number < args.items.count(); number += gridDim.x / args.tiles.value) {
    const Item item = args.items[number];
    const bool has_work = channel < args.channels && item.pixels.begin < item.pixels.end;
    const i64 end = has_work ? (item.pixels.end - 1) / CHUNK + item.number() + 1 : 0;
    Moments<MOMENT> sum;
#pragma unroll 4
    for (i64 chunk = item.first_chunk + walker; chunk < end; chunk += WALKERS) {
      const MOMENT* found = args.moments + chunk * PLANES * step + channel;
      const Span pixels = item.aligned_share(chunk);
      const MOMENT weight = WEIGHTED ? found[2 * step] : int(pixels.end - pixels.begin);
      sum.join({found[0], PLANES > 1 ? found[step] : 0, weight, WEIGHTED ? found[3 * step] : 0});
    }
    MOMENT (&own)[4][LANES] = shares[walker];
    own[0][lane] = sum.mean, own[1][lane] = sum.squares;
    own[2][lane] = sum.weight, own[3][lane] = sum.top;
    __syncthreads();
    if (walker == 0 && has_work) {
      for (int i = 1; i < WALKERS; ++i) {
        sum.join({shares[i][0][lane], shares[i][1][lane], shares[i][2][lane], shares[i][3][lane]});
      }
      Moments<double> all = {sum.mean, sum.squares, sum.weight, sum.top};
      if (ITEMS == WINDOW) {
        double* totals = args.totals + channel;
        if (args.items.packing.table->first.position) {
          all.join({totals[0], totals[step], totals[2 * step], totals[3 * step]});
        }
        totals[0] = all.mean, totals[step] = all.squares;
        totals[2 * step] = all.weight, totals[3 * step] = all.top;
      }
      write_result(args, number, channel, all);
    }
    __syncthreads();
  }
}
