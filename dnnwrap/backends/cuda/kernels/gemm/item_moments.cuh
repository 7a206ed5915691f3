// The moments that item_stats.cu joins, taken from a GEMM's results while they are in registers.
// A warpgroup's pixels are one chunk. Macros: HAS_STD, PLANES, and the items'.
#include "../include/items.cuh"
#include "../include/pipeline.cuh"

struct Pooling {
  float* moments;  // (chunk, plane, channel)
  Items items;
};

// One warpgroup's, all of whose threads call each function. Thread c gathers channel c.
struct ItemMoments {
  float by_warp[4][BLOCK_N];
  alignas(16) float means[BLOCK_N];

  // Of the chunk that starts at this pixel and channel.
  template <int BANDS>
  DEVICE void gather(const Pooling& pooling, int channels, i64 pixel, int channel,
                     const float (&acc)[BANDS][BLOCK_N / 2]) {
    const Items& items = pooling.items;
    const int own = threadIdx.x % 128, lane_row = own / 32 * 16 + own % 32 / 4;
    for (int number = items.holding(pixel); number < items.count(); ++number) {
      const Span whole = items[number].pixels;
      if (whole.begin >= pixel + CHUNK) break;
      const int begin = max(whole.begin - pixel, i64(0));
      const int count = max(min(whole.end - pixel, i64(CHUNK)), i64(0)) - begin;
      if (count <= 0) continue;

      float planes[2] = {sum<false>(acc, lane_row - begin, count) / count};
      if (HAS_STD && own < BLOCK_N) means[own] = planes[0];
      sync_warpgroup(warpgroup());
      if (HAS_STD) planes[1] = sum<true>(acc, lane_row - begin, count), sync_warpgroup(warpgroup());

      if (own >= BLOCK_N || channel + own >= channels) continue;
      float* target = pooling.moments + (pixel / CHUNK + number) * PLANES * channels + channel;
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) target[plane * channels + own] = planes[plane];
    }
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
      by_warp[threadIdx.x % 128 / 32][first + lane / 4] =
          join_rows(sums, [](float a, float b) { return a + b; });
    }
    sync_warpgroup(warpgroup());
    return (by_warp[0][own] + by_warp[1][own]) + (by_warp[2][own] + by_warp[3][own]);
  }
};
