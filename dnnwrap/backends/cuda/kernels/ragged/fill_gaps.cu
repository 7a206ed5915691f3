// Put padding in the rows between the items of a packed tensor. Macro: T.
#include "../include/common.cuh"
#include "../include/round.cuh"

struct Gaps {
  T* y;
  i64 rows, row_size;
  const Round* table;
  i64 offset, stride;  // y has (length + offset) / stride rows for a piece of that length
  i64 unit;            // in rows of y
  double value;
};

// A block takes an item at a time. The grid cannot depend on the items, since a replay keeps it.
extern "C" __global__ void fill_gaps(const Gaps gaps) {
  const Round& round = *gaps.table;
  const float value[1] = {float(gaps.value)};
  for (i64 item = blockIdx.x; item < round.items; item += gridDim.x) {
    const Segment segment = round.item(item);
    const i64 rows = segment.rows(gaps.offset, gaps.stride);
    const i64 start = (segment.start * gaps.unit + rows) * gaps.row_size;
    const i64 end = min((segment.start + segment.pitch) * gaps.unit, gaps.rows) * gaps.row_size;
    for (i64 i = start + threadIdx.x; i < end; i += blockDim.x) store(gaps.y + i, value);
  }
}
