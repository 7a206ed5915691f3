// Gather a round's pieces into the packed input: y = (x - mean) * scale, and zero between them.
// Macros: T, NORMALIZE, VECTOR.
#include "../include/common.cuh"
#include "../include/round.cuh"

constexpr int THREADS = 256;
// Neighbouring threads take this many rows, and then the next vector of each. Whether a source
// lies by rows or by channels, a warp then reads and writes whole sectors.
constexpr int ROWS_TOGETHER = 16;

struct Pack {
  T* y;
  Divisor unit;   // in rows
  Divisor parts;  // vectors in a row
  const float* mean;
  const float* scale;
  Round* table;
};

// Where a row is one sample, a thread takes VECTOR rows of a unit.
extern "C" __global__ void __launch_bounds__(THREADS)
pack_samples(const Pack pack, const Round round) {
  round.publish(pack.table);
  const i64 packed_row = thread_index() * VECTOR, unit = pack.unit.quotient(packed_row);
  if (unit >= round.units) return;

  const Segment segment = round.holding(pack.table, unit);
  const i64 row = packed_row - segment.start * pack.unit.value;
  float values[VECTOR];
  segment.read([&](int i) { return Cell{row + i, 0, row + i < segment.length}; }, 1, values);
  store(pack.y + packed_row, values);
}

extern "C" __global__ void __launch_bounds__(THREADS) pack(const Pack pack, const Round round) {
  round.publish(pack.table);
  i64 group = thread_index() / ROWS_TOGETHER;
  const int inner = pack.parts.split(group) * VECTOR, row_size = pack.parts.value * VECTOR;
  const i64 packed_row = group * ROWS_TOGETHER + threadIdx.x % ROWS_TOGETHER;
  const i64 unit = pack.unit.quotient(packed_row);
  if (unit >= round.units) return;

  const Segment segment = round.holding(pack.table, unit);
  const i64 row = packed_row - segment.start * pack.unit.value;
  float values[VECTOR] = {};
  if (row < segment.length) {
    segment.read([&](int i) { return Cell{row, inner + i, true}; }, row_size, values);
    if (NORMALIZE) normalize(pack.mean + inner, pack.scale + inner, values);
  }
  store(pack.y + packed_row * row_size + inner, values);
}
