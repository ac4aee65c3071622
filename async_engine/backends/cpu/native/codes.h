// How quantized weights are read from their panels. What they mean is in model/quantized.py.
//
// A row's codes come in units of 16 or 32 inputs. Unpacked, a word holds the codes of four
// neighbouring inputs. Packed, two such words share the nibbles of one, and a unit's last word has
// the bits above the fourth of all of them.
#pragma once

#include "tile.h"

namespace {

constexpr int kBandVectors = 2 * kPanelVectors;
constexpr uint32_t kEachByte = 0x01010101;

// The words of one band: two panels, each `depth` deep.
struct Band {
  const uint32_t* words;
  size_t depth;

  ALWAYS_INLINE Words at(int vector, size_t word) const {
    const size_t panel = vector / kPanelVectors;
    return load<Words>(words + (panel * depth + word) * kPanel + vector % kPanelVectors * kLanes);
  }
};

// With kTableBits, a code stands for an entry of the matrix's table, which is that wide.
template <int kBits, int kUnit, int kTableBits = 0>
struct Codes {
  static constexpr int kInputs = kUnit;
  static constexpr int kWords = kInputs / 4;
  static constexpr int kValueBits = kTableBits ? kTableBits : kBits;

  static ALWAYS_INLINE void unpack(const Matrix& matrix, const Band& band, int vector, int unit,
                                   Words (&values)[kWords]) {
    const size_t first = unit * (kWords * kBits / 8);
    UNROLL for (int w = 0; w < kWords; ++w) {
      if constexpr (kBits == 8) {
        values[w] = band.at(vector, first + w);
      } else {
        values[w] = band.at(vector, first + w / 2) >> w % 2 * 4 & 15 * kEachByte;
      }
      if constexpr (kBits == 5 || kBits == 6) {
        const Words above = band.at(vector, first + kWords / 2);
        const int at = w * (kBits - 4);
        const Words moved = at > 4 ? above >> (at - 4) : above << (4 - at);
        values[w] |= moved & ((1 << kBits) - 16) * kEachByte;
      }
      if constexpr (kTableBits > 0) values[w] = look_up(matrix.table, values[w]);
    }
  }
};

// Calls body(Codes<...>{}) for a matrix of integer codes.
template <class Body>
void with_codes(const Matrix& matrix, const Body& body) {
  switch (matrix.form) {
    case kFourBits:
      return body(Codes<4, 32>{});
    case kFiveBits:
      return body(Codes<5, 32>{});
    case kSixBits:
      return body(Codes<6, 16>{});
    case kNarrowTable:
      return body(Codes<4, 32, 5>{});
    case kWideTable:
      return body(Codes<4, 32, 8>{});
    case kFineEightBits:
      return body(Codes<8, 16>{});
    default:
      return body(Codes<8, 32>{});
  }
}

// From a narrower float at the top of each word. It makes no subnormal float, which would be zero.
template <int kExponentBits, int kAllBits>
ALWAYS_INLINE Floats widen_float(Words top) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr uint32_t kSign = 0x80000000, kSize = ~kSign & ~0u << (32 - kAllBits);
  const Floats if_normal = Floats(((top & kSize) >> (8 - kExponentBits)) + ((127 - kBias) << 23));
  const Floats if_subnormal = multiply_add(if_normal, splat(2), splat(-2.0f / (1 << kBias)));
  return Floats(Words(if_subnormal < if_normal ? if_subnormal : if_normal) | (top & kSign));
}

ALWAYS_INLINE Floats widen_float8(Words codes, int byte) {
  return widen_float<4, 8>(codes << (24 - 8 * byte));
}

// A band's scales, or its offsets, for one unit after another.
class LevelReader {
 public:
  LevelReader(const Level& level, const Band& band) : level_(level), band_(band) {}

  ALWAYS_INLINE void advance(int units = 1) {
    if ((left_in_block_ -= units) < 0) {
      left_in_block_ += level_.block;
      UNROLL for (int v = 0; v < kBandVectors; ++v) values[v] = factors_[v] = factor(v);
      ++block_;
    }
    if (level_.group) {
      if ((left_in_group_ -= units) < 0) left_in_group_ += level_.group, ++group_;
      UNROLL for (int v = 0; v < kBandVectors; ++v) {
        const Words steps = band_.at(v, level_.first_step + group_ / 4) << (24 - group_ % 4 * 8);
        values[v] = factors_[v] * __builtin_convertvector(Ints(steps) >> 24, Floats);
      }
    }
  }

  Floats values[kBandVectors] = {};

 private:
  ALWAYS_INLINE Floats factor(int vector) const {
    // Without its last two bits, a factor times kRounder is exact (see quantized_band.h).
    if (level_.type == kFloat32) return Floats(band_.at(vector, level_.first_factor + block_) & ~3);
    const Words top = band_.at(vector, level_.first_factor + block_ / 2) << (16 - block_ % 2 * 16);
    return level_.type == kFloat16 ? widen_float<5, 16>(top) : Floats(top & 0xffff0000);
  }

  const Level level_;
  const Band band_;
  Floats factors_[kBandVectors] = {};
  int left_in_block_ = 0, left_in_group_ = 0;
  unsigned block_ = 0, group_ = -1;
};

// One row of a quantized matrix as floats.
void dequantize_row(const Matrix& matrix, int row, int inputs, float* output) {
  const Band band{matrix.words + size_t(row / kBand) * kBand * matrix.depth, size_t(matrix.depth)};
  const int vector = row % kBand / kLanes, lane = row % kLanes;
  LevelReader scales(matrix.scale, band), offsets(matrix.offset, band);
  with_codes(matrix, [&](auto codes) {
    for (int unit = 0, column = 0; column < inputs; ++unit) {
      Words values[codes.kWords];
      codes.unpack(matrix, band, vector, unit, values);
      scales.advance();
      if (matrix.offset.block) offsets.advance();
      for (int i = 0; i < codes.kInputs && column < inputs; ++i, ++column) {
        const float value = matrix.form == kFloat8
                                ? widen_float8(values[i / 4], i % 4)[lane]
                                : int(values[i / 4][lane] >> i % 4 * 8 & 255) - matrix.zero;
        output[matrix.orders ? matrix.orders[column] : column] =
            value * scales.values[vector][lane] + offsets.values[vector][lane];
      }
    }
  });
}

}  // namespace
