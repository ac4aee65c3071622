// The small ops, each for one row.
#pragma once

#include "codes.h"
#include "functions.h"

namespace {

// The table is packed like any matrix, so a tied model keeps one copy of it.
void embed_bf16(const Op& op, int token, float* output) {
  const int pairs = op.matrix.depth;
  const uint32_t* words = op.matrix.words + size_t(token / kPanel) * pairs * kPanel + token % kPanel;
  for (int pair = 0; pair < pairs; ++pair) {
    store(output + 2 * pair, words[pair * kPanel] << 16);
    store(output + 2 * pair + 1, words[pair * kPanel] & 0xffff0000);
  }
}

void scale(float* values, int width, float factor) {
  for (int i = 0; i < width; ++i) values[i] *= factor;
}

void embed(const Op& op, int token, float* output) {
  std::fill_n(output, round_up(op.output.width, kBand), 0.0f);
  op.matrix.form == kBf16 ? embed_bf16(op, token, output)
                          : dequantize_row(op.matrix, token, op.output.width, output);
  scale(output, op.output.width, op.scalar);
}

void rotations(const Op& op, int position, float* output) {
  const int half = op.output.width / 2;
  for (int i = 0; i < half; ++i) {
    const float angle = position * op.vector[i];
    output[i] = std::cos(angle) * op.scalar;
    output[half + i] = std::sin(angle) * op.scalar;
  }
}

// The residual is in `extra`, and the update, if there is one, in `input`.
void add_norm(const Op& op, int row) {
  float* residual = op.extra.row(row);
  const int width = op.extra.width;
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    Floats values = load<Floats>(residual + i);
    if (op.input.data) store(residual + i, values += load<Floats>(op.input.row(row) + i));
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_of_lanes(squares) / width + op.norm.epsilon);
  Operand* output = operand_row(op.output, row);
  for (int i = 0; i < width; i += kLanes) {
    Floats values = load<Floats>(residual + i);
    if (op.norm.weights) values = values * scale * load<Floats>(op.norm.weights + i);
    store_operands(output + i, values);
  }
}

void norm(const Op& op, int row) {
  for (int i = 0; i < op.output.width; i += op.norm.size) normalise(op.output.row(row) + i, op.norm);
}

// The update's share, if it has one, is in `extra`.
void add(const Op& op, int row) {
  const float share = op.extra.data ? sigmoid(*op.extra.row(row)) : 1;
  const float* update = op.input.row(row);
  float* sums = op.output.row(row);
  for (int i = 0; i < op.output.width; ++i) sums[i] += share * update[i];
}

void softcap(const Op& op, int row) {
  float* values = op.output.row(row);
  for (int i = 0; i < op.output.width; i += kLanes) {
    store(values + i, softcapped(load<Floats>(values + i), op.scalar));
  }
}

// The values are in `extra`.
void gate(const Op& op, int row) {
  const float *gates = op.input.row(row), *values = op.extra.row(row) + op.group * op.input.width;
  for (int i = 0; i < op.output.width; i += kLanes) {
    store_operands(operand_row(op.output, row) + i,
                   activate(op.activation, load<Floats>(gates + i), load<Floats>(values + i)));
  }
}

// In place, which is safe because the rows to keep are in ascending order.
void keep_logit_rows(const Buffer& buffer, const Batch& batch) {
  for (int row = 0; row < int(batch.logit_rows.size()); ++row) {
    const int source = batch.logit_rows[row];
    if (source != row) std::memcpy(buffer.row(row), buffer.row(source), 4 * buffer.stride);
  }
}

}  // namespace
