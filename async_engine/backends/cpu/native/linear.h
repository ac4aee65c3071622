// Matrix products with packed weights.
#pragma once

#include "int8.h"
#include "tile.h"

namespace {

// A block of input rows stays in the level 2 cache while the weights stream past it.
constexpr size_t kRowBlockBytes = 256 << 10;

Operand* operand_row(const Buffer& buffer, int row) {
  return reinterpret_cast<Operand*>(buffer.row(row));
}

template <int kRows, class Product>
__attribute__((noinline)) void multiply_band(const Op& op, int row, int band, int depth,
                                             float* outputs, size_t output_stride,
                                             Lookahead& shared_ahead) {
  using Input = typename Product::Input;
  constexpr bool kScaled = std::is_same_v<Product, Int8Product>;
  const auto* inputs = reinterpret_cast<const Input*>(op.input.row(row));
  const size_t input_stride = op.input.stride * (sizeof(float) / sizeof(Input));
  Lookahead ahead = shared_ahead;
  for (int panel = 0; panel < 2; panel += Tile<kRows>::kPanels) {
    const int column = band * kBand + panel * kPanel;
    const float* bias = op.vector ? op.vector + column : kZeros;
    Tile<kRows, Product> tile;
    tile.start_from(kScaled ? kZeros : bias, 0);
    tile.add(inputs, input_stride, op.matrix + size_t(column) * depth, depth * kPanel, depth, ahead);
    if constexpr (kScaled) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < tile.kVectors; ++v) {
          const Floats scales = load<Floats>(op.scales + column + v * kLanes);
          const Floats sums = __builtin_convertvector(tile.sums[r][v], Floats);
          store(outputs + r * output_stride + panel * kPanel + v * kLanes,
                sums * scales * row_scale(op.input, row + r) + load<Floats>(bias + v * kLanes));
        }
      }
    } else {
      tile.write_to(outputs + panel * kPanel, output_stride);
    }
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

template <bool kGated, class Product>
void multiply(const Op& op, int rows, ThreadPool& pool) {
  const int depth = (op.input.width + Product::kInputsPerWord - 1) / Product::kInputsPerWord;
  const int outputs_per_band = kGated ? kPanel : kBand;
  const int bands = (op.output.width + outputs_per_band - 1) / outputs_per_band;
  const size_t band_words = size_t(depth) * kBand;
  const size_t row_bytes = op.input.width * sizeof(typename Product::Input);
  const int most_rows = std::max<int>(kRowBlockBytes / row_bytes, 6 * kMaxRows);
  const int wanted_blocks = (rows + most_rows - 1) / most_rows;
  const int block_rows = round_up((rows + wanted_blocks - 1) / wanted_blocks, kMaxRows);
  const int blocks = (rows + block_rows - 1) / block_rows;

  pool.parallel_for(blocks * bands, [&](int index, int) {
    const int band = index % bands, first_row = index / bands * block_rows;
    const int count = std::min(block_rows, rows - first_row);
    const uint32_t* weights = op.matrix + band * band_words;
    // This thread most likely takes the next band too. The tiles share the fetching of it.
    const size_t tiles = tile_count(count);
    Lookahead ahead{reinterpret_cast<const char*>(weights + band_words), (64 + tiles - 1) / tiles};

    for_row_tiles(count, [&](auto height, int offset) {
      constexpr int kRows = decltype(height)::value;
      const int row = first_row + offset;
      float ungated[kRows][kBand];
      float* outputs = kGated ? ungated[0] : op.output.row(row) + band * kBand;
      multiply_band<kRows, Product>(op, row, band, depth, outputs,
                                    kGated ? kBand : op.output.stride, ahead);
      for (int r = 0; kGated && r < kRows; ++r) {
        gate(ungated[r], operand_row(op.output, row + r) + band * kPanel);
      }
    });
  });
}

template <bool kGated>
void linear(const Op& op, int rows, ThreadPool& pool) {
  op.scales ? multiply<kGated, Int8Product>(op, rows, pool)
            : multiply<kGated, Bf16Product>(op, rows, pool);
}

}  // namespace
