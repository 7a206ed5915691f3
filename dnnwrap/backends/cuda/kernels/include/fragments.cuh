// How the tensor cores' results lie in a warp's registers.
#include "common.cuh"
#include "ptx/ampere.cuh"

// The tensor cores leave a lane 2 of every 8 columns. With the weights in this order, those are 8
// neighbouring channels of every 32, which it can store without asking any other lane.
constexpr int SPAN = 32, RUN = 8;
DEVICE int channel_in_column(int column) {
  return column / SPAN * SPAN + column % 8 / 2 * RUN + column % SPAN / 8 * 2 + column % 2;
}

// Which of a lane's accumulators holds a value of its run, in its first pixel or its second.
DEVICE constexpr int acc_index(int span, int half, int value) {
  return span * 16 + value / 2 * 4 + half * 2 + value % 2;
}

// A lane has two pixels in each band of a warp's, 8 apart. The bands lie so far apart.
template <int BAND>
DEVICE constexpr int row_offset(int row) { return row / 2 * BAND + row % 2 * 8; }

// Sums over one span of halves, where each lane brings a run of its two pixels and of its column's
// weights. That permutes the terms of both alike, and lets each come in one load.
template <typename Half = T>
DEVICE void mma_runs(float (&acc)[4], uint4 upper, uint4 lower, uint4 weights) {
  const unsigned b[4] = {weights.x, weights.y, weights.z, weights.w};
  mma(acc, {upper.x, lower.x, upper.y, lower.y}, b, AS<Half>);
  mma(acc, {upper.z, lower.z, upper.w, lower.w}, b + 2, AS<Half>);
}
