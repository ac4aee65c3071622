// Products with int8 weights, which have a scale for each output.
//
// Inputs become int16, with a scale for each row: eight bits would lose a row to its outliers. The
// sums are exact integers. The including file defines accumulate(Ints, Words, Words), which adds the
// two products of each lane's pair of int16.
#pragma once

namespace {

// A word holds the weights of four inputs, in the order 0, 2, 1, 3, so that shifts make the pairs.
struct Int8Product {
  using Input = int16_t;
  using Sums = Ints;
  static constexpr int kInputsPerWord = 4, kPassCount = 2;

  static ALWAYS_INLINE Words weights(Words quads, int pass) {
    return Words(Shorts(pass ? quads : quads << 8) >> 8);
  }
  static ALWAYS_INLINE Words inputs(const Input* quad, int pass) {
    return Words{} + load<uint32_t>(quad + 2 * pass);
  }
};

// A quantized row keeps its scale in its last float.
float& row_scale(const Buffer& buffer, int row) { return buffer.row(row)[buffer.stride - 1]; }

void quantize(const Op& op, int row) {
  constexpr float kLargestInput = 32767;
  constexpr float kLargestTotal = 15e6f;  // 127 times this, and the rounding, fit an int32.
  const auto* values = reinterpret_cast<const Operand*>(op.input.row(row));
  const int width = round_up(op.input.width, kBand);
  Floats peaks{}, totals{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats sizes = Floats(Words(load_operands(values + i)) & 0x7fffffff);
    peaks = maximum(peaks, sizes);
    totals += sizes;
  }
  const float by_peak = maximum_of_lanes(peaks) / kLargestInput;
  const float by_total = sum_of_lanes(totals) / kLargestTotal;
  // In this order, so that a NaN in the row reaches its outputs.
  const float scale = row_scale(op.output, row) = by_peak > by_total ? by_peak : by_total;

  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  constexpr float kRounder = 12582912.0f;  // Leaves the nearest integer in the low bits.
  const float inverse = scale > 0 ? 1 / scale : 0;
  auto* output = reinterpret_cast<int16_t*>(op.output.row(row));
  for (int i = 0; i < width; i += kLanes) {
    const Words rounded = Words(load_operands(values + i) * inverse + kRounder);
    store(output + i, __builtin_convertvector(rounded, Halves));
  }
}

void embed_int8(const Op& op, int token, float* output) {
  constexpr int kByteOf[] = {0, 2, 1, 3};
  const int quads = (op.output.width + 3) / 4;
  const uint32_t* words = op.matrix.words + size_t(token / kPanel) * quads * kPanel + token % kPanel;
  for (int i = 0; i < op.output.width; ++i) {
    output[i] = int8_t(words[i / 4 * kPanel] >> 8 * kByteOf[i % 4]) * op.matrix.scales[token];
  }
}

}  // namespace
