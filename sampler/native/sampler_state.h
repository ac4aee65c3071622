// The CPU sampler's data. Settings, Row and Record mirror layouts that Python defines.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <unordered_map>
#include <utility>
#include <vector>

namespace sampler {

constexpr int kMaxAlternatives = 20;
constexpr int kDraw = -1;

struct Settings {
  uint64_t noise_key;
  float inverse_temperature;  // 0 is greedy.
  float top_p, log_min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, has_penalties, processed_logprobs;
};

struct Row {
  int32_t slot, position, target, alternatives, ban_stop_tokens, mask;
};

struct Record {
  int32_t token, failed, rank;
  float logprob;
  int32_t top_ids[kMaxAlternatives];
  float top_logprobs[kMaxAlternatives];
};

struct Slot {
  Settings settings{};
  std::vector<std::pair<int32_t, float>> bias;
  std::vector<int32_t> stop_tokens;
  // How often each token was generated. One that stands only in the prompt is here with 0.
  std::unordered_map<int32_t, int32_t> counts;
  int32_t last_token = 0;
};

struct Candidate {
  float logit;
  int32_t token;

  bool operator<(const Candidate& other) const {  // Best first.
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

// One thread's working memory.
struct Scratch {
  std::vector<float> adjusted, chunk_peaks, ranked_peaks;
  std::vector<Candidate> candidates;
};

}  // namespace sampler
