#include "trellis.h"

#include <cmath>

namespace srcmtm::alignment {
namespace {

// Rows of `scratch_`.
enum { kNormalizers, kBeta, kNextBeta, kFarBefore, kFarAfter, kPhraseBeta };

// Accumulates the logarithm of a product of many factors, with few calls to log().
class LogProduct {
 public:
  void multiply(double factor) {
    if ((product_ *= factor) < 1e-200 || product_ > 1e200)
      sum_ += std::log(std::exchange(product_, 1));
  }
  double get_log() const { return sum_ + std::log(product_); }

 private:
  double product_ = 1, sum_ = 0;
};

}  // namespace

void Trellis::initialize(float null_probability) {
  const LanguageParams& language = direction_.source_language;
  source_length_ = direction_.source.length, target_length_ = direction_.target.length;
  null_probability_ = null_probability;
  max_phrase_length_ = std::min<int>(language.phrase_lengths.width, kMaxPhraseLength);
  for (PositionMatrix* matrix : {&outgoing_, &incoming_})
    matrix->clear(kJumpBuckets - 2, source_length_);
  scratch_.clear(kPhraseBeta + max_phrase_length_, source_length_);
  length_probs_.clear(max_phrase_length_, source_length_);
  for (int k = 0; k <= source_length_; ++k) {
    const float* weights = language.jumps[get_class(k)];
    for (int jump = 0; jump < kJumpBuckets; ++jump) outgoing_[jump][k] = weights[jump];
    for (int length = 0; k && length < max_phrase_length_; ++length)
      length_probs_[length][k] =
          (1 - null_probability) * language.phrase_lengths[direction_.source[k]][length];
  }
  for (int k = 0; k < outgoing_.width; k += kLanes) {
    Floats sum{}, far = broadcast(source_length_ + 1);
    for (int jump = 0; jump < kFarJump; ++jump) {
      const Ints reached = make_index_range(k + jump - kMaxJump);
      const Ints is_in_range = reached >= 1 && reached <= source_length_ + 1;
      const Floats weight = is_in_range ? load(outgoing_[jump] + k) : Floats{};
      store(outgoing_[jump] + k, weight);
      sum += weight, far -= is_in_range ? broadcast(1) : Floats{};
    }
    sum += far * load(outgoing_[kFarJump] + k);
    const Floats inverse = make_index_range(k) <= source_length_ ? 1 / sum : Floats{};
    store(scratch_[kNormalizers] + k, inverse);
    for (int jump = 0; jump < kJumpBuckets; ++jump)
      store(outgoing_[jump] + k, load(outgoing_[jump] + k) * inverse);
  }
  for (int jump = 0; jump < kFarJump; ++jump)
    for (int i = 0; i < outgoing_.width; i += kLanes) {
      const int k = i - (jump - kMaxJump);
      store(incoming_[jump] + i, load(outgoing_[jump] + k) - load(outgoing_[kFarJump] + k));
    }
}

void Trellis::run_forward_backward(const PositionMatrix& emissions, bool update_counts) {
  run_forward(emissions);
  update_counts ? run_backward<true>(emissions) : run_backward<false>(emissions);
}

// Step j's rows are scaled by the sums of earlier steps only, so one pass per step suffices.
void Trellis::run_forward(const PositionMatrix& emissions) {
  const int width = outgoing_.width;
  alpha_.clear(target_length_, source_length_);
  for (int length = 0; length < max_phrase_length_; ++length)
    phrase_alpha_[length].clear(target_length_, source_length_);
  inverse_scales_.assign(target_length_ + 1, 1);
  alpha_[0][0] = 1;
  float far = outgoing_[kFarJump][0];
  LogProduct likelihood;
  for (int j = 1; j <= target_length_; ++j) {
    const float *previous_alpha = alpha_[j - 1], scale = inverse_scales_[j - 1];
    const float null_weight = null_probability_ * direction_.null_emissions[j] * scale;
    Floats sums{}, far_sums{};
    for (int i = 0; i < width; i += kLanes) {
      Floats incoming[3] = {broadcast(far), {}, {}};
#pragma GCC unroll 15
      for (int jump = 0; jump < kFarJump; ++jump)
        incoming[jump % 3] +=
            load(previous_alpha + i - (jump - kMaxJump)) * load(incoming_[jump] + i);
      const Floats emission = load(emissions[j] + i) * scale;
      Floats entering = select_max(incoming[0] + incoming[1] + incoming[2], Floats{});
      Floats total = null_weight * load(previous_alpha + i);
      for (int length = 0; length < max_phrase_length_; ++length) {
        const Floats phrase_alpha = entering * apply_bigram_factors(emission, length, j, i);
        store(phrase_alpha_[length][j] + i, phrase_alpha);
        total += phrase_alpha * load(length_probs_[length] + i);
        entering = load(phrase_alpha_[length][j - 1] + i);
      }
      store(alpha_[j] + i, total);
      sums += total, far_sums += total * load(outgoing_[kFarJump] + i);
    }
    const float sum = reduce_sum(sums);
    far = reduce_sum(far_sums), inverse_scales_[j] = 1 / sum;
    if (j < target_length_) likelihood.multiply(sum);
  }
  float ending = 0;
  for (int k = 0; k <= source_length_; ++k)
    ending += alpha_[target_length_][k] * get_jump_probability(k, source_length_ + 1);
  likelihood.multiply(ending);
  inverse_scales_[target_length_] = 1 / ending;
  direction_.log_likelihood = likelihood.get_log();
}

// The backward probability of a jump from each position in [k, k + kLanes), given `next_beta`.
template <bool kUpdateCounts>
Floats Trellis::propagate_backward(const float* alpha, const float* next_beta, float next_beta_sum,
                                   int k) {
  Floats near[3] = {}, reached[3] = {};
  const Floats mass = load(alpha + k);
#pragma GCC unroll 15
  for (int jump = 0; jump < kFarJump; ++jump) {
    const Floats beta = load(next_beta + k + jump - kMaxJump);
    near[jump % 3] += beta * load(outgoing_[jump] + k), reached[jump % 3] += beta;
    if (kUpdateCounts) accumulate_into(jump_mass_[jump] + k, mass * beta);
  }
  const Floats far = select_max(next_beta_sum - (reached[0] + reached[1] + reached[2]), Floats{});
  if (kUpdateCounts) accumulate_into(jump_mass_[kFarJump] + k, mass * far);
  return near[0] + near[1] + near[2] + far * load(outgoing_[kFarJump] + k);
}

template <bool kUpdateCounts>
void Trellis::run_backward(const PositionMatrix& emissions) {
  const int width = outgoing_.width;
  direction_.posteriors.clear(target_length_, source_length_);
  if (kUpdateCounts) {
    jump_mass_.clear(kJumpBuckets - 2, source_length_);
    phrase_end_mass_.clear(max_phrase_length_, source_length_);
  }
  for (int row = kBeta; row <= kPhraseBeta + max_phrase_length_; ++row)
    std::fill_n(scratch_[row], width, 0.0f);
  float *beta = scratch_[kBeta], *next_beta = scratch_[kNextBeta];
  float next_beta_sum = next_beta[source_length_ + 1] = inverse_scales_[target_length_],
        null_weight = 0;
  for (int j = target_length_; j >= 0; --j) {
    for (int k = 0; k < width; k += kLanes)
      store(beta + k, propagate_backward<kUpdateCounts>(alpha_[j], next_beta, next_beta_sum, k) +
                          null_weight * load(beta + k));
    if (j == 0) break;
    const float scale = inverse_scales_[j - 1];
    null_weight = null_probability_ * direction_.null_emissions[j] * scale;
    Floats sums{}, null_mass{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats emission = load(emissions[j] + i) * scale;
      Floats posterior{};
      for (int length = 0; length < max_phrase_length_; ++length) {
        const Floats ending = load(length_probs_[length] + i) * load(beta + i);
        const Floats phrase_beta = ending + load(scratch_[kPhraseBeta + length + 1] + i);
        const Floats phrase_alpha = load(phrase_alpha_[length][j] + i);
        posterior += phrase_alpha * phrase_beta;
        if (kUpdateCounts && max_phrase_length_ > 1)
          accumulate_into(phrase_end_mass_[length] + i, phrase_alpha * ending);
        store((length ? scratch_[kPhraseBeta + length] : next_beta) + i,
              phrase_beta * apply_bigram_factors(emission, length, j, i));
      }
      store(direction_.posteriors[j] + i, posterior);
      sums += load(next_beta + i), null_mass += load(alpha_[j - 1] + i) * load(beta + i);
    }
    next_beta_sum = reduce_sum(sums);
    direction_.null_posteriors[j] = null_weight * reduce_sum(null_mass);
  }
  if (!kUpdateCounts) return;
  count_jumps();
  for (int i = 1; max_phrase_length_ > 1 && i <= source_length_; ++i)
    for (int length = 0; length < max_phrase_length_; ++length)
      add_count(direction_.source_language.phrase_length_counts[direction_.source[i]][length],
                phrase_end_mass_[length][i]);
}

// Also accumulates each jump's exposure: how often it was possible, divided by the normalizer.
// count / exposure is an update that cannot lower the likelihood, unlike the raw count near a
// sentence boundary.
void Trellis::count_jumps() {
  for (int k = 0; k <= source_length_; ++k) {
    float *counts = jump_counts_[get_class(k)], *exposures = counts + kJumpBuckets, total_count = 0;
    for (int jump = 0; jump < kJumpBuckets; ++jump) {
      const float count = jump_mass_[jump][k] * outgoing_[jump][k];
      counts[jump] += count, total_count += count;
    }
    const float exposure = total_count * scratch_[kNormalizers][k];
    const int first = std::max(1 - k, -kMaxJump) + kMaxJump,
              last = std::min(source_length_ + 1 - k, kMaxJump) + kMaxJump;
    for (int jump = 0; jump < kJumpBuckets; ++jump)
      exposures[jump] += jump >= first && jump <= last ? exposure : 0;
    exposures[kFarJump] += exposure * (source_length_ - (last - first));
  }
}

void Trellis::compute_max_incoming(const float* alpha, float* incoming) {
  float *max_before = scratch_[kFarBefore], *max_after = scratch_[kFarAfter];
  const float* far = outgoing_[kFarJump];
  float best = 0;
  for (int i = kMaxJump + 1; i <= source_length_; ++i)
    max_before[i] = best = std::max(best, alpha[i - kMaxJump - 1] * far[i - kMaxJump - 1]);
  best = 0;
  for (int i = source_length_ - kMaxJump - 1; i >= 1; --i)
    max_after[i] = best = std::max(best, alpha[i + kMaxJump + 1] * far[i + kMaxJump + 1]);
  for (int i = 0; i < outgoing_.width; i += kLanes) {
    Floats arrival = select_max(load(max_before + i), load(max_after + i));
#pragma GCC unroll 15
    for (int jump = 0; jump < kFarJump; ++jump) {
      const int k = i - (jump - kMaxJump);
      arrival = select_max(arrival, load(alpha + k) * load(outgoing_[jump] + k));
    }
    store(incoming + i, arrival);
  }
}

// The forward pass with max instead of sum. Backtracking recomputes each argmax.
void Trellis::run_viterbi() {
  alpha_.clear(target_length_, source_length_);
  for (int length = 0; length < max_phrase_length_; ++length)
    phrase_alpha_[length].clear(target_length_, source_length_);
  for (int row : {kFarBefore, kFarAfter}) std::fill_n(scratch_[row], outgoing_.width, 0.0f);
  inverse_scales_.assign(target_length_ + 1, 1);
  alpha_[0][0] = 1;
  const auto get_null_weight = [&](int j) {
    return null_probability_ * direction_.null_emissions[j] * inverse_scales_[j - 1];
  };
  for (int j = 1; j <= target_length_; ++j) {
    compute_max_incoming(alpha_[j - 1], scratch_[kNextBeta]);
    Floats maximum{};
    for (int i = 0; i < outgoing_.width; i += kLanes) {
      const Floats emission = load(direction_.emissions[j] + i) * inverse_scales_[j - 1];
      Floats entering = load(scratch_[kNextBeta] + i),
             best = get_null_weight(j) * load(alpha_[j - 1] + i);
      for (int length = 0; length < max_phrase_length_; ++length) {
        const Floats phrase_alpha = entering * apply_bigram_factors(emission, length, j, i);
        store(phrase_alpha_[length][j] + i, phrase_alpha);
        best = select_max(best, phrase_alpha * load(length_probs_[length] + i));
        entering = load(phrase_alpha_[length][j - 1] + i);
      }
      store(alpha_[j] + i, best);
      maximum = select_max(maximum, best);
    }
    inverse_scales_[j] = 1 / reduce_max(maximum);
  }

  const auto find_best_predecessor = [&](int j, int destination) {
    int predecessor = 0;
    for (int k = 1; k <= source_length_; ++k)
      if (alpha_[j][k] * get_jump_probability(k, destination) >
          alpha_[j][predecessor] * get_jump_probability(predecessor, destination))
        predecessor = k;
    return predecessor;
  };
  for (int j = target_length_, i = find_best_predecessor(target_length_, source_length_ + 1);
       j > 0;) {
    int phrase_length = 0;
    float best = get_null_weight(j) * alpha_[j - 1][i];
    for (int length = 0; length < max_phrase_length_; ++length)
      if (const float ending = phrase_alpha_[length][j][i] * length_probs_[length][i];
          ending > best)
        best = ending, phrase_length = length + 1;
    if (phrase_length == 0) direction_.path[j--] = 0;
    for (int word = 0; word < phrase_length; ++word) direction_.path[j--] = i;
    if (phrase_length) i = find_best_predecessor(j, i);
  }
}

}  // namespace srcmtm::alignment
