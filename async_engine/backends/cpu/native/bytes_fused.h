// Products of bytes with VNNI, which adds four of them to each 32-bit sum. The including file
// defines add_byte_products(sums, unsigned bytes, signed bytes).
#pragma once

namespace {

template <int kWeightBits>
struct ByteSums {
  static constexpr bool kLimitsPairs = false;

  Ints sums;

  ALWAYS_INLINE void add(Words weights, Words inputs, int /*word*/, int /*words*/) {
    sums = add_byte_products(sums, weights, inputs);
  }
};

}  // namespace
