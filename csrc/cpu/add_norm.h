// Bias, dropout, residual add and layer norm for a block of rows.
#pragma once

#include <cmath>

#include "candidates.h"
#include "parallel.h"
#include "random.h"

namespace srcmtm {

constexpr int64_t kNormBlockRows = 8;

struct NormParams {
  const float *biases, *norm_weights, *norm_biases;  // An RMS norm has no `norm_biases`.
  float epsilon;
};

struct RowStatistics {
  float mean, inverse_std;
};

// `sums` holds the per-lane sums of `row`; an RMS norm passes zeros.
template <class T>
inline RowStatistics compute_row_statistics(const T* row, int64_t width, Floats sums,
                                            float epsilon) {
  const float mean = reduce_sum(sums) / width;
  Floats squares{};
#pragma GCC unroll 4
  for (int64_t c = 0; c < width; c += kLanes) {
    const Floats centered = load(row + c) - mean;
    squares += centered * centered;
  }
  return {mean, 1.0f / std::sqrt(reduce_sum(squares) / width + epsilon)};
}

// Takes at most kNormBlockRows rows. Separate loops let reductions of consecutive rows overlap.
template <class T, class DropoutFactory>
inline void add_and_norm(Tensor branch, Tensor residual, Range rows, const NormParams& norm,
                         const DropoutFactory& make_dropout, Tensor summed, Tensor normed) {
  const auto [biases, norm_weights, norm_biases, epsilon] = norm;
  const int64_t width = branch.columns;
  Floats sums[kNormBlockRows];
  RowStatistics statistics[kNormBlockRows];
  for (int64_t n = 0, r = rows.begin; r < rows.end; ++n, ++r) {
    const RowDropout dropout = make_dropout(r);
    const T *branch_row = branch.get_row<T>(r), *residual_row = residual.get_row<T>(r);
    T* summed_row = summed.get_row<T>(r);
    Floats sum{};
#pragma GCC unroll 2
    for (int64_t c = 0; c < width; c += kLanes) {
      Floats values = load(branch_row + c);
      if (biases) values += load(biases + c);
      values = dropout.apply(values, c);
      if (residual_row) values += load(residual_row + c);
      store(summed_row + c, values);
      sum += load(summed_row + c);  // Rounded to T, as the backward pass reads it.
    }
    sums[n] = norm_biases ? sum : Floats{};
  }
  for (int64_t n = 0; n < rows.size(); ++n)
    statistics[n] =
        compute_row_statistics(summed.get_row<T>(rows.begin + n), width, sums[n], epsilon);
  for (int64_t n = 0; n < rows.size(); ++n) {
    const T* row = summed.get_row<T>(rows.begin + n);
    const auto [mean, inverse_std] = statistics[n];
    T* normed_row = normed.get_row<T>(rows.begin + n);
#pragma GCC unroll 2
    for (int64_t c = 0; c < width; c += kLanes) {
      const Floats shift = norm_biases ? load(norm_biases + c) : Floats{};
      store(normed_row + c, (load(row + c) - mean) * inverse_std * load(norm_weights + c) + shift);
    }
  }
}

}  // namespace srcmtm
