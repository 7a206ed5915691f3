// Where the tensor cores' accumulators go: through the epilogue to y, on through an expression if
// that has RESULTS, or with UNPACK to a micro-batch's targets. With WRITES_PARTIALS, each split's
// partial sums go to the workspace, and split_k_reduce.cu does the rest.
// Macros: UNPACK, POSITIONS, WRITES_PARTIALS, VECTOR (that divides y's channels), WHOLE_TILES (if
// no tile reaches past them), and the epilogue's and the expression's.
#include "common.cuh"
#include "epilogue.cuh"
#include "expression.cuh"
#include "segment_table.cuh"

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

// A lane's two pixels.
struct PixelPair {
  i64 first, second;

  // Of a warp's 16 from this one.
  DEVICE static PixelPair from(i64 pixel) {
    return {pixel + threadIdx.x % 32 / 4, pixel + threadIdx.x % 32 / 4 + 8};
  }
  DEVICE i64 operator[](int half) const { return half ? second : first; }
};

struct Output {
  T* y;
  const T* bias;
  const T* residual;
  const T* positions;
  Number* partial_sums;  // (split, pixel, channel), with whole runs of channels
  const SegmentTable* table;    // null unless the tensors are packed
  i64 pixels, channels, y_pitch, residual_pitch;
  Divisor columns, vectors, split_k;  // vectors in a pixel
  Divisor alignment;                  // rows in a unit
  Expression expression;

  struct Target {
    i64 pixel;
    char* start;  // null for a pixel that goes nowhere
    const T* positions;
    Expression::Place place;
  };

  DEVICE bool has(int channel) const { return WHOLE_TILES || channel < int(channels); }

  // The rest of a bucket, past the last item, is left as it is.
  DEVICE i64 used_pixels(const SegmentTable& header) const {
    if (!UNPACK && !table) return pixels;
    return min(pixels, (UNPACK ? header.units : table->units) * alignment.value * columns.value);
  }

  DEVICE Target target(const SegmentTable& header, i64 pixel, i64 used,
                       Expression::Run run = {}) const {
    if (pixel >= used) return {};
    if (!UNPACK) {
      char* start = reinterpret_cast<char*>(y + pixel * y_pitch);
      return {pixel, start, nullptr, expression.place(pixel, run)};
    }
    i64 row = pixel;
    const i64 column = columns.divmod(row);
    const Segment segment = header.holding(table, alignment.quotient(row));
    row -= segment.start * alignment.value + segment.skip;
    if (u64(row) >= u64(segment.valid)) return {};
    return {pixel, start_of(header, segment, row, column),
            positions + (segment.position + row) * channels};
  }

  // Sets a lane's accumulators of WIDTH spans, as `write_tile` numbers them, to the bias and the
  // residual of its two pixels. Their loads then go out together, and cost the epilogue nothing.
  template <int WIDTH>
  DEVICE void start_tile(i64 used, PixelPair own, int channel,
                         Number (&acc)[WIDTH * 16]) const {
    channel += threadIdx.x % 4 * RUN;
    const i64 last[2] = {min(own[0], used - 1), min(own[1], used - 1)};  // so no load needs a test
#pragma unroll
    for (int i = 0; i < 2 * WIDTH; ++i) {
      const int span = i / 2, half = i % 2, first = channel + span * SPAN;
      Number values[RUN];
      load_or_zero(BIAS && has(first), bias + first, values);
      const T* added = residual + last[half] * residual_pitch + channel;
      if (RESIDUAL) add_if(has(first), added + span * SPAN, values);
      if (RESULTS > 0 && has(first)) expression.prefetch(last[half], first);
#pragma unroll
      for (int v = 0; v < RUN; ++v) acc[acc_index(span, half, v)] = values[v];
    }
  }

  // Finishes COUNT runs of N channels, which start SPAN apart. All loads precede the first store.
  // The accumulators become the last results, before they are rounded.
  template <bool IS_STARTED = false, int COUNT, int N>
  DEVICE void write(const SegmentTable& header, Target to, int first,
                    Number (&acc)[COUNT][N]) const {
    constexpr int VECTORS = N / VECTOR;
    Number values[COUNT * VECTORS][VECTOR];
    Expression::Results<VECTOR> results[COUNT * VECTORS];
#pragma unroll
    for (int i = 0; i < COUNT * VECTORS; ++i) {
      const int channel = first + i / VECTORS * SPAN + i % VECTORS * VECTOR;
      const bool exists = has(channel);
#pragma unroll
      for (int v = 0; v < VECTOR; ++v) values[i][v] = acc[i / VECTORS][i % VECTORS * VECTOR + v];
      if (BIAS && !IS_STARTED) add_if(exists, bias + channel, values[i]);
      if (RESIDUAL && !IS_STARTED) {
        add_if(exists, residual + to.pixel * residual_pitch + channel, values[i]);
      }
      activate(values[i]);
      if (POSITIONS) add_if(exists, to.positions + channel, values[i]);
      if constexpr (RESULTS > 0) {
        expression.evaluate(exists, to.place, channel, values[i], results[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < COUNT * VECTORS; ++i) {
      const int channel = first + i / VECTORS * SPAN + i % VECTORS * VECTOR;
      if (has(channel)) {
        if constexpr (RESULTS > 0) expression.write(to.place, channel, results[i]);
        else put(header, to.start, channel, values[i]);
      }
      const void* last = RESULTS > 0 ? results[i][RESULTS - (RESULTS > 0)] : (void*)values[i];
      memcpy(&acc[i / VECTORS][i % VECTORS * VECTOR], last, sizeof values[i]);
    }
  }

  DEVICE Number* partial_sum(i64 split, i64 pixel, int channel) const {
    return partial_sums + (split * pixels + pixel) * ((channels + RUN - 1) / RUN * RUN) + channel;
  }

  // A lane's share of its two pixels by WIDTH spans, from this channel. `acc_at(i)` is number i of
  // its accumulators. `results` takes them after the epilogue.
  template <int WIDTH, bool IS_STARTED = false, bool IS_CROWDED = false, typename Acc>
  DEVICE void write_tile(const SegmentTable& header, i64 used, i64 split, PixelPair own,
                         int channel, Acc acc_at, Expression::Run run = {},
                         Number* results = nullptr) const {
    constexpr int MOST = WIDTH % 4 == 0 ? 4 : WIDTH % 3 == 0 ? 3 : WIDTH % 2 == 0 ? 2 : 1;
    constexpr int TOGETHER = IS_CROWDED ? 1 : MOST;  // spans whose operands are loaded at once
    channel += threadIdx.x % 4 * RUN;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Target to = WRITES_PARTIALS ? Target{} : target(header, own[half], used, run);
      if (WRITES_PARTIALS ? own[half] >= used : !to.start) continue;
#pragma unroll
      for (int span = 0; span < WIDTH; span += TOGETHER) {
        Number acc[TOGETHER][RUN];
#pragma unroll
        for (int i = 0; i < TOGETHER * RUN; ++i) {
          acc[i / RUN][i % RUN] = acc_at(acc_index(span + i / RUN, half, i % RUN));
        }
        if (WRITES_PARTIALS) write_partial(split, own[half], channel + span * SPAN, acc);
        else write<IS_STARTED>(header, to, channel + span * SPAN, acc);
#pragma unroll
        for (int i = 0; i < TOGETHER * RUN; ++i) {
          if (results) results[acc_index(span + i / RUN, half, i % RUN)] = acc[i / RUN][i % RUN];
        }
      }
    }
  }

  // Zeroes the targets' rows past their valid ones. These threads of every block must call it.
  DEVICE void write_padding(const SegmentTable& header, int thread, int threads) const {
    if (!UNPACK || (header.segment_count == 1 && header.first.valid == header.first.written)) {
      return;
    }
    const int items = header.items, slices = max(1, int(gridDim.x) / items);
    const Number zeros[VECTOR] = {};
    for (i64 part = blockIdx.x; part < i64(items) * slices; part += gridDim.x) {
      const int item = unsigned(part) / slices, slice = unsigned(part) % slices;
      const Segment segment = header.segment_count == 1 ? header.repeat(item) : table->item(item);
      const i64 row_size = columns.value * vectors.value;
      i64 index = segment.valid * row_size + slice * threads + thread;
      for (; index < segment.written * row_size; index += slices * threads) {
        i64 row = index;
        const int channel = vectors.divmod(row) * VECTOR;
        const i64 column = columns.divmod(row);
        put(header, start_of(header, segment, row, column), channel, zeros);
      }
    }
  }

 private:
  DEVICE static char* start_of(const SegmentTable& header, const Segment& segment, i64 row,
                               i64 column) {
    return segment.target + row * header.target_row_stride + column * header.target_column_stride;
  }

  DEVICE static void put(const SegmentTable& header, char* start, int channel,
                         const Number (&values)[VECTOR]) {
    if (!UNPACK || header.is_dense) return store(reinterpret_cast<T*>(start) + channel, values);
    // Unrolled, this rare case would crowd the instruction cache. Registers cannot be indexed in a
    // loop, so the values move up instead.
    Number left[VECTOR];
    memcpy(left, values, sizeof left);
    char* target = start + channel * header.target_channel_stride;
#pragma unroll 1
    for (int done = 0; done < VECTOR; ++done, target += header.target_channel_stride) {
      const Number value[1] = {left[0]};
      store(reinterpret_cast<T*>(target), value);
#pragma unroll
      for (int v = 1; v < VECTOR; ++v) left[v - 1] = left[v];
    }
  }

  template <int COUNT>
  DEVICE void write_partial(i64 split, i64 pixel, int first,
                            const Number (&acc)[COUNT][RUN]) const {
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const int run = first + i / 2 * SPAN;
      const Number* four = acc[i / 2] + i % 2 * 4;
      const Number values[4] = {four[0], four[1], four[2], four[3]};
      if (run < int(channels)) store(partial_sum(split, pixel, run + i % 2 * 4), values);
    }
  }
};
