// Pointwise tasks that no convolution has taken in. A thread makes VECTOR channels of one pixel.
// Macros: VECTOR, READS_X, and the expression's.
#include "../include/expression.cuh"

constexpr int THREADS = 256;

struct Args {
  const T* x;
  i64 x_pitch, pixels;
  Divisor vectors;  // in a pixel
  Expression expression;
};

extern "C" __global__ void __launch_bounds__(THREADS)
pointwise(const bool triggers, const Args args) {
  wait_for_prior_grid(triggers);
  // Backward, since the end of x is what the L2 cache still holds.
  i64 pixel = i64(gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x;
  const int channel = args.vectors.divmod(pixel) * VECTOR;
  if (pixel >= args.pixels) return;
  float values[VECTOR];
  load_or_zero(READS_X, args.x + pixel * args.x_pitch + channel, values);
  const Expression& expression = args.expression;
  if (IS_PACKED && pixel >= expression.used_pixels()) return;
  const Expression::Place at = expression.place(pixel);
  Expression::Results<VECTOR> results;
  expression.evaluate(expression.fetch<VECTOR>(true, at, channel),
                      expression.tables<VECTOR>(true, channel), values, results);
  expression.write(at, channel, results);
}
