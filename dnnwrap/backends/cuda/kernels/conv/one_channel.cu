// Convolution of one input channel, with its epilogue. It does a few multiplications for each
// byte that it writes, so its time is that of writing y in whole cache lines.
//
// A block gathers the windows of PIXELS output pixels into shared memory, reading x through any
// strides and normalizing it on the way. Each thread then keeps the weights of VECTOR output
// channels in registers, and runs them over those windows.
// When PACKED, x is a micro-batch's segments and y is the packed tensor.
// Macros: SOURCE, PACKED, NORMALIZE, KERNEL_ROWS, KERNEL_COLUMNS, VECTOR, PIXELS, and the
// epilogue's and the expression's.
#include "../include/common.cuh"
#include "../include/epilogue.cuh"
#include "../include/expression.cuh"
#include "../include/segment_table.cuh"

constexpr int THREADS = 128;
constexpr int TAPS = KERNEL_ROWS * KERNEL_COLUMNS;

struct Args {
  Tensor<const SOURCE> x;
  const float* mean;
  const float* scale;
  const T* weight;
  Epilogue epilogue;
  Tensor<T> y;
  Window rows, columns;
  Pixels pixels;
  i64 channels;
  i64 lanes;       // threads that share a pixel
  Divisor blocks;  // blocks that share a pixel, where it has more channels than one block holds
  SegmentTable* table;
  Divisor alignment;  // rows of y in a unit
  Expression expression;

  DEVICE Cell cell(Window along_rows, Pixel pixel, int tap) const {
    const i64 row = along_rows.position(pixel.row, tap / KERNEL_COLUMNS);
    const i64 column = columns.position(pixel.column, tap % KERNEL_COLUMNS);
    return {row, int(column), along_rows.holds(row) && columns.holds(column)};
  }

  DEVICE void gather(const SegmentTable& header, Pixel pixel, float (&taps)[TAPS]) const {
    Window along_rows = rows;
    if (PACKED) {
      const Segment segment = header.holding(table, alignment.quotient(pixel.row));
      along_rows.length = segment.length;
      pixel.row -= segment.start * alignment.value;
      segment.read([&](int tap) { return cell(along_rows, pixel, tap); }, columns.length, taps);
    }
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const Cell at = cell(along_rows, pixel, tap);
      if (!PACKED) taps[tap] = at.is_there ? to_float(*x.at({pixel.item, at.row, at.inner})) : 0;
      if (NORMALIZE && at.is_there) taps[tap] = (taps[tap] - mean[at.inner]) * scale[at.inner];
    }
  }
};

struct alignas(16) Patch {
  T* target;
  float taps[TAPS];
};

extern "C" __global__ void __launch_bounds__(THREADS)
one_channel(const bool triggers, const Args conv, const SegmentTable header) {
  __shared__ Patch patches[PIXELS];
  __shared__ const T* residuals[RESIDUAL ? PIXELS : 1];
  __shared__ Expression::Place places[RESULTS ? PIXELS : 1];
  wait_for_prior_grid(triggers);

  if (PACKED) header.publish(conv.table);
  i64 pixel_block = blockIdx.x;
  const int lanes = conv.lanes, pixels_per_step = THREADS / lanes;
  const i64 channel = (conv.blocks.divmod(pixel_block) * lanes + threadIdx.x % lanes) * VECTOR;
  const int first_patch = threadIdx.x / lanes;
  const bool has_work = channel < conv.channels && first_patch < pixels_per_step;
  // The rest of a bucket, past the last item, is left as it is.
  i64 used = conv.pixels.count;
  if (PACKED) used = min(used, header.units * conv.alignment.value * conv.pixels.columns.value);
  if (IS_PACKED) used = min(used, conv.expression.used_pixels());
  const int count = min(i64(PIXELS), used - pixel_block * PIXELS);
  if (count <= 0) return;

  for (int i = threadIdx.x; i < count; i += THREADS) {
    const Pixel pixel = conv.pixels[pixel_block * PIXELS + i];
    patches[i].target = conv.y.at(pixel);
    if (RESIDUAL) residuals[i] = conv.epilogue.residual.at(pixel);
    if (RESULTS) places[i] = conv.expression.place(pixel_block * PIXELS + i);
    float taps[TAPS];
    conv.gather(header, pixel, taps);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) patches[i].taps[tap] = taps[tap];
  }

  // The weights of VECTOR channels lie together, as TAPS vectors. Loaded before the gather, they
  // would take so many registers that fewer blocks fit an SM.
  float weights[TAPS][VECTOR], bias[VECTOR] = {};
  if (has_work) {
#pragma unroll
    for (int i = 0; i < TAPS; ++i) load(conv.weight + channel * TAPS + i * VECTOR, weights[i]);
    if (BIAS) load(conv.epilogue.bias + channel, bias);
  }
  __syncthreads();
  if (!has_work) return;
  const auto tables = conv.expression.tables<VECTOR>(true, channel);

  for (int i = first_patch; i < count; i += pixels_per_step) {
    const Patch patch = patches[i];
    float values[VECTOR];
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      values[v] = bias[v];
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        const int at = v * TAPS + tap;
        values[v] = fmaf(patch.taps[tap], weights[at / VECTOR][at % VECTOR], values[v]);
      }
    }
    if (RESIDUAL) add(residuals[i] + channel, values);
    activate(values);
    if (RESULTS) {
      Expression::Results<VECTOR> results;
      const auto fetched = conv.expression.fetch<VECTOR>(true, places[i], channel);
      conv.expression.evaluate(fetched, tables, values, results);
      conv.expression.write(places[i], channel, results);
    } else {
      store(patch.target + channel, values);
    }
  }
}
