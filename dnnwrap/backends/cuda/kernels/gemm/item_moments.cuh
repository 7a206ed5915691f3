// The moments that item_stats.cu joins, taken from a GEMM's results while they are in registers.
// A warpgroup's pixels are one chunk. Macros: HAS_STD, PLANES, and the items'.
#include "../include/items.cuh"
#include "../include/pipeline.cuh"

struct Pooling {
  float* moments;  // (chunk, plane, channel)
  Items items;
};

// Over the 8 lanes that have the same run. Each gets value number lane / 4: at each exchange, it
// keeps half of its values, and adds another lane's to them.
DEVICE float sum_rows(float (&values)[RUN]) {
#pragma unroll
  for (int kept = RUN / 2; kept; kept /= 2) {
    const bool keeps_last = threadIdx.x & 4 * kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float first = values[i], last = values[kept + i];
      values[i] = keeps_last ? last : first;
      values[i] += __shfl_xor_sync(~0u, keeps_last ? first : last, 4 * kept);
    }
  }
  return values[0];
}

// One warpgroup's, all of whose threads call each function. Thread c gathers channel c.
struct ItemMoments {
  float by_warp[4][BLOCK_N];
  alignas(16) float means[BLOCK_N];

  // Of the chunk that starts at this pixel and channel.
  template <int BANDS>
  DEVICE void gather(const Pooling& pooling, int channels, i64 pixel, int channel,
                     const float (&acc)[BANDS][BLOCK_N / 2]) {
    const int own = threadIdx.x % 128, lane_row = own / 32 * 16 + own % 32 / 4;
    pooling.items.for_each_share(pixel, [&](i64 chunk, int begin, int count) {
      float planes[2] = {sum<false>(acc, lane_row - begin, count) / count};
      if (HAS_STD && own < BLOCK_N) means[own] = planes[0];
      sync_warpgroup(warpgroup());
      if (HAS_STD) planes[1] = sum<true>(acc, lane_row - begin, count), sync_warpgroup(warpgroup());

      if (own >= BLOCK_N || channel + own >= channels) return;
      float* target = pooling.moments + chunk * PLANES * channels + channel;
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) target[plane * channels + own] = planes[plane];
    });
  }

 private:
  // Over an item's rows, from whose first the lane's is so far: of the results, or of their squared
  // distances from the mean. The warpgroup must meet again before the next.
  template <bool OF_SQUARES, int BANDS>
  DEVICE float sum(const float (&acc)[BANDS][BLOCK_N / 2], int first_row, unsigned count) {
    const int lane = threadIdx.x % 32, own = min(int(threadIdx.x % 128), BLOCK_N - 1);
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      const int first = span * SPAN + lane % 4 * RUN;
      float centres[RUN], sums[RUN] = {};
      load_or_zero(OF_SQUARES, means + first, centres);
#pragma unroll
      for (int i = 0; i < 2 * BANDS * RUN; ++i) {
        const int row = i / RUN, v = i % RUN;
        const float value = acc[row / 2][acc_index(span, row % 2, v)], away = value - centres[v];
        if (first_row + row_offset<64>(row) < count) sums[v] += OF_SQUARES ? away * away : value;
      }
      by_warp[threadIdx.x % 128 / 32][first + lane / 4] = sum_rows(sums);
    }
    sync_warpgroup(warpgroup());
    return (by_warp[0][own] + by_warp[1][own]) + (by_warp[2][own] + by_warp[3][own]);
  }
};
