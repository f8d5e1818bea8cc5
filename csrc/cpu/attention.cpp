// Packed attention and its gradient.
#include "attention.h"

#include "ops.h"

namespace srcmtm {
namespace {

// Converts the gradient of the softmax output to that of its input, in place.
void softmax_backward(const float* weights, float* gradient, int64_t row_count, int64_t columns) {
  for (int64_t r = 0; r < row_count; ++r, weights += columns, gradient += columns) {
    Floats products{};
    for (int64_t k = 0; k < columns; k += kLanes)
      products += load(weights + k) * load(gradient + k);
    const float weighted_mean = reduce_sum(products);
    for (int64_t k = 0; k < columns; k += kLanes)
      store(gradient + k, load(weights + k) * (load(gradient + k) - weighted_mean));
  }
}

template <class T, class Body>
void for_each_head(const Tensor& query, const Tensor& layout, int head_count,
                   const Tensor& position_bias, const Body& body) {
  require(layout.check_dtype(DType::kInt32).columns == 5, "layout must have five columns");
  require(query.columns % (head_count * kLanes) == 0,
          "the head dimension must be a multiple of the SIMD width");
  parallel_for(layout.rows * head_count, 4 * query.rows * query.columns, [&](int64_t item) {
    const auto& bounds =
        *reinterpret_cast<const AttentionBounds*>(layout.get_row<int32_t>(item / head_count));
    body(AttentionHead<T>(bounds, item % head_count, query.columns / head_count,
                          {position_bias, head_count}));
  });
}

}  // namespace

void attention_forward(Tensor query, Tensor key, Tensor value, Tensor layout, int head_count,
                       Tensor out, Tensor position_bias) {
  dispatch_element_type(query, {key, value, out}, [&](auto element) {
    for_each_head<decltype(element)>(
        query, layout, head_count, position_bias,
        [&](const auto& head) { attend(head, query, key, value, out); });
  });
}

void attention_backward(Tensor query, Tensor key, Tensor value, Tensor layout, int head_count,
                        Tensor d_out, Tensor d_query, Tensor d_key, Tensor d_value,
                        Tensor position_bias) {
  dispatch_element_type(query, {key, value, d_out, d_query, d_key, d_value}, [&](auto element) {
    for_each_head<decltype(element)>(
        query, layout, head_count, position_bias, [&](const auto& head) {
          const int64_t head_dim = head.head_dim, padded_keys = head.padded_keys,
                        end = head.bounds.query_end;
          float* keys =
              get_scratch(5 * padded_keys * head_dim + 2 * kQueryBlock * (head_dim + padded_keys));
          float* keys_t = keys + padded_keys * head_dim;
          float* values_t = keys_t + padded_keys * head_dim;
          float* d_keys = values_t + padded_keys * head_dim;
          float* d_values = d_keys + padded_keys * head_dim;
          float* queries = d_values + padded_keys * head_dim;
          float* d_block = queries + kQueryBlock * head_dim;
          float* weights = d_block + kQueryBlock * head_dim;
          float* d_scores = weights + kQueryBlock * padded_keys;
          head.read(key, head.bounds.key_begin, head.key_count, keys);
          head.read_transposed(key, keys_t);
          head.read_transposed(value, values_t);
          std::fill_n(d_keys, 2 * padded_keys * head_dim, 0.0f);
          for (int64_t first_row = head.bounds.query_begin; first_row < end;
               first_row += kQueryBlock) {
            const int64_t row_count = std::min(kQueryBlock, end - first_row);
            head.read(query, first_row, row_count, queries, head.scale);
            head.read(d_out, first_row, row_count, d_block);
            head.prefetch_keys(key);
            head.prefetch_keys(value);
            head.compute_weights(queries, keys_t, first_row, row_count, weights);
            head.prefetch_queries(query);
            head.prefetch_queries(d_out);
            multiply_matrices({d_block, head_dim, 1}, values_t, d_scores, row_count, head_dim,
                              padded_keys);
            softmax_backward(weights, d_scores, row_count, padded_keys);
            multiply_matrices<true>({weights, 1, padded_keys}, d_block, d_values, head.key_count,
                                    row_count, head_dim);
            head.prefetch_keys(d_key);
            head.prefetch_keys(d_value);
            head.prefetch_queries(d_query);
            multiply_matrices<true>({d_scores, 1, padded_keys}, queries, d_keys, head.key_count,
                                    row_count, head_dim);
            multiply_matrices({d_scores, padded_keys, 1}, keys, d_block, row_count, head.key_count,
                              head_dim);
            head.write(d_block, first_row, row_count, d_query, head.scale);
          }
          head.write(d_keys, head.bounds.key_begin, head.key_count, d_key);
          head.write(d_values, head.bounds.key_begin, head.key_count, d_value);
        });
  });
}

}  // namespace srcmtm
