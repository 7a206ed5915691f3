// A pointwise convolution of a micro-batch's sources and its GLU, in place of packing them. With
// IS_PADDED, the streams are first padded or cropped at their start.
// Macros: IS_PADDED, SOURCE_TYPE (T's), SHARED_BYTES, and those of few_rows.cuh and the epilogue.
#include "../include/epilogue.cuh"
#include "few_rows.cuh"
#include "push.cuh"

constexpr int THREADS = 256, BANDS = 2, ROWS = BANDS * BAND, LANES = THREADS / ROWS;
constexpr int CHANNELS = THREADS / 32 * 8;  // of y, in a block

struct Args {
  Gather gather;
  SegmentTable* table;
  const T* weights;
  const T* bias;
  T* y;
  i64 rows, channels;  // of y
  Divisor slices;      // of its channels
};

static_assert(ROWS * sizeof(Row) <= SHARED_BYTES, "too little shared memory");

// LANES threads share a row.
DEVICE void pack_row(const Args& args, const SegmentTable& header, i64 packed_row, Row& target) {
  const Divisor& alignment = args.gather.packing.alignment;
  const Segment segment = header.holding(args.table, alignment.quotient(packed_row));
  i64 row = packed_row - segment.start * alignment.value;
  uint4 padding = {};
  bool is_there = row < segment.length;
  if (IS_PADDED) {
    const Push<RUN> push(args.gather, segment, RUNS);
    row += push.origin - push.first_row;
    is_there = row >= 0 && row < push.end_row - push.first_row;
    padding = push.padding;
  }

  const char* const source = segment.source + row * segment.row_stride;
  const bool is_plain = segment.type == SOURCE_TYPE && segment.inner_stride == sizeof(T) &&
                        reinterpret_cast<u64>(source) % sizeof(uint4) == 0;
  if (is_there && is_plain && row >= segment.saved_rows && row < segment.sounding()) {
    for (int run = threadIdx.x % LANES; run < RUNS; run += LANES) {
      cp_async_or_zero<sizeof(uint4)>(true, &target.runs[run], source + run * sizeof(uint4));
    }
    return;
  }
#pragma unroll 1
  for (int run = threadIdx.x % LANES; run < RUNS; run += LANES) {
    float values[RUN];
    segment.read([&](int i) { return Cell{row, run * RUN + i, is_there}; }, IN_CHANNELS, values);
    target.runs[run] = is_there ? rounded_word<T>(values) : padding;
  }
}

// A warp's first tile is 8 channels of y, and its second their gates.
extern "C" __global__ void __launch_bounds__(THREADS)
pack_glu(const bool triggers, const __grid_constant__ Args args, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  header.publish(args.table);
  i64 tile = blockIdx.x;
  const int first = args.slices.divmod(tile) * CHANNELS + threadIdx.x / 32 * 8;
  const i64 used = min(header.units * args.gather.packing.alignment.value, args.rows);
  const i64 top = tile * ROWS;
  if (top >= used) return;

  const int channels = args.channels, own = first + threadIdx.x % 4 * 2;
  const bool has_channels = first < channels;
  Weights<SPANS> weights;
  weights.fetch(args.weights, [&](int is_gate, int column) {
    return has_channels ? is_gate * channels + first + column : -1;
  });
  float bias[2][2];
  load_or_zero(BIAS && has_channels, args.bias + own, bias[0]);
  load_or_zero(BIAS && has_channels, args.bias + channels + own, bias[1]);

  Row* const rows = reinterpret_cast<Row*>(dynamic_shared());
  const int packed = threadIdx.x / LANES;
  if (top + packed < used) pack_row(args, header, top + packed, rows[packed]);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();

#pragma unroll
  for (int band = 0; band < BANDS; ++band) {
    float acc[2][4] = {};
    weights.multiply(acc, rows + band * BAND);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float gate = activation::sigmoid(acc[1][2 * half + i] + bias[1][i]);
        values[i] = (acc[0][2 * half + i] + bias[0][i]) * gate;
      }
      const i64 row = top + row_offset<BAND>(2 * band + half) + threadIdx.x % 32 / 4;
      if (has_channels && row < used) store(args.y + row * channels + own, values);
    }
  }
}
