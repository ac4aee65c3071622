// The AVX512-BF16 kernels with their instructions spelled out, so that any CPU can test them.
#include "program.h"

#define VECTOR_LANES 16
#include "vector.h"
// This builds on the vector types.
#include "any_cpu.h"

namespace {

constexpr int kRegisters = 32;
constexpr int kMaxRows = 8;
constexpr int kMaxRowsOfWholeBand = 8;

constexpr bool kFuses = true;
__attribute__((noinline)) Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

__attribute__((noinline)) Ints add_byte_products(Ints sums, Words weights, Words inputs) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += Ints(weights << shift >> 24) * (Ints(inputs << shift) >> 24);
  }
  return sums;
}

// A product of two bf16 numbers is exact in float. The instruction adds the upper one first.
ALWAYS_INLINE Floats accumulate(Floats sums, Words weights, Words inputs) {
  sums += Floats(weights & 0xffff0000) * Floats(inputs & 0xffff0000);
  return sums + Floats(weights << 16) * Floats(inputs << 16);
}

}  // namespace

#include "bytes_fused.h"
#include "pairs_bf16.h"
// The kernels come last, as they are written over all of the above.
#include "kernels.h"

const Kernels kEmulatedAvx512Kernels = {run_op, sampler::sample_row};
