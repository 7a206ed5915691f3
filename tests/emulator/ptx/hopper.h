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
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

inline unsigned swizzle(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

inline void land_row(unsigned address, const emulator::Map& map, const int* at, int axes) {
  emulator::require(address % 128 == 0 && at[0] % 8 == 0, "a misaligned TMA load");
  const char* source = map.data;
  bool is_inside = true;
  for (int axis = 0; axis < axes; ++axis) {
    is_inside &= unsigned(at[axis]) < map.sizes[axis];
    source += at[axis] * map.strides[axis];
  }
  for (int i = 0; i < 64; ++i) {
    char* target = emulator::shared(swizzle(address + 2 * i), 2);
    if (is_inside && unsigned(at[0] + i) < map.sizes[0]) memcpy(target, source + 2 * i, 2);
    else memset(target, 0, 2);
  }
}

inline void tma_load_im2col(void* target, const TensorMap& tensor, Barrier& done, int channel,
                            int column, int row, int item, unsigned short right,
                            unsigned short down) {
  const emulator::Map& map = tensor.layout;
  const auto is_past = [&](int axis, int corner) {
    return corner >= int(map.sizes[axis + 1]) + map.last_corner[axis];
  };
  emulator::require(column >= map.first_corner[0] && row >= map.first_corner[1] &&
                    !is_past(0, column) && !is_past(1, row) && right < 256 && down < 256,
                    "a window outside its bounding box");
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    const int at[4] = {channel, column + right, row + down, item};
    land_row(shared_address(target) + pixel * 128, map, at, 4);
    if (!is_past(0, column += map.steps[0])) continue;
    column = map.first_corner[0];
    if (is_past(1, row += map.steps[1])) row = map.first_corner[1], ++item;
  }
  done.change(0, -map.box[1] * 128);
}

inline void tma_load_tile(void* target, const TensorMap& tensor, Barrier& done, int first,
                          int last) {
  const short* box = tensor.layout.box;
  const int rows = box[1] * box[2] * box[3] * box[4];
  for (int row = 0; row < rows; ++row) {
    const int at[5] = {first, row % box[1], row / box[1] % box[2], row / box[1] / box[2] % box[3],
                       last + row / box[1] / box[2] / box[3]};
    land_row(shared_address(target) + row * 128, tensor.layout, at, 5);
  }
  done.change(0, -rows * 128);
}

inline void st_async(int rank, void* target, Barrier& done, const float* values) {
  emulator::require(shared_address(target) % 16 == 0, "a misaligned store to the cluster");
  memcpy(emulator::shared(shared_address(target), 16, rank), values, 16);
  done.in(rank).change(0, -16);
}

struct MatrixDescriptor {
  u64 address;

  explicit MatrixDescriptor(const void* start) : address(shared_address(start)) {
    emulator::require(address % 1024 == 0, "a misaligned matrix");
  }
  u64 slice(int row, int number) const { return address + row * 128 + number * 32; }
};

inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit(emulator::WGMMAS); }
template <typename Registers> void fence_operands(Registers&) {}

template <int LEFT_RUNNING>
void wgmma_wait() {
  emulator::wait(emulator::WGMMAS, LEFT_RUNNING);
  emulator::meet(emulator::WARP);
}

inline void read_row(u64 slice, int row, T (&values)[16]) {
  for (int half = 0; half < 2; ++half) {
    memcpy(values + 8 * half, emulator::shared(swizzle(slice + row * 128 + 16 * half), 16), 16);
  }
}

template <int COUNT, bool ADDS>
void finish_wgmma(const emulator::Deferred& pending) {
  float* acc = static_cast<float*>(pending.target);
  T a[2][16], b[16];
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
    for (int k = 0; k < 16; ++k) acc[i] += to_float(a[i / 2 % 2][k]) * to_float(b[k]);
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

inline void wgmma_n64(float (&acc)[32], const unsigned* a, u64 b) {
  wgmma<false>(acc, a, b);
}
