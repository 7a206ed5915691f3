// Where the tensor cores' accumulators go: through the epilogue to y, on through an expression if
// that has RESULTS, or with UNPACK to a micro-batch's targets. With WRITES_PARTIALS, each split's
// partial sums go to the workspace, and split_k_reduce.cu does the rest.
// Macros: UNPACK, POSITIONS, WRITES_PARTIALS, VECTOR (that divides y's channels), WHOLE_TILES (if
// no tile reaches past them), and the epilogue's and the expression's.
#include "common.cuh"
#include "epilogue.cuh"
#include "expression.cuh"
#include "fragments.cuh"
#include "segment_table.cuh"

// For a caller of `write_tile` that wants no results.
struct Discard {
  DEVICE void operator()(int, int, Number) const {}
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

  // Sets a lane's accumulators of WIDTH spans to the bias and the residual of its two pixels in the
  // band from this one. Their loads then go out together, and cost the epilogue nothing.
  template <int WIDTH>
  DEVICE void start_band(i64 used, i64 pixel, int channel, Number (&acc)[WIDTH * 16]) const {
    pixel += threadIdx.x % 32 / 4, channel += threadIdx.x % 4 * RUN;
    const i64 own[2] = {min(pixel, used - 1), min(pixel + 8, used - 1)};  // so no load needs a test
#pragma unroll
    for (int i = 0; i < 2 * WIDTH; ++i) {
      const int span = i / 2, half = i % 2, first = channel + span * SPAN;
      Number values[RUN];
      load_or_zero(BIAS && has(first), bias + first, values);
      const T* added = residual + own[half] * residual_pitch + channel;
      if (RESIDUAL) add_if(has(first), added + span * SPAN, values);
      if (RESULTS > 0 && has(first)) expression.prefetch(own[half], first);
#pragma unroll
      for (int v = 0; v < RUN; ++v) acc[acc_index(span, half, v)] = values[v];
    }
  }

  // Finishes COUNT runs of N channels of one pixel, which start SPAN apart.
  template <bool IS_STARTED = false, int COUNT, int N>
  DEVICE void write(const SegmentTable& header, Target to, int first,
                    const Number (&acc)[COUNT][N]) const {
    constexpr int VECTORS = N / VECTOR;
    const auto channel = [&](int i) { return first + i / VECTORS * SPAN + i % VECTORS * VECTOR; };
    Vector vectors[COUNT * VECTORS];
#pragma unroll
    for (int i = 0; i < COUNT * VECTORS; ++i) {
      memcpy(vectors[i].values, &acc[i / VECTORS][i % VECTORS * VECTOR], sizeof vectors[i].values);
      const bool exists = has(channel(i));
      finish<IS_STARTED>(exists, to, channel(i), fetch(to, channel(i)),
                         expression.tables<VECTOR>(exists, channel(i)), vectors[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT * VECTORS; ++i) {
      if (has(channel(i))) emit(header, to, channel(i), vectors[i]);
    }
  }

  DEVICE Number* partial_sum(i64 split, i64 pixel, int channel) const {
    return partial_sums + (split * pixels + pixel) * ((channels + RUN - 1) / RUN * RUN) + channel;
  }

  // A lane's share of BANDS bands by WIDTH spans, from this channel. pixel(row) is one of its
  // pixels, two to a band, and acc(band, i) one of its accumulators. keep(band, i, value) takes the
  // last result in its place, before that is rounded.
  template <int BANDS, int WIDTH, bool IS_STARTED, typename Pixels, typename Acc,
            typename Keep = Discard>
  DEVICE void write_tile(const SegmentTable& header, i64 used, i64 split, Pixels pixel, int channel,
                         Acc acc, Expression::Run run = {}, Keep keep = {}) const {
    // These rows share the loads of their channels' tables, and their other loads go out together.
    constexpr int ROWS = BANDS % 2 ? 2 * BANDS : 4;
    channel += threadIdx.x % 4 * RUN;
#pragma unroll
    for (int top = 0; top < 2 * BANDS; top += ROWS) {
      Target to[ROWS];
#pragma unroll
      for (int row = 0; row < ROWS * !WRITES_PARTIALS; ++row) {
        to[row] = target(header, pixel(top + row), used, run);
      }
      // A load behind a store waits for it, so all go ahead where the registers allow.
      constexpr int PARTS = WIDTH * RUN / PART, ALL_WORDS = PARTS * ROWS * Expression::FETCHES;
      constexpr bool FETCHES_AHEAD = !WRITES_PARTIALS && ALL_WORDS <= MOST_AHEAD;
      const auto first_of = [&](int i) { return channel + i / RUN * SPAN + i % RUN; };
      Expression::Fetched<VECTOR> ahead[PARTS][ROWS];
#pragma unroll
      for (int i = 0; i < PARTS * ROWS * FETCHES_AHEAD; ++i) {
        ahead[i / ROWS][i % ROWS] = fetch(to[i % ROWS], first_of(i / ROWS * PART));
      }
#pragma unroll
      for (int i = 0; i < WIDTH * RUN; i += PART) {
        const int span = i / RUN, first = first_of(i);
        const auto index = [&](int row, int v) { return acc_index(span, row % 2, i % RUN + v); };
        if constexpr (WRITES_PARTIALS) {
#pragma unroll
          for (int row = top; row < top + ROWS; ++row) {
            Number values[PART];
#pragma unroll
            for (int v = 0; v < PART; ++v) values[v] = acc(row / 2, index(row, v));
            const bool exists = pixel(row) < used && has(channel + span * SPAN);
            if (exists) store(partial_sum(split, pixel(row), first), values);
          }
        } else {
          const auto tables = expression.tables<VECTOR>(has(first), first);
          Vector vectors[ROWS];
#pragma unroll
          for (int row = 0; row < ROWS; ++row) {
            Vector& own = vectors[row];
#pragma unroll
            for (int v = 0; v < VECTOR; ++v) own.values[v] = acc((top + row) / 2, index(row, v));
            const auto fetched = FETCHES_AHEAD ? ahead[i / PART][row] : fetch(to[row], first);
            finish<IS_STARTED>(has(first) && to[row].start, to[row], first, fetched, tables, own);
#pragma unroll
            for (int v = 0; v < VECTOR; ++v) keep((top + row) / 2, index(row, v), own.last(v));
          }
#pragma unroll
          for (int row = 0; row < ROWS; ++row) {
            if (has(first) && to[row].start) emit(header, to[row], first, vectors[row]);
          }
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
      const Segment segment = header.item(table, item);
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
  static constexpr int PART = WRITES_PARTIALS ? 4 : VECTOR;  // values that one instruction stores
  static constexpr int MOST_AHEAD = 8;                       // words, of up to four registers

  struct Vector {
    Number values[VECTOR];
    Expression::Results<VECTOR> results;

    DEVICE Number last(int v) const {
      if constexpr (RESULTS > 0) return results[RESULTS - 1][v];
      return values[v];
    }
  };

  DEVICE Expression::Fetched<VECTOR> fetch(const Target& to, int channel) const {
    return expression.fetch<VECTOR>(has(channel) && to.start, to.place, channel);
  }

  // The epilogue and the expression. They store nothing, so the next one's loads need not wait.
  template <bool IS_STARTED>
  DEVICE void finish(bool exists, const Target& to, int channel,
                     const Expression::Fetched<VECTOR>& fetched,
                     const Expression::Tables<VECTOR>& tables, Vector& own) const {
    if (BIAS && !IS_STARTED) add_if(has(channel), bias + channel, own.values);
    if (RESIDUAL && !IS_STARTED) {
      add_if(exists, residual + to.pixel * residual_pitch + channel, own.values);
    }
    activate(own.values);
    if (POSITIONS) add_if(exists, to.positions + channel, own.values);
    if constexpr (RESULTS > 0) expression.evaluate(fetched, tables, own.values, own.results);
  }

  DEVICE void emit(const SegmentTable& header, const Target& to, int channel,
                   const Vector& own) const {
    if constexpr (RESULTS > 0) expression.write(to.place, channel, own.results);
    else put(header, to.start, channel, own.values);
  }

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
};
