// The parts of a complex FFT of FFT_SIZE / 2 points, in place, by decimation in frequency.
// Macros: FFT_SIZE, FRAMES, THREADS, ROOT_VALUES.
#include "../include/common.cuh"

constexpr int POINTS = (FFT_SIZE + 1) / 2;
constexpr int PITCH = POINTS | 1;        // of a frame: odd, so that each has its own banks
constexpr int SLOTS = THREADS / FRAMES;  // threads that share a frame

struct alignas(8) Complex { float re, im; };

DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
DEVICE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
DEVICE Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }
DEVICE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
DEVICE Complex times_minus_i(Complex a) { return {a.im, -a.re}; }

// exp(-2 pi i n / FFT_SIZE). The compiler reads those whose index it knows.
static __device__ const Complex ROOTS[FFT_SIZE] = {ROOT_VALUES};

// value * exp(-2 pi i k / N), where k is known once loops are unrolled.
template <int N>
DEVICE Complex rotated(Complex value, int k) {
  if (k == 0) return value;
  if (4 * k == N) return times_minus_i(value);
  return value * ROOTS[k * (FFT_SIZE / N)];
}

// In registers. N has no prime factor over 7.
template <int N>
DEVICE void dft(Complex (&v)[N]) {
  constexpr int P = N > 4 && N % 4 == 0 ? 4 : N % 2 == 0 ? 2 : N % 3 == 0 ? 3 : N % 5 == 0 ? 5 : 7;
  if constexpr (N == 2) {
    const Complex sum = v[0] + v[1];
    v[1] = v[0] - v[1], v[0] = sum;
  } else if constexpr (N == P) {  // an odd prime, whose outputs k and N - k share their products
    Complex sums[N / 2], differences[N / 2];
    const Complex first = v[0];
#pragma unroll
    for (int n = 1; n <= N / 2; ++n) {
      sums[n - 1] = v[n] + v[N - n], differences[n - 1] = v[n] - v[N - n];
      v[0] = v[0] + sums[n - 1];
    }
#pragma unroll
    for (int k = 1; k <= N / 2; ++k) {
      Complex even = first, odd = {};
#pragma unroll
      for (int n = 1; n <= N / 2; ++n) {
        const Complex root = ROOTS[k * n % N * (FFT_SIZE / N)];
        even = even + sums[n - 1] * root.re, odd = odd + differences[n - 1] * root.im;
      }
      v[k] = even - times_minus_i(odd), v[N - k] = even + times_minus_i(odd);
    }
  } else if constexpr (N > 1) {
    constexpr int Q = N / P;
    Complex parts[P][Q];
#pragma unroll
    for (int q = 0; q < Q; ++q) {
      Complex column[P];
#pragma unroll
      for (int p = 0; p < P; ++p) column[p] = v[p * Q + q];
      dft(column);
#pragma unroll
      for (int p = 0; p < P; ++p) parts[p][q] = rotated<N>(column[p], p * q);
    }
#pragma unroll
    for (int p = 0; p < P; ++p) {
      dft(parts[p]);
#pragma unroll
      for (int q = 0; q < Q; ++q) v[q * P + p] = parts[p][q];
    }
  }
}

// A pass for each radix but the last, on runs of LENGTH points. A thread keeps to one frame, so a
// warp's threads share their twiddles.
template <int LENGTH, int RADIX, int... LATER>
DEVICE void inner_passes(Complex* frame) {
  if constexpr (sizeof...(LATER) > 0) {
    constexpr int STEP = LENGTH / RADIX;
    for (unsigned number = threadIdx.x / FRAMES; number < POINTS / RADIX; number += SLOTS) {
      const int within = number % STEP;
      Complex* points = frame + int(number / STEP * LENGTH) + within;
      Complex v[RADIX];
#pragma unroll
      for (int r = 0; r < RADIX; ++r) v[r] = points[r * STEP];
      dft(v);
#pragma unroll
      for (int r = 0; r < RADIX; ++r) {
        points[r * STEP] = r > 0 ? v[r] * ROOTS[within * (r * (FFT_SIZE / LENGTH))] : v[r];
      }
    }
    __syncthreads();
    inner_passes<STEP, LATER...>(frame);
  }
}

// Where the passes leave a frequency.
template <int LENGTH, int RADIX, int... LATER>
DEVICE int digit_reversed(unsigned k) {
  if constexpr (sizeof...(LATER) == 0) return k;
  else return k % RADIX * (LENGTH / RADIX) + digit_reversed<LENGTH / RADIX, LATER...>(k / RADIX);
}
