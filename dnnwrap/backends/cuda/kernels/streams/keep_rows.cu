// Each segment's rows, but for the first `skip`, become its saved rows.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

constexpr int THREADS = 256, EACH = 4;

struct Args {
  const SegmentTable* table;
  Divisor row_size;
};

// A block moves one segment from its start on, so it overwrites only what it has read.
extern "C" __global__ void __launch_bounds__(THREADS)
keep_rows(const bool triggers, const Args keep, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  for (i64 number = blockIdx.x; number < header.items; number += gridDim.x) {
    const Segment segment = header.item(keep.table, number);
    const i64 count = (segment.length - segment.skip) * keep.row_size.value;
    for (i64 done = 0; done < count; done += THREADS * EACH) {
      const auto index = [&](int i) { return done + i * THREADS + threadIdx.x; };
      float values[EACH];
      const auto cell = [&](int i) {
        i64 row = index(i);
        const int inner = keep.row_size.divmod(row);
        return Cell{segment.skip + row, inner, index(i) < count};
      };
      segment.read(cell, keep.row_size.value, values);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        if (index(i) < count) segment.saved_state[index(i)] = values[i];
      }
    }
  }
}
