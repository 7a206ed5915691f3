// A stem inside the depthwise convolution that reads it. Each tap's stem values are made anew on
// the tensor cores, in the lane that needs them.
//
// A block gathers the patches under PIXELS outputs. Each of its WARPS then keeps the weights of
// VECTOR channels a lane in registers, and runs them over all of those, 16 outputs at a time.
// Macros: PIXELS, WARPS, SHARED_BYTES, and the reader's and the output's.
#include "../include/output.cuh"
#include "../include/ptx/ampere.cuh"
#include "stem_reader.cuh"

constexpr int THREADS = WARPS * 32;
constexpr int PAIRS = VECTOR / 2;
static_assert(READER_TAPS * sizeof(Patches<PIXELS>) <= SHARED_BYTES,
              "the launch gives too little shared memory");

struct Args {
  StemReader reader;
  const T* weight;
  Divisor channel_tiles;
  Output output;
};

// At most 128 registers, so that one block can gather while another multiplies.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
stem_depthwise(const bool triggers, const Args conv, const SegmentTable header) {
  wait_for_prior_grid(triggers);
  auto* patches = reinterpret_cast<Patches<PIXELS>*>(dynamic_shared());  // for each tap
  const Stem& stem = conv.reader.stem;
  i64 tile = blockIdx.x;
  const int warp_channel =
      (conv.channel_tiles.divmod(tile) * WARPS + threadIdx.x / 32) * 4 * VECTOR;
  const i64 first_pixel = tile * PIXELS, used = conv.output.used_pixels(header);
  if (first_pixel >= used) return;

  constexpr int LANES = THREADS % PIXELS ? THREADS : PIXELS;  // the rest share out the taps
  for (int i = threadIdx.x % LANES; i < PIXELS; i += LANES) {
    const StemReader::ReceptiveField field = conv.reader.receptive_field(first_pixel + i, used);
#pragma unroll 3
    for (int tap = threadIdx.x / LANES; tap < READER_TAPS; tap += THREADS / LANES) {
      patches[tap].gather(i, stem, conv.reader.spot(field, tap));
    }
  }

  // The weights of VECTOR channels lie together, as READER_TAPS vectors.
  const int channel = warp_channel + threadIdx.x % 4 * VECTOR;
  float weights[READER_TAPS][VECTOR];
  unsigned stem_weights[PAIRS][2];
#pragma unroll
  for (int i = 0; i < READER_TAPS; ++i) {
    const T* source = conv.weight + channel * READER_TAPS + i * VECTOR;
    load_or_zero(channel < int(stem.channels), source, weights[i]);
  }
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) stem.load_weights<VECTOR>(warp_channel, 2 * i, stem_weights[i]);
  __syncthreads();

  const int count = min(i64(PIXELS), used - first_pixel);
#pragma unroll 1
  for (int band = 0; band < count; band += 16) {
    float acc[2][1][VECTOR] = {};
#pragma unroll
    for (int tap = 0; tap < READER_TAPS; ++tap) {
      unsigned patch[4];
      ldmatrix(patches[tap].row(band), patch);
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
        float values[4] = {};
        mma(values, patch, stem_weights[pair], AS<T>);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int v = 2 * pair + i % 2, at = v * READER_TAPS + tap;
          const float value = activation::STEM_ACTIVATION(values[i]);
          acc[i / 2][0][v] = fmaf(value, weights[at / VECTOR][at % VECTOR], acc[i / 2][0][v]);
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 pixel = first_pixel + band + half * 8 + threadIdx.x % 32 / 4;
      const Output::Target to = conv.output.target(header, pixel, used);
      if (to.start) conv.output.write(header, to, channel, acc[half]);
    }
  }
}
