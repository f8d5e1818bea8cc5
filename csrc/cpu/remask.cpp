// Merges predictions into each candidate, and masks its lowest-confidence tokens.
#include <algorithm>
#include <numeric>

#include "remask_params.h"
#include "search_ops.h"

namespace srcmtm {

void remask(ArgumentReader& reader, Range candidate_range) {
  const RemaskParams params = RemaskParams::read(reader);
  for (int candidate = candidate_range.begin; candidate < candidate_range.end; ++candidate) {
    if (!params.is_active(candidate)) continue;
    const AttentionBounds bounds = params.predictions.bounds[candidate];
    for (int prediction = bounds.query_begin; prediction < bounds.query_end; ++prediction)
      params.merge_prediction(prediction);
    for (int row = params.get_begin(candidate); row < params.get_end(candidate); ++row)
      params.update_confidence(candidate, row);
    params.update_score(candidate);
  }
  thread_local std::vector<int> rows;
  for (int candidate = candidate_range.begin; candidate < candidate_range.end; ++candidate) {
    const int mask_count = params.compute_mask_count(candidate);
    params.set_masked_count(candidate, mask_count);
    std::copy(params.token_ids + params.get_begin(candidate),
              params.token_ids + params.get_end(candidate),
              params.candidates.tokens + params.get_begin(candidate));
    rows.resize(params.lengths[candidate]);
    std::iota(rows.begin(), rows.end(), params.get_begin(candidate));
    std::partial_sort(rows.begin(), rows.begin() + mask_count, rows.end(), [&](int a, int b) {
      return RemaskParams::precedes(params.confidences[a], a, params.confidences[b], b);
    });
    for (int rank = 0; rank < mask_count; ++rank)
      params.candidates.tokens[rows[rank]] = params.mask_id;
  }
}

}  // namespace srcmtm
