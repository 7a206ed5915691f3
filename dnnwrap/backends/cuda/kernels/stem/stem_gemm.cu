// A stem inside the dense convolution that reads it, on sm_90.
//
// Each step makes BLOCK_K of the stem's channels under one tap with a narrow wgmma, and feeds
// them to the main one from registers, so only weights pass through the ring. The narrow wgmma
// runs a step ahead: its results are activated and rounded while the tensor cores are busy.
// Macros: STEM_CHANNELS (a multiple of 2 BLOCK_K), and the reader's and the pipeline's.
#include "../include/pipeline.cuh"
#include "stem_reader.cuh"

constexpr int STEPS_PER_TAP = STEM_CHANNELS / BLOCK_K;
constexpr int PRODUCER_REGISTERS = 24;
constexpr int STEM_MATRICES = (STEPS_PER_TAP + SLICES - 1) / SLICES;
using Stages = Ring<WEIGHT_BYTES, STEM_MATRICES * BLOCK_K * ROW_BYTES>;
static_assert(PINGPONG_GROUPS == 1 && BLOCK_M == 64 * WARPGROUPS && SPLIT_K == 1 &&
              STEPS_PER_TAP % 2 == 0);

struct Args {
  TileScheduler scheduler;
  StemReader reader;
};

// The stem's weights for step s are slice s % SLICES of the BLOCK_K rows from this one.
DEVICE int first_row_of(int step) { return step / SLICES * BLOCK_K; }

DEVICE void lay_out_weights(const Stem& stem, char* matrix) {
  for (int channel = threadIdx.x; channel < STEM_CHANNELS; channel += THREADS) {
    unsigned words[PATCH / 2];
#pragma unroll
    for (int i = 0; i < PATCH / 2; ++i) words[i] = stem.weight_pair(channel, 2 * i);
    const int step = channel / BLOCK_K, row = first_row_of(step) + channel % BLOCK_K;
    uint4* line = reinterpret_cast<uint4*>(matrix + row * ROW_BYTES);
    line[(step % SLICES * 2) ^ row % 8] = {words[0], words[1], words[2], words[3]};
    line[(step % SLICES * 2 + 1) ^ row % 8] = {words[4], words[5], words[6], words[7]};
  }
}

// A lane's values of its warp's 16 patches under a tap.
DEVICE void gather(const StemReader& reader, const StemReader::ReceptiveField (&fields)[2], int tap,
                   unsigned (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int k = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    values[i] = reader.stem.patch_value(reader.spot(fields[i / 2 % 2], tap), k);
  }
}

// Apart from `gather`: if a wgmma's operand is written while any wgmma may be reading it, the
// assembler makes every wgmma wait for the one before.
DEVICE void pair_up(unsigned (&values)[8], unsigned (&words)[4]) {
  fence_operands(values);
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = values[2 * i] | values[2 * i + 1] << 16;
  fence_operands(words);
}

// The accumulators of one wgmma lie just as the next one wants its operand.
DEVICE void finish_stem(float (&values)[32], unsigned (&words)[16]) {
  fence_operands(values);
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] = stem_pair(values[2 * i], values[2 * i + 1]);
  fence_operands(words);
}

DEVICE void consume(const Args& conv, const SegmentTable& header, Stages& ring) {
  const Output& output = conv.scheduler.output;
  const i64 used = output.used_pixels(header);
  const MatrixDescriptor stem_weights(ring.spare());
  conv.scheduler.for_each(used, [&](const WorkTile& work) {
    const int row = (threadIdx.x - 128) / 32 * 16;
    const i64 own = work.first_pixel + row + threadIdx.x % 32 / 4;
    const StemReader::ReceptiveField fields[2] = {conv.reader.receptive_field(own, used),
                                                  conv.reader.receptive_field(own + 8, used)};
    float acc[BLOCK_N / 2], stem_values[32];
    unsigned gathered[8], patches[4], operands[2][16];

    gather(conv.reader, fields, 0, gathered);
    start_acc(output, used, work, row, acc);
    pair_up(gathered, patches);
    wgmma_fence();
    wgmma_from_zero(stem_values, patches, stem_weights.slice(0, 0));
    wgmma_commit();
    wgmma_wait<0>();
    finish_stem(stem_values, operands[0]);

#pragma unroll 1
    for (int tap = 0; tap < READER_TAPS; ++tap) {
#pragma unroll
      for (int step = 0; step < STEPS_PER_TAP; ++step, ++ring.count) {
        const int next = (step + 1) % STEPS_PER_TAP;
        const MatrixDescriptor weights(ring.stage());
        ring.wait_until_full();
        fence_operands(acc);
        wgmma_fence();
        wgmma_from_zero(stem_values, patches,
                        stem_weights.slice(first_row_of(next), next % SLICES));
        wgmma_commit();
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
          wgmma(acc, operands[step % 2] + 4 * slice, weights.slice(0, slice));
        }
        wgmma_commit();
        // After the last tap, the narrow wgmma runs once more on the same patches, for nothing.
        const bool is_due = step == STEPS_PER_TAP - 2;
        if (is_due) gather(conv.reader, fields, min(tap + 1, READER_TAPS - 1), gathered);
        wgmma_wait<1>();
        if (tap || step) ring.release_previous();
        finish_stem(stem_values, operands[next % 2]);
        if (is_due) pair_up(gathered, patches);
      }
    }
    wgmma_wait<0>();
    ring.release_previous();
    fence_operands(acc);
    write_acc(output, header, used, work, row, &acc);
  });
}

extern "C" __global__ void PIPELINED
stem_gemm(const bool triggers, const __grid_constant__ Args conv,
          const __grid_constant__ SegmentTable header, const __grid_constant__ TensorMap weights) {
  if (threadIdx.x == 32) prefetch(weights);
  wait_for_prior_grid(triggers);
  Stages ring;
  lay_out_weights(conv.reader.stem, ring.spare());
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x > 0) return;
    conv.scheduler.for_each(conv.scheduler.output.used_pixels(header),
                            [&](const WorkTile& work) { ring.fill_with_weights(weights, work); });
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    consume(conv, header, ring);
  }
}
