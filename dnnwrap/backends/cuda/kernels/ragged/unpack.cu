// Scatter the packed result to a micro-batch's targets: epilogue(x) + positions, and zero as
// padding.
// Macros: POSITIONS, PER_ITEM, VECTOR, STEPS, the epilogue's, and PIXELS_TOGETHER: neighbouring
// threads take that many pixels, and then the next vector of each.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"
#include "../include/segment_table.cuh"

constexpr int THREADS = 256;

struct Args {
  const T* x;
  Divisor lanes;  // threads that share a pixel; each takes STEPS vectors of its channels
  Divisor columns;
  i64 channels, alignment;
  Epilogue epilogue;
  const T* positions;
  const SegmentTable* table;
};

// The padding's size is not the plan's to know, so the grid strides over what there is to write.
extern "C" __global__ void __launch_bounds__(THREADS)
unpack(const bool triggers, const Args unpack, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  const i64 pixels = header.written * unpack.columns.value;
  const i64 groups = (pixels + PIXELS_TOGETHER - 1) / PIXELS_TOGETHER;
  const i64 count = groups * PIXELS_TOGETHER * unpack.lanes.value;
  for (i64 index = thread_index(); index < count; index += i64(gridDim.x) * THREADS) {
    i64 group = index / PIXELS_TOGETHER;
    const int first_channel = unpack.lanes.divmod(group) * VECTOR;
    i64 written = group * PIXELS_TOGETHER + index % PIXELS_TOGETHER;
    if (PIXELS_TOGETHER > 1 && written >= pixels) continue;
    const int channel_step = unpack.lanes.value * VECTOR;
    const i64 column = unpack.columns.divmod(written);
    const Segment segment = header.writing(unpack.table, written);
    const i64 row = written - segment.written_before;

    float values[STEPS][VECTOR] = {};
    if (row < segment.valid) {
      // With one row for each item, those that are written before it count the items.
      const i64 from = PER_ITEM ? written : segment.start * unpack.alignment + segment.skip + row;
      const Pixel pixel = PER_ITEM ? Pixel{from, 0, 0} : Pixel{0, from, column};
      const T* source = unpack.x + (from * unpack.columns.value + column) * unpack.channels;
      const T* positions = unpack.positions + (segment.position + row) * unpack.channels;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const int channel = first_channel + step * channel_step;
        load(source + channel, values[step]);
        unpack.epilogue.apply(pixel, channel, values[step]);
        if (POSITIONS) add(positions + channel, values[step]);
      }
    }

    char* target =
        segment.target + row * header.target_row_stride + column * header.target_column_stride;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int channel = first_channel + step * channel_step;
      if (header.is_dense) {
        store(reinterpret_cast<T*>(target) + channel, values[step]);
        continue;
      }
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const float value[1] = {values[step][i]};
        store(reinterpret_cast<T*>(target + (channel + i) * header.target_channel_stride), value);
      }
    }
  }
}
