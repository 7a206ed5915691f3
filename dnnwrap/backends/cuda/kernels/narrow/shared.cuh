// The arguments of narrow_gemm.cu, what it keeps in shared memory, and the loads that bring it.
#include "tile.cuh"

constexpr bool IS_UNIT = MID_CHANNELS > 0, IS_STREAMED = STAGES > 0;
constexpr int THREADS = (WARPGROUPS + IS_STREAMED) * 128, RING = IS_STREAMED ? STAGES : 1;
constexpr int FIRST_N = IS_UNIT ? MID_CHANNELS : BLOCK_N;
constexpr int LAST_K = IS_UNIT ? MID_CHANNELS : IN_CHANNELS;
constexpr int PLANES = (IN_CHANNELS > MID_CHANNELS ? IN_CHANNELS : MID_CHANNELS) / BLOCK_K;
constexpr int STAGE_BYTES = (FIRST_N > BLOCK_N ? FIRST_N : BLOCK_N) * LINE_BYTES;
// With two BUFFERS, a unit works in the second, and x stays in the first to be its residual. One
// convolution takes them in turns.
constexpr bool KEEPS_X = IS_UNIT && BUFFERS == 2;
constexpr int TILES_AHEAD = KEEPS_X ? 1 : BUFFERS;
// x starts so many lines after the middle, whose first padding then overwrites nothing unread.
constexpr int LEAD = IS_UNIT && HAS_COLUMNS ? 8 : 0;

struct Layer {
  i64 taps, kernel_columns;
  i64 first_line, column_step, row_step;  // to its first tap, to the next, and to the next row's
  i64 rows_before;
};

struct Work { int item, top; };  // y's first row
struct Range { int begin, end; };

struct Args {
  Output output;
  Grid grid;
  Inlet inlets[2];  // x, and the middle
  Layer layers[2];  // the first and the last, which may be the same
  const T* x;
  const T* mid_bias;
  i64 x_pitch, tile_rows, plane_lines, box_rows, boxes;
  i64 passes[2];
  i64 residual_line;      // where a tile of x holds y's first pixel, or -1 if it holds none
  Divisor y_rows, tiles;  // of an item

  DEVICE Work work(int number) const {
    if (!IS_BATCH) return {0, number * int(tile_rows)};
    i64 item = number;
    const int top = tiles.divmod(item) * tile_rows;
    return {int(item), top};
  }

  // A warpgroup's share of the tiles that hold any of y's first pixels. Being neighbours, they
  // mostly lie in the same item.
  DEVICE Range share(i64 used, int group) const {
    if (!used) return {};
    const Pixel last = Pixels{0, y_rows, output.columns}[used - 1];
    const unsigned count = last.item * tiles.value + unsigned(last.row) / unsigned(tile_rows) + 1;
    const auto start = [](unsigned total, unsigned part, unsigned parts) {
      return int(part * (total / parts) + min(part, total % parts));
    };
    const int first = start(count, blockIdx.x, gridDim.x);
    const int own = start(count, blockIdx.x + 1, gridDim.x) - first;
    return {first + start(own, group, WARPGROUPS), first + start(own, group + 1, WARPGROUPS)};
  }

  // The first row of what the last convolution reads, and of what the first one does.
  DEVICE int last_top(Work work) const { return work.top - layers[1].rows_before; }
  DEVICE int first_top(Work work) const { return last_top(work) - IS_UNIT * layers[0].rows_before; }

  // The weights come as one box for each tap and plane.
  DEVICE int first_steps() const { return IS_UNIT * layers[0].taps * (IN_CHANNELS / BLOCK_K); }
  DEVICE int last_steps() const { return layers[1].taps * (LAST_K / BLOCK_K); }
};

// The L1 cache is too small to keep these while x and y pass through it.
struct Constants {
  float bias[BLOCK_N], mid_bias[FIRST_N];
  float tables[X_TABLES * IN_CHANNELS + MID_TABLES * LAST_K + Y_TABLES * BLOCK_N + 4];

  DEVICE float* of_x() { return tables; }
  DEVICE float* of_middle() { return of_x() + X_TABLES * IN_CHANNELS; }
  DEVICE float* of_y() { return of_middle() + MID_TABLES * LAST_K; }

  // By all threads. It gives the output that reads its tables from here.
  DEVICE Output fill(const Args& conv) {
    const int own = threadIdx.x;
    for (int i = own; i < BLOCK_N; i += THREADS) bias[i] = BIAS ? to_float(conv.output.bias[i]) : 0;
    for (int i = own; i < MID_CHANNELS; i += THREADS) {
      mid_bias[i] = MID_HAS_BIAS ? to_float(conv.mid_bias[i]) : 0;
    }
    float* next = tables;
    const auto copy = [&](const void* table, int count) {
      for (int i = own; i < count; i += THREADS) next[i] = static_cast<const float*>(table)[i];
      return reinterpret_cast<char*>((next += count) - count);
    };
#pragma unroll
    for (int i = 0; i < X_TABLES; ++i) copy(conv.inlets[0].tables[i], IN_CHANNELS);
#pragma unroll
    for (int i = 0; i < MID_TABLES; ++i) copy(conv.inlets[1].tables[i], LAST_K);
    Output output = conv.output;
    output.expression.move_tables([&](char* table) { return copy(table, BLOCK_N); });
    return output;
  }
};

struct Barriers { Barrier tiles[BUFFERS], full[RING], empty[RING]; };

static_assert(WARPGROUPS * sizeof(Barriers) <= 1024 && sizeof(Constants) <= CONSTANT_BYTES,
              "the launch gives too little shared memory");

// One warpgroup's share. The producer and the consumer count the same steps.
struct Shared {
  Barriers* barriers;
  Constants* constants;
  char* weights;
  Tile first;
  unsigned step = 0;

  DEVICE Shared(const Args& conv, int group) {
    char* start = dynamic_shared() + -shared_address(dynamic_shared()) % 1024;
    const int own_tiles = BUFFERS * PLANES * int(conv.plane_lines) * LINE_BYTES;
    barriers = reinterpret_cast<Barriers*>(start) + group;
    constants = reinterpret_cast<Constants*>(start + 1024);
    start += 1024 + CONSTANT_BYTES;
    first = {start + group * own_tiles, int(conv.plane_lines)};
    weights = start + WARPGROUPS * own_tiles + group * STAGES * STAGE_BYTES;
  }

  DEVICE Tile buffer(int number) const { return first.from(number * PLANES * first.plane_lines); }
  DEVICE char* stage() const { return weights + step % RING * STAGE_BYTES; }
  DEVICE Barrier& full() const { return barriers->full[step % RING]; }

  // By its warpgroup: starts the barriers, and zeroes the padding after x, which TMA never writes.
  DEVICE void open(const Args& conv) const {
    if (threadIdx.x % 128 == 0) {
      for (Barrier& each : barriers->tiles) each.init(1);
      for (Barrier& each : barriers->full) each.init(1);
      for (Barrier& each : barriers->empty) each.init(4);
    }
    constexpr int RUNS = BUFFERS * PLANES * WORDS;
    const int end = LEAD + conv.inlets[0].rows * conv.grid.pitch();
    for (int i = threadIdx.x % 128; i < RUNS * conv.grid.pad(); i += 128) {
      first.word(end + i / RUNS, i % RUNS) = {};
    }
  }

  // By its warpgroup, once nothing reads what this tile will overwrite.
  DEVICE void fetch(const Args& conv, const TensorMap& x, Range own, int number) const {
    if (threadIdx.x % 128 || number >= own.end) return;
    const Work work = conv.work(number);
    const int top = conv.first_top(work) - conv.inlets[0].before, pitch = conv.grid.pitch();
    const int step = conv.box_rows, rows = int(conv.boxes) * step;
    const int slot = unsigned(number - own.begin) % TILES_AHEAD;
    barriers->tiles[slot].arrive_expecting(rows * pitch * IN_CHANNELS * sizeof(T));
#pragma unroll 1
    for (int row = 0; row < rows; row += step) {
#pragma unroll
      for (int plane = 0; plane < IN_CHANNELS / BLOCK_K; ++plane) {
        tma_load_rows(buffer(slot).from(LEAD + row * pitch).plane(plane), x, barriers->tiles[slot],
                      plane * BLOCK_K, -conv.grid.pad(), top + row, work.item);
      }
    }
  }

  DEVICE Tile wait_for_tile(unsigned turn) const {
    barriers->tiles[turn % TILES_AHEAD].wait(turn / TILES_AHEAD & 1);
    return buffer(turn % TILES_AHEAD);
  }

  // By one thread of the first warpgroup, where they are not streamed.
  DEVICE void load_weights(const Args& conv, const TensorMap& of_first,
                           const TensorMap& of_last) const {
    const int steps[2] = {conv.first_steps(), conv.last_steps()}, lines[2] = {FIRST_N, BLOCK_N};
    full().arrive_expecting((steps[0] * lines[0] + steps[1] * lines[1]) * LINE_BYTES);
    char* target = weights;
#pragma unroll
    for (int layer = 0; layer < 2; ++layer) {
#pragma unroll 1
      for (int i = 0; i < steps[layer]; ++i, target += lines[layer] * LINE_BYTES) {
        tma_load_tile(target, layer ? of_last : of_first, full(), i * BLOCK_K, 0);
      }
    }
  }

  DEVICE void stream_weights(const TensorMap& map, int lines, int steps, int passes) {
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
#pragma unroll 1
      for (int i = 0; i < steps; ++i, ++step) {
        barriers->empty[step % RING].wait(~(step / RING) & 1);
        full().arrive_expecting(lines * LINE_BYTES);
        tma_load_tile(stage(), map, full(), i * BLOCK_K, 0);
      }
    }
  }

  // By each warp, once its wgmmas of the step before this one have ended.
  DEVICE void release_previous() const {
    if (threadIdx.x % 32 == 0) barriers->empty[(step - 1) % RING].arrive();
  }
};
