// Whether memory that is not ours has changed. A warp sums one piece of it, and either records the
// checksum or compares it with the record.
#include "../include/scramble.cuh"

constexpr int THREADS = 128;

struct Piece {
  const unsigned char* start;
  i64 bytes;
  u64 checksum;
};

struct Args {
  Piece* pieces;
  i64 count;
  i64 records;
  i64* has_changed;  // on the host. Nothing here clears it.
};

struct alignas(16) Pair {
  u64 low, high;
};

// It depends on the place too, so that swapped values show.
DEVICE u64 term(u64 bits, int place) { return scramble(bits + (place + 1) * 0x9e3779b97f4a7c15ull); }

extern "C" __global__ void __launch_bounds__(THREADS) checksum(const bool triggers, const Args args) {
  wait_for_prior_grid(triggers);
  const i64 index = thread_index() / 32;
  if (index >= args.count) return;

  const Piece piece = args.pieces[index];
  const int lane = threadIdx.x % 32, bytes = piece.bytes;
  const int pairs = u64(piece.start) % sizeof(Pair) ? 0 : bytes / sizeof(Pair);
  u64 sum = 0;
#pragma unroll 8
  for (int i = lane; i < pairs; i += 32) {
    const Pair pair = reinterpret_cast<const Pair*>(piece.start)[i];
    sum += term(pair.low, 2 * i) + term(pair.high, 2 * i + 1);
  }
  for (int i = pairs * sizeof(Pair) + lane; i < bytes; i += 32) sum += term(piece.start[i], i);
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);

  if (lane) return;
  if (args.records) args.pieces[index].checksum = sum;
  else if (sum != piece.checksum) *args.has_changed = 1;
}
