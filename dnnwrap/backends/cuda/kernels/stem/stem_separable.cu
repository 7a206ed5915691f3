// A stem, the depthwise convolution that reads it, and the pointwise one that reads that, on sm_90.
// Neither of the first two results is stored.
//
// The first warpgroup gathers a tile's patches while the others work on the tile before. Each warp
// of those keeps the patches under its 16 pixels in registers. From them it makes 16 channels of
// the depthwise result at a time, which lie just as the pointwise wgmma wants its operand.
//
// The depthwise sums are the tensor cores' too, with diagonal matrices. Their zeros turn an
// infinite stem value into NaN, which reaches only the pixels whose windows hold it.
// Macros: IN_CHANNELS (a multiple of BLOCK_K), DEPTHWISE_BIAS, DEPTHWISE_ACTIVATION, and the
// reader's and the pipeline's.
#include "../include/pipeline.cuh"
#include "stem_reader.cuh"

constexpr int CONSUMERS = WARPGROUPS * 128, PRODUCER_REGISTERS = 40;
static_assert(PINGPONG_GROUPS == 1 && BLOCK_M == 64 * WARPGROUPS && SPLIT_K == 1);

struct Args {
  TileScheduler scheduler;
  StemReader reader;
  const T* depthwise_weight;
  const T* depthwise_bias;
};

// The depthwise taps, then the bias, to an even number: one mma takes two.
constexpr int TERMS = (READER_TAPS + 2) / 2 * 2;

// The weights of 16 channels, as two octets.
struct alignas(16) Slice {
  unsigned stem[32][2][2];  // by lane and octet
  // By the column of a diagonal, and then zeros for the lanes that hold none of it.
  unsigned depthwise[9][TERMS / 2][2][2];
};

struct Shared {
  Slice slices[IN_CHANNELS / 16];
  Patches<BLOCK_M> patches[READER_TAPS];
  Barrier laid_out, gathered, taken;
};

using Stages = Ring<WEIGHT_BYTES, sizeof(Shared)>;

// By the consumers, while the first patches are gathered.
DEVICE void lay_out_weights(const Args& conv, Shared& shared) {
  for (int channel = threadIdx.x - 128; channel < IN_CHANNELS; channel += CONSUMERS) {
    Slice& slice = shared.slices[channel / 16];
    const int octet = channel / 8 % 2, column = channel % 8;
#pragma unroll
    for (int i = 0; i < PATCH / 2; ++i) {
      slice.stem[column * 4 + i % 4][octet][i / 4] = conv.reader.stem.weight_pair(channel, 2 * i);
    }
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      unsigned bits = 0;
      if (term < READER_TAPS) bits = conv.depthwise_weight[channel * READER_TAPS + term].bits;
      if (term == READER_TAPS && DEPTHWISE_BIAS) bits = conv.depthwise_bias[channel].bits;
      slice.depthwise[column][term / 2][octet][term % 2] = bits << column % 2 * 16;
      if (column == 0) slice.depthwise[8][term / 2][octet][term % 2] = 0;
    }
  }
  shared.laid_out.arrive();
  shared.laid_out.wait(0);
}

DEVICE void produce(const Args& conv, i64 used, const TensorMap& weights, Stages& ring,
                    Shared& shared) {
  unsigned turn = 0;
  conv.scheduler.for_each(used, [&](const WorkTile& work) {
    const int pixel = threadIdx.x % BLOCK_M;
    const StemReader::ReceptiveField field =
        conv.reader.receptive_field(work.first_pixel + pixel, used);
    shared.taken.wait(~turn++ & 1);
#pragma unroll 1
    for (int tap = threadIdx.x / BLOCK_M; tap < READER_TAPS; tap += 128 / BLOCK_M) {
      shared.patches[tap].gather(pixel, conv.reader.stem, conv.reader.spot(field, tap));
    }
    shared.gathered.arrive();
    if (threadIdx.x == 0) ring.fill_with_weights(weights, work);
    __syncwarp();
  });
}

DEVICE void load_operands(const unsigned (&source)[2][2], unsigned (&words)[2][2]) {
  const uint4 all = *reinterpret_cast<const uint4*>(source);
  memcpy(words, &all, sizeof words);
}

// A lane's share of the depthwise result.
DEVICE void convolve(const unsigned (&patches)[READER_TAPS][4], const Slice& slice,
                     unsigned (&results)[4]) {
  const int lane = threadIdx.x % 32, column = lane / 8 == lane % 4 ? lane / 4 : 8;
  unsigned stem_weights[2][2], diagonals[2][2];
  float acc[2][4] = {};
  load_operands(slice.stem[lane], stem_weights);
#pragma unroll
  for (int first = 0; first < TERMS; first += 2) {
    load_operands(slice.depthwise[column][first / 2], diagonals);
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      unsigned terms[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (first + i < READER_TAPS) {
          float values[4] = {};
          mma(values, patches[first + i], stem_weights[octet], AS<T>);
          terms[2 * i] = stem_pair(values[0], values[1]);
          terms[2 * i + 1] = stem_pair(values[2], values[3]);
        } else {
          terms[2 * i] = terms[2 * i + 1] = round_pair(1, 1, AS<T>);
        }
      }
      mma(acc[octet], terms, diagonals[octet], AS<T>);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = acc[i / 2] + i % 2 * 2;
    results[i] = round_pair(activation::DEPTHWISE_ACTIVATION(pair[0]),
                            activation::DEPTHWISE_ACTIVATION(pair[1]), AS<T>);
  }
}

DEVICE void consume(const Args& conv, const SegmentTable& header, i64 used, Stages& ring,
                    Shared& shared) {
  const Output& output = conv.scheduler.output;
  const int row = (threadIdx.x - 128) / 32 * 16;
  unsigned turn = 0;
  conv.scheduler.for_each(used, [&](const WorkTile& work) {
    float acc[BLOCK_N / 2];
    unsigned patches[READER_TAPS][4];
    start_acc(output, used, work, row, acc);
    shared.gathered.wait(turn++ & 1);
#pragma unroll
    for (int tap = 0; tap < READER_TAPS; ++tap) {
      ldmatrix(shared.patches[tap].row(row), patches[tap]);
    }
    shared.taken.arrive();

#pragma unroll 1
    for (int step = 0; step < IN_CHANNELS / BLOCK_K; ++step) {
      unsigned operands[SLICES][4];
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        convolve(patches, shared.slices[step * SLICES + slice], operands[slice]);
        fence_operands(operands[slice]);
      }
      // mma and wgmma share the tensor cores, so nothing is gained by mixing them.
      ring.wait_until_full();
      ring.finish_step(operands, acc);
    }
    fence_operands(acc);
    write_acc(output, header, used, work, row, &acc);
  });
}

extern "C" __global__ void PIPELINED
stem_separable(const bool triggers, const __grid_constant__ Args conv,
               const __grid_constant__ SegmentTable header,
               const __grid_constant__ TensorMap weights) {
  if (threadIdx.x == 32) prefetch(weights);
  wait_for_prior_grid(triggers);
  Stages ring;
  Shared& shared = *reinterpret_cast<Shared*>(ring.spare());
  const i64 used = conv.scheduler.output.used_pixels(header);
  if (threadIdx.x == 0) {
    shared.laid_out.init(CONSUMERS);
    shared.gathered.init(128);
    shared.taken.init(CONSUMERS);
  }
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    produce(conv, used, weights, ring, shared);
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    lay_out_weights(conv, shared);
    consume(conv, header, used, ring, shared);
  }
}
