// The thin vector layer, VECTOR_LANES wide. Each instruction set adds:
//   multiply_add(a, b, c)
//   accumulate for integers                                           (see int8.h)
//   Operand, kPasses, weights_for_pass, inputs_for_pass, accumulate   (a pairs_*.h)
//   kMaxRows and kMaxRowsOfWholeBand                                  (its tile shapes)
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

// For sets that have no instruction for it.
ALWAYS_INLINE Ints multiply_int16_pairs(Words a, Words b) {
  return (Ints(a) >> 16) * (Ints(b) >> 16) + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16);
}

// Float bits to the nearest bf16, ties to even.
template <class Bits>
ALWAYS_INLINE Bits round_to_bf16(Bits bits) {
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ALWAYS_INLINE uint32_t bf16_bits(float value) { return round_to_bf16(load<uint32_t>(&value)); }

}  // namespace
