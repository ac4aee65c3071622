// Rounds a product's inputs to int8, with a scale for each unit of each row. An outlier then costs
// only its neighbours their precision, and no row depends on another.
#pragma once

#include "codes.h"
#include "functions.h"

namespace {

// As a float's bits, this plus a small integer is this plus that integer.
constexpr float kRounder = 12582912.0f;

// A buffer of these is [unit][row], so that a product reads them in order.
template <int kInputs>
struct InputUnit {
  int8_t values[kInputs];
  int32_t start;  // Of the sum of products: kRounder's bits, less what the codes' zero will add.
  float scale;
  float total;  // Of the scaled values, which is what an offset multiplies.
};

ALWAYS_INLINE Floats sums_of_pairs(Floats values) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof values)));
  return values + Floats(Pairs(values) >> 32 | Pairs(values) << 32);
}

template <class Codes>
ALWAYS_INLINE void round_unit(const Operand* source, int zero, InputUnit<Codes::kInputs>& unit) {
  constexpr int kVectors = Codes::kInputs / kLanes;
  Floats values[kVectors];
  // Compared as integers, a NaN is the largest, and so it reaches the outputs.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints peaks{}, sums{};
  UNROLL for (int v = 0; v < kVectors; ++v) {
    values[v] = load_operands(source + v * kLanes);
    peaks = larger(peaks, Ints(values[v]) & 0x7fffffff);
    if constexpr (ByteSums<Codes::kValueBits>::kLimitsPairs) {
      // An even limit, so that two equal inputs are exact.
      peaks = larger(peaks, Ints(sums_of_pairs(values[v]) * (127.0f / 126)) & 0x7fffffff);
    }
  }
  const int32_t peak = fold_lanes(peaks, larger);
  const float scale = load<float>(&peak) * (1.0f / 127), inverse = scale > 0 ? 1 / scale : 0;
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Words bits = Words(multiply_add(values[v], splat(inverse), splat(kRounder)));
    const Ints rounded = Ints(bits << 24) >> 24;
    store_low_bytes(unit.values + v * kLanes, rounded);
    sums += rounded;
  }
  const int32_t sum = fold_lanes(sums, [](auto a, auto b) { return a + b; });
  unit.start = load<int32_t>(&kRounder) - zero * sum;
  unit.scale = scale;
  unit.total = scale * sum;
}

template <class Codes>
void round_row(const Op& op, int row, int rows, const Routes& routes) {
  constexpr int kInputs = Codes::kInputs;
  const int width = op.input.width;
  const Operand* values = operand_row(op.input, op.gathers ? routes.rows[row] : row);
  if (const int32_t* order = op.matrix.orders) {
    if (op.routing.experts) {
      const auto ends = routes.first_places.begin() + 1;
      order += (std::upper_bound(ends, routes.first_places.end(), row) - ends) * width;
    }
    static thread_local std::vector<Operand> ordered;
    ordered.assign(round_up(width, kInputs), 0);
    for (int column = 0; column < width; ++column) ordered[column] = values[order[column]];
    values = ordered.data();
  }
  auto* unit = reinterpret_cast<InputUnit<kInputs>*>(op.output.data) + row;
  for (int first = 0; first < width; first += kInputs, unit += rows) {
    round_unit<Codes>(values + first, op.matrix.zero, *unit);
  }
}

void quantize(const Op& op, int rows, const Routes& routes, ThreadPool& pool) {
  with_codes(op.matrix, [&](auto codes) {
    for_rows(rows, pool, [&](int row) { round_row<decltype(codes)>(op, row, rows, routes); });
  });
}

}  // namespace
