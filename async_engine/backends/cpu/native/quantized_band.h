// The inner loops for quantized weights: one band times a block of rows.
//
// A unit of weights is unpacked once, into registers, and meets every row there. Each row's sums
// are its own and grow unit by unit, so their bits do not depend on the batch.
#pragma once

#include "codes.h"
#include "int8_inputs.h"

namespace {

using BandSums = float[kBand];

// Fetches the band that this thread will most likely take next, in equal shares.
class BandAhead {
 public:
  BandAhead(const Band& next, int shares)
      : next_(next.words), lines_((2 * next.depth + shares - 1) / shares) {}

  ALWAYS_INLINE void fetch_share() {
    for (int line = 0; line < lines_; ++line, next_ += kPanel) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const uint32_t* next_;
  const int lines_;
};

// `inputs` is the first row's first unit, and the next unit lies `stride` further on.
template <class Codes, bool kOffsets>
__attribute__((noinline)) void add_integer_products(const Matrix& matrix, const Band band,
                                                    const Band next, int width,
                                                    const InputUnit<Codes::kInputs>* inputs,
                                                    size_t stride, int rows,
                                                    BandSums* __restrict sums) {
  using Weights = ByteWeights<Codes::kValueBits, Codes::kWords>;
  constexpr int kHeld = std::clamp(kRegisters / 2 / Weights::kRegisters, 1, kBandVectors);
  const int units = (width + Codes::kInputs - 1) / Codes::kInputs;
  LevelReader scales(matrix.scale, band), offsets(matrix.offset, band);
  BandAhead ahead(next, units);
  for (int unit = 0; unit < units; ++unit, inputs += stride) {
    ahead.fetch_share();
    scales.advance();
    if constexpr (kOffsets) offsets.advance();
    UNROLL for (int first = 0; first < kBandVectors; first += kHeld) {
      Weights weights[kHeld];
      Floats unrounders[kHeld];
      UNROLL for (int v = 0; v < kHeld; ++v) {
        Codes::unpack(matrix, band, first + v, unit, weights[v].words);
        weights[v].prepare();
        unrounders[v] = scales.values[first + v] * -kRounder;
      }
      for (int row = 0; row < rows; ++row) {
        const auto& input = inputs[row];
        UNROLL for (int v = 0; v < kHeld; ++v) {
          // The sum starts from kRounder's bits, which spares it a conversion to float.
          const Floats sum = Floats(weights[v].add_products(Ints{} + input.start, input.values));
          const Floats scale = scales.values[first + v];
          const Floats scaled =
              kFuses ? multiply_add(sum, scale, unrounders[v]) : (sum - kRounder) * scale;
          float* target = sums[row] + (first + v) * kLanes;
          Floats total = multiply_add(scaled, splat(input.scale), load<Floats>(target));
          if constexpr (kOffsets) {
            total = multiply_add(offsets.values[first + v], splat(input.total), total);
          }
          store(target, total);
        }
      }
    }
  }
}

// FP8 is no integer, but bf16 holds it exactly. A stretch of it is widened for the ordinary tiles.
void add_float8_products(const Matrix& matrix, const Band band, const Band next, int width,
                         const Operand* const* inputs, int rows, BandSums* sums) {
  constexpr int kUnit = Codes<8>::kInputs, kMostUnits = 4, kMostPairs = kMostUnits * kUnit / 2;
  const int units = std::gcd(std::gcd(matrix.scale.block, matrix.scale.group), kMostUnits);
  LevelReader scales(matrix.scale, band);
  BandAhead ahead(next, (width + 3) / 4);
  for (int first = 0; first < width; first += units * kUnit) {
    const int words = (std::min(units * kUnit, width - first) + 3) / 4;
    alignas(64) uint32_t pairs[2][kMostPairs][kPanel];
    for (int w = 0; w < words; ++w) {
      ahead.fetch_share();
      UNROLL for (int v = 0; v < kBandVectors; ++v) {
        const Words codes = band.at(v, first / 4 + w);
        UNROLL for (int half = 0; half < 2; ++half) {
          store(pairs[v / kPanelVectors][2 * w + half] + v % kPanelVectors * kLanes,
                Words(widen_float8(codes, 2 * half)) >> 16 | Words(widen_float8(codes, 2 * half + 1)));
        }
      }
    }
    scales.advance(units);
    for_row_tiles(rows, [&](auto height, int row) {
      constexpr int kRows = decltype(height)::value;
      const Operand* starts[kRows];
      for (int r = 0; r < kRows; ++r) starts[r] = inputs[row + r] + first;
      for (int panel = 0; panel < 2; panel += Tile<kRows>::kPanels) {
        Lookahead nothing{reinterpret_cast<const char*>(pairs), 0};
        Tile<kRows> tile;
        tile.start_from(kZeros, 0);
        tile.add(starts, pairs[panel][0], kMostPairs * kPanel, 2 * words, nothing);
        UNROLL for (int r = 0; r < kRows; ++r) {
          UNROLL for (int v = 0; v < tile.kVectors; ++v) {
            const int vector = panel * kPanelVectors + v;
            float* target = sums[row + r] + vector * kLanes;
            store(target, multiply_add(tile.sums[r][v], scales.values[vector], load<Floats>(target)));
          }
        }
      }
    });
  }
}

}  // namespace
