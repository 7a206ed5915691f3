// activation(value + bias + residual). Needs the macros T, ACTIVATION, BIAS and RESIDUAL.

namespace activation {

DEVICE float identity(float x) { return x; }
DEVICE float relu(float x) { return larger(x, 0); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float tanh(float x) { return tanhf(x); }
DEVICE float gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
// 0.5 * (1 + tanh(u)) is sigmoid(2u).
DEVICE float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

}  // namespace activation

template <typename Element, int N>
DEVICE void add(const Element* source, float (&values)[N]) {
  float others[N];
  load(source, others);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += others[i];
}

template <int N>
DEVICE void activate(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = activation::ACTIVATION(values[i]);
}

struct Epilogue {
  const T* bias;
  Tensor<const T> residual;

  template <int N>
  DEVICE void apply(Pixel pixel, i64 channel, float (&values)[N]) const {
    if (BIAS) add(bias + channel, values);
    if (RESIDUAL) add(residual.at(pixel) + channel, values);
    activate(values);
  }
};
