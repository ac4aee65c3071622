#include "program.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma")
#define VECTOR_LANES 8
#include "vector.h"

namespace {

constexpr int kRegisters = 16;
// 12 of them hold sums.
constexpr int kMaxRows = 6;
constexpr int kMaxRowsOfWholeBand = 2;

constexpr bool kFuses = true;
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

ALWAYS_INLINE Words look_up(const uint8_t* table, Words indexes) {
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(twice, __m256i(indexes)));
}

ALWAYS_INLINE void store_low_bytes(int8_t* target, Ints values) {
  const __m256i all = __m256i(values);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  store(target, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

ALWAYS_INLINE Shorts multiply_byte_pairs(Words weights, Words inputs) {
  return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
}

ALWAYS_INLINE Ints add_pairs(Shorts values) {
  return Ints(_mm256_madd_epi16(__m256i(values), _mm256_set1_epi16(1)));
}

}  // namespace

#include "bytes_paired.h"
#include "pairs_widened.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"
END_TARGET

const Kernels kAvx2Kernels = {run_op, sampler::sample_row};
#endif
