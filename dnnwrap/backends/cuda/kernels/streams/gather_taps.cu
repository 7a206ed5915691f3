// For each new output of a window along time, copy its taps from the stream's state, from the new
// rows of x, or from the padding. Then move the state on. ops/streams.py has the terms.
// Macros: T, VECTOR, MODE.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

enum Mode { ZEROS, REFLECT, REPLICATE, SYMMETRIC };

constexpr int THREADS = 256, EACH = 4, TILE = THREADS * EACH;

struct Frontier {
  i64 scale, offset;
  Divisor stride;
  i64 times, least_frames;

  DEVICE i64 operator()(i64 frames) const {
    const i64 scaled = frames * scale + offset;
    return frames < least_frames || scaled <= 0 ? 0 : times * stride.quotient(scaled);
  }
};

struct Args {
  const T* x;
  T* y;
  i64 x_rows, y_rows;  // of the tensors, where each tap is a row of y
  Divisor vectors;     // in a row
  Divisor lanes;       // of those, in a slab
  Divisor slabs;       // in a row
  Divisor tiles;       // of y, in a unit
  i64 outputs;         // in a unit
  Divisor taps, stride, spacing;
  i64 dilation, before;
  Frontier x_final, y_final;
  i64 history, offset;
  i64 state_blocks;
  Packing packing;  // whose rule gives the rows of x in a stream that has ended
  double value;
};

// One stream's push. Rows and outputs count from the start of the stream.
struct Push {
  const Args& args;
  const T* x;
  T* state;
  i64 first_row, end_row, first_output;
  i64 first_tap, taps;  // its rows of y
  bool is_kept;
  i64 taps_near_state;  // the first of those, whose windows may read the state

  DEVICE Push(const Args& args, const Segment& segment) : args(args) {
    const i64 added = segment.sounding(), alignment = args.packing.alignment.value;
    char* const slot = (char*)segment.saved_state;
    const bool has_ended = slot && added == 0;
    state = slot ? reinterpret_cast<T*>(slot + args.offset) : nullptr;
    x = args.x + segment.start * alignment * row_size();
    first_row = args.x_final(segment.received);
    end_row = has_ended ? args.packing.rule(segment.received) : args.x_final(segment.received + added);
    const i64 room = min(segment.padded_length * alignment, args.x_rows - segment.start * alignment);
    end_row = min(end_row, first_row + room);
    first_output = args.y_final(segment.received);
    first_tap = segment.start * args.outputs * args.taps.value;
    taps = min(segment.padded_length * args.outputs * args.taps.value, args.y_rows - first_tap);
    const i64 ahead = first_row * args.spacing.value + args.before - first_output * args.stride.value;
    const i64 near = ahead > 0 ? args.stride.quotient(ahead + args.stride.value - 1) : 0;
    // A stream that has ended keeps nothing, so any block may read its state.
    is_kept = slot && !has_ended && args.history > 0;
    taps_near_state = is_kept ? min(near * args.taps.value, taps) : 0;
  }

  DEVICE i64 row_size() const { return args.vectors.value * VECTOR; }

  // The row of x that a row of y copies, or a negative number for padding.
  DEVICE i64 source(i64 row) const {
    const i64 tap = args.taps.divmod(row);
    i64 at = (first_output + row) * args.stride.value - args.before + tap * args.dilation;
    if (args.spacing.value > 1 && (at < 0 || args.spacing.divmod(at))) return -1;
    if (MODE == REPLICATE) at = min(max(at, i64(0)), end_row - 1);
    if ((MODE == REFLECT || MODE == SYMMETRIC) && (at < 0 || at >= end_row)) {
      constexpr int REPEATS = MODE == SYMMETRIC;  // the edge's own row
      const i64 period = max(2 * (end_row - 1 + REPEATS), i64(1));
      at = (at % period + period) % period;
      at = min(at, period - REPEATS - at);
    }
    return at < end_row ? at : -1;
  }

  DEVICE void read(i64 row, i64 vector, bool may_read_state, float (&values)[VECTOR]) const {
    const bool is_new = row >= first_row;
    const bool is_old = may_read_state && state && row >= max(first_row - args.history, i64(0));
    const T* const start = is_new ? x : state + args.history * row_size();
    load_or_zero(is_new || is_old, start + (row - first_row) * row_size() + vector * VECTOR, values);
    if (is_new || is_old) return;
    for (float& each : values) each = args.value;
  }

  DEVICE T* tap(i64 row, i64 vector) const {
    return args.y + (first_tap + row) * row_size() + vector * VECTOR;
  }
};

// Copies a tile's cells, all of which are read before any is written. Cell `index` of `count` is
// read by from(index, values), and to(index) is its place, or null.
template <bool IS_IN_PLACE, typename From, typename To>
DEVICE void copy_tile(i64 start, i64 count, From from, To to) {
  float values[EACH][VECTOR];
  T* targets[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const i64 index = start + i * THREADS + threadIdx.x;
    targets[i] = index < count ? to(index) : nullptr;
    if (targets[i]) from(index, values[i]);
  }
  if (IS_IN_PLACE) __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (targets[i]) store(targets[i], values[i]);
  }
}

// One block does all that touches a slab of a stream's state, so it can move that on in place.
DEVICE void near_state(const Args& args, const Push& push, i64 slab) {
  const auto vector_of = [&](i64& index) { return slab * args.lanes.value + args.lanes.divmod(index); };
  const i64 gathered = push.taps_near_state * args.lanes.value;
  for (i64 start = 0; start < gathered; start += TILE) {
    copy_tile<false>(
        start, gathered,
        [&](i64 row, float(&values)[VECTOR]) {
          const i64 vector = vector_of(row);
          push.read(push.source(row), vector, true, values);
        },
        [&](i64 row) {
          const i64 vector = vector_of(row);
          return vector < args.vectors.value ? push.tap(row, vector) : nullptr;
        });
  }
  const i64 kept = push.end_row > push.first_row ? args.history * args.lanes.value : 0;
  for (i64 start = 0; start < kept; start += TILE) {
    copy_tile<true>(
        start, kept,
        [&](i64 row, float(&values)[VECTOR]) {
          const i64 vector = vector_of(row);
          push.read(push.end_row - args.history + row, vector, true, values);
        },
        [&](i64 row) {
          const i64 vector = vector_of(row);
          return vector < args.vectors.value ? push.state + row * push.row_size() + vector * VECTOR
                                             : nullptr;
        });
  }
}

// The grid cannot depend on the items, since a replay keeps it. Its first blocks take the states,
// and each of the others a tile of y.
extern "C" __global__ void __launch_bounds__(THREADS)
gather_taps(const bool triggers, const __grid_constant__ Args args) {
  wait_for_prior_grid(triggers);
  const SegmentTable* const table = args.packing.table;
  if (blockIdx.x < args.state_blocks) {
    for (i64 index = blockIdx.x; index < table->items * args.slabs.value; index += args.state_blocks) {
      i64 number = index;
      const i64 slab = args.slabs.divmod(number);
      const Push push(args, table->item(number));
      if (push.is_kept) near_state(args, push, slab);
    }
    return;
  }
  i64 unit = blockIdx.x - args.state_blocks;
  const i64 tile = args.tiles.divmod(unit);
  if (unit >= table->units) return;
  const Segment segment = table->holding(table, unit);
  const Push push(args, segment);
  const i64 cells = args.outputs * args.taps.value * args.vectors.value;  // in a unit
  const i64 start = (unit - segment.start) * cells;
  copy_tile<false>(
      start + tile * TILE, min(start + cells, push.taps * args.vectors.value),
      [&](i64 row, float(&values)[VECTOR]) {
        const i64 vector = args.vectors.divmod(row);
        push.read(push.source(row), vector, !push.is_kept, values);
      },
      [&](i64 row) {
        const i64 vector = args.vectors.divmod(row);
        return row >= push.taps_near_state ? push.tap(row, vector) : nullptr;
      });
}
