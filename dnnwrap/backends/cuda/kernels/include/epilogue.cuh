// activation(value + bias + residual). Needs the macros T, ACTIVATION, BIAS and RESIDUAL.
#include "common.cuh"

using Number = decltype(widened(T{}));

namespace activation {

DEVICE Number identity(Number x) { return x; }
DEVICE int relu(int x) { return max(x, 0); }

// For a result that is rounded to a half, the hardware's approximations are enough.
DEVICE float sine(float x) { return sizeof(T) == 2 ? approximate_sine(x) : sinf(x); }
DEVICE float exponential_linear(float x) {
  if (sizeof(T) != 2) return x > 0 ? x : expm1f(x);
  // Lowered by its own error, the difference gives way to x near zero, where it would cancel.
  return larger(x, power_of_two(fabsf(x) * -1.44269504f) - 1.00000012f);
}

// A float function for each row of ops/activations.py.
BUILT_IN_ACTIVATIONS

// A third of gelu's instructions, for a result that is rounded to a half. It is relu(x) - |x| p,
// where log2 of the normal tail p is a polynomial: a minimax fit up to 6, with a relative error
// of 6e-6 for every result that float16 holds at full precision.
DEVICE float gelu_for_halves(float x) {
  const float size = fminf(fabsf(x), 6);
  float exponent = fmaf(size, 3.24446773e-5f, -7.48420367e-4f);
  exponent = fmaf(size, exponent, 7.94227142e-3f);
  exponent = fmaf(size, exponent, -5.30518293e-2f);
  exponent = fmaf(size, exponent, -0.459170401f);
  exponent = fmaf(size, exponent, -1.15103674f);
  exponent = fmaf(size, exponent, -1.00000763f);
  return fmaf(-size, power_of_two(exponent), larger(x, 0));
}

}  // namespace activation

template <typename Element, int N>
DEVICE void add_if(bool is_there, const Element* source, Number (&values)[N]) {
  Number others[N];
  load_or_zero(is_there, source, others);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += others[i];
}

template <typename Element, int N>
DEVICE void add(const Element* source, Number (&values)[N]) {
  add_if(true, source, values);
}

template <int N>
DEVICE void activate(Number (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = activation::ACTIVATION(values[i]);
}

struct Epilogue {
  const T* bias;
  Tensor<const T> residual;

  template <int N>
  DEVICE void apply(Pixel pixel, i64 channel, Number (&values)[N]) const {
    if (BIAS) add(bias + channel, values);
    if (RESIDUAL) add(residual.at(pixel) + channel, values);
    activate(values);
  }
};
