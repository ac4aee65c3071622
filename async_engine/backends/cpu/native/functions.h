// Functions of one row, or of one number in each lane, that several ops use.
#pragma once

namespace {

// exp(x), within 3 parts in 10^7. Exactly 1 at 0, and exactly 0 far below it.
ALWAYS_INLINE Floats exponential(Floats x) {
  const Floats rounder = splat(12582912.0f + 127);  // Leaves the biased exponent in the low bits.
  const Floats capped = x > 88.0f ? splat(88.0f) : x;
  const Floats shifted = multiply_add(capped, splat(1.44269504f), rounder);
  const Floats twos = shifted - rounder;
  const Floats r = multiply_add(twos, splat(-0.693147181f), capped);
  Floats series = splat(1 / 720.0f);
  for (const float term : {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  return x < -87.0f ? Floats{} : series * Floats(Words(shifted) << 23);
}

// x * sigmoid(y).
ALWAYS_INLINE Floats times_sigmoid(Floats x, Floats y) { return x / (1.0f + exponential(-y)); }

ALWAYS_INLINE Floats softcapped(Floats x, float cap) {
  return cap - 2 * cap / (1.0f + exponential(x * (2 / cap)));
}

// The comparisons are written so that a NaN passes.
ALWAYS_INLINE Floats activate(const Activation& activation, Floats gates, Floats values) {
  const Floats limit = splat(activation.limit);
  gates = gates > limit ? limit : gates;
  values = values > limit ? limit : values < -limit ? -limit : values;
  const Floats steepness = activation.slope + activation.cubic * gates * gates;
  return times_sigmoid(gates, steepness * gates) * (values + activation.value_offset);
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void normalise(float* values, const Norm& norm) {
  if (!norm.weights) return;
  float squares = 0;
  for (int i = 0; i < norm.size; ++i) squares += values[i] * values[i];
  const float scale = 1 / std::sqrt(squares / norm.size + norm.epsilon);
  for (int i = 0; i < norm.size; ++i) values[i] = values[i] * scale * norm.weights[i];
}

Operand* operand_row(const Buffer& buffer, int row) {
  return reinterpret_cast<Operand*>(buffer.row(row));
}

template <class Body>
void for_rows(int rows, ThreadPool& pool, const Body& body) {
  constexpr int kRowsPerTask = 8;  // Fewer are not worth handing to another thread.
  pool.parallel_for((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task, int) {
    const int end = std::min(rows, (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; ++row) body(row);
  });
}

}  // namespace
