// AVX-512 as Skylake has it.
#include "program.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "avx512.h"

namespace {

ALWAYS_INLINE Shorts multiply_byte_pairs(Words weights, Words inputs) {
  return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
}

ALWAYS_INLINE Ints add_pairs(Shorts values) {
  return Ints(_mm512_madd_epi16(__m512i(values), _mm512_set1_epi16(1)));
}

}  // namespace

#include "bytes_paired.h"
#include "pairs_widened.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"
END_TARGET

const Kernels kAvx512Kernels = {run_op, sampler::sample_row};
#endif
