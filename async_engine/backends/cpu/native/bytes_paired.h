// Products of bytes without VNNI, summed in 16 bits for as long as they fit. The including file
// defines multiply_byte_pairs(unsigned bytes, signed bytes) and add_pairs(shorts).
#pragma once

namespace {

template <int kWeightBits>
struct ByteSums {
  // With eight bits even one pair can overflow, unless its two inputs sum to at most 128.
  static constexpr bool kLimitsPairs = kWeightBits == 8;
  static constexpr int kWordsThatFit = kLimitsPairs ? 1 : 128 >> kWeightBits;

  Ints sums;
  Shorts recent{};

  // This is `word` of a unit's `words`.
  ALWAYS_INLINE void add(Words weights, Words inputs, int word, int words) {
    recent += multiply_byte_pairs(weights, inputs);
    if ((word + 1) % kWordsThatFit == 0 || word + 1 == words) {
      sums += add_pairs(recent);
      recent = Shorts{};
      keep_in_register(sums);
    } else {
      keep_in_register(recent);
    }
  }
};

}  // namespace
