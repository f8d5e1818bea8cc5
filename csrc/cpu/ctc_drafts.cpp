// Collapses CTC outputs to drafts, and computes the review labels of drafts.
#include "ctc.h"
#include "parallel.h"

namespace srcmtm::ctc {
namespace {

constexpr int32_t kMatchScore = 1 << 15;  // reference.MATCH_SCORE

// `keep_labels` has draft_length elements. `next_tokens` has one more, for the leading boundary.
void label_draft(const int32_t* draft, int64_t draft_length, const int32_t* targets,
                 int64_t target_length, int32_t boundary_id, int32_t* keep_labels,
                 int32_t* next_tokens) {
  std::vector<int32_t> scores((draft_length + 1) * (target_length + 1));
  // The best alignment score of draft[i:] against targets[j:].
  const auto get_score = [&](int64_t i, int64_t j) -> int32_t& {
    return scores[i * (target_length + 1) + j];
  };
  const auto get_diagonal_score = [&](int64_t i, int64_t j) {
    return get_score(i + 1, j + 1) + (draft[i] == targets[j] ? kMatchScore : 1);
  };
  for (int64_t i = draft_length - 1; i >= 0; --i)
    for (int64_t j = target_length - 1; j >= 0; --j)
      get_score(i, j) =
          std::max({get_diagonal_score(i, j), get_score(i + 1, j), get_score(i, j + 1)});

  for (int64_t i = 0, j = 0;; ++i) {
    next_tokens[i] = j < target_length ? targets[j] : boundary_id;
    if (i == draft_length) return;
    while (j < target_length && get_score(i, j) != get_diagonal_score(i, j) &&
           get_score(i, j) != get_score(i + 1, j))
      ++j;
    const bool is_aligned = j < target_length && get_score(i, j) == get_diagonal_score(i, j);
    keep_labels[i] = is_aligned && draft[i] == targets[j];
    j += is_aligned;
  }
}

}  // namespace

void collapse_symbols(Tensor symbols, Tensor slot_offsets, Tensor token_offsets, int blank_id,
                      Tensor tokens, Tensor lengths) {
  const RaggedOffsets slot_ranges(slot_offsets, symbols.columns),
      token_ranges(token_offsets, tokens.columns);
  for (int64_t i = 0; i < slot_ranges.get_sentence_count(); ++i) {
    const int32_t* slot_symbols = symbols.get_ints() + slot_ranges.get_begin(i);
    int32_t* draft = tokens.get_ints() + token_ranges.get_begin(i);
    int32_t length = 0;
    for (int64_t slot = 0;
         slot < slot_ranges.get_length(i) && length + 1 < token_ranges.get_length(i); ++slot)
      if (slot_symbols[slot] >= 0 && slot_symbols[slot] != blank_id &&
          (slot == 0 || slot_symbols[slot] != slot_symbols[slot - 1]))
        draft[++length] = slot_symbols[slot];
    lengths.get_ints()[i] = length;
  }
}

void label_drafts(Tensor tokens, Tensor token_offsets, Tensor lengths, Tensor targets,
                  Tensor target_offsets, int max_length, int boundary_id, Tensor keep_labels,
                  Tensor next_tokens) {
  const RaggedOffsets token_ranges(token_offsets, tokens.columns),
      target_ranges(target_offsets, targets.columns);
  const int32_t *draft_ids = tokens.get_ints(), *draft_lengths = lengths.get_ints(),
                *target_ids = targets.get_ints();
  int32_t *all_keep_labels = keep_labels.get_ints(), *all_next_tokens = next_tokens.get_ints();
  for (int64_t i = 0; i < token_ranges.get_sentence_count(); ++i)
    require(draft_lengths[i] >= 0 &&
                draft_lengths[i] < std::max<int64_t>(token_ranges.get_length(i), 1),
            "a draft length is negative or exceeds its capacity");
  parallel_for(token_ranges.get_sentence_count(), tokens.columns * max_length, [&](int64_t i) {
    if (token_ranges.get_length(i) == 0 || target_ranges.get_length(i) > max_length) return;
    const int64_t first = token_ranges.get_begin(i);
    label_draft(draft_ids + first + 1, draft_lengths[i], target_ids + target_ranges.get_begin(i),
                target_ranges.get_length(i), boundary_id, all_keep_labels + first + 1,
                all_next_tokens + first);
  });
}

}  // namespace srcmtm::ctc
