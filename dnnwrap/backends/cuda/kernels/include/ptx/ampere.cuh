// Asynchronous copies and a warp's matrix instructions, as sm_80 and all later GPUs have them.

DEVICE char* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 4, 8 or 16 bytes to shared memory.
template <int BYTES>
DEVICE void copy_or_zero(bool is_there, void* target, const void* source) {
  const unsigned to = shared_address(target), size = is_there ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(source), "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(source), "n"(BYTES),
                 "r"(size));
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LEFT_RUNNING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT_RUNNING) : "memory");
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m. Lane l gets word l % 4 of row l / 4.
DEVICE void load_matrices(const void* row, unsigned (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums += a b^T, where a has 16 rows of 32 bytes and b has 8. Lane l holds columns 2 (l % 4) and
// the next of the sums, in row l / 4 and then in row l / 4 + 8. The last argument picks the type.
#define MULTIPLY(Operand, Sum, INSTRUCTION, SUM_KIND)                                            \
  DEVICE void multiply(Sum(&sums)[4], const unsigned(&a)[4], const unsigned* b, const Operand*) { \
    asm(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : SUM_KIND(sums[0]), SUM_KIND(sums[1]), SUM_KIND(sums[2]), SUM_KIND(sums[3])             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                     \
  }
MULTIPLY(float16, float, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "+f")
MULTIPLY(bfloat16, float, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
MULTIPLY(int8, int, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", "+r")

// The same, with the sums as two pairs of float16.
DEVICE void multiply(unsigned (&sums)[2], const unsigned (&a)[4], const unsigned* b,
                     const float16*) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, "
      "{%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
