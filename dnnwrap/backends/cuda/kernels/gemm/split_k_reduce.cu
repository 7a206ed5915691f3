// Adds the partial sums of a split-K GEMM, always in the same order, and finishes its output.
#include "../include/output.cuh"

constexpr int THREADS = 128;

struct Args {
  Output output;
  Divisor runs;  // in a pixel
};

extern "C" __global__ void __launch_bounds__(THREADS)
split_k_reduce(const bool triggers, const Args args, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  const Output& output = args.output;
  output.write_padding(header, threadIdx.x, THREADS);
  i64 pixel = thread_index();
  const int channel = args.runs.divmod(pixel) * RUN;
  const Output::Target to = output.target(header, pixel, output.used_pixels(header));
  if (!to.start) return;
  Number acc[1][RUN] = {};
#pragma unroll 4
  for (int split = 0; split < int(output.split_k.value); ++split) {
    add(output.partial_sum(split, pixel, channel), acc[0]);
  }
  output.write(header, to, channel, acc);
}
