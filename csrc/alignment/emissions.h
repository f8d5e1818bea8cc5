// The emission probabilities of all word pairs of a sentence pair, in both directions.
//
// Each is a sum of terms, and a term is a value of the pair times a factor of each word. There is
// one term per PairTable, one for spelling similarity, and one constant smoothing term.
#pragma once

#include "pair_table.h"
#include "position_matrix.h"

namespace srcmtm::alignment {

class EmissionModel {
 public:
  EmissionModel(const LanguageParams& source, const LanguageParams& target,
                const std::vector<PairTable*>& tables)
      : source_(source), target_(target), tables_(tables) {}

  // Fills forward[target position][source position] and reverse[source][target].
  void compute_probabilities(SentenceView sources, SentenceView targets, PositionMatrix& forward,
                             PositionMatrix& reverse);

  // Adds the `weights`[source][target] above `threshold` to the counts of each table.
  void accumulate_counts(SentenceView sources, SentenceView targets, const PositionMatrix& weights,
                         float threshold, int channel);

 private:
  void look_up_values(int table_index, SentenceView sources, SentenceView targets);
  void compare_spellings(SentenceView sources, SentenceView targets);
  void add_term(int term, SentenceView sources, SentenceView targets,
                const PositionMatrix* forward_values, const PositionMatrix* reverse_values,
                PositionMatrix& reverse);

  const LanguageParams &source_, &target_;
  const std::vector<PairTable*>& tables_;
  PositionMatrix values_[2], by_target_, forward_by_source_;
  std::vector<int32_t> target_forms_;
  std::vector<uint64_t> target_masks_;
  std::vector<std::pair<Count*, float>> additions_;
};

}  // namespace srcmtm::alignment
