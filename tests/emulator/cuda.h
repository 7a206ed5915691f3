// CUDA C++ as the host's compiler can take it. Each thread is a coroutine of threads.cpp.
// The mathematics comes from the product's host.h.
#include <string.h>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static  // blocks that use it run one at a time

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Group { WARP, WARPGROUP, BLOCK, CLUSTER_OF_BLOCKS };
enum Queue { COPIES, WGMMAS };

// Work that a thread has started. It is done as late as the thread's waits allow.
struct Deferred {
  void (*finish)(const Deferred&);
  void* target;
  const void* source;
  unsigned long long numbers[2];
  unsigned words[16];
};

void run(void (*thread)(void**), void** arguments, int blocks, int size, int shared, int cluster);
void require(bool condition, const char* fault);
void meet(Group group);
void yield();     // while waiting
void progress();  // something has happened that a waiting thread may wait for
const char* exchange(const void* mine, int bytes);  // gives the whole warp's, SLOT bytes apart
constexpr int SLOT = 32;
char* shared(unsigned address, int bytes, int rank = -1);  // of this block, or one of its cluster
unsigned address_of(const void* pointer);
void defer(Queue queue, const Deferred& work);
void commit(Queue queue);
void wait(Queue queue, int left_running);

// What the driver would have encoded. Axes are listed from the fastest.
struct Map {
  const char* data;
  long long strides[5];
  unsigned sizes[5];
  short box[5], first_corner[2], last_corner[2], steps[2];
};

template <typename Value>
Value of_lane(const char* slots, int lane, int index = 0) {
  Value value;
  memcpy(&value, slots + lane * SLOT + index * sizeof value, sizeof value);
  return value;
}

template <typename... Arguments>
void call(void (*kernel)(Arguments...), void** arguments) {
  int i = 0;
  struct InOrder {
    InOrder(void (*kernel)(Arguments...), const Arguments&... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<const Arguments*>(arguments[i++])...};
}

}  // namespace emulator

template <typename Word> void __stwb(Word* target, Word word) { *target = word; }
template <typename Word> Word __ldcg(const Word* source) { return *source; }
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* counter, unsigned last) {
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}
inline void __syncthreads() { emulator::meet(emulator::BLOCK); }
inline void __syncwarp() { emulator::meet(emulator::WARP); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

template <typename Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  return emulator::of_lane<Value>(emulator::exchange(&value, sizeof value), lane);
}
template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
