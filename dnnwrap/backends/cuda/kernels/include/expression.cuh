// The pointwise tasks of a fusion group, on values that are still in registers. It stores those
// results that the group keeps, with zeros in the halo of any that a padded op will read.
// Macros: OPERANDS, RESULTS, NEEDS_ITEM, IS_PACKED, and the epilogue's;
// EACH_OPERAND(X): X(number, extent) for each; EACH_RESULT(X): X(number, has a halo) for each;
// EXPRESSION: statements that set the array `out` from the value `x` and the array `in`.
#include "epilogue.cuh"
#include "segment_table.cuh"

enum Extent { FULL, CHANNEL, ITEM };

struct Expression {
  struct View {
    char* data;
    i64 pitch;

    DEVICE T* at(i64 pixel, int channel) const {
      return reinterpret_cast<T*>(data) + pixel * pitch + channel;
    }
  };

#define COUNT(number, extent) +(extent != CHANNEL)
  static constexpr int FETCHES = 0 EACH_OPERAND(COUNT);  // for each value
#undef COUNT

  View operands[OPERANDS + 1], results[RESULTS + 1];  // C++ has no empty array
  Packing packing;
  Divisor group_pixels;  // in a row of a packed tensor, and else in an item

  struct Place { i64 pixel; int item; bool is_halo; };

  template <int N>
  using Results = float[RESULTS + 1][N];

  DEVICE i64 used_pixels() const { return packing.used_rows() * group_pixels.value; }

  // The pixels from some earlier one up to `end` are this item's, so they need no search.
  struct Run { i64 end; int item; };

  DEVICE void advance(Run& run, i64 pixel) const {
    if (!NEEDS_ITEM || !IS_PACKED || pixel < run.end) return;
    const Packing::Item item = packing.holding(group_pixels.quotient(pixel));
    run = {(item.start + item.rows) * group_pixels.value, int(item.number)};
  }

  DEVICE Place place(i64 pixel, Run run = {}) const {
    if (!NEEDS_ITEM || pixel < run.end) return {pixel, run.item};
    const i64 group = group_pixels.quotient(pixel);
    if (!IS_PACKED) return {pixel, int(group)};
    const Packing::Item item = packing.holding(group);
    return {pixel, int(item.number), group >= item.start + item.rows};
  }

  // move(table) gives another copy of each operand that has one value for each channel.
  template <typename Move>
  DEVICE void move_tables(Move move) {
#define MOVE(number, extent) \
  if (extent == CHANNEL) operands[number].data = move(operands[number].data);
    EACH_OPERAND(MOVE)
#undef MOVE
  }

  // Brings the operands that only this pixel reads as far as the L2 cache.
  DEVICE void prefetch(i64 pixel, int channel) const {
#define PREFETCH(number, extent) \
  if (extent == FULL) prefetch_line(operands[number].at(pixel, channel));
    EACH_OPERAND(PREFETCH)
#undef PREFETCH
  }

  // The operands that have one value for each channel.
  template <int N>
  struct Tables { float values[OPERANDS + 1][N]; };

  template <int N>
  DEVICE Tables<N> tables(bool exists, int channel) const {
    Tables<N> found = {};
#define LOAD(number, extent)                                                                  \
  if (extent == CHANNEL) {                                                                    \
    const float* table = reinterpret_cast<const float*>(operands[number].data);               \
    load_or_zero(exists, table + channel, found.values[number]);                              \
  }
    EACH_OPERAND(LOAD)
#undef LOAD
    return found;
  }

  // The other operands, as they are stored.
  template <int N>
  struct Fetched { typename WordOf<sizeof(T) * N>::Type words[OPERANDS + 1]; };

  template <int N>
  DEVICE Fetched<N> fetch(bool exists, Place at, int channel) const {
    using Word = typename WordOf<sizeof(T) * N>::Type;
    Fetched<N> found = {};
#define LOAD(number, extent)                                                                  \
  if (extent != CHANNEL && exists) {                                                          \
    const T* source = operands[number].at(extent == ITEM ? at.item : at.pixel, channel);      \
    found.words[number] = *reinterpret_cast<const Word*>(source);                             \
  }
    EACH_OPERAND(LOAD)
#undef LOAD
    return found;
  }

  template <int N>
  DEVICE void evaluate(Fetched<N> fetched, Tables<N> loaded, const Number (&values)[N],
                       Results<N>& found) const {
    using namespace activation;
#define WIDEN(number, extent) \
  if (extent != CHANNEL) load(reinterpret_cast<T*>(fetched.words + number), loaded.values[number]);
    EACH_OPERAND(WIDEN)
#undef WIDEN
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float x = values[i];
      float in[OPERANDS + 1], out[RESULTS + 1];
#pragma unroll
      for (int number = 0; number < OPERANDS; ++number) in[number] = loaded.values[number][i];
      EXPRESSION
#pragma unroll
      for (int number = 0; number < RESULTS; ++number) found[number][i] = out[number];
    }
  }

  template <int N>
  DEVICE void write(Place at, int channel, const Results<N>& found) const {
#define STORE(number, has_halo) \
  store_or_zero(!(has_halo && at.is_halo), results[number].at(at.pixel, channel), found[number]);
    EACH_RESULT(STORE)
#undef STORE
  }
};
