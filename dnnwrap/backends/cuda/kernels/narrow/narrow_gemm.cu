// One or two dense convolutions of few channels on sm_90, with stride 1. A tile of x is loaded
// once, with its halo, and wgmma reads each tap from it in place. The first convolution's result
// overwrites the tile, so the middle of a residual unit never reaches memory.
//
// Each warpgroup has tiles of its own, so its pointwise work runs beside the others' wgmmas. With
// no STAGES they share all the weights in shared memory. Otherwise each has a ring of them, which
// one more warpgroup fills.
// Macros: IN_CHANNELS, MID_CHANNELS (0 with one convolution), BLOCK_N (y's channels), WARPGROUPS,
// BANDS (of 64 positions, in a pass), BUFFERS, STAGES, PAD_MODE; for x and for the middle, X_ and
// MID_ with IS_RAGGED, TABLES and FUNCTION(x, in); X_IS_TRANSFORMED; and the tile's and the output's.
#include "../include/warpgroups.cuh"
#include "tile.cuh"

constexpr bool IS_UNIT = MID_CHANNELS > 0, IS_STREAMED = STAGES > 0;
constexpr int THREADS = (WARPGROUPS + IS_STREAMED) * 128, RING = IS_STREAMED ? STAGES : 1;
constexpr int FIRST_N = IS_UNIT ? MID_CHANNELS : BLOCK_N;
constexpr int LAST_K = IS_UNIT ? MID_CHANNELS : IN_CHANNELS;
constexpr int PLANES = (IN_CHANNELS > MID_CHANNELS ? IN_CHANNELS : MID_CHANNELS) / BLOCK_K;
constexpr int STAGE_BYTES = (FIRST_N > BLOCK_N ? FIRST_N : BLOCK_N) * LINE_BYTES;
constexpr int PASS = BANDS * 64, PRODUCER_REGISTERS = 32;
// x starts so many lines after the middle, whose first padding then overwrites nothing still unread.
constexpr int LEAD = IS_UNIT && HAS_COLUMNS ? 8 : 0;

using Descriptor = MatrixDescriptor<LINE_BYTES>;

struct Layer {
  i64 taps, kernel_columns;
  i64 first_line, column_step, row_step;  // to its first tap, to the next, and to the next row's
  i64 rows_before, passes;
};

struct Args {
  Output output;
  Grid grid;
  Inlet inlets[2];  // x, and the middle
  Layer layers[2];  // the first and the last, which may be the same
  const T* x;
  const T* mid_bias;
  i64 x_pitch, tile_rows, plane_lines, box_rows, boxes;
  Divisor y_rows, tiles;  // of an item

  struct Work { int item, top; };  // y's first row

  DEVICE Work work(i64 number) const {
    const int top = tiles.divmod(number) * tile_rows;
    return {int(number), top};
  }

  // Of the tiles that hold any of y's first pixels.
  DEVICE int count(i64 used) const {
    const Pixel last = Pixels{0, y_rows, output.columns}[used - 1];
    return used ? last.item * tiles.value + unsigned(last.row) / unsigned(tile_rows) + 1 : 0;
  }
};

struct Barriers { Barrier tiles[BUFFERS], full[RING], empty[RING]; };

// One warpgroup's share of shared memory. The producer and the consumer count the same steps.
struct Shared {
  Barriers* barriers;
  char* weights;
  Tile first;
  unsigned step = 0;

  DEVICE Shared(const Args& conv, int group) {
    char* start = dynamic_shared() + -shared_address(dynamic_shared()) % 1024;
    const int own_tiles = BUFFERS * PLANES * int(conv.plane_lines) * LINE_BYTES;
    barriers = reinterpret_cast<Barriers*>(start) + group;
    first = {start + 1024 + group * own_tiles, int(conv.plane_lines)};
    weights = start + 1024 + WARPGROUPS * own_tiles + group * STAGES * STAGE_BYTES;
  }

  DEVICE Tile tile(unsigned turn) const {
    return first.from(turn % BUFFERS * PLANES * first.plane_lines);
  }
  DEVICE char* stage() const { return weights + step % RING * STAGE_BYTES; }
  DEVICE Barrier& full() const { return barriers->full[step % RING]; }

  DEVICE void release_previous() const {
    if (threadIdx.x % 32 == 0) barriers->empty[(step - 1) % RING].arrive();
  }
};

// Both convolutions' weights, each as one box for each tap and plane.
DEVICE int first_steps(const Args& conv) {
  return IS_UNIT ? conv.layers[0].taps * (IN_CHANNELS / BLOCK_K) : 0;
}
DEVICE int last_steps(const Args& conv) { return conv.layers[1].taps * (LAST_K / BLOCK_K); }

DEVICE void load_all_weights(const Args& conv, const TensorMap& first, const TensorMap& last,
                             const Shared& shared) {
  const int steps[2] = {first_steps(conv), last_steps(conv)}, lines[2] = {FIRST_N, BLOCK_N};
  shared.full().arrive_expecting((steps[0] * lines[0] + steps[1] * lines[1]) * LINE_BYTES);
  char* target = shared.weights;
#pragma unroll
  for (int layer = 0; layer < 2; ++layer) {
#pragma unroll 1
    for (int step = 0; step < steps[layer]; ++step, target += lines[layer] * LINE_BYTES) {
      tma_load_tile(target, layer ? last : first, shared.full(), step * BLOCK_K, 0);
    }
  }
}

DEVICE void stream_weights(const TensorMap& weights, int lines, int steps, int passes,
                           Shared& shared) {
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++shared.step) {
      shared.barriers->empty[shared.step % RING].wait(~(shared.step / RING) & 1);
      shared.full().arrive_expecting(lines * LINE_BYTES);
      tma_load_tile(shared.stage(), weights, shared.full(), step * BLOCK_K, 0);
    }
  }
}

// The first row of what the last convolution reads, and of what the first one does.
DEVICE int last_top(const Args& conv, Args::Work work) {
  return work.top - conv.layers[1].rows_before;
}
DEVICE int first_top(const Args& conv, Args::Work work) {
  return last_top(conv, work) - (IS_UNIT ? conv.layers[0].rows_before : 0);
}

// visit(plane, first line, row) for each of TMA's boxes.
template <typename Visit>
DEVICE void for_each_box(const Args& conv, Args::Work work, Visit visit) {
  const int top = first_top(conv, work) - conv.inlets[0].before;
#pragma unroll 1
  for (int box = 0, row = 0; box < int(conv.boxes); ++box, row += conv.box_rows) {
#pragma unroll
    for (int plane = 0; plane < IN_CHANNELS / BLOCK_K; ++plane) {
      visit(plane, LEAD + row * conv.grid.pitch(), top + row);
    }
  }
}

DEVICE void load_tile(const Args& conv, const TensorMap& x, const Shared& shared, int number,
                      unsigned turn) {
  const Args::Work work = conv.work(number);
  Barrier& landed = shared.barriers->tiles[turn % BUFFERS];
  landed.arrive_expecting(conv.boxes * conv.box_rows * conv.grid.pitch() * IN_CHANNELS * sizeof(T));
  for_each_box(conv, work, [&](int plane, int line, int row) {
    tma_load_rows(shared.tile(turn).from(line).plane(plane), x, landed, plane * BLOCK_K,
                  -conv.grid.pad(), row, work.item);
  });
}

DEVICE void prefetch_tile(const Args& conv, const TensorMap& x, int number) {
  const Args::Work work = conv.work(number);
  for_each_box(conv, work, [&](int plane, int, int row) {
    tma_prefetch_rows(x, plane * BLOCK_K, -conv.grid.pad(), row, work.item);
  });
}

// Adds a convolution of the tile from this line on. `kept` is where its weights are, unless they
// are streamed.
template <int CHANNELS, int COUNT>
DEVICE void multiply(const Layer& layer, Tile tile, int line, const char* kept, Shared& shared,
                     float (&acc)[BANDS][COUNT]) {
  const Descriptor x(tile.start), resident(kept);
  int tap = 0, column = 0;
  line += layer.first_line;
  for (auto& band : acc) fence_operands(band);
#pragma unroll 1
  do {  // if the loop could be skipped, the assembler would not let the wgmmas overlap
#pragma unroll
    for (int plane = 0; plane < CHANNELS / BLOCK_K; ++plane) {
      const Descriptor weights = IS_STREAMED ? Descriptor(shared.stage()) : resident;
      const int first = IS_STREAMED ? 0 : (tap * (CHANNELS / BLOCK_K) + plane) * 2 * COUNT;
      if (IS_STREAMED) shared.full().wait(shared.step / RING & 1);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BLOCK_K / 16 * BANDS; ++i) {
        const int slice = i / BANDS, band = i % BANDS;
        wgmma(acc[band], x.slice(plane * tile.plane_lines + line + band * 64, slice),
              weights.slice(first, slice));
      }
      wgmma_commit();
      if (!IS_STREAMED) continue;
      wgmma_wait<1>();
      if (tap || plane) shared.release_previous();
      ++shared.step;
    }
    const bool ends_row = HAS_COLUMNS ? ++column == int(layer.kernel_columns) : true;
    line += int(ends_row ? layer.row_step : layer.column_step);
    if (ends_row) column = 0;
  } while (++tap < int(layer.taps));
  wgmma_wait<0>();
  if (IS_STREAMED) shared.release_previous();
  for (auto& band : acc) fence_operands(band);
}

// A lane's first position in a pass.
DEVICE int lane_position() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

DEVICE void prepare_x(const Args& conv, Args::Work work, Tile tile, int group) {
  using namespace activation;
  const Inlet& inlet = conv.inlets[0];
  const int top = first_top(conv, work);
  const bool is_inside = inlet.is_inside<X_IS_RAGGED>(top);
  if (X_IS_TRANSFORMED) {
    tile.transform<IN_CHANNELS, X_TABLES>(inlet, inlet.rows * conv.grid.pitch(), X_FUNCTION);
  }
  if (!is_inside || (X_IS_TRANSFORMED && HAS_COLUMNS)) {
    if (X_IS_TRANSFORMED) sync_warpgroup(group);
    const T* x = conv.x + work.item * inlet.length * conv.grid.columns * conv.x_pitch;
    tile.pad<IN_CHANNELS, X_IS_RAGGED, PAD_MODE>(conv.grid, inlet, top, is_inside, x, conv.x_pitch);
  }
  publish_shared();
  sync_warpgroup(group);
}

DEVICE void make_middle(const Args& conv, Args::Work work, Tile tile, Shared& shared, int group) {
  using namespace activation;
  const Inlet& inlet = conv.inlets[1];
  const int top = last_top(conv, work), positions = inlet.rows * conv.grid.pitch();
  const bool is_inside = inlet.is_inside<MID_IS_RAGGED>(top);
#pragma unroll 1
  for (int first = 0; first < positions; first += PASS) {
    float acc[BANDS][FIRST_N / 2];
#pragma unroll
    for (int span = 0; span < FIRST_N / SPAN; ++span) {
      float bias[RUN];
      load_or_zero(conv.mid_bias, conv.mid_bias + span * SPAN + threadIdx.x % 4 * RUN, bias);
#pragma unroll
      for (int i = 0; i < BANDS * 16; ++i) {
        acc[i / 16][acc_index(span, i / RUN % 2, i % RUN)] = bias[i % RUN];
      }
    }
    multiply<IN_CHANNELS>(conv.layers[0], tile, LEAD + first, shared.weights, shared, acc);
    sync_warpgroup(group);  // each warp reads the others' lines
#pragma unroll
    for (int span = 0; span < FIRST_N / SPAN; ++span) {
      const int run = span * 4 + threadIdx.x % 4, position = first + lane_position();
      const Tables<MID_TABLES> tables(inlet, run * RUN);
      uint4* own = &tile.word(position + conv.grid.pad(), run);
#pragma unroll
      for (int i = 0; i < 2 * BANDS; ++i) {
        const int band = i / 2, half = i % 2, later = band * 64 + half * 8;
        float values[RUN];
#pragma unroll
        for (int v = 0; v < RUN; ++v) values[v] = acc[band][acc_index(span, half, v)];
        const uint4 result = tables.apply(MID_FUNCTION, values);
        if (position + later < positions) own[later * WORDS] = result;
      }
    }
  }
  if (!is_inside || HAS_COLUMNS) {
    sync_warpgroup(group);
    tile.pad<FIRST_N, MID_IS_RAGGED>(conv.grid, inlet, top, is_inside);
  }
  publish_shared();
  sync_warpgroup(group);
}

// `release` is called once nothing more reads the tile.
template <typename Release>
DEVICE void make_y(const Args& conv, const SegmentTable& header, i64 used, Args::Work work,
                   Tile tile, Shared& shared, Expression::Run& run, Release release) {
  const Output& output = conv.output;
  const Grid& grid = conv.grid;
  const i64 first_pixel = (work.item * conv.y_rows.value + work.top) * grid.columns;
  const int rows = min(conv.tile_rows, conv.y_rows.value - work.top);
  const int passes = conv.layers[1].passes;
  const char* kept = shared.weights + first_steps(conv) * FIRST_N * LINE_BYTES;
  output.expression.advance(run, first_pixel);
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const auto pixel = [&](int later) {
      const int position = pass * PASS + lane_position() + later, row = grid.row_of(position);
      const bool is_there = row < rows && position - row * grid.pitch() < int(grid.columns);
      return is_there ? first_pixel + (position - row * grid.pad()) : used;
    };
    const auto pixels = [&](int band) { return PixelPair{pixel(band * 64), pixel(band * 64 + 8)}; };
    float acc[BANDS][BLOCK_N / 2];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      output.start_tile<BLOCK_N / SPAN>(used, pixels(band), 0, acc[band]);
    }
    multiply<LAST_K>(conv.layers[1], tile, pass * PASS, kept, shared, acc);
    if (pass == passes - 1) release();
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      output.write_tile<BLOCK_N / SPAN, true>(header, used, 0, pixels(band), 0,
                                              [&](int i) { return acc[band][i]; }, run);
    }
  }
}

DEVICE void consume(const Args& conv, const SegmentTable& header, const TensorMap& x, int group) {
  Shared shared(conv, group);
  const i64 used = conv.output.used_pixels(header);
  const int count = conv.count(used), stride = gridDim.x * WARPGROUPS;
  const auto fetch = [&](int number, unsigned turn) {
    if (threadIdx.x % 128 || number >= count) return;
    load_tile(conv, x, shared, number, turn);
    if (PREFETCHES && number + stride < count) prefetch_tile(conv, x, number + stride);
  };
  int number = group * gridDim.x + blockIdx.x;
  for (int turn = 0; turn < BUFFERS; ++turn) fetch(number + turn * stride, turn);
  if (!IS_STREAMED) Shared(conv, 0).full().wait(0);

  Expression::Run run = {};
  for (unsigned turn = 0; number < count; number += stride, ++turn) {
    const Args::Work work = conv.work(number);
    const Tile tile = shared.tile(turn);
    shared.barriers->tiles[turn % BUFFERS].wait(turn / BUFFERS & 1);
    if (X_IS_TRANSFORMED || PAD_MODE != ZEROS) prepare_x(conv, work, tile.from(LEAD), group);
    if constexpr (IS_UNIT) make_middle(conv, work, tile, shared, group);
    make_y(conv, header, used, work, tile, shared, run, [&] {
      sync_warpgroup(group);
      fetch(number + BUFFERS * stride, turn);
    });
  }
}

// Starts a warpgroup's barriers, and zeroes the padding after x, which TMA never writes.
DEVICE void open(const Args& conv, int group) {
  const Shared shared(conv, group);
  if (threadIdx.x % 128 == 0) {
    for (Barrier& each : shared.barriers->tiles) each.init(1);
    for (Barrier& each : shared.barriers->full) each.init(1);
    for (Barrier& each : shared.barriers->empty) each.init(4);
  }
  const int end = LEAD + conv.inlets[0].rows * conv.grid.pitch();
  for (int i = threadIdx.x % 128; i < BUFFERS * PLANES * WORDS * conv.grid.pad(); i += 128) {
    constexpr int RUNS = BUFFERS * PLANES * WORDS;
    shared.first.word(end + i / RUNS, i % RUNS) = {};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
narrow_gemm(const __grid_constant__ Args conv, const __grid_constant__ SegmentTable header,
            const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap first_weights,
            const __grid_constant__ TensorMap last_weights) {
  if (threadIdx.x == 32) prefetch(x), prefetch(first_weights), prefetch(last_weights);
  const int group = warpgroup();
  if (group < WARPGROUPS) open(conv, group);
  publish_shared();
  __syncthreads();
  wait_for_prior_grid();
  if (group < WARPGROUPS) {
    if constexpr (IS_STREAMED) become_consumer<PRODUCER_REGISTERS>();
    if (!IS_STREAMED && threadIdx.x == 32) {
      load_all_weights(conv, first_weights, last_weights, Shared(conv, 0));
    }
    consume(conv, header, x, group);
  } else if constexpr (IS_STREAMED) {
    become_producer<PRODUCER_REGISTERS>();
    const int served = threadIdx.x % 128 / 32, count = conv.count(conv.output.used_pixels(header));
    if (threadIdx.x % 32 || served >= WARPGROUPS) return;
    Shared shared(conv, served);
    for (int at = served * gridDim.x + blockIdx.x; at < count; at += gridDim.x * WARPGROUPS) {
      stream_weights(first_weights, FIRST_N, first_steps(conv), conv.layers[0].passes, shared);
      stream_weights(last_weights, BLOCK_N, last_steps(conv), conv.layers[1].passes, shared);
    }
  }
}
