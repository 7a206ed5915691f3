// The rows that one stream's push can read along time: its new ones, its state, and padding.
// ops/streams.py has the terms.
// Macros: T.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

struct Frontier {
  i64 scale, offset;
  Divisor stride;
  i64 times, least_frames;

  DEVICE i64 operator()(i64 frames) const {
    const i64 scaled = frames * scale + offset;
    return frames < least_frames || scaled <= 0 ? 0 : times * stride.quotient(scaled);
  }
};

// What all the streams share.
struct Gather {
  const T* x;
  i64 x_rows;
  Divisor stride, spacing;
  i64 dilation, before;
  Frontier x_final, y_final;
  i64 history, offset;
  Packing packing;  // whose rule gives the rows of x in a stream that has ended
  double value;
};

// Rows of x count from the start of the stream, or else from just before the oldest that it keeps.
template <int WIDTH>
struct Push {
  using Word = typename WordOf<sizeof(T) * WIDTH>::Type;

  const Word* x;
  Word* state;
  Word padding;
  int words;  // in a row
  int history, first_row, end_row;
  int origin;    // where its first output's window starts
  bool is_kept;  // a stream that has ended keeps nothing

  DEVICE Push(const Gather& gather, const Segment& segment, int words)
      : words(words), history(gather.history) {
    const i64 added = segment.sounding(), received = segment.received;
    char* const slot = reinterpret_cast<char*>(segment.saved_state);
    const bool has_ended = slot && added == 0;
    const i64 first = gather.x_final(received), dropped = max(first - history - 1, i64(0));
    const i64 end = has_ended ? gather.packing.rule(received) : gather.x_final(received + added);
    const i64 alignment = gather.packing.alignment.value, start = segment.start * alignment;
    x = reinterpret_cast<const Word*>(gather.x) + start * words;
    state = slot ? reinterpret_cast<Word*>(slot + gather.offset) : nullptr;
    first_row = first - dropped;
    const i64 room = min(segment.padded_length * alignment, gather.x_rows - start);
    end_row = first_row + min(end - first, room);
    origin = gather.y_final(received) * gather.stride.value - gather.before -
             dropped * gather.spacing.value;
    is_kept = slot && !has_ended && history > 0;

    float values[WIDTH];
    for (float& each : values) each = gather.value;
    padding = rounded_word<T>(values);
  }

  // Reads a word of the row so many after this one. Unrolled, the addresses cost nothing.
  DEVICE auto reader(int row, int word, bool may_read_state = true) const {
    const int at = (row - first_row) * words + word;
    const Word *const from_x = x + at, *const from_state = state + (history * words + at);
    const int old_from = (may_read_state && state ? max(first_row - history, 0) : first_row) - row;
    return [=, *this](int rows) {
      Word found = padding;
      if (rows >= old_from && rows < first_row - row) found = from_state[rows * words];
      if (rows >= first_row - row && rows < end_row - row) found = from_x[rows * words];
      return found;
    };
  }

  DEVICE Word read(int row, int word, bool may_read_state = true) const {
    return reader(row, word, may_read_state)(0);
  }
};
