// What the three AVX-512 sets share.
#pragma once

#define VECTOR_LANES 16
#include "vector.h"

namespace {

constexpr int kRegisters = 32;
// Half of them hold sums, which covers an instruction's latency on two ports.
constexpr int kMaxRows = 8;
constexpr int kMaxRowsOfWholeBand = 8;

constexpr bool kFuses = true;
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

ALWAYS_INLINE Words look_up(const uint8_t* table, Words indexes) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indexes)));
}

ALWAYS_INLINE void store_low_bytes(int8_t* target, Ints values) {
  store(target, _mm512_cvtepi32_epi8(__m512i(values)));
}

}  // namespace
