// The CTC ops. srcmtm_kernels/ctc documents their arguments.
#pragma once

#include "tensor.h"

namespace srcmtm::ctc {

void compute_emissions(Tensor hidden, Tensor weight, Tensor forced, Tensor slot_offsets,
                       Tensor targets, Tensor target_offsets, int blank_id, Tensor emissions);
void compute_occupancy(Tensor emissions, Tensor slot_offsets, Tensor targets, Tensor target_offsets,
                       Tensor occupancy, Tensor sentence_ids, Tensor losses);
void compute_gradient(Tensor logits, Tensor occupancy, Tensor sentence_ids, Tensor targets,
                      Tensor target_offsets, int blank_id, Tensor losses);
void find_best_path(Tensor emissions, Tensor slot_offsets, Tensor targets, Tensor target_offsets,
                    int blank_id, Tensor aligned);
void find_best_symbols(Tensor logits, int blank_id, Tensor best_tokens, Tensor blank_margins);

void collapse_symbols(Tensor symbols, Tensor slot_offsets, Tensor token_offsets, int blank_id,
                      Tensor tokens, Tensor lengths);
void label_drafts(Tensor tokens, Tensor token_offsets, Tensor lengths, Tensor targets,
                  Tensor target_offsets, int max_length, int boundary_id, Tensor keep_labels,
                  Tensor next_tokens);

// The row range of each sentence, validated against the row count.
class RaggedOffsets {
 public:
  RaggedOffsets(const Tensor& offsets, int64_t rows)
      : offsets_(offsets.get_ints()), sentence_count_(offsets.columns - 1) {
    for (int64_t i = 0; i <= sentence_count_; ++i)
      require((i ? offsets_[i - 1] : 0) <= offsets_[i] && offsets_[i] <= rows,
              "offsets must be non-decreasing, and must lie within their rows");
  }

  int64_t get_sentence_count() const { return sentence_count_; }
  int64_t get_begin(int64_t sentence) const { return offsets_[sentence]; }
  int64_t get_length(int64_t sentence) const { return offsets_[sentence + 1] - offsets_[sentence]; }

 private:
  const int32_t* offsets_;
  int64_t sentence_count_;
};

}  // namespace srcmtm::ctc
