// Draft and review: collapse_slots converts CTC slots to a draft, and edit_drafts applies one
// review to it. srcmtm_kernels/edit/reference.py is the specification.
#include <algorithm>

#include "search_ops.h"

namespace srcmtm {
namespace {

constexpr int kMaxDeletionLength = 3;

struct DraftState {
  int32_t *constrained, *max_lengths, *reviews_left, *reviews_done;

  static DraftState read(ArgumentReader& reader) {
    const DraftState drafts{reader.read_ints(), reader.read_ints(), reader.read_ints(),
                            reader.read_ints()};
    reader.read_tensor();  // Scratch memory that only the GPU kernel uses.
    return drafts;
  }
};

}  // namespace

void collapse_slots(ArgumentReader& reader, Range candidate_range) {
  const Candidates candidates = Candidates::read(reader);
  const DraftState drafts = DraftState::read(reader);
  const Predictions predictions = Predictions::read(reader);
  const int32_t mask_id = reader.read_int(), blank_id = reader.read_int(),
                boundary_id = reader.read_int();
  const bool can_extend = reader.read_int();
  thread_local std::vector<int32_t> slot_tokens;
  for (int64_t c = candidate_range.begin; c < candidate_range.end; ++c) {
    const int slot_count = candidates.count_active_rows(c);
    if (!slot_count) continue;
    int32_t *tokens = candidates.tokens + candidates.offsets[c],
            *constrained = drafts.constrained + candidates.offsets[c];
    const int32_t* best_tokens = predictions.token_ids + predictions.bounds[c].query_begin;
    const int32_t is_end_constrained = constrained[slot_count];
    slot_tokens.assign(tokens, tokens + slot_count);
    slot_tokens.push_back(mask_id);
    int length = 0;
    for (int32_t slot = 0, previous_symbol = blank_id; slot < slot_count; ++slot) {
      const bool is_constrained = slot_tokens[slot] != mask_id;
      const int32_t symbol = is_constrained ? slot_tokens[slot] : best_tokens[slot];
      if (is_constrained ||
          (symbol != blank_id && symbol != previous_symbol && symbol != slot_tokens[slot + 1]))
        tokens[++length] = symbol, constrained[length] = is_constrained;
      previous_symbol = symbol;
    }
    tokens[0] = tokens[length + 1] = boundary_id;
    constrained[length + 1] = is_end_constrained;
    if (can_extend && length == slot_count) drafts.reviews_left[c] = drafts.max_lengths[c] + 1;
    candidates.ends[c] = length + 1;
    candidates.starts[c] = drafts.reviews_left[c] > 0 ? 0 : length + 1;
  }
}

void edit_drafts(ArgumentReader& reader, Range candidate_range) {
  const Candidates candidates = Candidates::read(reader);
  const DraftState drafts = DraftState::read(reader);
  const Predictions predictions = Predictions::read(reader);
  const int32_t boundary_id = reader.read_int();
  const float margin = reader.read_float(), min_later_log_prob = reader.read_float(),
              replace_threshold = reader.read_float();
  const bool can_extend = reader.read_int();
  thread_local std::vector<int32_t> old_tokens, was_constrained;
  for (int64_t c = candidate_range.begin; c < candidate_range.end; ++c) {
    if (!candidates.count_active_rows(c)) continue;
    int32_t *tokens = candidates.tokens + candidates.offsets[c],
            *constrained = drafts.constrained + candidates.offsets[c];
    const int start = candidates.starts[c], end_position = candidates.ends[c];
    old_tokens.assign(tokens, tokens + end_position + 1);
    was_constrained.assign(constrained, constrained + end_position + 1);
    const int row_offset = predictions.bounds[c].query_begin - start;
    int last_written = start, first_edit = 0;
    bool follows_edit = false, is_end_rejected = false;
    const auto append_token = [&](int32_t token, int32_t is_constrained) {
      tokens[++last_written] = token, constrained[last_written] = is_constrained;
    };
    for (int i = start + 1; i <= end_position; ++i) {
      const int prediction_row = row_offset + i - 1;
      const int32_t best_token = predictions.token_ids[prediction_row];
      const float best_log_prob = predictions.log_probs[prediction_row];
      bool should_edit = !was_constrained[i] && best_token != old_tokens[i] &&
                         predictions.next_log_probs[prediction_row] < best_log_prob - margin &&
                         (!first_edit || (best_log_prob > min_later_log_prob && !follows_edit));
      const bool may_end = !first_edit && best_token == boundary_id;
      int match = 0;
      for (int j = i + 1; should_edit && !match && j <= end_position && !was_constrained[j - 1] &&
                          (may_end || j <= i + kMaxDeletionLength);
           ++j)
        if (old_tokens[j] == best_token) match = j;
      const bool has_capacity = last_written + end_position - i < drafts.max_lengths[c];
      if (best_token == boundary_id) should_edit = match && last_written > 0;
      if (i == end_position) should_edit = should_edit && has_capacity;
      follows_edit = should_edit;
      if (!should_edit) {
        append_token(old_tokens[i], was_constrained[i]);
        continue;
      }
      if (!first_edit) first_edit = last_written + 1;
      if (match) {
        i = match;
        append_token(best_token, was_constrained[i]);
        continue;
      }
      append_token(best_token, false);
      is_end_rejected = i == end_position;
      if (i == end_position ||
          (has_capacity && !(predictions.keep_logits[prediction_row + 1] < replace_threshold)))
        append_token(old_tokens[i], false);
    }
    ++drafts.reviews_done[c];
    if (!(can_extend && is_end_rejected)) --drafts.reviews_left[c];
    candidates.ends[c] = last_written;
    candidates.starts[c] = first_edit && drafts.reviews_left[c] > 0 ? first_edit : last_written;
  }
}

}  // namespace srcmtm
