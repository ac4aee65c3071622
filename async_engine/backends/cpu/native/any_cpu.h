// The vector layer's additions in plain C++, for the sets that run on any CPU.
#pragma once

namespace {

__attribute__((noinline)) Words look_up(const uint8_t* table, Words indexes) {
  uint8_t bytes[sizeof indexes];
  store(bytes, indexes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

ALWAYS_INLINE void store_low_bytes(int8_t* target, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = values[lane];
}

}  // namespace
