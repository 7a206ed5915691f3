// A GEMM of so few rows that its time is the latency of its loads. The rows lie in shared memory,
// and each warp's weights go straight to its registers.
// Macros: T, IN_CHANNELS (a multiple of RUN).
#include "../include/fragments.cuh"

constexpr int BAND = 16;  // rows
constexpr int SPANS = (IN_CHANNELS + SPAN - 1) / SPAN;
constexpr int RUNS = IN_CHANNELS / RUN, SPAN_RUNS = SPAN / RUN;

// An odd number of spans long, so that neighbouring rows lie in different banks.
struct Row { uint4 runs[(SPANS | 1) * SPAN_RUNS]; };

// So many spans of a warp's two tiles of 8 channels.
template <int DEPTH>
struct Weights {
  uint4 runs[2][DEPTH];

  // channel(tile, column) is negative where there is none.
  template <typename Channels>
  DEVICE void fetch(const T* weights, Channels channel, int first_span = 0) {
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; ++i) {
      const int tile = i % 2, span = i / 2, own = channel(tile, threadIdx.x % 32 / 4);
      const int run = (first_span + span) * SPAN_RUNS + threadIdx.x % 4;
      runs[tile][span] = {};
      if (own >= 0 && run < RUNS) {
        runs[tile][span] = reinterpret_cast<const uint4*>(weights)[own * RUNS + run];
      }
    }
  }

  DEVICE void multiply(float (&acc)[2][4], const Row* band, int first_span = 0) const {
    const Row* const upper = band + threadIdx.x % 32 / 4;
#pragma unroll
    for (int span = 0; span < DEPTH; ++span) {
      const int run = (first_span + span) * SPAN_RUNS + threadIdx.x % 4;
      uint4 pair[2] = {};
      if (run < RUNS) pair[0] = upper[0].runs[run], pair[1] = upper[BAND / 2].runs[run];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) mma_runs(acc[tile], pair[0], pair[1], runs[tile][span]);
    }
  }
};
