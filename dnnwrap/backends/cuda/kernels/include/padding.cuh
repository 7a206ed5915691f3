// The modes of ops/padding.py.
#include "common.cuh"

enum Mode { ZEROS, REFLECT, REPLICATE };

// The index that is copied to one that may lie before or after so many. Zeros copy nothing.
template <Mode KIND>
DEVICE i64 padded_source(i64 at, i64 length) {
  if (KIND == REPLICATE) return max(min(at, length - 1), i64(0));
  if (KIND == REFLECT) return at < 0 ? -at : min(at, 2 * (length - 1) - at);
  return u64(at) < u64(length) ? at : -1;
}
