// Runs the kernels on exactly sized buffers, so that the sanitizers detect any overrun or race.
#include <cstdio>
#include <numeric>
#include <vector>

#include "cuda/launch.h"

int main() {
  using namespace srcmtm;
  constexpr int kRowCount = 265, kMaskId = -1;
  std::vector<int32_t> offsets{0, 1, 65}, lengths{1, 64, 200},
      ends = lengths, masked_counts(3), review_ends(3), source_range{0, 1, 1, 3, 1, 3};
  std::vector<int32_t> tokens(kRowCount, kMaskId), token_ids(kRowCount), constrained(kRowCount),
      rows(kRowCount), new_token_ids(kRowCount, 7);
  std::vector<float> log_probs(kRowCount), confidences(kRowCount), new_log_probs(kRowCount),
      priors(3), scores(3);
  const std::vector<AttentionBounds> bounds{{0, 1}, {1, 65}, {65, kRowCount}};
  std::iota(rows.begin(), rows.end(), 0);
  for (int row = 0; row < kRowCount; ++row) new_log_probs[row] = -float(row);
  const Candidates candidates{tokens.data(), offsets.data(), nullptr, ends.data(),
                              nullptr,       nullptr,        nullptr, masked_counts.data()};
  const Predictions predictions{bounds.data(), rows.data(), new_token_ids.data(),
                                new_log_probs.data()};
  launch_remask({candidates,
                 token_ids.data(),
                 log_probs.data(),
                 constrained.data(),
                 confidences.data(),
                 lengths.data(),
                 lengths.data(),
                 source_range.data(),
                 priors.data(),
                 scores.data(),
                 review_ends.data(),
                 predictions,
                 kMaskId,
                 1,
                 2,
                 2,
                 INFINITY,
                 INFINITY,
                 INFINITY,
                 1},
                3, 0, 0);
  std::printf("%d %d %d %d %d\n", masked_counts[0], masked_counts[1], masked_counts[2], tokens[164],
              tokens[165]);
}
