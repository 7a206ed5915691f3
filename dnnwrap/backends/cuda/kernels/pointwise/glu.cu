// The first half of each pixel's channels, times the sigmoid of the second half.
#include "per_vector.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
glu(const bool triggers, const PerVectorArgs glu) {
  wait_for_prior_grid(triggers);
  glu.write([&](i64 pixel, i64 channel, Values& values) {
    const T* source = glu.x + pixel * 2 * glu.channels() + channel;
    Values gates;
    load(source, values);
    load(source + glu.channels(), gates);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] *= activation::sigmoid(gates[i]);
  });
}
