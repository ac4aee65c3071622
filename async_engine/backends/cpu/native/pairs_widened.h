// Products on CPUs without bf16 arithmetic: each weight of a pair is widened to float in a
// register, and inputs stay floats.
#pragma once

namespace {

using Operand = float;
constexpr int kPasses = 2;

ALWAYS_INLINE Operand to_operand(float value) { return value; }
ALWAYS_INLINE Floats load_operands(const Operand* source) { return load<Floats>(source); }
ALWAYS_INLINE void store_operands(Operand* target, Floats values) { store(target, values); }

ALWAYS_INLINE Floats weights_for_pass(Words pairs, int pass) {
  return Floats(pass ? pairs & 0xffff0000 : pairs << 16);
}

ALWAYS_INLINE Floats inputs_for_pass(const Operand* pair, int pass) { return splat(pair[pass]); }

ALWAYS_INLINE Floats accumulate(Floats sums, Floats weights, Floats inputs) {
  return multiply_add(weights, inputs, sums);
}

}  // namespace
