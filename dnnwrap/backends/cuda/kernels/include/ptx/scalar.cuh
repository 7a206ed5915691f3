// Instructions that C++ has no name for, and that any kernel may need.

DEVICE float to_float(float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

DEVICE float larger(float a, float b) {
  float result;  // fmaxf would drop a NaN
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

DEVICE float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float approximate_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float approximate_sine(float x) {
  float result;
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// One instruction rounds two values. The last argument only picks the overload.
DEVICE unsigned round_pair(float low, float high, const float16*) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE unsigned round_pair(float low, float high, const bfloat16*) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The same after a ReLU, which keeps a NaN.
DEVICE unsigned round_relu_pair(float low, float high, const float16*) {
  unsigned pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE unsigned round_relu_pair(float low, float high, const bfloat16*) {
  unsigned pair;
  asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// To global memory, in one instruction. The widest evict nothing from the L1 cache.
template <typename Word>
DEVICE void store_word(Word* target, Word word) { __stwb(target, word); }
DEVICE void store_word(uint4* target, uint4 word) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target),
               "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
               : "memory");
}

DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From sm_90 on, a kernel is launched before the one ahead of it has ended (programmatic dependent
// launch). Each must call this before it touches any global memory but a model's constants.
// It triggers the next launch only where that is ours: some of cuDNN's read before they wait.
DEVICE void wait_for_prior_grid(bool triggers) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (triggers) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
