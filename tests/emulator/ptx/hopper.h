// A TMA load lands at once and a wgmma reads as late as it may, so a stage that is reused too
// early shows.

struct alignas(64) TensorMap { emulator::Map layout; };

inline void prefetch(const TensorMap&) {}

struct Barrier {
  short arrivals, missing;
  int bytes : 31;
  unsigned phase : 1;

  void init(int count) { *this = {short(count), short(count), 0, 0}; }
  void arrive() { change(1, 0); }
  void arrive_in(int rank) { in(rank).arrive(); }
  void arrive_expecting(int count) { change(1, count); }
  void wait(unsigned parity) {
    while (phase == parity) emulator::yield();
    emulator::progress();
  }
  void wait_for_cluster(unsigned parity) { wait(parity); }

  Barrier& in(int rank) {
    return *reinterpret_cast<Barrier*>(emulator::shared(shared_address(this), 8, rank));
  }

  void change(int arrived, int expected) {
    emulator::require(arrivals > 0 && missing >= arrived, "a barrier that expects no arrival");
    missing -= arrived, bytes += expected;
    if (!missing && !bytes) missing = arrivals, phase ^= 1;
    emulator::progress();
  }
};

inline void publish_shared() {}
inline void sync_cluster() { emulator::meet(emulator::CLUSTER_OF_BLOCKS); }
inline void sync_consumers() { emulator::meet(emulator::BLOCK); }  // once the producers have ended
inline void sync_warpgroup(int) { emulator::meet(emulator::WARPGROUP); }
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

inline unsigned swizzle(unsigned address, int row_bytes) {
  return address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4;
}

inline void land_row(unsigned address, const emulator::Map& map, const int* at, int axes,
                     int rank = -1) {
  emulator::require(address % (2 * map.box[0]) == 0 && at[0] % 8 == 0, "a misaligned TMA load");
  const char* source = map.data;
  bool is_inside = true;
  for (int axis = 0; axis < axes; ++axis) {
    is_inside &= unsigned(at[axis]) < map.sizes[axis];
    source += at[axis] * map.strides[axis];
  }
  for (int i = 0; i < map.box[0]; ++i) {
    char* target = emulator::shared(swizzle(address + 2 * i, 2 * map.box[0]), 2, rank);
    if (is_inside && unsigned(at[0] + i) < map.sizes[0]) memcpy(target, source + 2 * i, 2);
    else memset(target, 0, 2);
  }
}

template <int BLOCKS>
void tma_load_im2col(void* target, const TensorMap& tensor, Barrier& done, int channel, int column,
                     int row, int item, unsigned short right, unsigned short down) {
  const auto rank = [](int block) { return BLOCKS > 1 ? block : -1; };
  const emulator::Map& map = tensor.layout;
  const auto is_past = [&](int axis, int corner) {
    return corner >= int(map.sizes[axis + 1]) + map.last_corner[axis];
  };
  emulator::require(column >= map.first_corner[0] && row >= map.first_corner[1] &&
                    !is_past(0, column) && !is_past(1, row) && right < 256 && down < 256,
                    "a window outside its bounding box");
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    const int at[4] = {channel, column + right, row + down, item};
    for (int block = 0; block < BLOCKS; ++block) {
      land_row(shared_address(target) + pixel * 128, map, at, 4, rank(block));
    }
    if (!is_past(0, column += map.steps[0])) continue;
    column = map.first_corner[0];
    if (is_past(1, row += map.steps[1])) row = map.first_corner[1], ++item;
  }
  for (int block = 0; block < BLOCKS; ++block) done.in(rank(block)).change(0, -map.box[1] * 128);
}

inline void tma_load_tile(void* target, const TensorMap& tensor, Barrier& done, int first,
                          int last) {
  const short* box = tensor.layout.box;
  const int rows = box[1] * box[2] * box[3] * box[4];
  for (int row = 0; row < rows; ++row) {
    const int at[5] = {first, row % box[1], row / box[1] % box[2], row / box[1] / box[2] % box[3],
                       last + row / box[1] / box[2] / box[3]};
    land_row(shared_address(target) + row * 2 * box[0], tensor.layout, at, 5);
  }
  done.change(0, -rows * 2 * box[0]);
}

inline void tma_load_rows(void* target, const TensorMap& tensor, Barrier& done, int channel,
                          int column, int row, int item) {
  const short* box = tensor.layout.box;
  emulator::require(shared_address(target) % (16 * box[0]) == 0, "a misaligned box");
  for (int line = 0; line < box[1] * box[2]; ++line) {
    const int at[4] = {channel, column + line % box[1], row + line / box[1], item};
    land_row(shared_address(target) + line * 2 * box[0], tensor.layout, at, 4);
  }
  done.change(0, -2 * box[0] * box[1] * box[2]);
}

inline void st_async(int rank, void* target, Barrier& done, const float* values) {
  emulator::require(shared_address(target) % 16 == 0, "a misaligned store to the cluster");
  memcpy(emulator::shared(shared_address(target), 16, rank), values, 16);
  done.in(rank).change(0, -16);
}

// A slice is its address, under the bytes of a row.
template <int BYTES = 128>
struct MatrixDescriptor {
  unsigned address;

  explicit MatrixDescriptor(const void* start) : address(shared_address(start)) {
    emulator::require(address % (8 * BYTES) == 0, "a misaligned matrix");
  }
  u64 slice(int row, int number) const {
    return u64(BYTES) << 32 | (address + row * BYTES + number * 32);
  }
};

inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit(emulator::WGMMAS); }
template <typename Registers> void fence_operands(Registers&) {}

template <int LEFT_RUNNING>
void wgmma_wait() {
  emulator::wait(emulator::WGMMAS, LEFT_RUNNING);
  emulator::meet(emulator::WARP);
}

struct tf32 { unsigned bits; };
inline float to_float(tf32 value) { return __uint_as_float(value.bits & 0xffffe000); }

inline float round_to_tf32(float value) {
  const unsigned bits = __float_as_uint(value), up = bits + 0x1000;
  const bool is_rounded = fabsf(value) >= 0x1p-126f && isfinite(__uint_as_float(up));
  return to_float(tf32{is_rounded ? up : bits});
}

template <typename Element> struct Multiplied { using Type = Element; };
template <> struct Multiplied<float> { using Type = tf32; };
using Operand = Multiplied<T>::Type;

inline void read_row(u64 slice, int row, void* values) {
  const int bytes = slice >> 32;
  for (int half = 0; half < 2; ++half) {
    const unsigned address = swizzle(unsigned(slice) + row * bytes + 16 * half, bytes);
    memcpy(static_cast<char*>(values) + 16 * half, emulator::shared(address, 16), 16);
  }
}

template <int COUNT, bool ADDS>
void finish_wgmma(const emulator::Deferred& pending) {
  constexpr int DEPTH = 32 / sizeof(Operand);
  float* acc = static_cast<float*>(pending.target);
  Operand a[2][DEPTH], b[DEPTH];
  if (pending.source) {
    const unsigned* words = static_cast<const unsigned*>(pending.source);
    for (int i = 0; i < 4; ++i) {
      emulator::require(words[i] == pending.words[i % 2 * 8 + i / 2 * 4 + threadIdx.x % 4],
                        "an operand that changed under a running wgmma");
    }
    memcpy(a, pending.words, sizeof a);
  } else {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    for (int half = 0; half < 2; ++half) read_row(pending.numbers[0], row + 8 * half, a[half]);
  }
  for (int i = 0; i < COUNT; ++i) {
    read_row(pending.numbers[1], i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, b);
    if (!ADDS) acc[i] = 0;
    for (int k = 0; k < DEPTH; ++k) acc[i] += to_float(a[i / 2 % 2][k]) * to_float(b[k]);
  }
}

template <int COUNT>
void wgmma(float (&acc)[COUNT], u64 a, u64 b) {
  emulator::defer(emulator::WGMMAS, {finish_wgmma<COUNT, true>, acc, nullptr, {a, b}});
}

template <bool ADDS = true, int COUNT>
void wgmma(float (&acc)[COUNT], const unsigned* a, u64 b) {
  emulator::Deferred pending = {finish_wgmma<COUNT, ADDS>, acc, a, {0, b}};
  const char* all = emulator::exchange(a, 16);
  for (int i = 0; i < 16; ++i) {
    const int half = i / 8, word = i % 8, lane = threadIdx.x % 32 / 4 * 4 + word % 4;
    pending.words[i] = emulator::of_lane<unsigned>(all, lane, half + word / 4 * 2);
  }
  emulator::defer(emulator::WGMMAS, pending);
}

template <int COUNT>
void wgmma_from_zero(float (&acc)[COUNT], const unsigned* a, u64 b) {
  wgmma<false>(acc, a, b);
}
