// The one inner loop, under the matrix products and both halves of attention.
//
// Outputs lie across the vector lanes, and each is summed over its inputs in order. So its bits do
// not depend on the tile's shape, and therefore not on the batch or the number of threads.
#pragma once

namespace {

constexpr int kPanelVectors = kPanel / kLanes;

// Memory that a later tile will read, fetched a little at each turn of this one's loop.
struct Lookahead {
  const char* next;
  size_t step;
};

struct Bf16Product {
  using Input = Operand;
  using Sums = Floats;
  static constexpr int kInputsPerWord = 2, kPassCount = kPasses;

  static ALWAYS_INLINE auto weights(Words pairs, int pass) { return weights_for_pass(pairs, pass); }
  static ALWAYS_INLINE auto inputs(const Input* pair, int pass) { return inputs_for_pass(pair, pass); }
};

template <int kRowCount, class Product = Bf16Product>
struct Tile {
  using Sums = typename Product::Sums;
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = kRows <= kMaxRowsOfWholeBand ? 2 : 1;
  static constexpr int kVectors = kPanels * kPanelVectors;

  Sums sums[kRows][kVectors];

  // A stride of 0 gives every row the same start.
  ALWAYS_INLINE void start_from(const float* values, size_t stride) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load<Sums>(values + r * stride + v * kLanes);
      }
    }
  }

  // sums += kRows of inputs x the panel at `weights`, `depth` words deep, and the one `second` on.
  ALWAYS_INLINE void add(const typename Product::Input* inputs, size_t stride,
                         const uint32_t* weights, ptrdiff_t second, int depth, Lookahead& ahead) {
    for (int word = 0; word < depth; ++word, inputs += Product::kInputsPerWord, weights += kPanel) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(ahead.next, 0, 2);
        ahead.next += ahead.step;
      }
      UNROLL for (int pass = 0; pass < Product::kPassCount; ++pass) {
        decltype(Product::weights(Words{}, 0)) columns[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const uint32_t* source = weights + v / kPanelVectors * second + v % kPanelVectors * kLanes;
          columns[v] = Product::weights(load<Words>(source), pass);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const auto input = Product::inputs(inputs + r * stride, pass);
          UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = accumulate(sums[r][v], columns[v], input);
          }
        }
      }
    }
  }

  ALWAYS_INLINE void write_to(float* values, size_t stride) const {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(values + r * stride + v * kLanes, sums[r][v]);
    }
  }
};

constexpr float kZeros[kBand] = {};

constexpr int tile_count(int rows) { return (rows + kMaxRows - 1) / kMaxRows; }

template <int kRows = kMaxRows, class Body>
ALWAYS_INLINE void with_row_count(int rows, int first, Body& body) {
  if (rows == kRows) return body(std::integral_constant<int, kRows>{}, first);
  if constexpr (kRows > 1) with_row_count<kRows - 1>(rows, first, body);
}

// Calls body(row count as a constant, first row) for tiles of nearly equal height: a last tile of
// one or two rows would leave most of the multipliers idle.
template <class Body>
ALWAYS_INLINE void for_row_tiles(int rows, Body body) {
  for (int left = tile_count(rows), first = 0; left > 0; --left) {
    const int height = (rows - first + left - 1) / left;
    with_row_count(height, first, body);
    first += height;
  }
}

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

}  // namespace
