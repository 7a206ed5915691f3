inline char* dynamic_shared() { return emulator::shared(0, 0); }
inline unsigned shared_address(const void* pointer) { return emulator::address_of(pointer); }

template <int BYTES>
void cp_async_or_zero(bool is_there, void* target, const void* source) {
  emulator::require((u64(target) | u64(source)) % BYTES == 0, "a misaligned copy");
  memset(emulator::shared(shared_address(target), BYTES), 0xff, BYTES);  // until it has landed
  const auto finish = [](const emulator::Deferred& copy) {
    if (copy.source) memcpy(copy.target, copy.source, BYTES);
    else memset(copy.target, 0, BYTES);
  };
  emulator::defer(emulator::COPIES, {finish, target, is_there ? source : nullptr});
}

inline void cp_async_commit() { emulator::commit(emulator::COPIES); }

template <int LEFT_RUNNING>
void cp_async_wait() { emulator::wait(emulator::COPIES, LEFT_RUNNING); }

inline void ldmatrix(const void* row, unsigned (&words)[4]) {
  const char* rows = emulator::exchange(static_cast<const uint4*>(row), 16);
  const int lane = threadIdx.x % 32;
  emulator::require(u64(row) % 16 == 0, "a misaligned matrix row");
  for (int m = 0; m < 4; ++m) {
    words[m] = emulator::of_lane<unsigned>(rows, 8 * m + lane / 4, lane % 4);
  }
}

inline void ldmatrix_transposed(const void* row, unsigned (&words)[4]) {
  const char* rows = emulator::exchange(static_cast<const uint4*>(row), 16);
  const int lane = threadIdx.x % 32;
  emulator::require(u64(row) % 16 == 0, "a misaligned matrix row");
  unsigned short halves[8];
  for (int i = 0; i < 8; ++i) {
    halves[i] = emulator::of_lane<unsigned short>(rows, i / 2 * 8 + lane % 4 * 2 + i % 2, lane / 4);
  }
  memcpy(words, halves, sizeof halves);
}

// The PTX manual's layouts. Of a's row r, lane 4 (r % 8) + t holds words t and t + 4 in registers
// r / 8 and r / 8 + 2. Of b's row n, lane 4 n + t holds them in its two registers.
template <typename Acc, typename Operand>
void mma(Acc (&acc)[4], const unsigned (&a)[4], const unsigned* b, const Operand*) {
  const unsigned mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const char* all = emulator::exchange(mine, sizeof mine);
  constexpr int PACKED = 4 / sizeof(Operand);
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 8 * PACKED; ++k) {
      const int word = k / PACKED, within = k % PACKED;
      const int of_a = (i / 2 + word / 4 * 2) * PACKED + within;
      const int of_b = (4 + word / 4) * PACKED + within;
      acc[i] += widened(emulator::of_lane<Operand>(all, 4 * row + word % 4, of_a)) *
                 widened(emulator::of_lane<Operand>(all, 4 * column + word % 4, of_b));
    }
  }
}

inline void mma(unsigned (&pairs)[2], const unsigned (&a)[4], const unsigned* b, const float16* type) {
  float acc[4];
  float16 halves[4];
  memcpy(halves, pairs, sizeof halves);
  for (int i = 0; i < 4; ++i) acc[i] = to_float(halves[i]);
  mma(acc, a, b, type);
  for (int i = 0; i < 2; ++i) pairs[i] = round_pair(acc[2 * i], acc[2 * i + 1], type);
}
