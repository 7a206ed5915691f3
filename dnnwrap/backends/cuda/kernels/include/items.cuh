// The items of a tensor, with each one's pixels cut into chunks. No chunk spans two items.
// Macros: ITEMS, CHUNK.
#include "common.cuh"
#include "segment_table.cuh"

enum ItemKind {
  BATCH,   // those of the tensor's batch
  RAGGED,  // those packed in it
  WINDOW,  // the valid rows of a micro-batch's one segment
};

struct Span { i64 begin, end; };

struct Item {
  Span pixels;
  i64 first_chunk;

  // Each item before it may have had a last chunk that was not full.
  DEVICE Item(i64 number, i64 begin, i64 count)
      : pixels{begin, begin + count}, first_chunk(begin / CHUNK + number) {}

  DEVICE i64 number() const { return first_chunk - pixels.begin / CHUNK; }

  // Empty for a chunk that is not its own.
  DEVICE Span share(i64 chunk) const {
    const i64 begin = pixels.begin + (chunk - first_chunk) * CHUNK;
    return {begin, chunk < first_chunk ? begin : min(begin + CHUNK, pixels.end)};
  }

  // The same where the chunks are the whole tensor's, as a GEMM's tiles are.
  DEVICE Span aligned_share(i64 chunk) const {
    const i64 begin = (chunk - number()) * CHUNK;
    return {max(begin, pixels.begin), min(begin + CHUNK, pixels.end)};
  }
};

struct Items {
  Packing packing;
  Pixels pixels;
  i64 batch;

  DEVICE int count() const { return ITEMS == RAGGED ? packing.table->items : batch; }

  DEVICE Item operator[](int number) const {
    const i64 columns = pixels.columns.value, whole = pixels.rows.value * columns;
    if (ITEMS == BATCH) return {number, number * whole, whole};
    const Segment& window = packing.table->first;
    if (ITEMS == WINDOW) return {0, window.skip * columns, window.valid * columns};
    const Packing::Item item = packing[number];
    return {number, item.start * columns, item.rows * columns};
  }

  // The number of the last item that starts no later.
  DEVICE int holding(i64 pixel) const {
    const i64 row = pixels.columns.quotient(pixel);
    if (ITEMS == BATCH) return pixels.rows.quotient(row);
    return ITEMS == RAGGED ? packing.holding(row).number : 0;
  }

  // visit(chunk, begin, count) for each item's share of the tensor's chunk that starts at this
  // pixel, from which `begin` counts.
  template <typename Visit>
  DEVICE void for_each_share(i64 pixel, Visit visit) const {
    for (int number = holding(pixel); number < count(); ++number) {
      const Span whole = (*this)[number].pixels;
      if (whole.begin >= pixel + CHUNK) break;
      const int begin = max(whole.begin - pixel, i64(0));
      const int end = max(min(whole.end - pixel, i64(CHUNK)), i64(0));
      if (begin < end) visit(pixel / CHUNK + number, begin, end - begin);
      if (end == CHUNK) break;
    }
  }

  DEVICE Item last_from(i64 chunk) const {
    int low = 0;
    for (int left = count(); left > 1; left -= left / 2) {
      if ((*this)[low + left / 2].first_chunk <= chunk) low += left / 2;
    }
    return (*this)[low];
  }
};
