// Rotary positions, the KV cache and paged attention.
//
// A block's keys are one packed panel whose outputs are its 16 tokens. Its values are a packed
// matrix whose inputs are those tokens. So both halves of attention are ordinary tiles.
#pragma once

#include "linear.h"

namespace {

// The softmax is rescaled at multiples of this many blocks, counted from the sequence's start, so
// a query meets the same arithmetic whichever other queries it is computed with.
constexpr int kStretchBlocks = 16;
constexpr int kStretch = kStretchBlocks * kBlockSize;
constexpr int kTokenPairs = kBlockSize / 2;
constexpr int kValuePanelWords = kTokenPairs * kPanel;

// One KV head of one layer.
struct HeadCache {
  HeadCache(const Op& op, int head)
      : padded_dim(round_up(op.head_dim, kBand)),
        block_words(padded_dim * kBlockSize / 2),
        all_keys(op.kv + 2 * size_t(head) * op.blocks * block_words),
        all_values(all_keys + size_t(op.blocks) * block_words) {}

  uint32_t* keys(int block) const { return all_keys + block * block_words; }
  uint32_t* values(int block) const { return all_values + block * block_words; }

  const int padded_dim;
  const size_t block_words;
  uint32_t *const all_keys, *const all_values;
};

void normalise_head(float* head, const float* weights, int size, float epsilon) {
  float squares = 0;
  for (int i = 0; i < size; ++i) squares += head[i] * head[i];
  const float scale = 1 / std::sqrt(squares / size + epsilon);
  for (int i = 0; i < size; ++i) head[i] = head[i] * scale * weights[i];
}

void rotate_head(float* __restrict head, const float* __restrict rotations, int half) {
  for (int i = 0; i < half; ++i) {
    const float low = head[i], high = head[half + i], cos = rotations[i], sin = rotations[half + i];
    head[i] = low * cos - high * sin;
    head[half + i] = high * cos + low * sin;
  }
}

void rope_and_store(const Op& op, const Batch& batch, ThreadPool& pool) {
  const int dim = op.head_dim, group = op.heads / op.kv_heads;
  pool.parallel_for(batch.segments.size(), [&](int index, int) {
    const Segment& segment = batch.segments[index];
    const int block = segment.blocks[segment.position / kBlockSize];
    for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
      const HeadCache cache(op, kv_head);
      uint32_t *keys = cache.keys(block), *values = cache.values(block);
      // Unwritten values get a weight of zero, which would not cancel a NaN left by a past owner.
      if (segment.position % kBlockSize == 0) std::memset(values, 0, 4 * cache.block_words);

      for (int i = 0; i < segment.count; ++i) {
        float* qkv = op.input.row(segment.row + i);
        float* key = qkv + (op.heads + kv_head) * dim;
        const float* value = key + op.kv_heads * dim;
        for (int member = 0; member <= group; ++member) {
          const bool is_key = member == group;
          float* head = is_key ? key : qkv + (kv_head * group + member) * dim;
          if (op.vector) normalise_head(head, op.vector + is_key * dim, dim, op.scalar);
          rotate_head(head, op.extra.row(segment.row + i), dim / 2);
        }

        const int token = (segment.position + i) % kBlockSize;
        for (int pair = 0; pair < dim / 2; ++pair) {
          keys[pair * kPanel + token] = bf16_bits(key[2 * pair]) | bf16_bits(key[2 * pair + 1]) << 16;
        }
        for (int start = 0; start < dim; start += kPanel) {
          uint32_t* words = values + start / kPanel * kValuePanelWords + token / 2 * kPanel;
          for (int d = 0, count = std::min(kPanel, dim - start); d < count; ++d) {
            const uint32_t bits = bf16_bits(value[start + d]);
            words[d] = token % 2 ? (words[d] & 0xffff) | bits << 16 : bits;
          }
        }
      }
    }
  });
}

// A query's softmax so far.
struct Softmax {
  float totals[kLanes] = {};
  float peak = std::numeric_limits<float>::lowest();
  int first_key, end_key;
};

// The queries of one segment that share one KV head, taken through the keys a stretch at a time.
class SegmentAttention {
 public:
  SegmentAttention(const Op& op, const Segment& segment, int kv_head)
      : op_(op),
        segment_(segment),
        cache_(op, kv_head),
        group_(op.heads / op.kv_heads),
        first_head_(kv_head * group_),
        rows_(segment.count * group_),
        end_block_(segment.position / kBlockSize + 1) {
    static thread_local std::vector<Operand> queries;
    static thread_local std::vector<float> sums;
    static thread_local std::vector<Softmax> softmaxes;
    queries.resize(rows_ * op.head_dim);
    sums.assign(rows_ * cache_.padded_dim, 0.0f);
    softmaxes.assign(rows_, {});
    queries_ = queries.data(), sums_ = sums.data(), softmaxes_ = softmaxes.data();

    for (int row = 0; row < rows_; ++row) {
      const float* query = op.input.row(segment.row + row / group_) + column(row);
      for (int d = 0; d < op.head_dim; ++d) queries_[row * op.head_dim + d] = to_operand(query[d]);
      const int end_key = segment.position + row / group_ + 1;
      softmaxes_[row].end_key = end_key;
      softmaxes_[row].first_key = op.window ? std::max(0, end_key - op.window) : 0;
    }
  }

  void run() {
    for (int block = softmaxes_[0].first_key / kBlockSize; block < end_block_;) {
      const int end = std::min(end_block_, round_up(block + 1, kStretchBlocks));
      for_row_tiles(rows_, [&](auto height, int row) {
        attend<decltype(height)::value>(row, block, end - block);
      });
      block = end;
    }
    for (int row = 0; row < rows_; ++row) {
      const float scale = 1 / sum_of_lanes(load<Floats>(softmaxes_[row].totals));
      const float* sums = sums_ + row * cache_.padded_dim;
      Operand* output = operand_row(op_.output, segment_.row + row / group_) + column(row);
      for (int d = 0; d < op_.head_dim; ++d) output[d] = to_operand(sums[d] * scale);
    }
  }

 private:
  static constexpr int kStride = kStretch + kBand;

  int column(int row) const { return (first_head_ + row % group_) * op_.head_dim; }

  template <int kRows>
  __attribute__((noinline)) void attend(int row, int first_block, int count) {
    constexpr int kPanels = Tile<kRows>::kPanels;
    alignas(64) float scores[kRows][kStride];
    alignas(64) Operand weights[kRows][kStride];
    const int32_t* blocks = segment_.blocks + first_block;
    const int dim = op_.head_dim, padded_dim = cache_.padded_dim;
    const int last_block = end_block_ - 1 - first_block;

    for (int b = 0; b < count; b += kPanels) {
      const uint32_t* keys = cache_.keys(blocks[b]);
      const uint32_t* second = cache_.keys(blocks[std::min(b + 1, count - 1)]);
      Lookahead ahead{reinterpret_cast<const char*>(cache_.values(blocks[b])), 64};
      Tile<kRows> tile;
      tile.start_from(kZeros, 0);
      tile.add(queries_ + row * dim, dim, keys, second - keys, dim / 2, ahead);
      tile.write_to(scores[0] + b * kBlockSize, kStride);
    }

    for (int r = 0; r < kRows; ++r) {
      weigh(row + r, scores[r], weights[r], first_block * kBlockSize, count * kBlockSize);
    }

    for (int panel = 0; panel * kPanel < dim; panel += kPanels) {
      float* sums = sums_ + row * padded_dim + panel * kPanel;
      Tile<kRows> tile;
      tile.start_from(sums, padded_dim);
      for (int b = 0; b < count; ++b) {
        const int offset = panel * kValuePanelWords;
        const uint32_t* later_keys = cache_.keys(blocks[std::min(b + count, last_block)]);
        Lookahead ahead{reinterpret_cast<const char*>(later_keys + offset), 64};
        tile.add(weights[0] + b * kBlockSize, kStride, cache_.values(blocks[b]) + offset,
                 kValuePanelWords, kTokenPairs, ahead);
      }
      tile.write_to(sums, padded_dim);
    }
  }

  // Turns one stretch of scores into weights, and rescales what the query has summed so far.
  void weigh(int row, float* scores, Operand* weights, int first_key, int keys) {
    Softmax& softmax = softmaxes_[row];
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    std::fill(scores, scores + std::clamp(softmax.first_key - first_key, 0, keys), kHidden);
    std::fill(scores + std::clamp(softmax.end_key - first_key, 0, keys), scores + keys, kHidden);

    Floats peaks = splat(softmax.peak);
    for (int key = 0; key < keys; key += kLanes) peaks = maximum(peaks, load<Floats>(scores + key));
    const float peak = maximum_of_lanes(peaks), scale = op_.scalar;
    const Floats decay = exponential(splat((softmax.peak - peak) * scale));

    Floats totals = load<Floats>(softmax.totals) * decay;
    for (int key = 0; key < keys; key += kLanes) {
      const Floats weight = exponential((load<Floats>(scores + key) - peak) * scale);
      totals += weight;
      store_operands(weights + key, weight);
    }
    store(softmax.totals, totals);
    softmax.peak = peak;
    float* sums = sums_ + row * cache_.padded_dim;
    for (int d = 0; d < cache_.padded_dim; d += kLanes) store(sums + d, load<Floats>(sums + d) * decay);
  }

  const Op& op_;
  const Segment& segment_;
  const HeadCache cache_;
  const int group_, first_head_, rows_, end_block_;
  Operand* queries_;
  float* sums_;
  Softmax* softmaxes_;
};

void attention(const Op& op, const Batch& batch, ThreadPool& pool) {
  const int segments = batch.segments.size();
  pool.parallel_for(op.kv_heads * segments, [&](int index, int) {
    SegmentAttention(op, batch.segments[index % segments], index / segments).run();
  });
}

}  // namespace
