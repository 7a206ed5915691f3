// Each channel's sum and sum of squares, taken from a GEMM's tiles as they are written. All of a
// block's tiles must have the same channels. Each block leaves its sums in the workspace, and the
// last to finish adds them, in one order whichever block that is.
#include "../include/pipeline.cuh"

struct Statistics {
  float* results[2];  // the sums, and those of the squares
  double* by_block;   // (block, 2, channel of its tiles)
  unsigned* finished;  // counts the blocks, and is zero again after the last
};

struct PartialStats {
  static constexpr int CONSUMERS = WARPGROUPS * 128, COUNT = 2 * BLOCK_N, IN_FLIGHT = 16;
  double by_warp[CONSUMERS / 32][COUNT];
  bool is_last;

  DEVICE static int consumer() { return threadIdx.x - 128; }

  // The first of the two partial sums of a span that this lane keeps.
  DEVICE double* own(int span) {
    const int lane = threadIdx.x % 32, channel = lane % 4 * RUN + lane / 4 % 4 * 2;
    return &by_warp[consumer() / 32][lane / 16 * BLOCK_N + span * SPAN + channel];
  }

  DEVICE void open() {
    for (int span = 0; span < SPANS; ++span) own(span)[0] = own(span)[1] = 0;
  }

  // A warp's 16 pixels, of which so many exist, as `write_tile` numbers them.
  DEVICE void add(i64 pixels, const float (&results)[BLOCK_N / 2]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      float values[2 * RUN];
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        const float* first = results + span * 16 + i / 2 * 4 + i % 2;
        const unsigned word = round_pair(lane / 4 < pixels ? first[0] : 0,
                                         lane / 4 + 8 < pixels ? first[2] : 0, AS<T>);
        T pair[2];
        memcpy(pair, &word, sizeof pair);
        const float upper = to_float(pair[0]), lower = to_float(pair[1]);
        values[i] = upper + lower;
        values[RUN + i] = upper * upper + lower * lower;
      }
      // At each exchange, a lane keeps half of its values, and adds another lane's to them.
#pragma unroll
      for (int kept = RUN; kept > 1; kept /= 2) {
        const bool keeps_last = lane & 2 * kept;
#pragma unroll
        for (int i = 0; i < kept; ++i) {
          const float given = keeps_last ? values[i] : values[kept + i];
          values[i] = (keeps_last ? values[kept + i] : values[i]) +
                      __shfl_xor_sync(~0u, given, 2 * kept);
        }
      }
      own(span)[0] += values[0], own(span)[1] += values[1];
    }
  }

  // By all consumers, after their last tile.
  DEVICE void close(const Statistics& task, const TileScheduler& scheduler) {
    sync_consumers();
    for (int i = consumer(); i < COUNT; i += CONSUMERS) {
      double total = 0;
      for (const auto& warp : by_warp) total += warp[i];
      task.by_block[blockIdx.x * COUNT + i] = total;
    }
    sync_consumers();
    if (consumer() == 0) {
      __threadfence();
      is_last = atomicInc(task.finished, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    sync_consumers();
    if (is_last) add_blocks(task, scheduler.output.channels, scheduler.channel_tiles.value);
  }

 private:
  DEVICE static void add_blocks(const Statistics& task, int channels, int tiles) {
    for (int result = consumer(); result < 2 * channels; result += CONSUMERS) {
      const int kind = result >= channels, channel = result - kind * channels;
      const double* sums = task.by_block + kind * BLOCK_N + channel % BLOCK_N;
      double total = 0;
      for (int first = channel / BLOCK_N; first < gridDim.x; first += IN_FLIGHT * tiles) {
        double values[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          const int block = first + i * tiles;
          values[i] = block < gridDim.x ? __ldcg(sums + block * COUNT) : 0;
        }
#pragma unroll
        for (const double value : values) total += value;
      }
      (kind ? task.results[1] : task.results[0])[channel] = total;
    }
  }
};
