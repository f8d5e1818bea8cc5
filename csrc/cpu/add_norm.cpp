// Bias, dropout, residual add and layer norm, with one pass over memory.
#include "add_norm.h"

#include "ops.h"

namespace srcmtm {

void add_norm_forward(Tensor branch, Tensor bias, Tensor residual, Tensor norm_weight,
                      Tensor norm_bias, Tensor keys, int site, float rate, float epsilon,
                      Tensor summed, Tensor normed) {
  const int64_t width = branch.columns;
  const float *biases = bias.get_floats(), *norm_weights = norm_weight.get_floats(),
              *norm_biases = norm_bias.get_floats();
  const int32_t* row_keys = keys.get_ints();
  dispatch_element_type(branch, {residual, summed, normed}, [&](auto element) {
    using T = decltype(element);
    const int64_t block_count = round_up(branch.rows, kNormBlockRows) / kNormBlockRows;
    parallel_for(block_count, branch.rows * width, [=](int64_t block) {
      const Range rows{block * kNormBlockRows, std::min((block + 1) * kNormBlockRows, branch.rows)};
      const auto make_dropout = [=](int64_t r) { return RowDropout(row_keys, r, site, rate); };
      add_and_norm<T>(branch, residual, rows, {biases, norm_weights, norm_biases, epsilon},
                      make_dropout, summed, normed);
    });
  });
}

void add_norm_backward(Tensor summed, Tensor norm_weight, Tensor d_summed, Tensor d_normed,
                       Tensor keys, int site, float rate, float epsilon, Tensor d_branch,
                       Tensor d_residual, Tensor partials, bool is_rms) {
  const int64_t width = summed.columns;
  const float* norm_weights = norm_weight.get_floats();
  const int32_t* row_keys = keys.get_ints();
  require(partials.columns == 3 * width,
          "partials must have 3 * width columns: d_bias, d_norm_weight, d_norm_bias");
  dispatch_element_type(summed, {d_summed, d_normed, d_branch, d_residual}, [&](auto element) {
    using T = decltype(element);
    parallel_for_chunks(summed, partials, [=](float* d_bias, int64_t begin, int64_t end) {
      float *d_norm_weight = d_bias + width, *d_norm_bias = d_norm_weight + width;
      float *standardized = get_scratch(2 * width), *d_standardized = standardized + width;
      for (int64_t r = begin; r < end; ++r) {
        const T *summed_row = summed.get_row<T>(r), *d_summed_row = d_summed.get_row<T>(r);
        const T* d_normed_row = d_normed.get_row<T>(r);
        T *d_branch_row = d_branch.get_row<T>(r), *d_residual_row = d_residual.get_row<T>(r);
        Floats sums{};
        for (int64_t c = 0; c < width; c += kLanes) sums += load(summed_row + c);
        const auto [mean, inverse_std] =
            compute_row_statistics(summed_row, width, is_rms ? Floats{} : sums, epsilon);
        Floats d_sums{}, d_products{};
        for (int64_t c = 0; c < width; c += kLanes) {
          const Floats scaled = (load(summed_row + c) - mean) * inverse_std,
                       upstream = load(d_normed_row + c);
          const Floats gradient = upstream * load(norm_weights + c);
          accumulate_into(d_norm_weight + c, upstream * scaled);
          accumulate_into(d_norm_bias + c, upstream);
          store(standardized + c, scaled);
          store(d_standardized + c, gradient);
          d_sums += gradient;
          d_products += gradient * scaled;
        }
        const float d_mean = is_rms ? 0 : reduce_sum(d_sums) / width,
                    d_projection = reduce_sum(d_products) / width;
        const RowDropout dropout(row_keys, r, site, rate);
        for (int64_t c = 0; c < width; c += kLanes) {
          Floats gradient =
              (load(d_standardized + c) - d_mean - load(standardized + c) * d_projection) *
              inverse_std;
          if (d_summed_row) gradient += load(d_summed_row + c);
          if (d_residual_row) store(d_residual_row + c, gradient);
          gradient = dropout.apply(gradient, c);
          store(d_branch_row + c, gradient);
          accumulate_into(d_bias + c, gradient);
        }
      }
    });
  });
}

}  // namespace srcmtm
