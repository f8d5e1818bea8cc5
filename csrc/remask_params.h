// The parameters and per-candidate logic that the CPU and CUDA re-masking kernels share.
#pragma once

#include <cmath>

#include "candidates.h"

#if defined(__CUDACC__)
#define SRCMTM_HOST_DEVICE __host__ __device__
#else
#define SRCMTM_HOST_DEVICE
#endif

namespace srcmtm {

// The arguments of srcmtm_kernels.remask.
struct RemaskParams {
  Candidates candidates;
  int32_t* token_ids;
  float* log_probs;
  const int32_t* constrained;
  float* confidences;
  const int32_t *lengths, *free_counts, *source_range;
  const float* priors;
  float* scores;
  int32_t* review_ends;
  Predictions predictions;
  int32_t mask_id, iterations_left, iterations;
  float neighbor_penalty, keep_threshold, margin, review_margin, length_bonus;

  static RemaskParams read(ArgumentReader& reader) {
    return {Candidates::read(reader), reader.read_ints(),   reader.read_floats(),
            reader.read_ints(),       reader.read_floats(), reader.read_ints(),
            reader.read_ints(),       reader.read_ints(),   reader.read_floats(),
            reader.read_floats(),     reader.read_ints(),   Predictions::read(reader),
            reader.read_int(),        reader.read_int(),    reader.read_int(),
            reader.read_float(),      reader.read_float(),  reader.read_float(),
            reader.read_float(),      reader.read_float()};
  }

  SRCMTM_HOST_DEVICE int get_begin(int candidate) const { return candidates.offsets[candidate]; }
  SRCMTM_HOST_DEVICE int get_end(int candidate) const {
    return get_begin(candidate) + lengths[candidate];
  }
  SRCMTM_HOST_DEVICE bool is_active(int candidate) const { return candidates.ends[candidate] > 0; }

  // Replaces NaN with -inf, so that confidences are totally ordered.
  SRCMTM_HOST_DEVICE void merge_prediction(int prediction) const {
    const int row = predictions.buffer_rows[prediction];
    const float log_prob = predictions.log_probs[prediction];
    token_ids[row] = predictions.token_ids[prediction];
    log_probs[row] = log_prob == log_prob ? log_prob : -INFINITY;
  }

  // Call after merge_prediction(), while `mask_id` still marks the newly predicted rows.
  SRCMTM_HOST_DEVICE void update_confidence(int candidate, int row) const {
    const int32_t* tokens = candidates.tokens;
    const float log_prob = log_probs[row];
    const bool is_penalized =
        tokens[row] == mask_id && ((row > get_begin(candidate) && tokens[row - 1] == mask_id &&
                                    log_prob < log_probs[row - 1]) ||
                                   (row + 1 < get_end(candidate) && tokens[row + 1] == mask_id &&
                                    log_prob <= log_probs[row + 1]));
    confidences[row] = constrained[row] ? INFINITY
                       : is_penalized   ? log_prob * neighbor_penalty
                                        : log_prob;
  }

  SRCMTM_HOST_DEVICE void update_score(int candidate) const {
    float sum = priors[candidate];
    for (int row = get_begin(candidate); row < get_end(candidate); ++row) sum += log_probs[row];
    const float relative_length = float(lengths[candidate]) / lengths[source_range[2 * candidate]];
    scores[candidate] = sum / (free_counts[candidate] ? free_counts[candidate] : 1) +
                        length_bonus * logf(relative_length);
  }

  // Returns how many tokens to mask. All candidates of the source must be scored first.
  SRCMTM_HOST_DEVICE int compute_mask_count(int candidate) const {
    float best_score = -INFINITY;
    int near_best_count = 0, low_confidence_count = 0;
    const int source_begin = source_range[2 * candidate],
              source_end = source_range[2 * candidate + 1];
    for (int other = source_begin; other < source_end; ++other)
      best_score = fmaxf(best_score, scores[other]);
    for (int other = source_begin; other < source_end; ++other)
      near_best_count += scores[other] >= best_score - review_margin;
    review_ends[candidate] = near_best_count > 1 && scores[candidate] >= best_score - review_margin
                                 ? lengths[candidate]
                                 : 0;
    if (!is_active(candidate) || !iterations_left || scores[candidate] < best_score - margin)
      return 0;
    for (int row = get_begin(candidate); row < get_end(candidate); ++row)
      low_confidence_count += confidences[row] < keep_threshold;
    const int scheduled_count = iterations_left * free_counts[candidate] / iterations,
              max_count = scheduled_count ? scheduled_count : 1;
    return low_confidence_count < max_count ? low_confidence_count : max_count;
  }

  SRCMTM_HOST_DEVICE static bool precedes(float confidence, int row, float other_confidence,
                                          int other_row) {
    return confidence < other_confidence || (confidence == other_confidence && row < other_row);
  }

  SRCMTM_HOST_DEVICE void set_masked_count(int candidate, int count) const {
    candidates.masked_counts[candidate] = count;
    candidates.ends[candidate] = count ? lengths[candidate] : 0;
  }
};

}  // namespace srcmtm
