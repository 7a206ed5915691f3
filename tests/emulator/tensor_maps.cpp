// The driver's two encoders, with the limits that its manual states.
#include <stdint.h>

#include <algorithm>

#include "cuda.h"

using emulator::Map;
static_assert(sizeof(Map) <= 128);

static bool describe(Map* map, int type, int rank, const char* data, const uint64_t* sizes,
                     const uint64_t* strides, int row, int interleave, int swizzle, int fill) {
  bool is_valid = uintptr_t(map) % 64 == 0 && uintptr_t(data) % 16 == 0;
  *map = {data, {2}};
  for (int axis = 0; axis < rank; ++axis) {
    map->sizes[axis] = sizes[axis];
    is_valid &= sizes[axis] > 0 && sizes[axis] < 1ull << 32;
    if (axis) map->strides[axis] = strides[axis - 1];
    is_valid &= !axis || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40);
  }
  // Only 16-bit values, in rows as wide as their swizzle and with zeros around them, are emulated.
  return is_valid && type == 1 && interleave == 0 && row == 8 << swizzle && fill == 0;
}

extern "C" int cuTensorMapEncodeTiled(Map* map, int type, int rank, const char* data,
                                      const uint64_t* sizes, const uint64_t* strides,
                                      const unsigned* box, const unsigned* steps, int interleave,
                                      int swizzle, int, int fill) {
  bool is_valid =
      describe(map, type, rank, data, sizes, strides, box[0], interleave, swizzle, fill);
  for (int axis = 0; axis < rank; ++axis) {
    map->box[axis] = box[axis];
    is_valid &= 0 < box[axis] && box[axis] <= 256 && steps[axis] == 1;
  }
  return !(is_valid && rank >= 4 && swizzle >= 2);
}

extern "C" int cuTensorMapEncodeIm2col(Map* map, int type, int rank, const char* data,
                                       const uint64_t* sizes, const uint64_t* strides,
                                       const int* lower, const int* upper, unsigned channels,
                                       unsigned pixels, const unsigned* steps, int interleave,
                                       int swizzle, int, int fill) {
  bool is_valid =
      describe(map, type, rank, data, sizes, strides, channels, interleave, swizzle, fill);
  map->box[0] = channels, map->box[1] = pixels;
  for (int axis = 0; axis < 2; ++axis) {
    map->first_corner[axis] = lower[axis], map->last_corner[axis] = upper[axis];
    map->steps[axis] = steps[axis + 1];
    is_valid &= std::min(lower[axis], upper[axis]) >= -128;
    is_valid &= std::max(lower[axis], upper[axis]) <= 127;
    is_valid &= int64_t(sizes[axis + 1]) + upper[axis] > lower[axis] && steps[axis + 1] <= 8;
  }
  return !(is_valid && rank == 4 && channels == 64 && pixels <= 1024);
}
