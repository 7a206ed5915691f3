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

using Word = WordOf<sizeof(T) * VECTOR>::Type;

struct Args {
  const Word* x;
  Word* y;
  i64 x_rows, y_rows;  // of the tensors, where each tap is a row of y
  Divisor words;       // in a row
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

// As Divisor::divmod. In 64 bits, finding a word would take longer than copying it.
DEVICE int divmod(const Divisor& divisor, int& index) {
  const int value = divisor.value;
  const int quotient = u64(unsigned(index)) * unsigned(divisor.reciprocal >> 32) >> 32;
  const int remainder = index - quotient * value;
  const bool is_short = remainder >= value;
  index = quotient + is_short;
  return is_short ? remainder - value : remainder;
}

// One stream's push. Rows of x count from the start of the stream, or else from just before the
// oldest that it keeps.
struct Push {
  const Args& args;
  const Word* x;
  Word* state;
  Word* y;
  Word padding;
  int first_row, end_row;
  int origin;           // where its first output's window starts
  int taps;             // its rows of y
  int taps_near_state;  // the first of those, whose windows may read the state
  bool is_kept;

  DEVICE Push(const Args& args, const Segment& segment) : args(args) {
    const i64 added = segment.sounding(), received = segment.received;
    char* const slot = reinterpret_cast<char*>(segment.saved_state);
    const bool has_ended = slot && added == 0;
    const i64 first = args.x_final(received), dropped = max(first - args.history - 1, i64(0));
    const i64 end = has_ended ? args.packing.rule(received) : args.x_final(received + added);
    const i64 alignment = args.packing.alignment.value, start = segment.start * alignment;
    const i64 unit_taps = args.outputs * args.taps.value, first_tap = segment.start * unit_taps;
    x = args.x + start * args.words.value;
    y = args.y + first_tap * args.words.value;
    state = slot ? reinterpret_cast<Word*>(slot + args.offset) : nullptr;
    first_row = first - dropped;
    const i64 room = min(segment.padded_length * alignment, args.x_rows - start);
    end_row = first_row + min(end - first, room);
    origin = args.y_final(received) * args.stride.value - args.before -
             dropped * args.spacing.value;
    taps = min(segment.padded_length * unit_taps, args.y_rows - first_tap);

    // A stream that has ended keeps nothing, so any block may read its state.
    is_kept = slot && !has_ended && args.history > 0;
    int near = max(first_row * args.spacing.value - origin, i64(0)) + args.stride.value - 1;
    divmod(args.stride, near);
    taps_near_state = is_kept ? min(near * args.taps.value, i64(taps)) : 0;

    float values[VECTOR];
    for (float& each : values) each = args.value;
    padding = rounded_word<T>(values);
  }

  // The row of x that a row of y copies, or a negative number for padding.
  DEVICE int source(int row) const {
    const int tap = divmod(args.taps, row);
    int at = origin + row * int(args.stride.value) + tap * int(args.dilation);
    if (args.spacing.value > 1 && (at < 0 || divmod(args.spacing, at))) return -1;
    if (MODE == REPLICATE) at = min(max(at, 0), end_row - 1);
    if ((MODE == REFLECT || MODE == SYMMETRIC) && (at < 0 || at >= end_row)) {
      constexpr int REPEATS = MODE == SYMMETRIC;  // the edge's own row
      const int period = max(2 * (end_row - 1 + REPEATS), 1);
      at = (at % period + period) % period;
      at = min(at, period - REPEATS - at);
    }
    return at < end_row ? at : -1;
  }

  DEVICE Word read(int row, int word, bool may_read_state) const {
    const int history = args.history, words = args.words.value;
    const bool is_new = row >= first_row;
    const bool is_old = may_read_state && state && row >= max(first_row - history, 0);
    const Word* const from = is_new ? x : state + history * words;
    Word found = padding;
    if (is_new || is_old) found = from[(row - first_row) * words + word];
    return found;
  }
};

// Copies a tile of the cells up to `end`, all of which are read before any is written.
// read(index, word) gives a cell's place, or null to leave it.
template <bool IS_IN_PLACE, typename Read>
DEVICE void copy_tile(int start, int end, Read read) {
  Word words[EACH] = {};
  Word* targets[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int index = start + i * THREADS + threadIdx.x;
    targets[i] = index < end ? read(index, words[i]) : nullptr;
  }
  if (IS_IN_PLACE) __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (targets[i]) *targets[i] = words[i];
  }
}

// One block does all that touches a slab of a stream's state, so it can move that on in place.
DEVICE void near_state(const Args& args, const Push& push, int slab) {
  const int lanes = args.lanes.value, words = args.words.value, history = args.history;
  const int gathered = push.taps_near_state * lanes;
  for (int start = 0; start < gathered; start += TILE) {
    copy_tile<false>(start, gathered, [&](int row, Word& found) -> Word* {
      const int word = slab * lanes + divmod(args.lanes, row);
      if (word >= words) return nullptr;
      found = push.read(push.source(row), word, true);
      return push.y + (row * words + word);
    });
  }
  const int kept = push.end_row > push.first_row ? history * lanes : 0;
  for (int start = 0; start < kept; start += TILE) {
    copy_tile<true>(start, kept, [&](int row, Word& found) -> Word* {
      const int word = slab * lanes + divmod(args.lanes, row);
      if (word >= words) return nullptr;
      found = push.read(push.end_row - history + row, word, true);
      return push.state + (row * words + word);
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
    const int count = table->items * args.slabs.value;
    for (int index = blockIdx.x; index < count; index += args.state_blocks) {
      int number = index;
      const int slab = divmod(args.slabs, number);
      const Push push(args, table->item(table, number));
      if (push.is_kept) near_state(args, push, slab);
    }
    return;
  }
  int unit = blockIdx.x - args.state_blocks;
  const int tile = divmod(args.tiles, unit), words = args.words.value;
  if (unit >= table->units) return;
  const Segment segment = table->holding(table, unit);
  const Push push(args, segment);
  const int cells = args.outputs * args.taps.value * words;  // in a unit
  const int start = (unit - segment.start) * cells;
  const int end = start + min(cells, push.taps * words - start);
  copy_tile<false>(start + tile * TILE, end, [&](int index, Word& found) -> Word* {
    int row = index;
    const int word = divmod(args.words, row);
    if (row < push.taps_near_state) return nullptr;
    found = push.read(push.source(row), word, !push.is_kept);
    return push.y + index;
  });
}
