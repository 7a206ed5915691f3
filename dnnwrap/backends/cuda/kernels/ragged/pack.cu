// Gather a micro-batch's segments into the packed input: y = (x - mean) * scale, and zero between
// them.
// Macros: T, NORMALIZE, VECTOR.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

constexpr int THREADS = 256;
// Neighbouring threads take this many rows, and then the next vector of each. Whether a source
// lies by rows or by channels, a warp then reads and writes whole sectors.
constexpr int ROWS_TOGETHER = 16;

struct Args {
  T* y;
  Divisor alignment;  // rows in a unit
  Divisor vectors;    // in a row
  const float* mean;
  const float* scale;
  SegmentTable* table;
};

// Where a row is one sample, a thread takes VECTOR rows of a unit.
extern "C" __global__ void __launch_bounds__(THREADS)
pack_samples(const bool triggers, const Args pack, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  header.publish(pack.table);
  const i64 packed_row = thread_index() * VECTOR, unit = pack.alignment.quotient(packed_row);
  if (unit >= header.units) return;

  const Segment segment = header.holding(pack.table, unit);
  const i64 row = packed_row - segment.start * pack.alignment.value;
  float values[VECTOR];
  segment.read([&](int i) { return Cell{row + i, 0, row + i < segment.sounding()}; }, 1, values);
  store(pack.y + packed_row, values);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pack(const bool triggers, const Args pack, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  header.publish(pack.table);
  i64 group = thread_index() / ROWS_TOGETHER;
  const int inner = pack.vectors.divmod(group) * VECTOR, row_size = pack.vectors.value * VECTOR;
  const i64 packed_row = group * ROWS_TOGETHER + threadIdx.x % ROWS_TOGETHER;
  const i64 unit = pack.alignment.quotient(packed_row);
  if (unit >= header.units) return;

  const Segment segment = header.holding(pack.table, unit);
  const i64 row = packed_row - segment.start * pack.alignment.value;
  float values[VECTOR] = {};
  if (row < segment.length) {
    segment.read([&](int i) { return Cell{row, inner + i, true}; }, row_size, values);
    if (NORMALIZE) normalize(pack.mean + inner, pack.scale + inner, values);
  }
  store(pack.y + packed_row * row_size + inner, values);
}
