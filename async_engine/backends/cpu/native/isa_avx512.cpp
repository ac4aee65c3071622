#include "program.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
#define VECTOR_LANES 16
#include "vector.h"

namespace {

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

ALWAYS_INLINE Ints accumulate(Ints sums, Words weights, Words inputs) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

ALWAYS_INLINE Floats accumulate(Floats sums, Words weights, Words inputs) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
}

}  // namespace

#include "pairs_bf16.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"
END_TARGET

const Kernels kAvx512Kernels = {run_op, sampler::sample_row};
#endif
