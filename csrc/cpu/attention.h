// Attention for one head of one sentence, in float32 buffers that stay in cache.
#pragma once

#include <cmath>

#include "candidates.h"
#include "parallel.h"
#include "position_bias.h"
#include "small_matmul.h"

namespace srcmtm {

constexpr int64_t kQueryBlock = 32;

// Copies one head of one sentence between the packed matrices and contiguous buffers.
template <class T>
class AttentionHead {
 public:
  const AttentionBounds bounds;
  const int64_t head_dim, key_count, padded_keys;
  const float scale;

  AttentionHead(const AttentionBounds& bounds, int64_t head_index, int64_t head_dim,
                PositionBias position_bias)
      : bounds(bounds),
        head_dim(head_dim),
        key_count(bounds.key_end - bounds.key_begin),
        padded_keys(round_up(key_count, kLanes)),
        scale(1.0f / std::sqrt(float(head_dim))),
        first_column_(head_index * head_dim),
        position_bias_(position_bias) {}

  // Each head prefetches one slice of the next sentence, whose length is about the same.
  void prefetch_queries(const Tensor& matrix) const {
    prefetch_slice(matrix, bounds.query_end, bounds.query_end - bounds.query_begin);
  }
  void prefetch_keys(const Tensor& matrix) const {
    prefetch_slice(matrix, bounds.key_end, key_count);
  }

  void read(const Tensor& source, int64_t first_row, int64_t row_count, float* destination,
            float factor = 1) const {
    for (int64_t r = 0; r < row_count; ++r)
      for (int64_t c = 0; c < head_dim; c += kLanes)
        store(destination + r * head_dim + c, load(get_pointer(source, first_row + r, c)) * factor);
  }

  void write(const float* source, int64_t first_row, int64_t row_count, const Tensor& destination,
             float factor = 1) const {
    for (int64_t r = 0; r < row_count; ++r)
      for (int64_t c = 0; c < head_dim; c += kLanes)
        store(get_pointer(destination, first_row + r, c), load(source + r * head_dim + c) * factor);
  }

  // Fills destination[head_dim, padded_keys] from the sentence's key rows.
  void read_transposed(const Tensor& source, float* destination) const {
    for (int64_t k = 0; k < key_count; k += kLanes)
      for (int64_t c = 0; c < head_dim; c += kLanes) {
        Floats tile[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          tile[i] = load(get_pointer(source, bounds.key_begin + std::min(k + i, key_count - 1), c));
        transpose(tile);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(destination + (c + i) * padded_keys + k, tile[i]);
      }
  }

  // Sets weights[row_count, padded_keys] = softmax(queries keys_t), from query `first_row`.
  void compute_weights(const float* queries, const float* keys_t, int64_t first_row,
                       int64_t row_count, float* weights) const {
    multiply_matrices({queries, head_dim, 1}, keys_t, weights, row_count, head_dim, padded_keys);
    // Separate loops let the reductions of consecutive rows overlap.
    float row_statistics[kQueryBlock];
    for (int64_t r = 0; r < row_count; ++r) {
      const int64_t position = bounds.get_query_position(first_row + r);
      const int32_t visible_key_count =
          bounds.first_visible_keys ? std::min(position + 1, key_count) : key_count;
      Floats maximum = broadcast(-kInfinity);
      for (int64_t k = 0; k < padded_keys; k += kLanes) {
        float* scores = weights + r * padded_keys + k;
        if (position_bias_.is_defined())
          accumulate_into(scores,
                          position_bias_.load_lanes<1>(first_column_ / head_dim, k - position));
        const Floats masked =
            make_index_range(k) < visible_key_count ? load(scores) : broadcast(-kInfinity);
        store(scores, masked);
        maximum = select_max(maximum, masked);
      }
      row_statistics[r] = reduce_max(maximum);
    }
    for (int64_t r = 0; r < row_count; ++r) {
      Floats sums{};
      for (float* w = weights + r * padded_keys; w < weights + (r + 1) * padded_keys; w += kLanes) {
        const Floats weight = compute_exp(load(w) - row_statistics[r]);
        store(w, weight);
        sums += weight;
      }
      row_statistics[r] = 1.0f / reduce_sum(sums);
    }
    for (int64_t r = 0; r < row_count; ++r)
      for (float* w = weights + r * padded_keys; w < weights + (r + 1) * padded_keys; w += kLanes)
        store(w, load(w) * row_statistics[r]);
  }

 private:
  void prefetch_slice(const Tensor& matrix, int64_t first_row, int64_t length) const {
    const int64_t row_count = std::min(length + 2, kQueryBlock);
    prefetch<T>(matrix, first_row + row_count * first_column_ / matrix.columns,
                first_row + row_count * (first_column_ + head_dim) / matrix.columns);
  }
  T* get_pointer(const Tensor& matrix, int64_t row, int64_t column) const {
    return matrix.get_row<T>(row) + first_column_ + column;
  }
  const int64_t first_column_;
  const PositionBias position_bias_;
};

template <class T>
void attend(const AttentionHead<T>& head, const Tensor& query, const Tensor& key,
            const Tensor& value, const Tensor& out) {
  const int64_t begin = head.bounds.query_begin, end = head.bounds.query_end;
  const int64_t head_dim = head.head_dim, padded_keys = head.padded_keys;
  if (begin >= end) return;
  float* keys_t = get_scratch(2 * padded_keys * head_dim + kQueryBlock * (head_dim + padded_keys));
  float* values = keys_t + padded_keys * head_dim;
  float* block = values + padded_keys * head_dim;
  float* weights = block + kQueryBlock * head_dim;
  head.read_transposed(key, keys_t);
  head.read(value, head.bounds.key_begin, head.key_count, values);
  for (int64_t first_row = begin; first_row < end; first_row += kQueryBlock) {
    const int64_t row_count = std::min(kQueryBlock, end - first_row);
    head.read(query, first_row, row_count, block, head.scale);
    head.prefetch_keys(key);
    head.prefetch_keys(value);
    head.compute_weights(block, keys_t, first_row, row_count, weights);
    head.prefetch_queries(query);
    head.prefetch_queries(out);
    multiply_matrices({weights, padded_keys, 1}, values, block, row_count, head.key_count,
                      head_dim);
    head.write(block, first_row, row_count, out);
  }
}

}  // namespace srcmtm
