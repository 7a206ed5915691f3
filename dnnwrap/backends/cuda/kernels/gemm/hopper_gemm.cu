// Dense convolution on sm_90, as an implicit GEMM of halves.
//
// With two PINGPONG_GROUPS, the warpgroups take tiles in turns, so that one's epilogue runs beside
// the other's wgmmas. With one they cooperate on a tile, which fetches less for each wgmma.
// With STATISTICS, it also gives each channel's sum and sum of squares. With POOLS, it gives
// the moments of each item's.
#include "../include/im2col.cuh"
#include "cluster_reduce.cuh"
#include "item_moments.cuh"
#include "partial_stats.cuh"
#include "tile_tables.cuh"

constexpr int BANDS = BLOCK_M / WARPGROUPS_PER_TILE / 64;  // of 64 pixels, for each warpgroup
constexpr int PRODUCER_REGISTERS = 40;
constexpr int SPARE = POOLS         ? WARPGROUPS * sizeof(ItemMoments)
                      : STATISTICS  ? sizeof(PartialStats)
                      : SPLIT_K > 1 ? sizeof(ClusterReduce)
                                    : 0;
using Stages = Ring<WEIGHT_BYTES + BLOCK_M * ROW_BYTES, SPARE + WARPGROUPS * TILE_TABLES_BYTES>;

struct Args {
  TileScheduler scheduler;
  Im2col windows;
  Statistics statistics;
  Pooling pooling;
};

DEVICE ClusterReduce& cluster_reduce_of(const Stages& ring) {
  return *reinterpret_cast<ClusterReduce*>(ring.spare());
}
DEVICE PartialStats& partial_stats_of(const Stages& ring) {
  return *reinterpret_cast<PartialStats*>(ring.spare());
}

DEVICE void consume(const Args& conv, const SegmentTable& header, Stages& ring) {
  const int group = (warpgroup() - 1) / WARPGROUPS_PER_TILE;
  const int first_row = (warpgroup() - 1) % WARPGROUPS_PER_TILE * BANDS * 64;
  const int warp_row = first_row + threadIdx.x % 128 / 32 * 16;
  char* tables = ring.spare() + SPARE + (warpgroup() - 1) * TILE_TABLES_BYTES;
  Output output = conv.scheduler.output;
  const i64 used = output.used_pixels(header);
  unsigned turn = 0;
  Expression::Run run = {};
  if (STATISTICS) partial_stats_of(ring).open();
  conv.scheduler.for_each(used, [&](const WorkTile& work) {
    if (turn++ % PINGPONG_GROUPS != group) {
      ring.count += work.end - work.begin;
      return;
    }
    output.expression = start_copying_tables(conv.scheduler.output, work.first_channel, tables);
    output.expression.advance(run, work.first_pixel);
    float acc[BANDS][BLOCK_N / 2] = {};
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      if (work.begin == 0) start_acc(output, used, work, warp_row + band * 64, acc[band]);
    }
    // A stage's parity tells only its next filling from its last, so a group must not wait ahead.
    if (PINGPONG_GROUPS > 1 && turn > 1) {
      ring.barriers().turns[group].wait((turn - 2) / PINGPONG_GROUPS & 1);
    }

    int step = work.begin;
#pragma unroll 1
    do {  // if the loop could be skipped, the assembler would not let the wgmmas overlap
      const MatrixDescriptor weights(ring.stage()), windows(ring.stage() + WEIGHT_BYTES);
      ring.wait_until_full();
      for (auto& band : acc) fence_operands(band);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < SLICES * BANDS; ++i) {
        const int slice = i / BANDS, band = i % BANDS;
        wgmma(acc[band], windows.slice(first_row + band * 64, slice), weights.slice(0, slice));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > work.begin) ring.release_previous();
      ++ring.count;
    } while (++step < work.end);
    if (PINGPONG_GROUPS > 1 && threadIdx.x % 32 == 0) {
      ring.barriers().turns[turn % PINGPONG_GROUPS].arrive();
    }
    wait_for_tables();
    wgmma_wait<0>();
    ring.release_previous();

    for (auto& band : acc) fence_operands(band);
    if (SPLIT_K == 1) {
      write_acc<BANDS, true, STATISTICS || POOLS>(output, header, used, work, warp_row, acc, run);
    }
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const int row = warp_row + band * 64;
      if (SPLIT_K > 1) cluster_reduce_of(ring).scatter(row, acc[band]);
      if (STATISTICS) partial_stats_of(ring).add(used - work.first_pixel - row, acc[band]);
    }
    if (SPLIT_K > 1) cluster_reduce_of(ring).reduce(output, header, used, work);
    if constexpr (POOLS) {
      ItemMoments& moments = reinterpret_cast<ItemMoments*>(ring.spare())[warpgroup() - 1];
      moments.gather(conv.pooling, output.channels, work.first_pixel + first_row,
                     work.first_channel, acc);
    }
  });
  if (STATISTICS) partial_stats_of(ring).close(conv.statistics, conv.scheduler);
}

extern "C" __global__ void PIPELINED
hopper_gemm(const bool triggers, const __grid_constant__ Args conv,
            const __grid_constant__ SegmentTable header,
            const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x) {
  if (threadIdx.x == 32) prefetch(weights), prefetch(x);
  Stages ring;
  if (SPLIT_K > 1 && threadIdx.x == 0) cluster_reduce_of(ring).open();
  ring.open();
  wait_for_prior_grid(triggers);
  if (warpgroup() == 0) {
    become_producer<PRODUCER_REGISTERS>();
    const Output& output = conv.scheduler.output;
    if (threadIdx.x >= 32) output.write_padding(header, threadIdx.x - 32, 96);
    if (threadIdx.x > 0) return;
    conv.scheduler.for_each(output.used_pixels(header), [&](const WorkTile& work) {
      conv.windows.fill_stages(x, work, ring, WEIGHT_BYTES,
                               [&](int, int along) { ring.begin_stage(weights, work, along); });
    });
    if (MULTICAST > 1) ring.drain();
  } else {
    become_consumer<PRODUCER_REGISTERS>();
    consume(conv, header, ring);
  }
}
