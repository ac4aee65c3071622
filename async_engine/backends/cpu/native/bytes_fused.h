// Products of bytes with VNNI, which adds four of them to each 32-bit sum. The including file
// defines add_byte_products(sums, unsigned bytes, signed bytes).
#pragma once

namespace {

// The weights of one unit, ready for any number of rows.
template <int kValueBits, int kWords>
struct ByteWeights {
  static constexpr int kRegisters = kWords;

  Words words[kWords];

  ALWAYS_INLINE void prepare() {}

  ALWAYS_INLINE Ints add_products(Ints sums, const int8_t* inputs) const {
    UNROLL for (int w = 0; w < kWords; ++w) {
      sums = add_byte_products(sums, words[w], Words{} + load<uint32_t>(inputs + 4 * w));
    }
    return sums;
  }
};

}  // namespace
