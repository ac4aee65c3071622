// The small row-by-row ops, and the switch over all ops. Compiled once for each instruction set.
#pragma once

#include "attention.h"
#include "linear.h"
#include "sample_row.h"

namespace {

template <class Body>
void for_rows(int rows, ThreadPool& pool, const Body& body) {
  constexpr int kRowsPerTask = 8;  // Fewer are not worth handing to another thread.
  pool.parallel_for((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task, int) {
    const int end = std::min(rows, (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; ++row) body(row);
  });
}

// The table is packed like any matrix, so a tied model keeps one copy of it.
void embed(const Op& op, int token, float* output) {
  if (op.scales) return embed_int8(op, token, output);
  const int pairs = (op.output.width + 1) / 2;
  const uint32_t* words = op.matrix + size_t(token / kPanel) * pairs * kPanel + token % kPanel;
  std::fill_n(output, round_up(op.output.width, kBand), 0.0f);
  for (int pair = 0; pair < pairs; ++pair) {
    store(output + 2 * pair, words[pair * kPanel] << 16);
    store(output + 2 * pair + 1, words[pair * kPanel] & 0xffff0000);
  }
}

void rotations(const Op& op, int position, float* output) {
  const int half = op.output.width / 2;
  for (int i = 0; i < half; ++i) {
    const float angle = position * op.vector[i];
    output[i] = std::cos(angle) * op.scalar;
    output[half + i] = std::sin(angle) * op.scalar;
  }
}

void add_norm(const Op& op, int row) {
  float* residual = op.extra.row(row);
  const int width = op.extra.width;
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    Floats values = load<Floats>(residual + i);
    if (op.input.data) store(residual + i, values += load<Floats>(op.input.row(row) + i));
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_of_lanes(squares) / width + op.scalar);
  Operand* output = operand_row(op.output, row);
  for (int i = 0; i < width; i += kLanes) {
    store_operands(output + i, load<Floats>(residual + i) * scale * load<Floats>(op.vector + i));
  }
}

// In place, which is safe because the rows to keep are in ascending order.
void keep_logit_rows(const Buffer& buffer, const Batch& batch) {
  for (int row = 0; row < int(batch.logit_rows.size()); ++row) {
    const int source = batch.logit_rows[row];
    if (source != row) std::memcpy(buffer.row(row), buffer.row(source), 4 * buffer.stride);
  }
}

void run_op(const Op& op, const Batch& batch, ThreadPool& pool) {
  const int rows = op.logit_rows_only ? batch.logit_rows.size() : batch.tokens.size();
  if (rows == 0) return;
  switch (op.kind) {
    case kEmbed:
      return for_rows(rows, pool, [&](int row) { embed(op, batch.tokens[row], op.output.row(row)); });
    case kRotations:
      return for_rows(rows, pool,
                      [&](int row) { rotations(op, batch.positions[row], op.output.row(row)); });
    case kAddNorm:
      return for_rows(rows, pool, [&](int row) { add_norm(op, row); });
    case kQuantize:
      return for_rows(rows, pool, [&](int row) { quantize(op, row); });
    case kLinear:
      return linear<false>(op, rows, pool);
    case kGatedLinear:
      return linear<true>(op, rows, pool);
    case kRopeAndStore:
      return rope_and_store(op, batch, pool);
    case kAttention:
      return attention(op, batch, pool);
    case kKeepLogitRows:
      return keep_logit_rows(op.input, batch);
  }
}

}  // namespace
