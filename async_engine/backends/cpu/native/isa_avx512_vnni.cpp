// AVX-512 with products of bytes, as Cascade Lake and Ice Lake have it.
#include "program.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "avx512.h"

namespace {

ALWAYS_INLINE Ints add_byte_products(Ints sums, Words weights, Words inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

}  // namespace

#include "bytes_fused.h"
#include "pairs_widened.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"
END_TARGET

const Kernels kAvx512VnniKernels = {run_op, sampler::sample_row};
#endif
