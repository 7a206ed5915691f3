// The log mel spectrogram of a tile of frames, which stay on the chip from framing to the log.
// After the FFT's first pass, lanes are frames, so that they share each twiddle and each filter.
// Macros: BEFORE; FIRST_RADIX and LATER_RADICES, or 1 and 1 for a direct DFT; TAKES_ROOT, EPS,
// FILTER_VALUES, WEIGHT_VALUES, OFFSET, FLOOR, LOG2_SCALE, LOG_SHIFT; SHARED_BYTES, BLOCKS_AT_ONCE;
// the FFT's, the tiles' and framing's.
#include "fft.cuh"
#include "tiles.cuh"
#include "framing.cuh"
#include "../include/ptx/ampere.cuh"

constexpr int HALF = FFT_SIZE / 2, FREQUENCIES = HALF + 1;
constexpr int TAPS = 4;                             // of a filter, that are taken together
constexpr int POWER_ROWS = FREQUENCIES + TAPS - 1;  // the last are zeros
constexpr int LEVEL_PITCH = WIDTH + VECTOR;
constexpr int LEVELS = (POWER_ROWS * FRAMES + 3) / 4 * 4;  // where those start, in floats

static_assert(TILE == FRAMES && FRAMES <= 16 && THREADS % 32 == 0);
static_assert(SHARED_BYTES >= 8 * FRAMES * PITCH);
static_assert(SHARED_BYTES >= 4 * (LEVELS + FRAMES * LEVEL_PITCH));

struct alignas(8) Filter { int first_weight; short first_frequency, steps; };

static __device__ const Filter FILTERS[WIDTH] = {FILTER_VALUES};
alignas(16) static __device__ const float WEIGHTS[] = {WEIGHT_VALUES};

struct Args { Tiles tiles; };

DEVICE float magnitude_or_power(Complex value) {
  const float power = value.re * value.re + value.im * value.im;
  return TAKES_ROOT ? sqrtf(power + EPS) : power;
}

DEVICE void by_direct_dft(const float* frame, float* spectrum) {
  constexpr int OWN = (FREQUENCIES + SLOTS - 1) / SLOTS;
  float powers[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const unsigned k = i * SLOTS + threadIdx.x / FRAMES;
    double re = 0, im = 0;
    for (unsigned n = 0; n < SIZE; ++n) {
      const Complex root = ROOTS[k * n % FFT_SIZE];
      re += double(frame[n]) * root.re, im += double(frame[n]) * root.im;
    }
    powers[i] = magnitude_or_power({float(re), float(im)});
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int k = i * SLOTS + threadIdx.x / FRAMES;
    if (k < FREQUENCIES) spectrum[k * FRAMES] = powers[i];
  }
}

// A butterfly of the last pass makes the frequencies k with one remainder modulo STRIDE. The real
// transform joins each with HALF - k, so the two remainders take neighbouring slots of a warp.
// The first two slots have the remainders 0 and STRIDE / 2, which are their own partners.
template <int... LATER>
DEVICE void by_last_pass(const Complex* frame, float* spectrum) {
  constexpr int RADIX = (LATER, ...), STRIDE = HALF / RADIX, PAIRS = (RADIX + 1) / 2;
  constexpr int ROUNDS = (STRIDE + STRIDE % 2 + SLOTS - 1) / SLOTS;
  const auto remainder_in = [](int round) {  // -1 for none
    const int slot = round * SLOTS + threadIdx.x / FRAMES % SLOTS;
    if (slot == 1) return STRIDE % 2 ? -1 : STRIDE / 2;
    return slot >= STRIDE + STRIDE % 2 ? -1 : slot % 2 ? STRIDE - slot / 2 : slot / 2;
  };
  float lower[ROUNDS][PAIRS], upper[ROUNDS][PAIRS], middle;  // at k, HALF - k and HALF / 2
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int first = max(remainder_in(round), 0);
    const Complex* points = frame + digit_reversed<HALF, FIRST_RADIX, LATER...>(first);
    const int partner = threadIdx.x % 32 ^ (round > 0 || threadIdx.x >= 2 * FRAMES ? FRAMES : 0);
    Complex v[RADIX];
#pragma unroll
    for (int r = 0; r < RADIX; ++r) v[r] = points[r];
    dft(v);
    if (round == 0) middle = magnitude_or_power(v[RADIX / 2] * 2);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const Complex sent = round == 0 && first == 0 ? v[(RADIX - i) % RADIX] : v[RADIX - 1 - i];
      const Complex a = v[i];
      const Complex b = {__shfl_sync(~0u, sent.re, partner), __shfl_sync(~0u, sent.im, partner)};
      // The even samples were the real parts, and the odd ones the imaginary. WINDOW has the half.
      const Complex even = {a.re + b.re, a.im - b.im};
      const Complex odd = Complex{a.im + b.im, b.re - a.re} * ROOTS[first + i * STRIDE];
      lower[round][i] = magnitude_or_power(even + odd);
      upper[round][i] = magnitude_or_power(even - odd);
    }
  }
  __syncthreads();
  if (RADIX % 2 == 0 && threadIdx.x < FRAMES) spectrum[HALF / 2 * FRAMES] = middle;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int first = remainder_in(round);
    if (first < 0) continue;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const int k = first + i * STRIDE;
      spectrum[k * FRAMES] = lower[round][i];
      const bool partner_has_it = 2 * i + 1 == RADIX && first > 0;
      if (!partner_has_it) spectrum[(HALF - k) * FRAMES] = upper[round][i];
    }
  }
}

// From (frame, point) to (frequency, frame), in the same memory.
template <int... LATER>
DEVICE void make_spectra(float* memory) {
  const int column = threadIdx.x % FRAMES;
  Complex* frame = reinterpret_cast<Complex*>(memory) + column * PITCH;
  if constexpr (FIRST_RADIX == 1) {
    by_direct_dft(reinterpret_cast<const float*>(frame), memory + column);
  } else {
    inner_passes<SPAN, LATER...>(frame);
    by_last_pass<LATER...>(frame, memory + column);
  }
}

// A thread takes one filter to a few frames. The last filters are the widest, and so go first.
DEVICE void make_levels(const float* spectra, float* levels) {
  constexpr int OWN = FRAMES < 4 ? FRAMES : 4, SHARING = FRAMES / OWN;
  const int column = threadIdx.x % SHARING * OWN;
  for (int bin = WIDTH - 1 - threadIdx.x / SHARING; bin >= 0; bin -= THREADS / SHARING) {
    const Filter filter = FILTERS[bin];
    const float* spectrum = spectra + filter.first_frequency * FRAMES + column;
    float sums[OWN] = {};
#pragma unroll 1
    for (int step = 0; step < filter.steps; ++step) {
      float weights[TAPS], powers[OWN];
      load(WEIGHTS + filter.first_weight + step * TAPS, weights);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        load(spectrum + (step * TAPS + tap) * FRAMES, powers);
#pragma unroll
        for (int i = 0; i < OWN; ++i) sums[i] += weights[tap] * powers[i];
      }
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const float level = approximate_log2(larger(sums[i] + OFFSET, FLOOR));
      levels[(column + i) * LEVEL_PITCH + bin] = level * LOG2_SCALE + LOG_SHIFT;
    }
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
      for (int i = threadIdx.x; i < FREQUENCIES * FRAMES; i += THREADS) memory[i] = silence;
    } else {
      // The lanes of a frame that is not made work on whatever is there, and are not stored.
      make_frames(source, begin, tile.valid_rows(), reinterpret_cast<Complex*>(memory));
      __syncthreads();
      make_spectra<LATER_RADICES>(memory);
    }
    if (threadIdx.x < (TAPS - 1) * FRAMES) memory[FREQUENCIES * FRAMES + threadIdx.x] = 0;
    __syncthreads();
    make_levels(memory, levels);
    __syncthreads();
    args.tiles.write(given, tile, [&](int row, int inner, float (&values)[VECTOR]) {
      load(levels + row * LEVEL_PITCH + inner, values);
    });
  });
}
