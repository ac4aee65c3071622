// Matrix products with packed weights.
#pragma once

#include "tile.h"

namespace {

// A block of input rows stays in the level 2 cache while the weights stream past it.
constexpr size_t kRowBlockBytes = 256 << 10;

constexpr size_t kOperandsPerFloat = sizeof(float) / sizeof(Operand);

Operand* operand_row(const Buffer& buffer, int row) {
  return reinterpret_cast<Operand*>(buffer.row(row));
}

int input_pairs(const Buffer& buffer) { return (buffer.width + 1) / 2; }

template <int kRows>
__attribute__((noinline)) void multiply_band(const Operand* inputs, size_t input_stride,
                                             const uint32_t* band, int pairs, const float* bias,
                                             float* outputs, size_t output_stride,
                                             Lookahead& shared_ahead) {
  Lookahead ahead = shared_ahead;
  for (int panel = 0; panel < 2; panel += Tile<kRows>::kPanels) {
    Tile<kRows> tile;
    tile.start_from(bias + panel * kPanel, 0);
    tile.add(inputs, input_stride, band + panel * pairs * kPanel, pairs * kPanel, pairs, ahead);
    tile.write_to(outputs + panel * kPanel, output_stride);
  }
  shared_ahead = ahead;
}

// A gated band is a panel of gates and the panel of values that they scale.
ALWAYS_INLINE void gate(const float* band, Operand* outputs) {
  for (int column = 0; column < kPanel; column += kLanes) {
    const Floats gates = load<Floats>(band + column), values = load<Floats>(band + kPanel + column);
    store_operands(outputs + column, gates / (1.0f + exponential(-gates)) * values);
  }
}

template <bool kGated>
void linear(const Op& op, int rows, ThreadPool& pool) {
  const int pairs = input_pairs(op.input);
  const int outputs_per_band = kGated ? kPanel : kBand;
  const int bands = (op.output.width + outputs_per_band - 1) / outputs_per_band;
  const size_t band_words = size_t(pairs) * kBand;
  const size_t input_stride = op.input.stride * kOperandsPerFloat;
  const int most_rows = std::max<int>(kRowBlockBytes / (2 * pairs * sizeof(Operand)), 6 * kMaxRows);
  const int wanted_blocks = (rows + most_rows - 1) / most_rows;
  const int block_rows = round_up((rows + wanted_blocks - 1) / wanted_blocks, kMaxRows);
  const int blocks = (rows + block_rows - 1) / block_rows;

  pool.parallel_for(blocks * bands, [&](int index, int) {
    const int band = index % bands, first_row = index / bands * block_rows;
    const int count = std::min(block_rows, rows - first_row);
    const uint32_t* weights = op.matrix + band * band_words;
    const float* bias = op.vector ? op.vector + band * kBand : kZeros;
    // This thread most likely takes the next band too. The tiles share the fetching of it.
    const size_t tiles = tile_count(count);
    Lookahead ahead{reinterpret_cast<const char*>(weights + band_words), (64 + tiles - 1) / tiles};

    for_row_tiles(count, [&](auto height, int offset) {
      constexpr int kRows = decltype(height)::value;
      const int row = first_row + offset;
      float ungated[kRows][kBand];
      float* outputs = kGated ? ungated[0] : op.output.row(row) + band * kBand;
      multiply_band<kRows>(operand_row(op.input, row), input_stride, weights, pairs, bias, outputs,
                           kGated ? kBand : op.output.stride, ahead);
      for (int r = 0; kGated && r < kRows; ++r) {
        gate(ungated[r], operand_row(op.output, row + r) + band * kPanel);
      }
    });
  });
}

}  // namespace
