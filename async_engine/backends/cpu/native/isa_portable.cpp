// Four lanes, which every 64-bit CPU has: SSE2 on x86, NEON on Arm.
#include "program.h"

#define VECTOR_LANES 4
#include "vector.h"

namespace {

constexpr int kMaxRows = 3;
constexpr int kMaxRowsOfWholeBand = 1;

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

ALWAYS_INLINE Ints accumulate(Ints sums, Words weights, Words inputs) {
  return sums + multiply_int16_pairs(weights, inputs);
}

}  // namespace

#include "pairs_widened.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"

const Kernels kPortableKernels = {run_op, sampler::sample_row};
