inline float to_float(float16 value) { return __builtin_bit_cast(_Float16, value.bits); }
inline float larger(float a, float b) { return a != a || b != b ? a + b : a < b ? b : a; }
inline float power_of_two(float exponent) { return exp2f(exponent); }
inline float approximate_reciprocal(float x) { return 1 / x; }
inline float approximate_log2(float x) { return log2f(x); }
inline float approximate_sine(float x) { return sinf(x); }

inline unsigned rounded(float value, const float16*) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}
inline unsigned rounded(float value, const bfloat16*) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Templates would also match the other types, where a GPU has no such instruction.
inline unsigned round_pair(float low, float high, const float16* type) {
  return rounded(low, type) | rounded(high, type) << 16;
}
inline unsigned round_pair(float low, float high, const bfloat16* type) {
  return rounded(low, type) | rounded(high, type) << 16;
}

template <typename Half>
unsigned round_relu_pair(float low, float high, const Half* type) {
  return round_pair(larger(low, 0), larger(high, 0), type);
}

inline void wait_for_prior_grid(bool) {}
template <typename Word>
void store_word(Word* target, Word word) { *target = word; }

inline void prefetch_line(const void*) {}
