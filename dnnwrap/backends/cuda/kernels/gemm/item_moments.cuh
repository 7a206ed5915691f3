// The moments that item_stats.cu joins, taken from a GEMM's results while they are in registers.
// A warpgroup's pixels are one chunk. When WEIGHTED, the results are the logits.
// Macros: HAS_STD, WEIGHTED, PLANES, and the items'.
#include "../include/items.cuh"
#include "../include/pipeline.cuh"

struct Pooling {
  const T* values;  // that the logits weight
  float* moments;   // (chunk, plane, channel)
  Items items;
};

// A lane's share of `values`, as it was loaded.
template <int BANDS>
struct Weighted {
  uint4 words[2 * BANDS][SPANS];

  DEVICE void load(const Pooling& pooling, const Output& output, i64 used, i64 pixel, int channel) {
#pragma unroll
    for (int i = 0; i < 2 * BANDS * SPANS; ++i) {
      const int row = i / SPANS, first = channel + i % SPANS * SPAN + threadIdx.x % 4 * RUN;
      const i64 own = PixelPair::from(pixel + row / 2 * 64)[row % 2];
      const T* source = pooling.values + own * output.channels + first;
      const bool exists = own < used && first < int(output.channels);
      words[row][i % SPANS] = exists ? *reinterpret_cast<const uint4*>(source) : uint4{};
    }
  }

  DEVICE float at(int row, int span, int value) const {
    T run[RUN];
    memcpy(run, &words[row][span], sizeof run);
    return to_float(run[value]);
  }
};

// One warpgroup's, all of whose threads call each function. Thread c gathers channel c.
struct ItemMoments {
  float by_warp[4][BLOCK_N];
  alignas(16) float shared[BLOCK_N];

  // Of the chunk that starts at this pixel and channel. It spoils logits.
  template <int BANDS>
  DEVICE void gather(const Pooling& pooling, int channels, i64 pixel, int channel,
                     float (&acc)[BANDS][BLOCK_N / 2], const Weighted<BANDS>& weighted) {
    const Items& items = pooling.items;
    const int own = threadIdx.x % 128, lane_row = own / 32 * 16 + own % 32 / 4;
    for (int number = items.holding(pixel); number < items.count(); ++number) {
      const Span whole = items[number].pixels;
      if (whole.begin >= pixel + CHUNK) break;
      const int begin = max(whole.begin - pixel, i64(0));
      const int count = max(min(whole.end - pixel, i64(CHUNK)), i64(0)) - begin;
      if (count <= 0) continue;

      const Rows<BANDS> rows = {acc, weighted, lane_row - begin, count};
      float top = 0, weight = count, squares = 0;
      if (WEIGHTED) {
        top = reduce<true>(rows, [](float logit, float, float) { return logit; });
        share(top);
        weight = reduce(rows, [](float& logit, float, float most) {
          return logit = power_of_two((logit - most) * 1.44269504f);
        });
        sync_warpgroup(warpgroup());
      }
      const float sum = reduce(rows, [](float w, float x, float) { return WEIGHTED ? w * x : x; });
      const float mean = weight == 0 ? 0 : sum / weight;
      share(mean);
      if (HAS_STD) {
        squares = reduce(rows, [](float w, float x, float centre) {
          return (WEIGHTED ? w : 1) * (x - centre) * (x - centre);
        });
        sync_warpgroup(warpgroup());
      }

      if (own >= BLOCK_N || channel + own >= channels) continue;
      const i64 chunk = pixel / CHUNK + number;
      float* target = pooling.moments + chunk * PLANES * channels + channel + own;
      const float planes[] = {mean, squares, weight, top};
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) target[plane * channels] = planes[plane];
    }
  }

 private:
  // Those of a lane that are one item's.
  template <int BANDS>
  struct Rows {
    float (&acc)[BANDS][BLOCK_N / 2];
    const Weighted<BANDS>& weighted;
    int first, count;  // the lane's first, from the item's first in the chunk

    DEVICE bool has(int row) const { return unsigned(first + row / 2 * 64 + row % 2 * 8) < count; }
  };

  // For the next reduction's terms.
  DEVICE void share(float value) {
    if (threadIdx.x % 128 < BLOCK_N) shared[threadIdx.x % 128] = value;
    sync_warpgroup(warpgroup());
  }

  // The sum or the largest of term(result, value, what was shared for its channel).
  // The warpgroup must meet again before the next.
  template <bool IS_LARGEST = false, int BANDS, typename Term>
  DEVICE float reduce(const Rows<BANDS>& rows, Term term) {
    const int lane = threadIdx.x % 32, own = min(int(threadIdx.x % 128), BLOCK_N - 1);
    const auto join = [](float a, float b) { return IS_LARGEST ? larger(a, b) : a + b; };
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      const int first = span * SPAN + lane % 4 * RUN;
      float known[RUN], values[RUN];
      load(shared + first, known);
      for (float& each : values) each = IS_LARGEST ? LOWEST : 0;
#pragma unroll
      for (int i = 0; i < 2 * BANDS * RUN; ++i) {
        const int row = i / RUN, v = i % RUN;
        float& result = rows.acc[row / 2][acc_index(span, row % 2, v)];
        const float value = WEIGHTED ? rows.weighted.at(row, span, v) : result;
        if (rows.has(row)) values[v] = join(values[v], term(result, value, known[v]));
      }
      // At each exchange, a lane keeps half of its values, and joins another lane's to them.
#pragma unroll
      for (int kept = RUN / 2; kept; kept /= 2) {
        const bool keeps_last = lane & 4 * kept;
#pragma unroll
        for (int i = 0; i < kept; ++i) {
          const float given = keeps_last ? values[i] : values[kept + i];
          values[i] = join(keeps_last ? values[kept + i] : values[i],
                           __shfl_xor_sync(~0u, given, 4 * kept));
        }
      }
      by_warp[threadIdx.x % 128 / 32][first + lane / 4] = values[0];
    }
    sync_warpgroup(warpgroup());
    return join(join(by_warp[0][own], by_warp[1][own]), join(by_warp[2][own], by_warp[3][own]));
  }
};
