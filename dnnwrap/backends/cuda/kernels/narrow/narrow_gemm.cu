// One or two dense convolutions of few channels on sm_90, with stride 1. A tile of x is loaded
// once, with its halo, and wgmma reads each tap from it in place. The first convolution's result
// stays in shared memory, so the middle of a residual unit never reaches the GPU's.
//
// Each warpgroup has tiles of its own, so its pointwise work runs beside the others' wgmmas. With
// no STAGES they share all the weights. Otherwise each has a ring of them, which one more
// warpgroup fills.
// Macros: IN_CHANNELS, MID_CHANNELS (0 with one convolution), BLOCK_N (y's channels), WARPGROUPS,
// PASS (positions at once), BUFFERS, STAGES, CONSTANT_BYTES, IS_BATCH, PAD_MODE,
// IS_PACKED_MODEL, X_IS_TRANSFORMED, MID_HAS_BIAS, Y_TABLES; X_ and MID_ with IS_RAGGED, TABLES and
// FUNCTION; and the tile's and the output's.
#include "../include/warpgroups.cuh"
#include "shared.cuh"

constexpr int BANDS = PASS / 64, PRODUCER_REGISTERS = 32;

using Descriptor = MatrixDescriptor<LINE_BYTES>;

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

template <int COUNT>
DEVICE void start_from(const float* bias, float (&acc)[BANDS][COUNT]) {
#pragma unroll
  for (int span = 0; span < 2 * COUNT / SPAN; ++span) {
    float values[RUN];
    load(bias + span * SPAN + threadIdx.x % 4 * RUN, values);
#pragma unroll
    for (int i = 0; i < BANDS * 16; ++i) {
      acc[i / 16][acc_index(span, i / RUN % 2, i % RUN)] = values[i % RUN];
    }
  }
}

// word(row, run) is a run of the residual, in one of the lane's rows.
template <typename Word>
DEVICE void add_residual(float (&acc)[BANDS][BLOCK_N / 2], Word word) {
#pragma unroll
  for (int i = 0; i < 2 * BANDS * BLOCK_N / SPAN; ++i) {
    const int row = i / (BLOCK_N / SPAN), span = i % (BLOCK_N / SPAN);
    float values[RUN];
    load(reinterpret_cast<const T*>(word(row, span * 4 + threadIdx.x % 4)), values);
#pragma unroll
    for (int v = 0; v < RUN; ++v) acc[row / 2][acc_index(span, row % 2, v)] += values[v];
  }
}

struct Consumer {
  const Args& conv;
  const SegmentTable& header;
  const Output& output;
  const i64 used;
  const int group;
  Shared shared;
  // Where the items end that the last tile lay in.
  int x_end, mid_end;
  Expression::Run run;

  // `tile` is `x`, unless that is transformed into another.
  DEVICE void prepare(Work work, Tile x, Tile tile) {
    using namespace activation;
    const Inlet& inlet = conv.inlets[0];
    const int top = conv.first_top(work), lines = inlet.rows * conv.grid.pitch();
    const bool is_inside = inlet.is_inside<X_IS_RAGGED>(top, x_end);
    if (X_IS_TRANSFORMED) {
      tile.transform<IN_CHANNELS, X_TABLES>(x, shared.constants->of_x(), lines, X_FUNCTION);
    }
    if (!is_inside || (X_IS_TRANSFORMED && HAS_COLUMNS)) {
      if (X_IS_TRANSFORMED) sync_warpgroup(group);
      const T* item = conv.x + work.item * inlet.length * conv.grid.columns * conv.x_pitch;
      tile.pad<IN_CHANNELS, X_IS_RAGGED, PAD_MODE>(conv.grid, inlet, top, is_inside, item,
                                                   conv.x_pitch);
    }
    publish_shared();
    sync_warpgroup(group);
  }

  // A pass overwrites only lines of `x` that the later ones do not read.
  DEVICE void make_middle(Work work, Tile x, Tile middle) {
    using namespace activation;
    const Inlet& inlet = conv.inlets[1];
    const int top = conv.last_top(work), positions = inlet.rows * conv.grid.pitch();
    const bool is_inside = inlet.is_inside<MID_IS_RAGGED>(top, mid_end);
#pragma unroll 1
    for (int first = 0; first < positions; first += PASS) {
      float acc[BANDS][FIRST_N / 2];
      start_from(shared.constants->mid_bias, acc);
      multiply<IN_CHANNELS>(conv.layers[0], x, first, shared.weights, shared, acc);
      if (!KEEPS_X || X_IS_TRANSFORMED) sync_warpgroup(group);  // a warp reads the others' lines
#pragma unroll
      for (int span = 0; span < FIRST_N / SPAN; ++span) {
        const int own = span * 4 + threadIdx.x % 4, position = first + lane_position();
        const Tables<MID_TABLES> tables(shared.constants->of_middle(), FIRST_N, own * RUN);
        uint4* target = &middle.word(position + conv.grid.pad(), own);
#pragma unroll
        for (int row = 0; row < 2 * BANDS; ++row) {
          float values[RUN];
#pragma unroll
          for (int v = 0; v < RUN; ++v) values[v] = acc[row / 2][acc_index(span, row % 2, v)];
          const uint4 result = tables.apply(MID_FUNCTION, values);
          const int later = row_offset<64>(row);
          if (position + later < positions) target[later * WORDS] = result;
        }
      }
    }
    if (!is_inside || HAS_COLUMNS) {
      sync_warpgroup(group);
      middle.pad<FIRST_N, MID_IS_RAGGED>(conv.grid, inlet, top, is_inside);
    }
    publish_shared();
    sync_warpgroup(group);
  }

  // `release` is called once nothing more reads `x`.
  template <typename Release>
  DEVICE void make_y(Work work, Tile x, Tile tile, Release release) {
    const Grid& grid = conv.grid;
    const i64 first_pixel = (work.item * conv.y_rows.value + work.top) * grid.columns;
    const int rows = min(conv.tile_rows, conv.y_rows.value - work.top), passes = conv.passes[1];
    const char* kept = shared.weights + conv.first_steps() * FIRST_N * LINE_BYTES;
    const bool adds_x = KEEPS_X && conv.residual_line >= 0 && output.residual == conv.x;
    output.expression.advance(run, first_pixel);
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
      const int first = pass * PASS + lane_position();
      const auto pixel = [&](int own) {
        const int position = first + row_offset<64>(own), row = grid.row_of(position);
        const bool is_there = row < rows && position - row * grid.pitch() < int(grid.columns);
        return is_there ? first_pixel + (position - row * grid.pad()) : used;
      };
      float acc[BANDS][BLOCK_N / 2];
      start_from(shared.constants->bias, acc);
      if (RESIDUAL && adds_x) {
        const int line = first + conv.residual_line, last = x.plane_lines - LEAD - 1;
        add_residual(acc, [&](int row, int own) {
          return &x.word(min(line + row_offset<64>(row), last), own);
        });
      } else if (RESIDUAL) {
        add_residual(acc, [&](int row, int own) {
          return output.residual + min(pixel(row), used - 1) * output.residual_pitch + own * RUN;
        });
      }
#pragma unroll
      for (int row = 0; row < 2 * BANDS * (RESULTS > 0); ++row) {
        const int channel = min(int(threadIdx.x % 4 * 64), BLOCK_N - RUN);
        output.expression.prefetch(min(pixel(row), used - 1), channel);
      }

      const bool is_last = pass == passes - 1;
      if (is_last && KEEPS_X) sync_warpgroup(group), release();
      multiply<LAST_K>(conv.layers[1], tile, pass * PASS, kept, shared, acc);
      if (is_last) sync_warpgroup(group);
      if (is_last && !KEEPS_X) release();
      output.write_tile<BANDS, BLOCK_N / SPAN, true>(
          header, used, 0, pixel, 0, [&](int band, int i) { return acc[band][i]; }, run);
    }
  }

  DEVICE void take(Range own, const TensorMap& map) {
    x_end = mid_end = conv.first_top(conv.work(own.begin)) - conv.inlets[0].before;
    if (!IS_STREAMED) Shared(conv, 0).full().wait(0);
    for (int number = own.begin; number < own.end; ++number) {
      const Work work = conv.work(number);
      const Tile landed = shared.wait_for_tile(number - own.begin), x = landed.from(LEAD);
      const Tile tile = KEEPS_X ? shared.buffer(1) : landed;
      const Tile read = X_IS_TRANSFORMED ? tile.from(LEAD) : x;
      if (X_IS_TRANSFORMED || PAD_MODE != ZEROS) prepare(work, x, read);
      if constexpr (IS_UNIT) make_middle(work, read, tile);
      make_y(work, x, tile, [&] { shared.fetch(conv, map, own, number + TILES_AHEAD); });
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
narrow_gemm(const bool triggers, const __grid_constant__ Args conv,
            const __grid_constant__ SegmentTable header, const __grid_constant__ TensorMap x,
            const __grid_constant__ TensorMap first_weights,
            const __grid_constant__ TensorMap last_weights) {
  if (threadIdx.x == 32) prefetch(x), prefetch(first_weights), prefetch(last_weights);
  // Each warp of the last warpgroup streams one consumer's weights.
  const bool consumes = warpgroup() < WARPGROUPS;
  const int group = consumes ? warpgroup() : __shfl_sync(~0u, threadIdx.x % 128 / 32, 0);
  Shared shared(conv, group);
  if (consumes) shared.open(conv);
  publish_shared();
  __syncthreads();
  // A model's weights are there before any of its kernels, so they can load during the last one.
  if (!IS_PACKED_MODEL) wait_for_prior_grid(triggers);
  if (!IS_STREAMED && threadIdx.x == 32) shared.load_weights(conv, first_weights, last_weights);
  const Output output = shared.constants->fill(conv);
  wait_for_prior_grid(triggers);

  const i64 used = conv.output.used_pixels(header);
  const Range own = conv.share(used, group);
#pragma unroll 1
  for (int i = 0; i < TILES_AHEAD * consumes; ++i) shared.fetch(conv, x, own, own.begin + i);
  __syncthreads();
  if (consumes) {
    if constexpr (IS_STREAMED) become_consumer<PRODUCER_REGISTERS>();
    Consumer{conv, header, output, used, group, shared}.take(own, x);
  } else if constexpr (IS_STREAMED) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x % 32 || group >= WARPGROUPS) return;
    for (int number = own.begin; number < own.end; ++number) {
      shared.stream_weights(first_weights, FIRST_N, conv.first_steps(), conv.passes[0]);
      shared.stream_weights(last_weights, BLOCK_N, conv.last_steps(), conv.passes[1]);
    }
  }
}
