// One step of beam search, for each source.
#include <algorithm>
#include <cmath>

#include "search_ops.h"

namespace srcmtm {

void beam_step(ArgumentReader& reader, Range candidate_range) {
  const Candidates candidates = Candidates::read(reader);
  float *scores = reader.read_floats(), *final_scores = reader.read_floats();
  int32_t *finished_counts = reader.read_ints(), *max_lengths = reader.read_ints();
  const Predictions predictions = Predictions::read(reader);
  const int32_t beam_size = reader.read_int(), top_k = reader.read_int(),
                boundary_id = reader.read_int();
  struct Continuation {
    float score;
    int32_t token, parent;
  };
  thread_local std::vector<Continuation> continuations;
  for (int64_t beam_begin = candidate_range.begin; beam_begin + beam_size <= candidate_range.end;
       beam_begin += beam_size) {
    if (!candidates.count_active_rows(beam_begin)) continue;
    const int32_t step = candidates.starts[beam_begin];
    continuations.clear();
    for (int64_t c = beam_begin; c < beam_begin + beam_size; ++c)
      for (int choice = 0; candidates.count_active_rows(c) && choice < top_k; ++choice) {
        const int64_t prediction = int64_t(predictions.bounds[c].query_begin) * top_k + choice;
        const int32_t token = predictions.token_ids[prediction],
                      parent = candidates.offsets[c] + step;
        const float score = scores[parent] + predictions.log_probs[prediction];
        if (score > -INFINITY && (step > 0 || token != boundary_id))
          continuations.push_back({score, token, parent});
      }
    if (continuations.size() > 1)
      std::stable_sort(continuations.begin(), continuations.end(),
                       [](const auto& a, const auto& b) { return a.score > b.score; });

    const bool is_last = step >= max_lengths[beam_begin];
    for (size_t rank = 0; rank < std::min<size_t>(beam_size, continuations.size()); ++rank) {
      const auto [score, token, parent] = continuations[rank];
      if (token != boundary_id && !is_last) continue;
      final_scores[parent] = std::max(final_scores[parent], score);
      ++finished_counts[beam_begin];
    }
    int64_t c = beam_begin;
    for (const auto [score, token, parent] : continuations) {
      if (is_last || finished_counts[beam_begin] >= beam_size || c == beam_begin + beam_size) break;
      if (token == boundary_id) continue;
      const int32_t row = candidates.offsets[c] + step + 1;
      candidates.tokens[row] = token, scores[row] = score;
      if (candidates.parent_rows) candidates.parent_rows[row] = parent;
      candidates.starts[c] = step + 1, candidates.ends[c++] = step + 2;
    }
    for (; c < beam_begin + beam_size; ++c) candidates.starts[c] = candidates.ends[c] = 0;
  }
}

}  // namespace srcmtm
