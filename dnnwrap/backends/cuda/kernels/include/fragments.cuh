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

// Joins the 8 lanes that have the same run, and gives each its value number lane / 4. At each
// exchange, a lane keeps half of its values, and joins another lane's to them.
template <typename Value, typename Join>
DEVICE Value join_rows(Value (&values)[RUN], Join join) {
#pragma unroll
  for (int kept = RUN / 2; kept; kept /= 2) {
    const bool keeps_last = threadIdx.x & 4 * kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      float words[2][sizeof(Value) / 4];
      memcpy(words[0], values + i, sizeof(Value));
      memcpy(words[1], values + kept + i, sizeof(Value));
#pragma unroll
      for (int w = 0; w < sizeof(Value) / 4; ++w) {
        const float given = words[0][w], other = words[1][w];
        words[0][w] = keeps_last ? other : given;
        words[1][w] = __shfl_xor_sync(~0u, keeps_last ? given : other, 4 * kept);
      }
      Value pair[2];
      memcpy(pair, words, sizeof pair);
      values[i] = join(pair[0], pair[1]);
    }
  }
  return values[0];
}
