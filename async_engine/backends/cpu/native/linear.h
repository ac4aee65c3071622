// Matrix products with packed weights: of one matrix, or of each expert with the rows that chose it.
#pragma once

#include "functions.h"
#include "int8.h"
#include "tile.h"

namespace {

// A block of input rows stays in the level 2 cache while the weights stream past it.
constexpr size_t kRowBlockBytes = 256 << 10;

// Neighbouring output rows that meet the same weights.
struct RowBlock {
  int expert, first, count;
};

void add_row_blocks(RowBlock whole, size_t row_bytes, std::vector<RowBlock>& blocks) {
  if (whole.count == 0) return;
  const int most_rows = std::max<int>(kRowBlockBytes / row_bytes, 6 * kMaxRows);
  const int wanted_blocks = (whole.count + most_rows - 1) / most_rows;
  const int rows = round_up((whole.count + wanted_blocks - 1) / wanted_blocks, kMaxRows);
  for (int done = 0; done < whole.count; done += rows) {
    blocks.push_back({whole.expert, whole.first + done, std::min(rows, whole.count - done)});
  }
}

// `band` is counted through all experts.
template <int kRows, class Product>
__attribute__((noinline)) void multiply_band(const Op& op, const int (&rows)[kRows], size_t band,
                                             int depth, float* outputs, size_t output_stride,
                                             Lookahead& shared_ahead) {
  using Input = typename Product::Input;
  constexpr bool kScaled = std::is_same_v<Product, Int8Product>;
  const Matrix& matrix = op.matrix;
  const Input* inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = reinterpret_cast<const Input*>(op.input.row(rows[r]));
  Lookahead ahead = shared_ahead;
  for (int panel = 0; panel < 2; panel += Tile<kRows>::kPanels) {
    const size_t column = band * kBand + panel * kPanel;
    const float* bias = matrix.bias ? matrix.bias + column : kZeros;
    Tile<kRows, Product> tile;
    tile.start_from(kScaled ? kZeros : bias, 0);
    tile.add(inputs, matrix.words + column * depth, depth * kPanel, depth, ahead);
    if constexpr (kScaled) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < tile.kVectors; ++v) {
          const Floats scales = load<Floats>(matrix.scales + column + v * kLanes);
          const Floats sums = __builtin_convertvector(tile.sums[r][v], Floats);
          store(outputs + r * output_stride + panel * kPanel + v * kLanes,
                sums * scales * row_scale(op.input, rows[r]) + load<Floats>(bias + v * kLanes));
        }
      }
    } else {
      tile.write_to(outputs + panel * kPanel, output_stride);
    }
  }
  shared_ahead = ahead;
}

// A gated band is a panel of gates and the panel of values that they scale.
ALWAYS_INLINE void gate_band(const Activation& activation, const float* band, Operand* outputs) {
  for (int column = 0; column < kPanel; column += kLanes) {
    const Floats gates = load<Floats>(band + column), values = load<Floats>(band + kPanel + column);
    store_operands(outputs + column, activate(activation, gates, values));
  }
}

template <bool kGated, class Product>
void multiply(const Op& op, int rows, const Routes& routes, ThreadPool& pool) {
  const int depth = (op.input.width + Product::kInputsPerWord - 1) / Product::kInputsPerWord;
  const int outputs_per_band = kGated ? kPanel : kBand;
  const size_t bands = (op.output.width + outputs_per_band - 1) / outputs_per_band;
  const size_t row_bytes = op.input.width * sizeof(typename Product::Input);
  std::vector<RowBlock> blocks;
  if (!op.routing.experts) add_row_blocks({0, 0, rows}, row_bytes, blocks);
  for (int expert = 0; expert < op.routing.experts; ++expert) {
    const int first = routes.first_places[expert];
    add_row_blocks({expert, first, routes.first_places[expert + 1] - first}, row_bytes, blocks);
  }
  // The experts' first product reads the tokens' own rows, and their second what the first wrote.
  const int32_t* sources = kGated && op.routing.experts ? routes.rows.data() : nullptr;
  const int tasks = blocks.size() * bands;
  const auto band_of = [&](int task) { return blocks[task / bands].expert * bands + task % bands; };

  pool.parallel_for(tasks, [&](int task, int) {
    const RowBlock& block = blocks[task / bands];
    const int column = task % bands * outputs_per_band;
    // This thread most likely takes the next task too. The tiles share the fetching of its band.
    const uint32_t* next = op.matrix.words + band_of(std::min(task + 1, tasks - 1)) * depth * kBand;
    const size_t tiles = tile_count(block.count);
    Lookahead ahead{reinterpret_cast<const char*>(next), (64 + tiles - 1) / tiles};

    for_row_tiles(block.count, [&](auto height, int offset) {
      constexpr int kRows = decltype(height)::value;
      const int row = block.first + offset;
      int input_rows[kRows];
      for (int r = 0; r < kRows; ++r) input_rows[r] = sources ? sources[row + r] : row + r;
      float ungated[kRows][kBand];
      float* outputs = kGated ? ungated[0] : op.output.row(row) + column;
      multiply_band<kRows, Product>(op, input_rows, band_of(task), depth, outputs,
                                    kGated ? kBand : op.output.stride, ahead);
      for (int r = 0; kGated && r < kRows; ++r) {
        gate_band(op.activation, ungated[r], operand_row(op.output, row + r) + column);
      }
    });
  });
}

template <bool kGated>
void linear(const Op& op, int rows, const Routes& routes, ThreadPool& pool) {
  op.matrix.scales ? multiply<kGated, Int8Product>(op, rows, routes, pool)
                   : multiply<kGated, Bf16Product>(op, rows, routes, pool);
}

}  // namespace
