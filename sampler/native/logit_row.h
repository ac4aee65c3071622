// Questions about one row of logits, answered without sorting it.
//
// The loops are plain and branch-free so that the compiler vectorises them. The back end includes
// this file once for each instruction set, hence the unnamed namespace.
#pragma once

#include "sampler_state.h"

namespace sampler {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr float kLeastPossible = std::numeric_limits<float>::lowest();
constexpr int kChunk = 64;

template <class To, class From>
inline To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Maps float bits to integers of the same order, and back. An integer maximum vectorises.
inline int32_t flip_negative(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// exp(x) for x <= 0, within two units in the last place.
inline float exp_nonpositive(float x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it rounds to an integer.
  const float shifted = x * 1.44269504f + kRounder;
  const float twos = shifted - kRounder;
  const float r = (x - twos * 0.693359375f) + twos * 2.12194440e-4f;
  const float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail)));
  const float power = reinterpret<float>((reinterpret<uint32_t>(shifted) + 127) << 23);
  return x < -87.0f ? 0.0f : series * power;
}

// A row and the peak of each of its chunks, which lets most questions skip most chunks.
// It borrows the scratch memory, so only the newest row of a thread can be asked.
class LogitRow {
 public:
  LogitRow(const float* logits, int size, Scratch& scratch)
      : logits_(logits), size_(size), scratch_(scratch) {
    scratch.chunk_peaks.resize((size + kChunk - 1) / kChunk);
    int32_t magnitude = 0;
    for (int start = 0; start < size; start += kChunk) {
      const int count = std::min(kChunk, size - start);
      int32_t peak = std::numeric_limits<int32_t>::min();
      for (int i = 0; i < count; ++i) {
        const int32_t bits = reinterpret<int32_t>(logits[start + i]);
        peak = std::max(peak, flip_negative(bits));
        magnitude = std::max(magnitude, bits & 0x7fffffff);
      }
      scratch.chunk_peaks[start / kChunk] = reinterpret<float>(flip_negative(peak));
      peak_ = std::max(peak_, scratch.chunk_peaks[start / kChunk]);
    }
    has_nan_ = magnitude > 0x7f800000;
  }

  bool usable() const { return !has_nan_ && std::isfinite(peak_); }
  float peak() const { return peak_; }
  float operator[](int token) const { return logits_[token]; }

  // Calls visit(first token, end token, the chunk's peak) where a logit reaches `floor`.
  template <class Visit>
  void for_chunks_reaching(float floor, Visit visit) const {
    for (int start = 0; start < size_; start += kChunk) {
      const float peak = scratch_.chunk_peaks[start / kChunk];
      if (peak >= floor) visit(start, std::min(start + kChunk, size_), peak);
    }
  }

  int first_peak_token() const {
    const auto& peaks = scratch_.chunk_peaks;
    const float* chunk = logits_ + (std::find(peaks.begin(), peaks.end(), peak_) - peaks.begin()) * kChunk;
    return std::find(chunk, logits_ + size_, peak_) - logits_;
  }

  std::vector<Candidate>& gather(float floor) const {
    auto& candidates = scratch_.candidates;
    candidates.clear();
    for_chunks_reaching(floor, [&](int start, int end, float) {
      for (int token = start; token < end; ++token) {
        if (logits_[token] >= floor) candidates.push_back({logits_[token], token});
      }
    });
    return candidates;
  }

  // The k best possible tokens and some others, in no order.
  std::vector<Candidate>& gather_best(int k) const {
    auto& peaks = scratch_.ranked_peaks = scratch_.chunk_peaks;
    if (k > int(peaks.size())) return gather(kLeastPossible);
    // k chunks reach the k-th highest peak, so the k-th best logit is no lower.
    std::nth_element(peaks.begin(), peaks.end() - k, peaks.end());
    return gather(std::max(peaks.end()[-k], kLeastPossible));
  }

  // The log of the sum of exp(logit - peak).
  float log_total() const {
    double total = 0;
    for_chunks_reaching(kLeastPossible, [&](int start, int end, float) {
      float terms[kChunk] = {};
      for (int i = 0; i < end - start; ++i) terms[i] = exp_nonpositive(logits_[start + i] - peak_);
      for (int half = kChunk / 2; half >= 1; half /= 2) {
        for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
      }
      total += terms[0];
    });
    return float(std::log(total));
  }

  int count_above(float logit) const {
    int count = 0;
    for_chunks_reaching(logit, [&](int start, int end, float) {
      for (int token = start; token < end; ++token) count += logits_[token] > logit;
    });
    return count;
  }

 private:
  const float* logits_;
  int size_;
  Scratch& scratch_;
  float peak_ = kImpossible;
  bool has_nan_;
};

}  // namespace
}  // namespace sampler
