// A convolution as an implicit GEMM on sm_90. TMA gathers each tap of a tile's windows, with its
// padding, one line of channels a step. It counts in halves, whatever x holds.
#include "pipeline.cuh"

struct Im2col {
  Window rows, columns;
  Pixels pixels;
  i64 halves;  // in a pixel of x
  Divisor steps_per_tap, kernel_columns;

  // x goes this far into each stage. begin_stage(step, its place along the weights) claims one.
  template <typename Stages, typename Begin>
  DEVICE void fill_stages(const TensorMap& x, const WorkTile& work, Stages& ring, int offset,
                          Begin begin_stage) const {
    const int skipped = blockIdx.x % MULTICAST * (BLOCK_M / MULTICAST);
    const Pixel first = pixels[work.first_pixel + skipped];
    const int top = rows.position(first.row, 0), left = columns.position(first.column, 0);
    const int item = first.item, channels = halves, width = columns.size;
    i64 tap = work.begin;
    int channel = steps_per_tap.divmod(tap) * BLOCK_K;
    int column = kernel_columns.divmod(tap), row = tap;
    for (int step = work.begin; step < work.end; ++step, ++ring.count) {
      begin_stage(step, (row * width + column) * channels + channel);
      tma_load_im2col<MULTICAST>(ring.stage() + offset + skipped * ROW_BYTES, x, ring.full(),
                                 channel, left, top, item, column * int(columns.dilation),
                                 row * int(rows.dilation));
      if ((channel += BLOCK_K) < channels) continue;
      channel = 0;
      if (++column == width) column = 0, ++row;
    }
  }
};
