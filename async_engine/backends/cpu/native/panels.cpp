// Writes rows of weights into panels as they load. codes.h says how the codes are packed.
#include "program.h"

namespace {

// `source` has a byte for each code, and `target` is an output's first word.
template <int kBits>
void place_unit(const char* source, uint32_t* target) {
  constexpr int kWords = kBits == 6 ? 4 : 8;
  constexpr uint32_t kNibbles = 0x0f0f0f0f;
  uint32_t words[kWords], above = 0;
  std::memcpy(words, source, sizeof words);
  for (int w = 0; w < kWords; w += 2) {
    target[w / 2 * kPanel] = (words[w] & kNibbles) | (words[w + 1] & kNibbles) << 4;
  }
  if constexpr (kBits > 4) {
    for (int w = 0; w < kWords; ++w) above |= (words[w] >> 4 & kNibbles) << w * (kBits - 4);
    target[kWords / 2 * kPanel] = above;
  }
}

template <>
void place_unit<8>(const char* source, uint32_t* target) {
  std::memcpy(target, source, sizeof *target);
}

template <int kBits>
void place(const char* source, int rows, size_t row_bytes, uint32_t* target, size_t panel_stride) {
  constexpr size_t kUnitBytes = kBits == 8 ? 4 : kBits == 6 ? 16 : 32;
  for (int first = 0; first < rows; first += kPanel, target += panel_stride) {
    const int count = std::min(kPanel, rows - first);
    uint32_t* words = target;
    for (size_t at = 0; at < row_bytes; at += kUnitBytes) {
      const char* units = source + first * row_bytes + at;
      for (int r = 0; r < count; ++r) place_unit<kBits>(units + r * row_bytes, words + r);
      words += kUnitBytes * kBits / 32 * kPanel;
    }
  }
}

}  // namespace

// A row is whole units. With 8 `bits`, it is any words, which are copied as they are.
EXPORT void headrace_place(const char* source, int rows, size_t row_bytes, int bits,
                           uint32_t* target, size_t panel_stride) {
  const auto each = bits == 4 ? place<4> : bits == 5 ? place<5> : bits == 6 ? place<6> : place<8>;
  each(source, rows, row_bytes, target, panel_stride);
}
