// A kernel in which each thread makes VECTOR channels of one pixel of y. The tensors are dense.
// Macros: VECTOR, and the epilogue's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"

constexpr int THREADS = 256;

using Values = float[VECTOR];

struct PerVectorArgs {
  const T* x;
  T* y;
  Pixels pixels;    // of y
  Divisor vectors;  // in a pixel of y
  Epilogue epilogue;

  DEVICE i64 channels() const { return vectors.value * VECTOR; }

  // compute(the pixel's number, the first channel, values)
  template <typename Compute>
  DEVICE void write(Compute compute) const {
    i64 pixel = thread_index();
    const i64 channel = vectors.divmod(pixel) * VECTOR;
    if (pixel >= pixels.count) return;
    Values values;
    compute(pixel, channel, values);
    epilogue.apply(pixels[pixel], channel, values);
    store(y + pixel * channels() + channel, values);
  }
};
