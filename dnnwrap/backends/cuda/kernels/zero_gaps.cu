// Zero the rows between the items of a packed tensor. Macro: T.
#include "common.cuh"

struct Gaps {
  T* y;
  i64 rows, row_size;
  const Items* input_items;
  i64 offset, stride;  // y has (length + offset) / stride rows for each item of the input
};

// The grid cannot depend on the items, since a replay keeps it.
extern "C" __global__ void zero_gaps(const Gaps gaps) {
  const Items items = *gaps.input_items;
  const i64 pitch = items.pitch / gaps.stride;
  const i64 length = (items.length + gaps.offset) / gaps.stride;
  const i64 gap_size = (pitch - length) * gaps.row_size;
  for (i64 i = thread_index(); i < items.number * gap_size; i += i64(gridDim.x) * blockDim.x) {
    const i64 element = (i / gap_size * pitch + length) * gaps.row_size + i % gap_size;
    if (element < gaps.rows * gaps.row_size) gaps.y[element] = T{};
  }
}
