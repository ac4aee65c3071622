// The thin vector layer, VECTOR_LANES wide. Each instruction set adds:
//   multiply_add, kFuses (whether that rounds only once), look_up and store_low_bytes
//   ByteSums                                                          (a bytes_*.h)
//   Operand, kPasses, weights_for_pass, inputs_for_pass, accumulate   (a pairs_*.h)
//   kRegisters, kMaxRows and kMaxRowsOfWholeBand                      (its tile shapes)
#pragma once

namespace {

constexpr int kLanes = VECTOR_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

template <class Value>
ALWAYS_INLINE Value load(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class Value>
ALWAYS_INLINE void store(void* target, Value value) {
  std::memcpy(target, &value, sizeof value);
}

// Stops the compiler from regrouping a chain of sums, which would take more registers than exist.
template <class Vector>
ALWAYS_INLINE void keep_in_register(Vector& value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

ALWAYS_INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

ALWAYS_INLINE float maximum_of_lanes(Floats values) {
  float most = values[0];
  for (int lane = 1; lane < kLanes; ++lane) most = values[lane] > most ? values[lane] : most;
  return most;
}

template <int kCount>
struct IntsOf {
  typedef int32_t Type __attribute__((vector_size(4 * kCount)));
};

// Combines halves, and then their halves, so `combine` must not mind the order.
template <class Vector, class Combine>
ALWAYS_INLINE int32_t fold_lanes(Vector values, Combine combine) {
  if constexpr (sizeof values == 16) {
    values = combine(values, Vector{values[2], values[3], values[0], values[1]});
    return combine(values, Vector{values[1], values[0], values[3], values[2]})[0];
  } else {
    typename IntsOf<sizeof values / 8>::Type halves[2];
    store(halves, values);
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

// Float bits to the nearest bf16, ties to even.
template <class Bits>
ALWAYS_INLINE Bits round_to_bf16(Bits bits) {
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ALWAYS_INLINE uint32_t bf16_bits(float value) { return round_to_bf16(load<uint32_t>(&value)); }

}  // namespace
