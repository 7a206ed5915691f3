// Types, conversions and indexing for all kernels. No CUDA header is needed, so none is installed.
// Each kernel takes a struct of 8-byte fields, which args.py checks against its Python twin.

using i64 = long long;
using u64 = unsigned long long;
using int8 = signed char;
using int32 = int;
using float32 = float;
using float64 = double;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#define DEVICE __device__ __forceinline__

#ifdef __CUDACC_RTC__  // NVRTC 12 has no __builtin_offsetof
#define OFFSET_OF(Struct, member) __INTADDR__(&((Struct*)0)->member)
#else
#define OFFSET_OF(Struct, member) __builtin_offsetof(Struct, member)
#endif

// An argument that only picks an overload.
template <typename Element>
constexpr const Element* AS = nullptr;

#include "ptx/scalar.cuh"

DEVICE float to_float(float32 value) { return value; }
DEVICE float to_float(float64 value) { return static_cast<float>(value); }
DEVICE float to_float(bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

// What a value is worked on as.
template <typename Element>
DEVICE float widened(Element value) { return to_float(value); }
DEVICE int widened(int8 value) { return value; }
DEVICE int widened(int32 value) { return value; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// The widest word that one instruction moves, for a vector of this many bytes.
template <int BYTES> struct WordOf { using Type = uint4; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<1> { using Type = unsigned char; };

// N is a power of two, and the address is aligned to the vector or to 16 bytes.
template <typename Element, typename Value, int N>
DEVICE void load_or_zero(bool is_there, const Element* source, Value (&values)[N]) {
  using Word = typename WordOf<sizeof(Element) * N>::Type;
  constexpr int WORDS = sizeof(Element) * N / sizeof(Word);
  Word words[WORDS] = {};
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    if (is_there) words[i] = reinterpret_cast<const Word*>(source)[i];
  }
  Element elements[N];
  memcpy(elements, words, sizeof elements);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widened(elements[i]);
}

template <typename Element, typename Value, int N>
DEVICE void load(const Element* source, Value (&values)[N]) {
  load_or_zero(true, source, values);
}

template <typename Element, typename Value, int N>
DEVICE auto rounded_word(const Value (&values)[N]) {
  typename WordOf<sizeof(Element) * N>::Type word;
  static_assert(sizeof word == sizeof(Element) * N, "a stored vector is one word");
  if constexpr (sizeof(Element) == 4) {
    memcpy(&word, values, sizeof word);
  } else if constexpr (sizeof(Element) == 1) {
    Element elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = values[i];
    memcpy(&word, elements, sizeof word);
  } else {
    unsigned pairs[(N + 1) / 2];
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pairs[i / 2] = round_pair(values[i], values[(i + 1) % N], AS<Element>);
    }
    memcpy(&word, pairs, sizeof word);
  }
  return word;
}

template <typename Element, typename Value, int N>
DEVICE void store_or_zero(bool is_there, Element* target, const Value (&values)[N]) {
  auto word = rounded_word<Element>(values);
  if (!is_there) word = {};
  store_word(reinterpret_cast<decltype(word)*>(target), word);
}

template <typename Element, typename Value, int N>
DEVICE void store(Element* target, const Value (&values)[N]) {
  store_or_zero(true, target, values);
}

// Division by a number that the host knows, for the price of a multiplication.
struct Divisor {
  i64 value;
  u64 reciprocal;  // (2^64 - 1) / value, which makes the quotient at most one too small

  // Leaves the quotient in `index`, and returns the remainder.
  DEVICE i64 divmod(i64& index) const {
    const i64 quotient = __umul64hi(index, reciprocal);
    const i64 remainder = index - quotient * value;
    const bool is_short = remainder >= value;
    index = quotient + is_short;
    return is_short ? remainder - value : remainder;
  }

  DEVICE i64 quotient(i64 index) const {
    divmod(index);
    return index;
  }
};

struct Pixel { i64 item, row, column; };

// The pixels of a tensor, numbered with the column fastest.
struct Pixels {
  i64 count;
  Divisor rows, columns;

  DEVICE Pixel operator[](i64 index) const {
    const i64 column = columns.divmod(index);
    const i64 row = rows.divmod(index);
    return {index, row, column};
  }
};

template <typename Element>
struct Tensor {
  Element* data;
  i64 item_stride, row_stride, column_stride, channel_stride;

  DEVICE Element* at(Pixel pixel, i64 channel = 0) const {
    return data + pixel.item * item_stride + pixel.row * row_stride +
           pixel.column * column_stride + channel * channel_stride;
  }
};

// How a convolution or a pool moves along one axis of its input.
struct Window {
  i64 length, size, stride, dilation, before;

  DEVICE i64 position(i64 output, i64 tap) const {
    return output * stride - before + tap * dilation;
  }
  DEVICE bool holds(i64 position) const { return u64(position) < u64(length); }
};

template <typename Value, int N>
DEVICE void normalize(const float* mean, const float* scale, Value (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = (values[i] - mean[i]) * scale[i];
}

DEVICE i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
