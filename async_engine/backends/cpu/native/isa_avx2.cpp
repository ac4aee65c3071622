#include "program.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma")
#define VECTOR_LANES 8
#include "vector.h"

namespace {

// 12 of the 16 registers hold sums.
constexpr int kMaxRows = 6;
constexpr int kMaxRowsOfWholeBand = 2;

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

ALWAYS_INLINE Ints accumulate(Ints sums, Words weights, Words inputs) {
  return sums + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
}

}  // namespace

#include "pairs_widened.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"
END_TARGET

const Kernels kAvx2Kernels = {run_op, sampler::sample_row};
#endif
