// The inner loops for quantized weights: one band times a block of rows.
//
// A unit of weights is unpacked once, into registers, and meets every row there. Each row's sums
// are its own and grow unit by unit, so their bits do not depend on the batch.
#pragma once

#include "codes.h"
#include "int8_inputs.h"

namespace {

using BandSums = float[kBand];

// Fetches the band that this thread will most likely take next, in equal shares. In bursts, the
// core would wait for them.
class BandAhead {
 public:
  BandAhead(const Band& next, int shares)
      : next_(reinterpret_cast<const char*>(next.words)),
        share_((kBand * sizeof(uint32_t) * next.depth + shares - 1) / shares),
        due_(next_) {}

  ALWAYS_INLINE void fetch_share() {
    for (due_ += share_; next_ < due_; next_ += 64) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char* next_;
  const size_t share_;
  const char* due_;
};

// A unit of the weights of kVectors of outputs.
template <class Codes, bool kOffsets, int kVectors>
struct HeldWeights {
  Words words[kVectors][Codes::kWords];
  Floats scales[kVectors], unrounders[kVectors], offsets[kVectors];

  // `totals` is the first row's first sum.
  template <int kRows>
  ALWAYS_INLINE void add_to(float* totals, const InputUnit<Codes::kInputs>* inputs) const {
    ByteSums<Codes::kValueBits> products[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) products[r][v].sums = Ints{} + inputs[r].start;
    }
    UNROLL for (int w = 0; w < Codes::kWords; ++w) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words input = Words{} + load<uint32_t>(inputs[r].values + 4 * w);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          products[r][v].add(words[v][w], input, w, Codes::kWords);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        // The sum started from kRounder's bits, which spares it a conversion to float.
        const Floats sum = Floats(products[r][v].sums);
        const Floats scaled =
            kFuses ? multiply_add(sum, scales[v], unrounders[v]) : (sum - kRounder) * scales[v];
        float* target = totals + r * kBand + v * kLanes;
        Floats total = multiply_add(scaled, splat(inputs[r].scale), load<Floats>(target));
        if constexpr (kOffsets) total = multiply_add(offsets[v], splat(inputs[r].total), total);
        store(target, total);
      }
    }
  }
};

// `inputs` is the first row's first unit, and the next unit lies `stride` further on.
template <class Codes, bool kOffsets>
__attribute__((noinline)) void add_integer_products(const Matrix& matrix, const Band band,
                                                    const Band next, int width,
                                                    const InputUnit<Codes::kInputs>* inputs,
                                                    size_t stride, int rows,
                                                    BandSums* __restrict sums) {
  // Weights take half of the registers, and the rest hold enough sums to cover the latency.
  constexpr int kHeld = std::min(kRegisters / 2 / Codes::kWords, kBandVectors);
  constexpr int kRowsAtOnce = kRegisters / 8 / kHeld;
  const int units = (width + Codes::kInputs - 1) / Codes::kInputs;
  LevelReader scales(matrix.scale, band), offsets(matrix.offset, band);
  const int turns = rows / kRowsAtOnce + rows % kRowsAtOnce;
  BandAhead ahead(next, units * (kBandVectors / kHeld) * turns);
  for (int unit = 0; unit < units; ++unit, inputs += stride) {
    scales.advance();
    if constexpr (kOffsets) offsets.advance();
    UNROLL for (int first = 0; first < kBandVectors; first += kHeld) {
      HeldWeights<Codes, kOffsets, kHeld> held;
      UNROLL for (int v = 0; v < kHeld; ++v) {
        Codes::unpack(matrix, band, first + v, unit, held.words[v]);
        held.scales[v] = scales.values[first + v];
        held.unrounders[v] = held.scales[v] * -kRounder;
        held.offsets[v] = offsets.values[first + v];
      }
      float* totals = sums[0] + first * kLanes;
      const auto* input = inputs;
      const auto* const left_over = inputs + rows - rows % kRowsAtOnce;
      for (; input != left_over; input += kRowsAtOnce, totals += kRowsAtOnce * kBand) {
        ahead.fetch_share();
        held.template add_to<kRowsAtOnce>(totals, input);
      }
      for (; kRowsAtOnce > 1 && input != inputs + rows; ++input, totals += kBand) {
        ahead.fetch_share();
        held.template add_to<1>(totals, input);
      }
    }
  }
}

// FP8 is no integer, but bf16 holds it exactly. A stretch of it is widened for the ordinary tiles.
void add_float8_products(const Matrix& matrix, const Band band, const Band next, int width,
                         const Operand* const* inputs, int rows, BandSums* sums) {
  constexpr int kUnit = 32, kMostUnits = 4, kMostPairs = kMostUnits * kUnit / 2;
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
          const Floats low = widen_float8(codes, 2 * half), high = widen_float8(codes, 2 * half + 1);
          store(pairs[v / kPanelVectors][2 * w + half] + v % kPanelVectors * kLanes,
                Words(low) >> 16 | Words(high));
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
