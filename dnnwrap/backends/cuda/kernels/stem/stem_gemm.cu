// A stem inside the dense convolution that reads it, on sm_90.
//
// Each step makes DEPTH of the stem's channels under one tap with a narrow product, and feeds
// them to the main one from registers, so only weights pass through the ring. The narrow product
// runs a step ahead: its results are activated and rounded while the tensor cores are busy.
// Macros: STEM_CHANNELS (a multiple of 2 DEPTH), and the reader's and the pipeline's.
#include "../include/pipeline.cuh"
#include "stem_reader.cuh"

constexpr int STEPS_A_TAP = STEM_CHANNELS / DEPTH;
constexpr int PRODUCER_REGISTERS = 24;
using Stages = Ring<WEIGHT_BYTES>;
static_assert(TEAMS == 1 && TILE_PIXELS == 64 * WARPGROUPS && PARTS == 1 && STEPS_A_TAP % 2 == 0);

struct StemGemm {
  Jobs jobs;
  StemReader reader;
};

// The stem's weights for step s are slice s % SLICES of the DEPTH rows from this one.
DEVICE int first_row_of(int step) { return step / SLICES * DEPTH; }

DEVICE void lay_out_weights(const Stem& stem, char* matrix) {
  for (int i = threadIdx.x; i < STEM_CHANNELS * 2; i += THREADS) {
    const int channel = i / 2, k = i % 2 * 8, step = channel / DEPTH;
    const int row = first_row_of(step) + channel % DEPTH, byte = (step % SLICES * PATCH + k) * 2;
    *reinterpret_cast<uint4*>(matrix + row * ROW_BYTES + (byte ^ row % 8 * 16)) = {
        stem.weight_pair(channel, k), stem.weight_pair(channel, k + 2),
        stem.weight_pair(channel, k + 4), stem.weight_pair(channel, k + 6)};
  }
}

// A lane's values of its warp's 16 patches under a tap.
DEVICE void gather(const StemReader& reader, const StemReader::Reach (&reaches)[2], int tap,
                   unsigned (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int k = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    values[i] = reader.stem.patch_value(reader.spot(reaches[i / 2 % 2], tap), k);
  }
}

// Apart from `gather`: if a product's operand is written while any product may be reading it, the
// assembler makes every product wait for the one before.
DEVICE void pair_up(unsigned (&values)[8], unsigned (&words)[4]) {
  pin(values);
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = values[2 * i] | values[2 * i + 1] << 16;
  pin(words);
}

// The sums of one product lie just as the next one wants its operand.
DEVICE void finish_stem(float (&values)[32], unsigned (&words)[16]) {
  pin(values);
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] = stem_pair(values[2 * i], values[2 * i + 1]);
  pin(words);
}

DEVICE void consume(const StemGemm& conv, const Round& round, Stages& ring) {
  const Output& output = conv.jobs.output;
  const i64 used = output.used_pixels(round);
  const Matrix stem_weights(ring.spare());
  conv.jobs.for_each(used, [&](const Job& job) {
    const int row = (threadIdx.x - 128) / 32 * 16;
    const i64 own = job.first_pixel + row + threadIdx.x % 32 / 4;
    const StemReader::Reach reaches[2] = {conv.reader.reach(own, used),
                                          conv.reader.reach(own + 8, used)};
    float sums[TILE_CHANNELS / 2], stem_values[32];
    unsigned gathered[8], patches[4], operands[2][16];

    gather(conv.reader, reaches, 0, gathered);
    output.start_tile<SPANS>(job.first_channel, sums);
    pair_up(gathered, patches);
    begin_products();
    start_narrow_product(stem_values, patches, stem_weights.slice(0, 0));
    commit_products();
    wait_for_products<0>();
    finish_stem(stem_values, operands[0]);

#pragma unroll 1
    for (int tap = 0; tap < READER_TAPS; ++tap) {
#pragma unroll
      for (int step = 0; step < STEPS_A_TAP; ++step, ++ring.count) {
        const int next = (step + 1) % STEPS_A_TAP;
        const Matrix weights(ring.stage());
        ring.wait_until_full();
        pin(sums);
        begin_products();
        start_narrow_product(stem_values, patches,
                             stem_weights.slice(first_row_of(next), next % SLICES));
        commit_products();
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
          start_product(sums, operands[step % 2] + 4 * slice, weights.slice(0, slice));
        }
        commit_products();
        // After the last tap, the narrow product runs once more on the same patches, for nothing.
        const bool is_due = step == STEPS_A_TAP - 2;
        if (is_due) gather(conv.reader, reaches, min(tap + 1, READER_TAPS - 1), gathered);
        wait_for_products<1>();
        if (tap || step) ring.release_previous();
        finish_stem(stem_values, operands[next % 2]);
        if (is_due) pair_up(gathered, patches);
      }
    }
    wait_for_products<0>();
    ring.release_previous();
    pin(sums);
    write_sums(output, round, used, job, row, sums);
  });
}

extern "C" __global__ void PIPELINED
stem_gemm(const __grid_constant__ StemGemm conv, const __grid_constant__ Round round,
          const __grid_constant__ TensorMap weights) {
  if (threadIdx.x == 32) prefetch(weights);
  Stages ring;
  lay_out_weights(conv.reader.stem, ring.spare());
  ring.open();
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    if (threadIdx.x > 0) return;
    conv.jobs.for_each(conv.jobs.output.used_pixels(round),
                       [&](const Job& job) { ring.fill_with_weights(weights, job); });
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    consume(conv, round, ring);
  }
}
