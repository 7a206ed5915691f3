// Adds the parts of a split product, always in the same order, and finishes its output.
#include "../include/output.cuh"

constexpr int THREADS = 128;

struct AddParts {
  Output output;
  Divisor runs;  // in a pixel
};

extern "C" __global__ void __launch_bounds__(THREADS)
add_parts(const AddParts split, const Round round) {
  const Output& output = split.output;
  output.write_padding(round, threadIdx.x, THREADS);
  i64 pixel = thread_index();
  const int channel = split.runs.split(pixel) * RUN;
  const Output::Target to = output.target(round, pixel, output.used_pixels(round));
  if (!to.start) return;
  Number sums[1][RUN] = {};
#pragma unroll 4
  for (int part = 0; part < int(output.parts.value); ++part) {
    add(output.partial_sum(part, pixel, channel), sums[0]);
  }
  output.write(round, to, channel, sums);
}
