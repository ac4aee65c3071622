// Rotary positions, the KV cache and paged attention.
//
// A block's keys are one packed panel whose outputs are its 16 tokens. Its values are a packed
// matrix whose inputs are those tokens. So both halves of attention are ordinary tiles.
#pragma once

#include "functions.h"
#include "tile.h"

namespace {

// The softmax is rescaled at multiples of this many blocks, counted from the sequence's start, so
// a query meets the same arithmetic whichever other queries it is computed with.
constexpr int kStretchBlocks = 16;
constexpr int kStretch = kStretchBlocks * kBlockSize;
constexpr int kTokenPairs = kBlockSize / 2;
constexpr int kValuePanelWords = kTokenPairs * kPanel;

// One KV head of one layer.
struct HeadCache {
  HeadCache(const Attention& layer, int head)
      : padded_dim(round_up(layer.head_dim, kBand)),
        block_words(padded_dim * kBlockSize / 2),
        all_keys(layer.kv + 2 * size_t(head) * layer.blocks * block_words),
        all_values(all_keys + size_t(layer.blocks) * block_words) {}

  uint32_t* keys(int block) const { return all_keys + block * block_words; }
  uint32_t* values(int block) const { return all_values + block * block_words; }

  const int padded_dim;
  const size_t block_words;
  uint32_t *const all_keys, *const all_values;
};

void rotate_head(float* __restrict head, const float* __restrict rotations, int half) {
  for (int i = 0; i < half; ++i) {
    const float low = head[i], high = head[half + i], cos = rotations[i], sin = rotations[half + i];
    head[i] = low * cos - high * sin;
    head[half + i] = high * cos + low * sin;
  }
}

void store_token(const HeadCache& cache, int block, int token, const float* key, const float* value,
                 int dim) {
  uint32_t *keys = cache.keys(block), *values = cache.values(block);
  // Unwritten values get a weight of zero, which would not cancel a NaN left by a past owner.
  if (token == 0) std::memset(values, 0, 4 * cache.block_words);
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

// The rotations are in `extra`, which has no columns in a layer without a rope.
void rope_and_store(const Op& op, const Batch& batch, ThreadPool& pool) {
  const Attention& layer = op.attention;
  const int dim = layer.head_dim, half = op.extra.width / 2;
  pool.parallel_for(batch.segments.size(), [&](int index, int) {
    const Segment& segment = batch.segments[index];
    const int block = segment.blocks[segment.position / kBlockSize];
    for (int i = 0; i < segment.count; ++i) {
      const int position = segment.position + i;
      const float* rotations = op.extra.row(segment.row + i);
      float* queries = op.input.row(segment.row + i);
      for (int head = 0; head < layer.heads; ++head) {
        normalise(queries + head * dim, layer.query_norm);
        rotate_head(queries + head * dim, rotations, half);
      }
      if (layer.query_growth) {
        const float growth = std::log1p(float(position / layer.growth_period));
        for (int d = 0; d < layer.heads * dim; ++d) queries[d] *= 1 + layer.query_growth * growth;
      }
      for (int head = 0; layer.stores && head < layer.kv_heads; ++head) {
        float *key = queries + (layer.heads + head) * dim, *value = key + layer.kv_heads * dim;
        normalise(key, layer.key_norm);
        normalise(value, layer.value_norm);
        rotate_head(key, rotations, half);
        store_token(HeadCache(layer, head), block, position % kBlockSize, key, value, dim);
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
        layer_(op.attention),
        segment_(segment),
        cache_(layer_, kv_head),
        group_(layer_.heads / layer_.kv_heads),
        first_head_(kv_head * group_),
        rows_(segment.count * group_),
        end_block_(segment.position / kBlockSize + 1) {
    static thread_local std::vector<Operand> queries;
    static thread_local std::vector<float> sums;
    static thread_local std::vector<Softmax> softmaxes;
    const int dim = layer_.head_dim;
    queries.resize(rows_ * dim);
    sums.assign(rows_ * cache_.padded_dim, 0.0f);
    softmaxes.assign(rows_, {});
    queries_ = queries.data(), sums_ = sums.data(), softmaxes_ = softmaxes.data();

    for (int row = 0; row < rows_; ++row) {
      const float* query = op.input.row(segment.row + row / group_) + column(row);
      for (int d = 0; d < dim; ++d) queries_[row * dim + d] = to_operand(query[d]);
      const int end_key = segment.position + row / group_ + 1;
      softmaxes_[row].end_key = end_key;
      softmaxes_[row].first_key = layer_.window ? std::max(0, end_key - layer_.window) : 0;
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
    for (int row = 0; row < rows_; ++row) finish(row);
  }

 private:
  static constexpr int kStride = kStretch + kBand;

  int head(int row) const { return first_head_ + row % group_; }
  int column(int row) const { return head(row) * layer_.head_dim; }

  void finish(int row) {
    const Softmax& softmax = softmaxes_[row];
    const int token_row = segment_.row + row / group_, dim = layer_.head_dim;
    float total = sum_of_lanes(load<Floats>(softmax.totals));
    if (layer_.sinks) total += std::exp(layer_.sinks[head(row)] - softmax.peak * layer_.scale);
    float* sums = sums_ + row * cache_.padded_dim;
    if (layer_.gated) {
      const float* gates = op_.input.row(token_row) + op_.input.width - op_.output.width;
      for (int d = 0; d < dim; d += kLanes) {
        store(sums + d, times_sigmoid(load<Floats>(sums + d), load<Floats>(gates + column(row) + d)));
      }
    }
    const float scale = 1 / total;
    Operand* output = operand_row(op_.output, token_row) + column(row);
    for (int d = 0; d < dim; ++d) output[d] = to_operand(sums[d] * scale);
  }

  template <int kRows>
  __attribute__((noinline)) void attend(int row, int first_block, int count) {
    constexpr int kPanels = Tile<kRows>::kPanels;
    alignas(64) float scores[kRows][kStride];
    alignas(64) Operand weights[kRows][kStride];
    const int32_t* blocks = segment_.blocks + first_block;
    const int dim = layer_.head_dim, padded_dim = cache_.padded_dim;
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
    for (int key = 0; layer_.softcap && key < keys; key += kLanes) {
      store(scores + key, softcapped(load<Floats>(scores + key), layer_.softcap / layer_.scale));
    }
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    std::fill(scores, scores + std::clamp(softmax.first_key - first_key, 0, keys), kHidden);
    std::fill(scores + std::clamp(softmax.end_key - first_key, 0, keys), scores + keys, kHidden);

    Floats peaks = splat(softmax.peak);
    for (int key = 0; key < keys; key += kLanes) peaks = maximum(peaks, load<Floats>(scores + key));
    const float peak = maximum_of_lanes(peaks), scale = layer_.scale;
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
  const Attention& layer_;
  const Segment& segment_;
  const HeadCache cache_;
  const int group_, first_head_, rows_, end_block_;
  Operand* queries_;
  float* sums_;
  Softmax* softmaxes_;
};

void attention(const Op& op, const Batch& batch, ThreadPool& pool) {
  const int segments = batch.segments.size();
  pool.parallel_for(op.attention.kv_heads * segments, [&](int index, int) {
    SegmentAttention(op, batch.segments[index % segments], index / segments).run();
  });
}

}  // namespace
