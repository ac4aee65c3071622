// The convolution and the gated delta rule, which carry a state from token to token.
//
// Both take one token at a time, for prompts too. A form that takes a chunk at once would round
// differently, and a token would then depend on where its prompt was cut.
#pragma once

#include "functions.h"

namespace {

// Takes `count` floats of the run's state through its segments, by advance(state, segment).
template <class Advance>
void scan(const Batch& batch, const Run& run, size_t offset, size_t count, const Advance& advance) {
  float* state = run.state + offset;
  if (!run.initial_state) {
    std::fill_n(state, count, 0.0f);
  } else if (run.initial_state != run.state) {
    std::copy_n(run.initial_state + offset, count, state);
  }
  for (int index = run.first_segment; index < run.end_segment; ++index) {
    const Segment& segment = batch.segments[index];
    advance(state, segment);
    if (segment.snapshot) std::copy_n(state, count, segment.snapshot + offset);
  }
}

// `history` has the earlier inputs of these kLanes channels, oldest first.
ALWAYS_INLINE Floats convolve_lanes(const Op& op, int channel, Floats input, float* history) {
  const Convolution& convolution = op.convolution;
  const int stride = round_up(op.output.width, kBand), last = convolution.tap_count - 1;
  const float* taps = convolution.taps + channel;
  Floats sum = convolution.bias ? load<Floats>(convolution.bias + channel) : Floats{};
  sum = multiply_add(input, load<Floats>(taps + last * stride), sum);
  for (int tap = last - 1; tap >= 0; --tap) {
    const Floats earlier = load<Floats>(history + tap * kLanes);
    sum = multiply_add(earlier, load<Floats>(taps + tap * stride), sum);
    store(history + tap * kLanes, input);
    input = earlier;
  }
  return sum;
}

template <bool kGated>
void convolve(const Op& op, const Batch& batch, ThreadPool& pool) {
  constexpr int kChannelsPerTask = 512;
  const int channels = op.output.width, kept = op.convolution.tap_count - 1;
  const int tasks_per_run = (channels + kChannelsPerTask - 1) / kChannelsPerTask;
  pool.parallel_for(batch.runs.size() * tasks_per_run, [&](int task, int) {
    const int first = task % tasks_per_run * kChannelsPerTask;
    const int end = std::min(first + kChannelsPerTask, round_up(channels, kLanes));
    const auto advance = [&](float* state, const Segment& segment) {
      for (int row = segment.row; row < segment.row + segment.count; ++row) {
        for (int channel = first; channel < end; channel += kLanes) {
          const float* inputs = op.input.row(row) + channel;
          Floats input = load<Floats>(inputs);
          if (kGated) input *= load<Floats>(inputs + 2 * channels);
          const Floats sum = convolve_lanes(op, channel, input, state + (channel - first) * kept);
          if (kGated) {
            const Floats gates = load<Floats>(inputs + channels);
            store_operands(operand_row(op.output, row) + channel, gates * sum);
          } else {
            store(op.output.row(row) + channel, times_sigmoid(sum, sum));
          }
        }
      }
    };
    const Run& run = batch.runs[task / tasks_per_run];
    scan(batch, run, op.state_offset + first * kept, (end - first) * kept, advance);
  });
}

// One value head. No column of its state needs another, so the state lies in strips of columns,
// and each strip stays in the level 1 cache for a whole segment.
class DeltaHead {
 public:
  DeltaHead(const Op& op, int head)
      : op_(op),
        rule_(op.rule),
        head_(head),
        key_stride_(round_up(rule_.key_dim, kLanes)),
        value_stride_(round_up(rule_.value_dim, kBand)) {
    static thread_local std::vector<float> scratch;
    scratch.resize(2 * kBlockSize * (key_stride_ + value_stride_));
    queries_ = scratch.data(), keys_ = queries_ + kBlockSize * key_stride_;
    values_ = keys_ + kBlockSize * key_stride_, results_ = values_ + kBlockSize * value_stride_;
  }

  size_t state_floats() const { return size_t(rule_.key_dim) * value_stride_; }

  void advance(float* state, const Segment& segment) {
    for (int token = 0; token < segment.count; ++token) read_token(token, segment.row + token);
    for (int column = 0; column < rule_.value_dim; column += kStrip) {
      advance_strip(state + column * rule_.key_dim, column, segment.count);
    }
    for (int token = 0; token < segment.count; ++token) write_token(token, segment.row + token);
  }

 private:
  static constexpr int kVectors = 2, kStrip = kVectors * kLanes;

  // The op's input has the convolved queries, keys and values. The rest follows them in `extra`.
  const float* gates(int row) const { return op_.extra.row(row) + op_.input.width; }

  void read_token(int token, int row) {
    const int key_dim = rule_.key_dim, value_dim = rule_.value_dim, heads = rule_.value_heads;
    const int key_head = head_ / (heads / rule_.key_heads), key_width = rule_.key_heads * key_dim;
    const float* convolved = op_.input.row(row);
    const float* query = convolved + key_head * key_dim;
    copy_with_length(query, 1 / std::sqrt(float(key_dim)), queries_ + token * key_stride_);
    copy_with_length(query + key_width, 1, keys_ + token * key_stride_);
    const float* value = convolved + 2 * key_width + head_ * value_dim;
    float* padded = values_ + token * value_stride_;
    std::fill(std::copy_n(value, value_dim, padded), padded + value_stride_, 0.0f);

    const float* strengths = gates(row) + heads * value_dim;
    const float step = strengths[heads + head_] + rule_.step_bias[head_];
    const float softplus = step > 20 ? step : std::log1p(std::exp(step));
    decays_[token] = std::exp(-std::exp(rule_.log_rate[head_]) * softplus);
    strengths_[token] = sigmoid(strengths[head_]);
  }

  void copy_with_length(const float* source, float length, float* target) const {
    std::fill(std::copy_n(source, rule_.key_dim, target), target + key_stride_, 0.0f);
    Floats squares{};
    for (int i = 0; i < key_stride_; i += kLanes) {
      squares = multiply_add(load<Floats>(target + i), load<Floats>(target + i), squares);
    }
    const float scale = length / std::sqrt(sum_of_lanes(squares) + rule_.unit_length_epsilon);
    for (int i = 0; i < key_stride_; i += kLanes) store(target + i, load<Floats>(target + i) * scale);
  }

  // One pass writes a token, reads its query and recalls the next key. The first key's recall is
  // summed in the same order, so where a segment starts changes no bit.
  void advance_strip(float* strip, int column, int tokens) const {
    const int key_dim = rule_.key_dim;
    Floats recalled[kVectors] = {};
    for (int k = 0; k < key_dim; ++k) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats held = load<Floats>(strip + k * kStrip + v * kLanes);
        recalled[v] = multiply_add(held, splat(keys_[k]), recalled[v]);
      }
    }
    for (int token = 0; token < tokens; ++token) {
      const float *query = queries_ + token * key_stride_, *key = keys_ + token * key_stride_;
      const float* next_key = token + 1 < tokens ? key + key_stride_ : key;
      const int at = token * value_stride_ + column;
      const Floats decay = splat(decays_[token]);
      Floats changes[kVectors], results[kVectors] = {};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats value = load<Floats>(values_ + at + v * kLanes);
        changes[v] = (value - recalled[v] * decay) * strengths_[token];
        recalled[v] = Floats{};
      }
      for (int k = 0; k < key_dim; ++k) {
        __builtin_prefetch(strip + (key_dim + k) * kStrip, 1, 2);
        const Floats writing = splat(key[k]), reading = splat(query[k]), next = splat(next_key[k]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* place = strip + k * kStrip + v * kLanes;
          const Floats held = multiply_add(writing, changes[v], load<Floats>(place) * decay);
          store(place, held);
          results[v] = multiply_add(held, reading, results[v]);
          recalled[v] = multiply_add(held, next, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store(results_ + at + v * kLanes, results[v]);
    }
  }

  void write_token(int token, int row) const {
    const int dim = rule_.value_dim;
    float* result = results_ + token * value_stride_;
    normalise(result, op_.norm);
    for (int d = 0; d < dim; d += kLanes) {
      const Floats gate = load<Floats>(gates(row) + head_ * dim + d);
      store(result + d, load<Floats>(result + d) * times_sigmoid(gate, gate));
    }
    Operand* output = operand_row(op_.output, row) + head_ * dim;
    for (int d = 0; d < dim; ++d) output[d] = to_operand(result[d]);
  }

  const Op& op_;
  const DeltaRule& rule_;
  const int head_, key_stride_, value_stride_;
  float *queries_, *keys_, *values_, *results_;
  float decays_[kBlockSize], strengths_[kBlockSize];
};

void delta_rule(const Op& op, const Batch& batch, ThreadPool& pool) {
  const int heads = op.rule.value_heads;
  pool.parallel_for(batch.runs.size() * heads, [&](int task, int) {
    DeltaHead head(op, task % heads);
    const size_t floats = head.state_floats();
    scan(batch, batch.runs[task / heads], op.state_offset + task % heads * floats, floats,
         [&](float* state, const Segment& segment) { head.advance(state, segment); });
  });
}

}  // namespace
