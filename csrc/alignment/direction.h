// The inputs and outputs of the models of one direction, for one sentence pair. `source` is the
// side that the direction conditions on, and `target` the side that it generates.
#pragma once

#include "language.h"
#include "position_matrix.h"

namespace srcmtm::alignment {

struct DirectionState {
  const LanguageParams &source_language, &target_language;
  SentenceView source{}, target{};

  PositionMatrix emissions{};           // [target position][source position]
  std::vector<float> null_emissions{};  // Each target word's probability given NULL.
  PositionMatrix bigram_factors{};      // Scale the emissions of a phrase's later words.

  PositionMatrix posteriors{};
  std::vector<float> null_posteriors{};
  std::vector<int> path{};  // Each target word's source position, or 0 for NULL.
  double log_likelihood = 0;

  void load_sentence(int64_t sentence) {
    source = source_language.text[sentence], target = target_language.text[sentence];
    null_emissions.resize(target.length + 1), null_posteriors.resize(target.length + 1);
    path.resize(target.length + 1);
    for (int j = 1; j <= target.length; ++j)
      null_emissions[j] = target_language.null_probabilities[target[j]];
  }

  // t(word | previous, source) / t(word | source), with Witten-Bell backoff to `emissions`.
  void compute_bigram_factors() {
    const MatrixView<const int32_t> table = source_language.phrase_bigrams;
    const auto* bigrams = reinterpret_cast<const PhraseBigram*>(table.data);
    bigram_factors.clear(target.length, source.length);
    for (int j = 2; j <= target.length; ++j) {
      const int32_t previous = *target_language.form_ids[target[j - 1]],
                    word = *target_language.form_ids[target[j]];
      const auto rows =
          std::equal_range(bigrams, bigrams + table.rows, PhraseBigram{previous, 0, 0, 0},
                           [](auto& a, auto& b) { return a.previous < b.previous; });
      for (int i = 1; i <= source.length; ++i) {
        const PhraseBigram key{previous, *source_language.form_ids[source[i]], 0, 0};
        const auto [begin, end] = std::equal_range(
            rows.first, rows.second, key, [](auto& a, auto& b) { return a.source < b.source; });
        float numerator = end - begin, denominator = end - begin;
        for (const PhraseBigram* bigram = begin; bigram != end; ++bigram) {
          denominator += bigram->count;
          if (bigram->word == word) numerator += bigram->count / emissions[j][i];
        }
        bigram_factors[j][i] = begin == end ? 1 : numerator / denominator;
      }
    }
  }

  // Links each word to its posterior argmax, which for Model 1 is also the Viterbi path.
  void set_path_from_posteriors() {
    for (int j = 1; j <= target.length; ++j) {
      const float* row = posteriors[j];
      const int best = std::max_element(row, row + source.length + 1) - row;
      path[j] = row[best] > null_posteriors[j] ? best : 0;
    }
  }
};

// Buffers the counts that every sentence updates, to avoid contention on the shared totals. It is
// flushed after each fixed chunk of sentences, so the totals are independent of the thread count.
class CountBuffer {
 public:
  explicit CountBuffer(MatrixView<Count> totals)
      : totals_(totals), subtotals_(totals.size()), is_dirty_(totals.rows) {}

  float* operator[](int64_t row) {
    if (!std::exchange(is_dirty_[row], true)) dirty_rows_.push_back(row);
    return subtotals_.data() + row * totals_.width;
  }

  void flush() {
    for (int64_t row : dirty_rows_) {
      float* subtotals = subtotals_.data() + row * totals_.width;
      for (int64_t n = 0; n < totals_.width; ++n)
        if (subtotals[n]) add_count(totals_[row][n], std::exchange(subtotals[n], 0));
      is_dirty_[row] = false;
    }
    dirty_rows_.clear();
  }

 private:
  MatrixView<Count> totals_;
  std::vector<float> subtotals_;
  std::vector<char> is_dirty_;
  std::vector<int64_t> dirty_rows_;
};

}  // namespace srcmtm::alignment
