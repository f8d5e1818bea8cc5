// Matmul with the weight rows of a shortlist. Each serves too few input rows to amortize packing.
#pragma once

#include "packed_matmul.h"

namespace srcmtm {

// The rows `token_ids` of a weight matrix.
struct ShortlistWeights {
  const EncodedMatrix& weights;
  const float* bias;
  const int32_t* token_ids;
  int64_t count;
  int64_t input_rows;  // The input rows that use this shortlist, over all threads.

  void prefetch(int64_t first, int64_t size) const {
    for (int64_t n = first; n < std::min(first + size, count); ++n) {
      for (int64_t unit = 0; unit < weights.unit_count; unit += 16)
        __builtin_prefetch(weights.get_row(token_ids[n]) + unit);
      asm volatile("");  // GCC deletes a function that only prefetches.
    }
  }
};

// Writes the logits of at most kLanes rows, each padded with -inf to a multiple of kLanes.
void multiply_shortlist(const EncodedMatrix& input, Range rows, const ShortlistWeights& shortlist,
                        float* out);

}  // namespace srcmtm
