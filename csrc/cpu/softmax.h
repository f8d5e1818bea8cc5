// Softmax and top-k over a row of logits.
#pragma once

#include <algorithm>

#include "simd.h"

namespace srcmtm {

// Replaces `row` by e^(row - maximum), and returns its sum.
inline float exponentiate(float* row, int64_t column_count, float maximum) {
  Floats sums{};
  for (int64_t c = 0; c < column_count; c += kLanes) {
    const Floats weights = compute_exp(load(row + c) - maximum);
    store(row + c, weights);
    sums += weights;
  }
  return reduce_sum(sums);
}

// The k largest values so far and their indices, in descending order. The earlier push wins a tie.
class TopK {
 public:
  TopK(int32_t* indices, float* values, int64_t k) : indices_(indices), values_(values), k_(k) {}

  TopK& reset() {
    std::fill_n(indices_, k_, 0);
    std::fill_n(values_, k_, -kInfinity);
    return *this;
  }

  void push(float value, int32_t index) {
    if (!(value > values_[k_ - 1])) return;
    int64_t rank = k_ - 1;
    for (; rank > 0 && values_[rank - 1] < value; --rank)
      values_[rank] = values_[rank - 1], indices_[rank] = indices_[rank - 1];
    values_[rank] = value, indices_[rank] = index;
  }

  // Skips blocks whose maximum does not exceed the k-th value, which is the common case.
  void push(const float* row, int64_t column_count, int64_t first_index) {
    for (int64_t c = 0; c < column_count; c += 4 * kLanes) {
      const int64_t end = std::min(c + 4 * kLanes, column_count);
      Floats maximum = load(row + c);
      for (int64_t v = c + kLanes; v < end; v += kLanes)
        maximum = select_max(maximum, load(row + v));
      if (!mask_greater_than(maximum, values_[k_ - 1])) continue;
      for (int64_t v = c; v < end; v += kLanes)
        for (uint32_t mask = mask_greater_than(load(row + v), values_[k_ - 1]); mask;
             mask &= mask - 1) {
          const int64_t column = v + __builtin_ctz(mask);
          push(row[column], first_index + column);
        }
    }
  }

 private:
  int32_t* indices_;
  float* values_;
  int64_t k_;
};

}  // namespace srcmtm
