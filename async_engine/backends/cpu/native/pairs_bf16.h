// Products with AVX512-BF16's dot product: inputs are rounded to bf16, and one instruction takes
// both weights of a pair. The including file defines accumulate(sums, weights, inputs).
#pragma once

namespace {

using Operand = uint16_t;
constexpr int kPasses = 1;

ALWAYS_INLINE Operand to_operand(float value) { return Operand(bf16_bits(value)); }

typedef Operand Operands __attribute__((vector_size(sizeof(Operand) * kLanes)));

ALWAYS_INLINE Floats load_operands(const Operand* source) {
  return Floats(__builtin_convertvector(load<Operands>(source), Words) << 16);
}

ALWAYS_INLINE void store_operands(Operand* target, Floats values) {
  store(target, __builtin_convertvector(round_to_bf16(Words(values)), Operands));
}

ALWAYS_INLINE Words weights_for_pass(Words pairs, int) { return pairs; }
ALWAYS_INLINE Words inputs_for_pass(const Operand* pair, int) {
  return Words{} + load<uint32_t>(pair);
}

}  // namespace
