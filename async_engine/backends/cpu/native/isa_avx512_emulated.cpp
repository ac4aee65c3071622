// The AVX512-BF16 kernels with their instructions spelled out, so that any CPU can test them.
#include "program.h"

#define VECTOR_LANES 16
#include "vector.h"

namespace {

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

ALWAYS_INLINE Ints accumulate(Ints sums, Words weights, Words inputs) {
  return sums + multiply_int16_pairs(weights, inputs);
}

// A product of two bf16 numbers is exact in float. The instruction adds the upper one first.
ALWAYS_INLINE Floats accumulate(Floats sums, Words weights, Words inputs) {
  sums += Floats(weights & 0xffff0000) * Floats(inputs & 0xffff0000);
  return sums + Floats(weights << 16) * Floats(inputs << 16);
}

}  // namespace

#include "pairs_bf16.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"

const Kernels kEmulatedAvx512Kernels = {run_op, sampler::sample_row};
