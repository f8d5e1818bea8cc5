// The trellis of all HMM variants. The word-to-word HMM is the case of one-word phrases.
//
// A path starts at position 0. Each step either emits a word from NULL and keeps its position, or
// jumps to a source word, which emits a phrase. A final jump goes to the sentence end. Jump weights
// depend on the class of the origin word. All far jumps share one weight, so a step costs O(source
// length).
#pragma once

#include "direction.h"

namespace srcmtm::alignment {

class Trellis {
 public:
  explicit Trellis(DirectionState& direction)
      : direction_(direction), jump_counts_(direction.source_language.jump_counts) {}

  // Computes the jump probabilities for the direction's current sentence.
  void initialize(float null_probability);
  // Computes the direction's posteriors and likelihood from `emissions`.
  void run_forward_backward(const PositionMatrix& emissions, bool update_counts);
  void run_viterbi();
  void flush() { jump_counts_.flush(); }

 private:
  void run_forward(const PositionMatrix& emissions);
  template <bool kUpdateCounts>
  void run_backward(const PositionMatrix& emissions);
  template <bool kUpdateCounts>
  Floats propagate_backward(const float* alpha, const float* next_beta, float next_beta_sum, int k);
  void count_jumps();
  void compute_max_incoming(const float* alpha, float* incoming);

  int get_class(int k) const {
    const LanguageParams& language = direction_.source_language;
    return k ? language.class_ids[direction_.source[k]] : language.jumps.rows - 1;
  }
  float get_jump_probability(int origin, int destination) const {
    const int distance = destination - origin;
    return std::abs(distance) > kMaxJump ? outgoing_[kFarJump][origin]
                                         : outgoing_[distance + kMaxJump][origin];
  }

  // `length` is the number of words before word j in its phrase.
  Floats apply_bigram_factors(Floats emission, int length, int j, int i) const {
    return length ? emission * load(direction_.bigram_factors[j] + i) : emission;
  }

  DirectionState& direction_;
  int source_length_, target_length_, max_phrase_length_;
  float null_probability_;
  PositionMatrix outgoing_;  // [jump][origin]: the probability.
  PositionMatrix incoming_;  // [near jump][destination]: its probability minus that of a far jump.
  PositionMatrix length_probs_;  // [phrase length][position]
  PositionMatrix alpha_;  // [step][position]: the forward probability at the end of a phrase.
  PositionMatrix phrase_alpha_[kMaxPhraseLength];  // The same at each word within a phrase.
  PositionMatrix scratch_, jump_mass_, phrase_end_mass_;
  std::vector<float> inverse_scales_;
  CountBuffer jump_counts_;
};

}  // namespace srcmtm::alignment
