// A float for each pair of positions in a sentence pair.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/simd.h"

namespace srcmtm::alignment {

// Words are indexed from 1: position 0 is the sentence start, and length + 1 the sentence end. Rows
// have kMargin zeros on each side, so that vector loads may be shifted in either direction.
class PositionMatrix {
 public:
  static constexpr int kMargin = 16;

  void clear(int row_count, int column_count) {
    rows = row_count, columns = column_count;
    width = round_up(columns + 2, kLanes), stride_ = width + kMargin;
    const size_t vector_count = (kMargin + (rows + 2) * stride_) / kLanes;
    if (memory_.size() < vector_count) memory_.resize(vector_count);
    std::memset(memory_.data(), 0, vector_count * sizeof(Floats));
  }

  float* operator[](int row) {
    return reinterpret_cast<float*>(memory_.data()) + kMargin + row * stride_;
  }
  const float* operator[](int row) const { return const_cast<PositionMatrix&>(*this)[row]; }

  void assign_transposed(const PositionMatrix& other) {
    clear(other.columns, other.rows);
    for (int r = 0; r <= other.rows; r += kLanes)
      for (int c = 0; c <= rows; c += kLanes) {
        Floats tile[kLanes];
#pragma GCC unroll 16
        for (int n = 0; n < kLanes; ++n) tile[n] = load(other[std::min(r + n, other.rows + 1)] + c);
        transpose(tile);
#pragma GCC unroll 16
        for (int n = 0; n < kLanes; ++n) store((*this)[std::min(c + n, rows + 1)] + r, tile[n]);
      }
    std::fill_n((*this)[rows + 1], width, 0.0f);
  }

  // Calls visit(row, column) for each value above `threshold`, which must be non-negative.
  template <class Visit>
  void for_each_above(float threshold, const Visit& visit) const {
    for (int r = 1; r <= rows; ++r)
      for (int c = 0; c < width; c += kLanes)
        for (uint32_t mask = mask_greater_than(load((*this)[r] + c), threshold); mask;
             mask &= mask - 1)
          visit(r, c + __builtin_ctz(mask));
  }

  int rows = 0, columns = 0, width = 0;

 private:
  std::vector<Floats> memory_;
  int64_t stride_ = 0;
};

}  // namespace srcmtm::alignment
