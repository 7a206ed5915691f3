// The roles in a warp-specialized kernel: one producer warpgroup, and WARPGROUPS consumers.
#include "common.cuh"
#include "ptx/ampere.cuh"
#include "ptx/hopper.cuh"

// Read from one lane, it is known to be the same in the whole warp.
DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// All start with equal shares of the registers. The consumers take what the producer gives up.
template <int PRODUCER_REGISTERS>
DEVICE void become_producer() {
  if (WARPGROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
}
template <int PRODUCER_REGISTERS>
DEVICE void become_consumer() {
  constexpr int ALL = 512 / (1 + WARPGROUPS) / 8 * 8 * (1 + WARPGROUPS);
  if constexpr (WARPGROUPS > 1) grow_registers<(ALL - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8>();
}
