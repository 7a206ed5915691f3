// (x - mean) * scale + shift, for a batch norm that no convolution has taken in.
#include "per_vector.cuh"

struct BatchNormArgs {
  PerVectorArgs out;
  const float* statistics;  // each channel's mean, and then each channel's scale
  const float* shift;
};

extern "C" __global__ void __launch_bounds__(THREADS)
batch_norm(const bool triggers, const BatchNormArgs norm) {
  wait_for_prior_grid(triggers);
  const PerVectorArgs& out = norm.out;
  out.write([&](i64 pixel, i64 channel, Values& values) {
    Values mean, scale;
    load(out.x + pixel * out.channels() + channel, values);
    load(norm.statistics + channel, mean);
    load(norm.statistics + out.channels() + channel, scale);
    normalize(mean, scale, values);
    add(norm.shift + channel, values);
  });
}
