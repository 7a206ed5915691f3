// cp.async, ldmatrix and mma, as sm_80 and all later GPUs have them.

DEVICE char* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 4, 8 or 16 bytes to shared memory.
template <int BYTES>
DEVICE void cp_async_or_zero(bool is_there, void* target, const void* source) {
  const unsigned to = shared_address(target), size = is_there ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(source), "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(source), "n"(BYTES),
                 "r"(size));
  }
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LEFT_RUNNING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT_RUNNING) : "memory");
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m. Lane l gets word l % 4 of row l / 4.
DEVICE void ldmatrix(const void* row, unsigned (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but lane l gets half l / 4 of row 2 (l % 4) and of the next.
DEVICE void ldmatrix_transposed(const void* row, unsigned (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// acc += a b^T, where a has 16 rows of 32 bytes and b has 8. Lane l holds columns 2 (l % 4) and
// the next of acc, in row l / 4 and then in row l / 4 + 8. The last argument picks the type.
#define DEFINE_MMA(Operand, Acc, INSTRUCTION, ACC_KIND)                                     \
  DEVICE void mma(Acc(&acc)[4], const unsigned(&a)[4], const unsigned* b, const Operand*) { \
    asm(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
        : ACC_KIND(acc[0]), ACC_KIND(acc[1]), ACC_KIND(acc[2]), ACC_KIND(acc[3])            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                \
  }
DEFINE_MMA(float16, float, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "+f")
DEFINE_MMA(bfloat16, float, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
DEFINE_MMA(int8, int, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", "+r")

// The same, with the accumulators as two pairs of float16.
DEVICE void mma(unsigned (&acc)[2], const unsigned (&a)[4], const unsigned* b, const float16*) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, "
      "{%0, %1};"
      : "+r"(acc[0]), "+r"(acc[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
