// A user's function, between any strides. A thread takes VECTOR neighbours along the last axis.
// Macros: FUNCTION; RANK; VECTOR; T, the outputs' type; VALUE, what it is computed in; OUTPUTS;
// SCALARS; INPUTS; and EACH_INPUT(X): X(number, type, repeats along the last axis) for each.
#include "../include/common.cuh"

constexpr int THREADS = 256;

using uint8 = uint8_t;
using int16 = int16_t;
using int64 = int64_t;
using complex64 = std::complex<float>;
using complex128 = std::complex<double>;
struct boolean { uint8 byte; };  // a C++ bool may hold only 0 or 1

template <typename Element> DEVICE Element value_of(Element x) { return x; }
DEVICE bool value_of(boolean x) { return x.byte; }
DEVICE float value_of(float16 x) { return to_float(x); }
DEVICE float value_of(bfloat16 x) { return to_float(x); }

template <typename Element, typename Value>
DEVICE Element element_of(Value x) {
  if constexpr (std::is_one_of<Element, float16, bfloat16>) {
    return {uint16_t(round_pair(float(x), 0, AS<Element>))};
  } else if constexpr (std::is_one_of<Element, boolean>) {
    return {x != 0};
  } else {
    return Element(x);
  }
}

// An input is rounded to the common type first, as in PyTorch.
template <typename Element>
DEVICE VALUE computed(Element x) {
  if constexpr (std::is_same_v<Element, T>) return value_of(x);
  else return value_of(element_of<T>(value_of(x)));
}

struct Operand {
  void* data;
  i64 start, strides[RANK];

  template <typename Element>
  DEVICE Element* at(const i64 (&index)[RANK]) const {
    i64 offset = start;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) offset += index[axis] * strides[axis];
    return static_cast<Element*>(data) + offset;
  }
};

struct Args {
  i64 vectors, length;  // in all; and the values along the last axis
  Divisor sizes[RANK];  // the last in vectors
  Operand inputs[INPUTS], outputs[OUTPUTS];
  Scalar scalars[SCALARS + 1];

  template <int N>
  DEVICE void apply(const i64 (&index)[RANK]) const {
    VALUE values[N][INPUTS], results[N][OUTPUTS] = {};
#define LOAD(number, Element, REPEATS) load<Element, REPEATS ? 1 : N>(number, index, values);
    EACH_INPUT(LOAD)
#pragma unroll
    for (int i = 0; i < N; ++i) FUNCTION(values[i], scalars, results[i]);
#pragma unroll
    for (int number = 0; number < OUTPUTS; ++number) {
      T vector[N];
#pragma unroll
      for (int i = 0; i < N; ++i) vector[i] = element_of<T>(results[i][number]);
      put(outputs[number].at<T>(index), vector);
    }
  }

  template <typename Element, int COUNT, int N>
  DEVICE void load(int number, const i64 (&index)[RANK], VALUE (&values)[N][INPUTS]) const {
    Element vector[COUNT];
    const Element* source = inputs[number].at<const Element>(index);
    if constexpr (COUNT > 1) {
      const auto word = *reinterpret_cast<const typename WordOf<sizeof vector>::Type*>(source);
      memcpy(vector, &word, sizeof word);
    } else {
      vector[0] = *source;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[i][number] = computed(vector[i % COUNT]);
  }

  template <int N>
  DEVICE static void put(T* target, const T (&vector)[N]) {
    if constexpr (N > 1) {
      typename WordOf<sizeof vector>::Type word;
      memcpy(&word, vector, sizeof word);
      __stwb(reinterpret_cast<decltype(word)*>(target), word);
    } else {
      *target = vector[0];
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
dnnwrap_map(const bool triggers, const __grid_constant__ Args map) {
  wait_for_prior_grid(triggers);
  i64 rest = thread_index(), index[RANK];
  if (rest >= map.vectors) return;
#pragma unroll
  for (int axis = RANK - 1; axis > 0; --axis) index[axis] = map.sizes[axis].divmod(rest);
  index[0] = rest;
  i64& position = index[RANK - 1] *= VECTOR;
  if (VECTOR == 1 || position + VECTOR <= map.length) return map.apply<VECTOR>(index);
#pragma unroll 1
  for (; position < map.length; ++position) map.apply<1>(index);
}
