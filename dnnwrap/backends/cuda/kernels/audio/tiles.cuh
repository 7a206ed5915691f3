// What the audio kernels share. A block takes a tile of TILE rows of y, all of one item. It may
// read the caller's samples in place of packing, and normalize, cast and unpack what it makes.
// Macros: T, THREADS, TILE, WIDTH (the values in a row of y), VECTOR, PACKS, NORMALIZE, UNPACKS.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

// It lives as long as the kernel's work, so it holds no segment, which takes 32 registers.
struct Tile {
  int item;
  unsigned first;  // its first row, counted in the item
  unsigned rows;   // of the item

  DEVICE int valid_rows() const { return rows > first ? min(rows - first, unsigned(TILE)) : 0; }
};

struct Tiles {
  const float* x;
  T* y;
  SegmentTable* table;
  LengthRule x_rule;
  LengthRule::Stage y_rule;  // from the rows of x
  i64 x_alignment, y_alignment, y_rows;
  const float* mean;
  const float* scale;

  // `given` is the launch's own argument, which a replayed launch lacks.
  DEVICE const SegmentTable& header(const SegmentTable& given) const {
    if constexpr (PACKS || UNPACKS) return given;
    else return *table;
  }

  // The number of an item's first tile. Each item before it may have a last one that is not full.
  DEVICE i64 first_tile(const SegmentTable& header, i64 item) const {
    if (header.segment_count == 1) return item * tiles_of(header.first);
    return u64(table->segments()[item].start * y_alignment) / TILE + item;
  }

  DEVICE unsigned tiles_of(const Segment& segment) const {
    return u64(segment.padded_length * y_alignment + TILE - 1) / TILE;
  }

  DEVICE unsigned rows_of(const Segment& segment) const {
    const i64 grown = max(x_rule(segment.length) * y_rule.scale + y_rule.offset, i64(0));
    return segment.length ? y_rule.stride.quotient(grown) : 0;
  }

  // visit(tile, its segment) for this block's, which may be all halo. A replay keeps its grid, so
  // that has a block for each tile of the most items, and some have none.
  template <typename Visit>
  DEVICE void run(const SegmentTable& given, Visit visit) const {
    if (PACKS) given.publish(table);
    const SegmentTable& all = header(given);
    clear_padding(all);
    int item = 0;
    if (all.segment_count == 1) {
      item = blockIdx.x / tiles_of(all.first);
      if (item >= all.items) return;
    }
    for (int left = all.segment_count; left > 1; left -= left / 2) {
      if (first_tile(all, item + left / 2) <= blockIdx.x) item += left / 2;
    }
    const Segment segment = all.item(table, item);
    const unsigned own = blockIdx.x - first_tile(all, item);
    if (own < tiles_of(segment)) visit(Tile{item, own * TILE, rows_of(segment)}, segment);
  }

  // An item's samples, wherever they lie.
  DEVICE Segment samples(const Segment& segment) const {
    if (PACKS) return segment;
    const float* first = x + segment.start * x_alignment;
    return {reinterpret_cast<const char*>(first), FLOAT32, 4, 0, x_rule(segment.length)};
  }

  // make(row in the tile, first value in the row, values) gives VECTOR values of a valid row.
  template <typename Make>
  DEVICE void write(const SegmentTable& given, Tile tile, Make make) const {
    constexpr int VECTORS = WIDTH / VECTOR, STEPS = (TILE * VECTORS + THREADS - 1) / THREADS;
    const Segment segment = header(given).item(table, tile.item);
    const i64 packed_row = segment.start * y_alignment + tile.first;
    const i64 begin = UNPACKS ? segment.skip - tile.first : 0;
    const i64 room_end = min((segment.start + segment.padded_length) * y_alignment, y_rows);
    const i64 end = UNPACKS ? begin + segment.valid : room_end - packed_row;
    const int valid = tile.valid_rows();
    const int low = max(min(begin, i64(TILE)), i64(0)), high = max(min(end, i64(TILE)), i64(0));
    float values[STEPS][VECTOR] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const unsigned index = step * THREADS + threadIdx.x;
      const int row = index / VECTORS, inner = index % VECTORS * VECTOR;
      if (row >= valid) continue;
      make(row, inner, values[step]);
      if (!NORMALIZE) continue;
      float means[VECTOR], scales[VECTOR];
      load(mean + inner, means), load(scale + inner, scales);
      normalize(means, scales, values[step]);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const unsigned index = step * THREADS + threadIdx.x;
      const int row = index / VECTORS, inner = index % VECTORS * VECTOR;
      if (row < low || row >= high) continue;
      if (UNPACKS) unpack(header(given), segment, row - begin, inner, values[step]);
      else store(y + packed_row * WIDTH + index * VECTOR, values[step]);
    }
  }

  DEVICE void unpack(const SegmentTable& header, const Segment& segment, i64 row, int inner,
                     const float (&values)[VECTOR]) const {
    char* target = segment.target + row * header.target_row_stride;
    if (header.is_dense) return store(reinterpret_cast<T*>(target) + inner, values);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float value[1] = {values[i]};
      store(reinterpret_cast<T*>(target + (inner + i) * header.target_channel_stride), value);
    }
  }

  // The targets' padding, whose size is not the plan's to know.
  DEVICE void clear_padding(const SegmentTable& header) const {
    const bool has_none = header.segment_count == 1 && header.first.valid == header.first.written;
    if (!UNPACKS || has_none) return;
    constexpr int VECTORS = WIDTH / VECTOR;
    const unsigned items = header.items, slices = gridDim.x > items ? gridDim.x / items : 1;
    const float zeros[VECTOR] = {};
    for (unsigned job = blockIdx.x; job < items * slices; job += gridDim.x) {
      const Segment segment = header.item(table, job / slices);
      i64 index = segment.valid * VECTORS + job % slices * THREADS + threadIdx.x;
      for (; index < segment.written * VECTORS; index += slices * THREADS) {
        unpack(header, segment, index / VECTORS, index % VECTORS * VECTOR, zeros);
      }
    }
  }
};
