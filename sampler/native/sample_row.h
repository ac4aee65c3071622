// Samples one row of logits by the rules of reference.py. It starts no thread.
#pragma once

#include "logit_row.h"

namespace sampler {
namespace {

constexpr float kMassScale = 1 << 30;

// A row after temperature, top-k, top-p and min-p.
class Distribution {
 public:
  Distribution(const LogitRow& row, int size, const Settings& settings)
      : row_(row), peak_(row.peak()), settings_(settings) {
    if (settings.top_k) cut_at_top_k();
    if (settings.top_p < 1) cut_at_top_p(size);
  }

  float processed(float logit) const {
    return logit >= cutoff_ && scaled(logit) >= settings_.log_min_p ? scaled(logit) : kImpossible;
  }

  int draw(int position) const {
    const uint32_t step = mix(position);
    const uint32_t first = mix(step ^ uint32_t(settings_.noise_key));
    const uint32_t second = mix(step + uint32_t(settings_.noise_key >> 32));
    const auto bits = [&](uint32_t token) { return mix(mix(token ^ first) + second); };

    int winner = row_.first_peak_token();
    float best = gumbel(bits(winner));
    row_.for_chunks_reaching(cutoff_, [&](int start, int end, float peak) {
      // Noise is below -log(uniform), so a token with more bits than this cannot win, and its
      // two logarithms are never taken. The margin covers rounding.
      const float most_bits = std::exp(processed(peak) - best) * 0x1.01p32f;
      uint32_t fewest = std::numeric_limits<uint32_t>::max();
      for (int token = start; token < end; ++token) fewest = std::min(fewest, bits(token));
      if (float(fewest) > most_bits) return;
      for (int token = start; token < end; ++token) {
        if (float(bits(token)) > most_bits) continue;
        const float score = processed(row_[token]) + gumbel(bits(token));
        if (score > best || (score == best && token < winner)) best = score, winner = token;
      }
    });
    return winner;
  }

 private:
  static uint32_t mix(uint32_t word) {
    word = (word ^ (word >> 16)) * 0x85EBCA6Bu;
    word = (word ^ (word >> 13)) * 0xC2B2AE35u;
    return word ^ (word >> 16);
  }

  static float gumbel(uint32_t bits) {
    const float uniform = std::min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return -std::log(-std::log1p(-uniform));
  }

  float scaled(float logit) const { return (logit - peak_) * settings_.inverse_temperature; }
  int32_t mass(float logit) const { return int32_t(exp_nonpositive(scaled(logit)) * kMassScale); }

  void cut_at_top_k() {
    auto& best = row_.gather_best(settings_.top_k);
    if (int(best.size()) < settings_.top_k) return;
    const auto kth = best.begin() + settings_.top_k - 1;
    std::nth_element(best.begin(), kth, best.end());
    cutoff_ = kth->logit;
  }

  void cut_at_top_p(int size) {
    int64_t total = 0;
    row_.for_chunks_reaching(cutoff_, [&](int start, int end, float) {
      int64_t sum = 0;
      for (int token = start; token < end; ++token) {
        sum += row_[token] >= cutoff_ ? mass(row_[token]) : 0;
      }
      total += sum;
    });
    int64_t needed = std::max<int64_t>(1, std::ceil(double(settings_.top_p) * total));

    // Even a whole row of tokens this light weighs less than the part that is cut away.
    const float light = 0.5f * float(total - needed) / size / kMassScale;
    const float floor = peak_ + std::log(light) / settings_.inverse_temperature;
    auto& candidates = row_.gather(std::max(cutoff_, std::nextafter(floor, kImpossible)));

    // Halve the range that holds the token at which the mass from the top reaches `needed`.
    auto low = candidates.begin(), high = candidates.end();
    while (high - low > 1) {
      const auto middle = low + (high - low) / 2;
      std::nth_element(low, middle, high);
      int64_t upper = 0;
      for (auto candidate = low; candidate != middle; ++candidate) upper += mass(candidate->logit);
      if (upper >= needed) {
        high = middle;
      } else {
        needed -= upper;
        low = middle;
      }
    }
    cutoff_ = low->logit;
  }

  const LogitRow& row_;
  const float peak_;
  const Settings settings_;
  float cutoff_ = kLeastPossible;
};

void adjust(float* logits, int size, const Slot& slot, const Row& row, const uint32_t* mask) {
  const Settings& settings = slot.settings;
  for (const auto& [token, bias] : slot.bias) logits[token] += bias;
  if (row.ban_stop_tokens) {
    for (const int token : slot.stop_tokens) logits[token] = kImpossible;
  }
  for (int start = 0; mask && start < size; start += 32) {
    const uint32_t word = mask[start / 32];
    if (word == 0) {
      std::fill_n(logits + start, std::min(32, size - start), kImpossible);
      continue;
    }
    // Most words are all of one kind, so this goes by the forbidden bits and not by every token.
    for (uint32_t forbidden = ~word; forbidden; forbidden &= forbidden - 1) {
      if (const int token = start + __builtin_ctz(forbidden); token < size) logits[token] = kImpossible;
    }
  }
  for (const auto& [token, count] : slot.counts) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
    if (count) logit -= settings.frequency_penalty * count + settings.presence_penalty;
  }
}

void score(const LogitRow& row, int alternatives, Record& record) {
  const float log_total = row.log_total();
  record.logprob = row[record.token] - row.peak() - log_total;
  record.rank = 1 + row.count_above(row[record.token]);
  if (!alternatives) return;
  auto& best = row.gather_best(alternatives);
  const int count = std::min<int>(alternatives, best.size());
  std::partial_sort(best.begin(), best.begin() + count, best.end());
  for (int i = 0; i < count; ++i) {
    record.top_ids[i] = best[i].token;
    record.top_logprobs[i] = best[i].logit - row.peak() - log_total;
  }
}

// Returns false if the row has no usable distribution.
bool fill_record(const float* raw, int size, const Slot& slot, const Row& row, const uint32_t* mask,
                 Scratch& scratch, Record& record) {
  const LogitRow raw_row(raw, size, scratch);
  if (!raw_row.usable()) return false;
  if (row.target != kDraw) {
    record.token = row.target;
    if (row.alternatives >= 0) score(raw_row, row.alternatives, record);
    return true;
  }

  const Settings& settings = slot.settings;
  const bool report_processed = settings.processed_logprobs && row.alternatives >= 0;
  const bool changes = mask || row.ban_stop_tokens || !slot.bias.empty() || !slot.counts.empty() ||
                       report_processed;
  if (changes) {
    scratch.adjusted.assign(raw, raw + size);
    adjust(scratch.adjusted.data(), size, slot, row, mask);
  }
  const LogitRow logits = changes ? LogitRow(scratch.adjusted.data(), size, scratch) : raw_row;
  if (!logits.usable()) return false;

  if (settings.inverse_temperature == 0) {
    record.token = logits.first_peak_token();
  } else {
    const Distribution distribution(logits, size, settings);
    record.token = distribution.draw(row.position);
    if (report_processed) {
      for (float& logit : scratch.adjusted) logit = distribution.processed(logit);
    }
  }
  if (row.alternatives >= 0) {
    const float* reported = report_processed ? scratch.adjusted.data() : raw;
    score(LogitRow(reported, size, scratch), row.alternatives, record);
  }
  return true;
}

void sample_row(const float* logits, int size, Slot& slot, const Row& row, const uint32_t* mask,
                Scratch& scratch, Record& record) {
  record = {};
  std::fill_n(record.top_ids, kMaxAlternatives, -1);
  record.failed = !fill_record(logits, size, slot, row, mask, scratch, record);
  if (row.target != kDraw) return;
  // The rows of a draft share a slot. No step reads the token that they leave here.
  __atomic_store_n(&slot.last_token, record.token, __ATOMIC_RELAXED);
  if (slot.settings.has_penalties) ++slot.counts[record.token];
}

}  // namespace
}  // namespace sampler
