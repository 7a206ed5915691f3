// The log mel spectrogram of a tile of frames, which stay in shared memory from framing to the log.
// A warp frames one at a time, with its lanes along the samples. From the FFT on, lanes are frames,
// so that they share each twiddle and each filter.
// Macros: SIZE, HOP, BEFORE, MODE, REMOVES_DC, PREEMPHASIS, WINDOW_VALUES; RADICES, or 0 for a
// direct DFT; TAKES_ROOT, EPS, FILTER_VALUES, WEIGHT_VALUES, OFFSET, FLOOR, LOG2_SCALE, LOG_SHIFT;
// SHARED_BYTES, BLOCKS_AT_ONCE; the FFT's and the tiles'.
#include "fft.cuh"
#include "tiles.cuh"
#include "../include/ptx/ampere.cuh"

enum Mode { ZEROS, REFLECT, SYMMETRIC };

constexpr int HALF = FFT_SIZE / 2, FREQUENCIES = HALF + 1;
constexpr int PITCH = (FFT_SIZE + 1) / 2 | 1;  // of a frame: odd, so lanes have their own banks
// A lane has STEPS of a frame's samples, and holds RUN of them at once.
constexpr int STEPS = (SIZE + 31) / 32, RUN = STEPS < 32 ? STEPS : 32;
constexpr int RUNS = (STEPS + RUN - 1) / RUN;
constexpr int FILLED = STEPS * 32 < FFT_SIZE ? STEPS * 32 : FFT_SIZE;  // what framing writes
constexpr int TAPS = 4;                             // of a filter, that are taken together
constexpr int POWER_ROWS = FREQUENCIES + TAPS - 1;  // the last are zeros
constexpr int SLOTS = THREADS / FRAMES;             // threads that share a frame
constexpr int LEVEL_PITCH = WIDTH + VECTOR;
constexpr int LEVELS = (POWER_ROWS * FRAMES + 3) / 4 * 4;  // where those start, in floats

static_assert(TILE == FRAMES && THREADS % 32 == 0);
static_assert(SHARED_BYTES >= 8 * FRAMES * PITCH);
static_assert(SHARED_BYTES >= 4 * (LEVELS + FRAMES * LEVEL_PITCH));

struct alignas(8) Filter { int first_weight; short first_frequency, steps; };

static __device__ const float WINDOW[RUNS * RUN * 32] = {WINDOW_VALUES};
static __device__ const Filter FILTERS[WIDTH] = {FILTER_VALUES};
alignas(16) static __device__ const float WEIGHTS[] = {WEIGHT_VALUES};

struct Args { Tiles tiles; };

// The sample that padding puts at this index. A zero's is out of range.
DEVICE i64 padded(i64 at, i64 length) {
  if (MODE == REFLECT) return at < 0 ? -at : min(at, 2 * (length - 1) - at);
  if constexpr (MODE == SYMMETRIC) {  // Kaldi mirrors a short item again and again
    while (u64(at) >= u64(length)) at = at < 0 ? -1 - at : 2 * length - 1 - at;
  }
  return at;
}

template <typename Sample>
DEVICE void read_contiguous(const Segment& source, i64 first, int count, float (&values)[RUN]) {
  const Sample* samples = reinterpret_cast<const Sample*>(source.source) + first;
#pragma unroll
  for (int i = 0; i < RUN; ++i) values[i] = i * 32 < count ? to_float(samples[i * 32]) : 0;
}

// A lane's samples of one run of the frame that starts at `begin`, and zeros past its end.
DEVICE void read_run(const Segment& source, i64 begin, int run, float (&values)[RUN]) {
  const int offset = run * RUN * 32 + threadIdx.x % 32, count = SIZE - offset;
  const bool is_inside = begin >= source.saved_rows && begin + SIZE <= source.sounding();
  if (is_inside && source.type == FLOAT32 && source.row_stride == 4) {
    read_contiguous<float32>(source, begin + offset, count, values);
  } else if (is_inside && source.type == INT16 && source.row_stride == 2) {
    read_contiguous<Pcm16>(source, begin + offset, count, values);
  } else {
    // One value at a time, since unrolled it would take most of the kernel's code and registers.
#pragma unroll 1
    for (int i = 0; i < RUN; ++i) {
      const i64 at = padded(begin + offset + i * 32, source.length);
      const Cell cell = {at, 0, i * 32 < count && u64(at) < u64(source.sounding())};
      float value[1];
      source.read([&](int) { return cell; }, 1, value);
#pragma unroll
      for (int j = 0; j < RUN; ++j) values[j] = j + 1 < RUN ? values[(j + 1) % RUN] : value[0];
    }
  }
}

// One frame, emphasized and windowed, by one warp.
DEVICE void make_frame(const Segment& source, i64 begin, float* frame) {
  const int lane = threadIdx.x % 32;
  float values[RUN] = {}, dc = 0;
  if (REMOVES_DC) {
    for (int run = 0; run < RUNS; ++run) {
      read_run(source, begin, run, values);
#pragma unroll
      for (int i = 0; i < RUN; ++i) dc += values[i];
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) dc += __shfl_xor_sync(~0u, dc, distance);
    dc = dc / SIZE * (1 - PREEMPHASIS);
  }
  const bool stays_zero = MODE == ZEROS && (REMOVES_DC || PREEMPHASIS != 0);
  const int low = max(-begin, i64(0)), high = min(source.length - begin, i64(SIZE));
  float last = 0;
  for (int run = 0; run < RUNS; ++run) {
    if (!REMOVES_DC || RUNS > 1) read_run(source, begin, run, values);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const int at = (run * RUN + i) * 32 + lane;
      float value = values[i];
      if (PREEMPHASIS != 0) {
        const float before = __shfl_sync(~0u, lane == 31 ? last : value, (lane + 31) % 32);
        last = value;
        value = fmaf(-PREEMPHASIS, at == 0 ? value : before, value);
      }
      if (REMOVES_DC) value -= dc;
      if (stays_zero && (at < low || at >= high)) value = 0;
      if (at < FILLED) frame[at] = value * WINDOW[at];
    }
  }
}

DEVICE float magnitude_or_power(Complex value) {
  const float power = value.re * value.re + value.im * value.im;
  return TAKES_ROOT ? sqrtf(power + EPS) : power;
}

// From (frame, sample) to (frequency, frame), in the same memory.
template <int FIRST_RADIX, int... LATER>
DEVICE void make_spectra(float* memory) {
  constexpr bool IS_DIRECT = FIRST_RADIX == 0;
  constexpr int PAIRS = HALF / 2 + 1, OWN = (PAIRS + SLOTS - 1) / SLOTS;
  const int column = threadIdx.x % FRAMES, slot = threadIdx.x / FRAMES % SLOTS;
  Complex* frame = reinterpret_cast<Complex*>(memory) + column * PITCH;
  if constexpr (!IS_DIRECT) fft<HALF, FILLED / 2, FIRST_RADIX, LATER...>(frame);
  float lower[OWN], upper[OWN];  // at the frequencies k and HALF - k
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int wanted = i * SLOTS + slot;
    const unsigned k = (i + 1) * SLOTS <= PAIRS ? wanted : min(wanted, PAIRS - 1);
    if constexpr (IS_DIRECT) {
      double sums[2][2] = {};
      for (unsigned n = 0; n < SIZE; ++n) {
        const double sample = reinterpret_cast<const float*>(frame)[n];
        const Complex low = ROOTS[k * n % FFT_SIZE], high = ROOTS[(HALF - k) * n % FFT_SIZE];
        sums[0][0] += sample * low.re, sums[0][1] += sample * low.im;
        sums[1][0] += sample * high.re, sums[1][1] += sample * high.im;
      }
      lower[i] = magnitude_or_power({float(sums[0][0]), float(sums[0][1])});
      upper[i] = magnitude_or_power({float(sums[1][0]), float(sums[1][1])});
    } else {
      // The even samples were the real parts, and the odd ones the imaginary. WINDOW has the half.
      const Complex a = frame[digit_reversed<HALF, FIRST_RADIX, LATER...>(k)];
      const Complex b = frame[digit_reversed<HALF, FIRST_RADIX, LATER...>((HALF - k) % HALF)];
      const Complex even = {a.re + b.re, a.im - b.im};
      const Complex odd = Complex{a.im + b.im, b.re - a.re} * ROOTS[k];
      lower[i] = magnitude_or_power(even + odd), upper[i] = magnitude_or_power(even - odd);
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int k = i * SLOTS + slot;
    if (k >= PAIRS) continue;
    memory[(HALF - k) * FRAMES + column] = upper[i];
    memory[k * FRAMES + column] = lower[i];
  }
  if (threadIdx.x < (TAPS - 1) * FRAMES) memory[FREQUENCIES * FRAMES + threadIdx.x] = 0;
}

DEVICE void make_levels(const float* spectra, float* levels) {
  const int column = threadIdx.x % FRAMES;
  for (int bin = threadIdx.x / FRAMES; bin < WIDTH; bin += SLOTS) {
    const Filter filter = FILTERS[bin];
    const float* spectrum = spectra + filter.first_frequency * FRAMES + column;
    float sum = OFFSET;
#pragma unroll 1
    for (int step = 0; step < filter.steps; ++step) {
      float weights[TAPS];
      load(WEIGHTS + filter.first_weight + step * TAPS, weights);
#pragma unroll
      for (int i = 0; i < TAPS; ++i) sum += weights[i] * spectrum[(step * TAPS + i) * FRAMES];
    }
    const float level = approximate_log2(larger(sum, FLOOR));
    levels[column * LEVEL_PITCH + bin] = level * LOG2_SCALE + LOG_SHIFT;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE)
log_mel(const bool triggers, const Args args, const __grid_constant__ SegmentTable given) {
  float* memory = reinterpret_cast<float*>(dynamic_shared());
  float* levels = memory + LEVELS;
  wait_for_prior_grid(triggers);
  args.tiles.run(given, [&](Tile tile, const Segment& segment) {
    const Segment source = args.tiles.samples(segment);
    const i64 begin = i64(tile.first) * HOP - BEFORE;
    // So far past the last sound, not even a reflection reaches one.
    if (tile.valid_rows() == 0 || begin - SIZE >= source.sounding()) {
      const float silence = magnitude_or_power({});
      for (int i = threadIdx.x; i < POWER_ROWS * FRAMES; i += THREADS) memory[i] = silence;
    } else {
      // The lanes of a frame that is not made work on whatever is there, and are not stored.
      const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so it is known to be uniform
      for (int row = warp; row < tile.valid_rows(); row += THREADS / 32) {
        make_frame(source, begin + row * HOP, memory + row * 2 * PITCH);
      }
      __syncthreads();
      make_spectra<RADICES>(memory);
    }
    __syncthreads();
    make_levels(memory, levels);
    __syncthreads();
    args.tiles.write(given, tile, [&](int row, int inner, float (&values)[VECTOR]) {
      load(levels + row * LEVEL_PITCH + inner, values);
    });
  });
}
