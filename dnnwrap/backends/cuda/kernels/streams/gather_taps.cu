// For each new output of a window along time, copy its taps from the stream's state, from the new
// rows of x, or from the padding. Then move the state on.
// Macros: T, VECTOR, MODE.
#include "push.cuh"

enum Mode { ZEROS, REFLECT, REPLICATE, SYMMETRIC };

constexpr int THREADS = 256, EACH = 4, TILE = THREADS * EACH;

using Word = Push<VECTOR>::Word;

struct Args {
  Gather gather;
  Word* y;
  i64 y_rows;     // where each tap is a row
  Divisor words;  // in a row
  Divisor lanes;  // of those, in a slab
  Divisor slabs;  // in a row
  Divisor tiles;  // of y, in a unit
  i64 outputs;    // in a unit
  Divisor taps;
  i64 state_blocks;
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

struct Taps : Push<VECTOR> {
  const Args& args;
  Word* y;
  int taps;             // its rows of y
  int taps_near_state;  // the first of those, whose windows may read a state that will move on

  DEVICE Taps(const Args& args, const Segment& segment)
      : Push(args.gather, segment, args.words.value), args(args) {
    const Gather& gather = args.gather;
    const i64 unit_taps = args.outputs * args.taps.value, first_tap = segment.start * unit_taps;
    y = args.y + first_tap * words;
    taps = min(segment.padded_length * unit_taps, args.y_rows - first_tap);
    int near = max(first_row * gather.spacing.value - origin, i64(0)) + gather.stride.value - 1;
    divmod(gather.stride, near);
    taps_near_state = is_kept ? min(near * args.taps.value, i64(taps)) : 0;
  }

  // The row of x that a row of y copies. Padding lies outside those that the stream has.
  DEVICE int source(int row) const {
    const Gather& gather = args.gather;
    const int tap = divmod(args.taps, row);
    int at = origin + row * int(gather.stride.value) + tap * int(gather.dilation);
    if (gather.spacing.value > 1 && (at < 0 || divmod(gather.spacing, at))) return -1;
    if (MODE == REPLICATE) at = min(max(at, 0), end_row - 1);
    if ((MODE == REFLECT || MODE == SYMMETRIC) && (at < 0 || at >= end_row)) {
      constexpr int REPEATS = MODE == SYMMETRIC;  // the edge's own row
      const int period = max(2 * (end_row - 1 + REPEATS), 1);
      at = (at % period + period) % period;
      at = min(at, period - REPEATS - at);
    }
    return at;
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
DEVICE void near_state(const Args& args, const Taps& push, int slab) {
  const int lanes = args.lanes.value, words = args.words.value, history = push.history;
  const int gathered = push.taps_near_state * lanes;
  for (int start = 0; start < gathered; start += TILE) {
    copy_tile<false>(start, gathered, [&](int row, Word& found) -> Word* {
      const int word = slab * lanes + divmod(args.lanes, row);
      if (word >= words) return nullptr;
      found = push.read(push.source(row), word);
      return push.y + (row * words + word);
    });
  }
  const int kept = push.end_row > push.first_row ? history * lanes : 0;
  for (int start = 0; start < kept; start += TILE) {
    copy_tile<true>(start, kept, [&](int row, Word& found) -> Word* {
      const int word = slab * lanes + divmod(args.lanes, row);
      if (word >= words) return nullptr;
      found = push.read(push.end_row - history + row, word);
      return push.state + (row * words + word);
    });
  }
}

// The grid cannot depend on the items, since a replay keeps it. Its first blocks take the states,
// and each of the others a tile of y.
extern "C" __global__ void __launch_bounds__(THREADS)
gather_taps(const bool triggers, const __grid_constant__ Args args) {
  wait_for_prior_grid(triggers);
  const SegmentTable* const table = args.gather.packing.table;
  if (blockIdx.x < args.state_blocks) {
    const int count = table->items * args.slabs.value;
    for (int index = blockIdx.x; index < count; index += args.state_blocks) {
      int number = index;
      const int slab = divmod(args.slabs, number);
      const Taps push(args, table->item(table, number));
      if (push.is_kept) near_state(args, push, slab);
    }
    return;
  }
  int unit = blockIdx.x - args.state_blocks;
  const int tile = divmod(args.tiles, unit), words = args.words.value;
  if (unit >= table->units) return;
  const Segment segment = table->holding(table, unit);
  const Taps push(args, segment);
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
