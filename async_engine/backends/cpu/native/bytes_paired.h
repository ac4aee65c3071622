// Products of bytes without VNNI, summed in 16 bits for as long as they fit. The including file
// defines multiply_byte_pairs(unsigned bytes, signed bytes) and add_pairs(shorts, factor).
#pragma once

namespace {

// The weights of one unit, ready for any number of rows.
template <int kValueBits, int kWords>
struct ByteWeights {
  // Even one pair of whole bytes can overflow, so those are multiplied a nibble at a time.
  static constexpr bool kSplit = kValueBits == 8;
  static constexpr int kRegisters = kSplit ? 2 * kWords : kWords;
  static constexpr int kRun = std::min(kWords, 128 >> (kSplit ? 4 : kValueBits));

  Words words[kWords], high_nibbles[kWords];

  ALWAYS_INLINE void prepare() {
    UNROLL for (int w = 0; w < (kSplit ? kWords : 0); ++w) {
      high_nibbles[w] = words[w] >> 4 & 0x0f0f0f0f;
      words[w] &= 0x0f0f0f0f;
    }
  }

  ALWAYS_INLINE Ints add_products(Ints sums, const int8_t* inputs) const {
    UNROLL for (int first = 0; first < kWords; first += kRun) {
      Shorts low{}, high{};
      UNROLL for (int w = first; w < first + kRun; ++w) {
        const Words input = Words{} + load<uint32_t>(inputs + 4 * w);
        low += multiply_byte_pairs(words[w], input);
        if constexpr (kSplit) high += multiply_byte_pairs(high_nibbles[w], input);
      }
      sums += add_pairs(low, 1);
      if constexpr (kSplit) sums += add_pairs(high, 16);
    }
    return sums;
  }
};

}  // namespace
