// Whole rows of a tensor in shared memory, as a convolution reads them. Each row follows its
// padding, which also ends the row before, so a tap is a constant distance from a position. There
// is one plane of swizzled lines for each BLOCK_K channels.
// Macros: LINE_BYTES, HAS_COLUMNS.
#include "../include/output.cuh"
#include "../include/padding.cuh"
#include "../include/ptx/ampere.cuh"
#include "../include/ptx/hopper.cuh"

constexpr int BLOCK_K = LINE_BYTES / sizeof(T), WORDS = LINE_BYTES / 16;
constexpr int MOST_TABLES = 4;

struct Grid {
  i64 columns, padding;
  u64 reciprocal;  // 2^32 / pitch, rounded up

  DEVICE int pad() const { return HAS_COLUMNS ? padding : 0; }
  DEVICE int pitch() const { return HAS_COLUMNS ? columns + padding : 1; }
  DEVICE int row_of(unsigned position) const {
    return HAS_COLUMNS ? position * u64(unsigned(reciprocal)) >> 32 : position;
  }
};

// What lies between a stored tensor, or a convolution's sums, and the next convolution.
struct Inlet {
  const float* tables[MOST_TABLES];  // of a function of each value and its channel
  Packing packing;
  i64 length, before, after;  // the tensor's rows, and those that padding adds to each item
  i64 rows;                   // of a tile

  template <bool IS_RAGGED>
  DEVICE Packing::Item item_at(i64 row) const {
    return IS_RAGGED ? packing.holding(max(row, i64(0))) : Packing::Item{0, 0, length};
  }

  // Whether a tile's rows are all the tensor's own. `end` is that of an item which held an earlier
  // tile, so most need no search.
  template <bool IS_RAGGED>
  DEVICE bool is_inside(int top, int& end) const {
    const int first = top - int(before), last = first + int(rows);
    if (!IS_RAGGED) return first >= 0 && last <= int(length);
    if (last <= end) return true;
    const Packing::Item item = item_at<true>(top);
    if (first >= item.start) end = min(item.start + item.rows, length);
    return last <= end;
  }

  // The tensor's row that the convolution finds at this one, or -1 for zeros.
  template <bool IS_RAGGED, Mode MODE>
  DEVICE i64 source(i64 row) const {
    const Packing::Item item = item_at<IS_RAGGED>(row);
    const i64 at = row - item.start;
    if (!item.rows || u64(at) >= u64(before + item.rows + after)) return -1;
    row = item.start + padded_source<MODE>(at - before, item.rows);
    return u64(row) < u64(length) ? row : -1;
  }
};

// A function's tables, for one run of channels.
template <int COUNT>
struct Tables {
  float values[COUNT + 1][RUN];

  DEVICE Tables(const float* tables, int channels, int channel) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) load(tables + i * channels + channel, values[i]);
  }

  template <typename Function>
  DEVICE uint4 apply(Function function, float (&run)[RUN]) const {
#pragma unroll
    for (int v = 0; v < RUN; ++v) {
      float in[COUNT + 1];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) in[i] = values[i][v];
      run[v] = function(run[v], in);
    }
    return rounded_word<T>(run);
  }
};

// Its functions are for a whole warpgroup.
struct Tile {
  char* start;
  int plane_lines;

  DEVICE Tile from(int line) const { return {start + line * LINE_BYTES, plane_lines}; }
  DEVICE char* plane(int number) const { return start + number * plane_lines * LINE_BYTES; }

  // A run of channels.
  DEVICE uint4& word(int line, int run) const {
    const int swizzle = line * LINE_BYTES / 128 & (WORDS - 1);
    return reinterpret_cast<uint4*>(plane(run / WORDS))[line * WORDS + (run % WORDS ^ swizzle)];
  }

  // From a tile that may be this one. A thread keeps its channels, and so its tables.
  template <int CHANNELS, int TABLES, typename Function>
  DEVICE void transform(Tile source, const float* kept, int lines, Function function) const {
    constexpr int STEP = 128 / WORDS, TOGETHER = 4;
#pragma unroll 1
    for (int run = threadIdx.x % WORDS; run < CHANNELS / RUN; run += WORDS) {
      const Tables<TABLES> tables(kept, CHANNELS, run * RUN);
      const auto transformed = [&](uint4 given) {
        float values[RUN];
        load(reinterpret_cast<const T*>(&given), values);
        return tables.apply(function, values);
      };
      int line = threadIdx.x % 128 / WORDS;
      uint4* own = &word(line, run);
      const int back = (start - source.start) / 16;
#pragma unroll 1
      for (; line + (TOGETHER - 1) * STEP < lines; line += TOGETHER * STEP) {
        uint4 given[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) given[i] = own[i * 128 - back];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i, own += 128) *own = transformed(given[i]);
      }
#pragma unroll 1
      for (; line < lines; line += STEP, own += 128) *own = transformed(own[-back]);
    }
  }

  // Writes the padding: zeros beside the rows, and unless `is_inside`, what lies between the items.
  // A row that is copied from elsewhere comes from `x`.
  template <int CHANNELS, bool IS_RAGGED, Mode MODE = ZEROS>
  DEVICE void pad(const Grid& grid, const Inlet& inlet, i64 top, bool is_inside,
                  const T* x = nullptr, i64 x_pitch = 0) const {
    const int lines = inlet.rows * grid.pitch() + grid.pad();
#pragma unroll 1
    for (int line = threadIdx.x % 128; line < lines; line += 128) {
      const int row = grid.row_of(line), column = line - row * grid.pitch() - grid.pad();
      if (is_inside && column >= 0) continue;
      const i64 source = column < 0 ? -1 : inlet.source<IS_RAGGED, MODE>(top + row);
      if (source >= 0 && source == top + row - inlet.before) continue;
      auto* copied = reinterpret_cast<const uint4*>(x + (source * grid.columns + column) * x_pitch);
      uint4 words[WORDS] = {};
#pragma unroll
      for (int run = 0; run < CHANNELS / RUN; run += WORDS) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
          if (MODE != ZEROS && source >= 0) words[i] = copied[run + i];
        }
#pragma unroll
        for (int i = 0; i < WORDS; ++i) word(line, run + i) = words[i];
      }
    }
  }
};
