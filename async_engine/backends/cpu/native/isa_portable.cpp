// Four lanes, which every 64-bit CPU has: SSE2 on x86, NEON on Arm.
#include "program.h"

#define VECTOR_LANES 4
#include "vector.h"
// This builds on the vector types.
#include "any_cpu.h"

namespace {

constexpr int kRegisters = 16;
constexpr int kMaxRows = 3;
constexpr int kMaxRowsOfWholeBand = 1;

constexpr bool kFuses = false;
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

ALWAYS_INLINE Shorts multiply_byte_pairs(Words weights, Words inputs) {
  return Shorts(weights & 0x00ff00ff) * (Shorts(inputs << 8) >> 8) +
         Shorts(weights >> 8 & 0x00ff00ff) * (Shorts(inputs) >> 8);
}

ALWAYS_INLINE Ints add_pairs(Shorts values) {
  return (Ints(values) >> 16) + (Ints(Words(values) << 16) >> 16);
}

}  // namespace

#include "bytes_paired.h"
#include "pairs_widened.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"

const Kernels kPortableKernels = {run_op, sampler::sample_row};
