// Put padding in the halo: the rows between the items of a packed tensor. Macro: T.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

struct Args {
  T* y;
  i64 rows, row_size;
  const SegmentTable* table;
  i64 offset, stride;  // y has (length + offset) / stride rows for a segment of that length
  i64 alignment;       // rows of y in a unit
  double value;
};

// A block takes an item at a time. The grid cannot depend on the items, since a replay keeps it.
extern "C" __global__ void fill_halo(const Args halo) {
  const SegmentTable& header = *halo.table;
  const float value[1] = {float(halo.value)};
  for (i64 item = blockIdx.x; item < header.items; item += gridDim.x) {
    const Segment segment = header.item(item);
    const i64 rows = segment.rows(halo.offset, halo.stride);
    const i64 start = (segment.start * halo.alignment + rows) * halo.row_size;
    const i64 end =
        min((segment.start + segment.padded_length) * halo.alignment, halo.rows) * halo.row_size;
    for (i64 i = start + threadIdx.x; i < end; i += blockDim.x) store(halo.y + i, value);
  }
}
