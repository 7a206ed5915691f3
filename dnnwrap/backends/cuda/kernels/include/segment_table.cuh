// A micro-batch's table, as lowering/segment_table.py writes it. Strides are in bytes.
// Macros: HEADER_WORDS, SEGMENT_WORDS, RULE_STAGES.

enum SourceType { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT16 };

struct Pcm16 { short value; };

DEVICE float to_float(Pcm16 sample) { return sample.value * (1.0f / 32768); }

// Which value of a segment to read. One that is not there reads as zero.
struct Cell {
  i64 row;
  int inner;  // its frequency or its channel
  bool is_there;
};

struct Segment {
  const char* source;
  i64 type, row_stride, inner_stride, length;
  char* target;
  i64 skip, valid, written, position;
  float* saved_state;
  i64 saved_rows, silent_rows, received;
  i64 start, padded_length, written_before;

  DEVICE i64 sounding() const { return length - silent_rows; }

  // Reads cell(0) to cell(N - 1). The type is settled first, so that the loads go out together.
  template <int N, typename Cells>
  DEVICE void read(Cells cell, int row_size, float (&values)[N]) const {
    switch (type) {
      case FLOAT32: read_source<float32>(cell, values); break;
      case FLOAT16: read_source<float16>(cell, values); break;
      case BFLOAT16: read_source<bfloat16>(cell, values); break;
      case INT16: read_source<Pcm16>(cell, values); break;
      default: read_source<float64>(cell, values);
    }
    if (saved_rows == 0 || !saved_state) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Cell at = cell(i);
      if (at.is_there && at.row < saved_rows) values[i] = saved_state[at.row * row_size + at.inner];
    }
  }

  template <typename Element, int N, typename Cells>
  DEVICE void read_source(Cells cell, float (&values)[N]) const {
    Element loaded[N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Cell at = cell(i);
      const char* address = source + at.row * row_stride + at.inner * inner_stride;
      if (at.is_there && at.row >= saved_rows && at.row < sounding()) {
        loaded[i] = *reinterpret_cast<const Element*>(address);
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = to_float(loaded[i]);
  }
};

// A launch gets the header and the first segment as an argument. Where there is more, the
// whole table has been uploaded to the arena.
struct SegmentTable {
  i64 segment_count, items, units, written;
  i64 source_item_stride;
  i64 target_item_stride, target_row_stride, target_column_stride, target_channel_stride;
  i64 is_dense, saved_item_stride, has_slots;
  Segment first;

  // Of a table in the arena, where the others follow the first.
  DEVICE const Segment* segments() const { return &first; }
  DEVICE const i64* slots() const { return reinterpret_cast<const i64*>(&first + 1); }

  // Leaves a lone segment where the replayed launches look for it.
  DEVICE void publish(SegmentTable* table) const {
    if (table && segment_count == 1 && blockIdx.x == 0 && threadIdx.x == 0) *table = *this;
  }

  // A lone segment's repeat as a segment of its own.
  DEVICE Segment repeat(const SegmentTable* table, i64 item) const {
    const i64 slot = has_slots ? table->slots()[item] : item;
    Segment segment = first;
    segment.source += item * source_item_stride;
    segment.target += item * target_item_stride;
    segment.saved_state += slot * (saved_item_stride / sizeof(float));
    segment.start += item * first.padded_length;
    segment.written_before += item * first.written;
    return segment;
  }

  DEVICE Segment item(const SegmentTable* table, i64 number) const {
    return segment_count == 1 ? repeat(table, number) : table->segments()[number];
  }

  // The item that lies in a unit of the packed tensors.
  DEVICE Segment holding(const SegmentTable* table, i64 unit) const {
    if (segment_count == 1) {
      return repeat(table, items > 1 ? unsigned(unit) / unsigned(first.padded_length) : 0);
    }
    return table->segments()[table->last_from<&Segment::start>(segment_count, unit)];
  }

  // The item that writes a row, where the rows of all targets are counted in order.
  DEVICE Segment writing(const SegmentTable* table, i64 row) const {
    if (segment_count == 1) {
      return repeat(table, items > 1 ? unsigned(row) / unsigned(first.written) : 0);
    }
    return table->segments()[table->last_from<&Segment::written_before>(segment_count, row)];
  }

  template <i64 Segment::*FIELD>
  DEVICE int last_from(int count, i64 value) const {
    int low = 0;
    for (; count > 1; count -= count / 2) {
      if (segments()[low + count / 2].*FIELD <= value) low += count / 2;
    }
    return low;
  }
};

static_assert(sizeof(Segment) == 8 * SEGMENT_WORDS, "Segment differs from segment_table.py's");
static_assert(OFFSET_OF(SegmentTable, first) == 8 * HEADER_WORDS,
              "the header differs from segment_table.py's");

// From a segment's length to its rows in some tensor, as ir/window.py has it.
struct LengthRule {
  struct Stage { i64 scale, offset; Divisor stride; } stages[RULE_STAGES];

  DEVICE i64 operator()(i64 length) const {
    if (length == 0) return 0;
#pragma unroll
    for (int i = 0; i < RULE_STAGES; ++i) {
      length = stages[i].stride.quotient(length * stages[i].scale + stages[i].offset);
    }
    return length;
  }
};

// Where the items lie in one packed tensor.
struct Packing {
  const SegmentTable* table;
  LengthRule rule;
  Divisor alignment;  // rows in a unit

  // Its halo follows its rows, up to `end`.
  struct Item { i64 number, start, rows, end; };

  DEVICE i64 used_rows() const { return table->units * alignment.value; }

  DEVICE Item operator[](i64 number) const {
    const bool is_repeat = table->segment_count == 1;
    const Segment& segment = table->segments()[is_repeat ? 0 : number];
    const i64 unit = is_repeat ? number * segment.padded_length : segment.start;
    return {number, unit * alignment.value, rule(segment.length),
            (unit + segment.padded_length) * alignment.value};
  }

  DEVICE Item in_unit(i64 unit) const {
    const int count = table->segment_count;
    return (*this)[count == 1 ? unsigned(unit) / unsigned(table->first.padded_length)
                              : table->last_from<&Segment::start>(count, unit)];
  }

  DEVICE Item holding(i64 row) const { return in_unit(alignment.quotient(row)); }
};
