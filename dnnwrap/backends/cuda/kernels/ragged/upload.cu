// Copy a part of a micro-batch's table from a launch's arguments to the arena. Unlike a copy from
// host memory, that never waits, and needs no buffer to outlive the call. Macro: CAPACITY.
#include "../include/common.cuh"

struct Args {
  u64* target;
  i64 count;
  u64 words[CAPACITY];
};

extern "C" __global__ void upload(const __grid_constant__ Args upload) {
  wait_for_prior_grid(true);  // the launch that reads the table follows
  if (threadIdx.x < upload.count) upload.target[threadIdx.x] = upload.words[threadIdx.x];
}
