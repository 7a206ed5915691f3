// Random inputs for a trial, and a sample of its outputs beside their right values.
#include "conv/direct.cuh"
#include "include/scramble.cuh"

struct FillArgs {
  T* target;
  i64 count;
  double mean, deviation;
  i64 nan_odds;   // of 2^32, for each element
  i64 nan_index;  // one element that is NaN for certain, or -1
  i64 low, high;  // of integers

  DEVICE int value(i64, u64 bits, int) const { return low + bits % (high - low + 1); }

  DEVICE float value(i64 index, u64 bits, float) const {
    const float uniform = int(bits) * (1.7320508f / 2147483648.0f);  // with a deviation of one
    const bool is_nan = i64(bits >> 32) < nan_odds || index == nan_index;
    return is_nan ? __uint_as_float(0x7fc00000) : float(mean) + uniform * float(deviation);
  }
};

extern "C" __global__ void fill(const bool triggers, const FillArgs fill) {
  wait_for_prior_grid(triggers);
  const i64 index = thread_index();
  if (index >= fill.count) return;
  const Number value[1] = {fill.value(index, scramble(scramble(fill.count) + index), Number())};
  store(fill.target + index, value);
}

struct SampleArgs {
  DirectArgs conv;
  Number* pairs;  // expected, found
  i64 count;
};

extern "C" __global__ void sample(const bool triggers, const SampleArgs sample) {
  wait_for_prior_grid(triggers);
  const i64 i = thread_index(), outputs = sample.conv.outputs();
  if (i >= sample.count) return;
  const i64 index = sample.count == outputs ? i : scramble(i) % outputs;
  sample.pairs[2 * i] = sample.conv.output<double>(index);
  sample.pairs[2 * i + 1] = widened(*sample.conv.target(index));
}
