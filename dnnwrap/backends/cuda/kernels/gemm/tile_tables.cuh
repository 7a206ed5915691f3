// The expression's tables for a tile's channels. They come to shared memory while the tile is
// multiplied, so that its epilogue waits for no load.
#include "../include/pipeline.cuh"

constexpr int TILE_TABLES = SPLIT_K > 1 ? 0 : OPERANDS - Expression::FETCHES;
constexpr int TILE_TABLES_BYTES = TILE_TABLES * BLOCK_N * sizeof(float);  // for each warpgroup

// By a whole warpgroup. The expression that it gives reads the copies in `room`.
DEVICE Expression start_copying_tables(const Output& output, int first_channel, char* room) {
  Expression expression = output.expression;
  if (TILE_TABLES == 0) return expression;
  sync_warpgroup(warpgroup());  // all have read the last tile's
  const int own = threadIdx.x % 128 * 4;
  float* next = reinterpret_cast<float*>(room);
  expression.move_tables([&](char* table) {
    const float* source = reinterpret_cast<float*>(table) + first_channel;
    if (own < BLOCK_N && output.has(first_channel + own)) {
      cp_async_or_zero<16>(true, next + own, source + own);
    }
    float* by_channel = next - first_channel;  // the expression indexes it like the original
    next += BLOCK_N;
    return reinterpret_cast<char*>(by_channel);
  });
  cp_async_commit();
  return expression;
}

DEVICE void wait_for_tables() {
  if (TILE_TABLES > 0) cp_async_wait<0>(), sync_warpgroup(warpgroup());
}
