// Inference attention, where the keys of a causal sentence may begin before its queries.
#pragma once

#include <cmath>

#include "candidates.h"
#include "parallel.h"
#include "position_bias.h"
#include "softmax.h"

namespace srcmtm {

struct AttentionInputs {
  Tensor queries, keys, values, out;
  int head_count;
  PositionBias position_bias;
  const int32_t* key_rows;  // If set, the row of each key and value. Beams share rows.

  // Whether the keys and values of a batch are likely to exceed the cache.
  bool needs_prefetch() const { return out.columns >= 512; }
  int64_t get_key_row(int64_t key) const { return key_rows ? key_rows[key] : key; }
};

// The unnormalized softmax of one head for a block of queries.
struct AttentionWeights {
  const float* weights;  // Indexed as [key * key_stride + query].
  int64_t key_stride, key_count;
  const float* inverse_sums;
  const int64_t* key_offsets;  // For a single query: from the first value to each value.
};

inline int32_t count_visible_keys(AttentionBounds bounds, int64_t row) {
  const int64_t key_count = bounds.key_end - bounds.key_begin;
  return bounds.first_visible_keys
             ? std::min(row - bounds.query_begin + bounds.first_visible_keys, key_count)
             : key_count;
}

template <int Rows, int Vectors>
inline void sum_value_tile(const AttentionWeights& attention, const float* values, int64_t stride,
                           float* out, int64_t out_stride, int64_t rows) {
  Floats sums[Rows][Vectors] = {};
  const float* weights = attention.weights;
  for (int64_t k = 0; k < attention.key_count; ++k, weights += attention.key_stride) {
    const float* value = values + (Rows == 1 ? attention.key_offsets[k] : k * stride);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += weights[r] * load(value + v * kLanes);
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    if (r == rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      store(out + r * out_stride + v * kLanes, sums[r][v] * attention.inverse_sums[r]);
  }
}

// Writes one head's weighted sums of the values, for at most `Rows` queries.
template <int Rows>
inline void sum_weighted_values(const AttentionInputs& inputs, AttentionBounds bounds, Range rows,
                                int64_t head, const AttentionWeights& attention) {
  const int64_t head_dim = inputs.out.columns / inputs.head_count, end = (head + 1) * head_dim;
  int64_t c = head * head_dim;
  const auto process_tiles = [&](auto count) {
    constexpr int vectors = decltype(count)::value;
    for (; c + vectors * kLanes <= end; c += vectors * kLanes)
      sum_value_tile<Rows, vectors>(
          attention, inputs.values.get_row<float>(bounds.key_begin) + c, inputs.values.row_stride,
          inputs.out.get_row<float>(rows.begin) + c, inputs.out.row_stride, rows.size());
  };
  if (Rows == 1 || kLanes == 16) process_tiles(std::integral_constant<int, 4>{});  // 32 registers
  process_tiles(std::integral_constant<int, 2>{});
  process_tiles(std::integral_constant<int, 1>{});
}

// Attention for a single query, vectorized over the head dimension.
inline void attend_row(const AttentionInputs& inputs, AttentionBounds bounds, int64_t row,
                       Range heads) {
  const int32_t key_count = count_visible_keys(bounds, row);
  const int64_t head_dim = inputs.out.columns / inputs.head_count,
                padded_keys = round_up(key_count, kLanes);
  const float *query = inputs.queries.get_row<float>(row),
              scale = 1.0f / std::sqrt(float(head_dim));
  float* all_weights = get_scratch((inputs.head_count + 2) * padded_keys);
  // Keys and values are columns of one buffer, so they share these offsets.
  int64_t* key_offsets = reinterpret_cast<int64_t*>(all_weights + inputs.head_count * padded_keys);
  for (int32_t k = 0; k < padded_keys; ++k)
    key_offsets[k] =
        (inputs.get_key_row(bounds.key_begin + std::min(k, key_count - 1)) - bounds.key_begin) *
        inputs.keys.row_stride;
  const float* keys = inputs.keys.get_row<float>(bounds.key_begin);
  const int64_t prefetch_distance =
      !inputs.needs_prefetch() ? 0
                               : inputs.values.get_row<float>(0) - inputs.keys.get_row<float>(0);
  for (int64_t k = 0; k < key_count; k += kLanes)
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      Floats products[kLanes] = {};
      for (int64_t c = head * head_dim; c < (head + 1) * head_dim; c += kLanes) {
        const Floats query_slice = load(query + c);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (kLanes == 16 && k + i == key_count) break;
          const float* key = keys + c + key_offsets[k + i];
          products[i] += query_slice * load(key);
          if (prefetch_distance && c % 16 == 0) __builtin_prefetch(key + prefetch_distance, 0, 2);
        }
      }
      Floats scores = reduce_sum_batch(products) * scale;
      if (inputs.position_bias.is_defined())
        scores += inputs.position_bias.load_lanes<1>(head, k - bounds.get_query_position(row));
      store(all_weights + head * padded_keys + k,
            make_index_range(k) < key_count ? scores : broadcast(-kInfinity));
    }
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    float* weights = all_weights + head * padded_keys;
    Floats maximum = load(weights);
    for (int64_t k = kLanes; k < key_count; k += kLanes)
      maximum = select_max(maximum, load(weights + k));
    const float inverse_sum = 1.0f / exponentiate(weights, padded_keys, reduce_max(maximum));
    sum_weighted_values<1>(inputs, bounds, {row, row + 1}, head,
                           {weights, 1, key_count, &inverse_sum, key_offsets});
  }
}

template <int Keys>
inline void compute_score_tile(const Floats* queries, int64_t head_dim, const Tensor& keys,
                               int64_t first, Floats* scores) {
  Floats sums[Keys] = {};
  const float* rows[Keys];
  for (int k = 0; k < Keys; ++k) rows[k] = keys.get_row<float>(std::min(first + k, keys.rows - 1));
  for (int64_t c = 0; c < head_dim; ++c)
#pragma GCC unroll 8
    for (int k = 0; k < Keys; ++k) sums[k] += queries[c] * rows[k][c];
#pragma GCC unroll 8
  for (int k = 0; k < Keys; ++k) scores[first + k] = sums[k];
}

// Vectorized over queries, so keys and values need no copy, and no reduction crosses lanes.
inline void attend_block(const AttentionInputs& inputs, AttentionBounds bounds, Range rows,
                         int64_t head) {
  const int64_t head_dim = inputs.out.columns / inputs.head_count;
  const int32_t key_count = count_visible_keys(bounds, rows.end - 1);
  const auto slice_head = [&](Tensor matrix, int64_t first, int64_t count) {
    matrix.data = matrix.get_row<float>(first) + head * head_dim, matrix.rows = count;
    return matrix;
  };
  Floats* queries = reinterpret_cast<Floats*>(get_scratch((head_dim + key_count + 8) * kLanes));
  Floats* scores = queries + head_dim;
  transpose_rows_to_lanes(slice_head(inputs.queries, rows.begin, rows.size()), 0, head_dim,
                          queries);
  const Tensor head_keys = slice_head(inputs.keys, bounds.key_begin, key_count);
  const int64_t value_offset = inputs.values.get_row<float>(0) - inputs.keys.get_row<float>(0);
  for (int64_t k = 0; k < key_count; k += 8) {
    // This head's values, and the next head's keys.
    if (inputs.needs_prefetch() && bounds.query_end - bounds.query_begin <= 8)
      for (int64_t row = k; row < std::min<int64_t>(k + 8, key_count); ++row)
        for (int64_t c = 0; c < head_dim; c += 16) {
          __builtin_prefetch(head_keys.get_row<float>(row) + value_offset + c, 0, 2);
          __builtin_prefetch(head_keys.get_row<float>(row) + head_dim + c, 0, 2);
        }
    (key_count - k > 4 ? compute_score_tile<8> : compute_score_tile<4>)(queries, head_dim,
                                                                        head_keys, k, scores);
  }

  const float scale = 1.0f / std::sqrt(float(head_dim));
  for (int64_t k = 0; inputs.position_bias.is_defined() && k < key_count; ++k)
    scores[k] +=
        inputs.position_bias.load_lanes<-1>(head, k - bounds.get_query_position(rows.begin)) *
        (1 / scale);
  const int32_t first_visible = count_visible_keys(bounds, rows.begin);
  for (int32_t k = first_visible; k < key_count; ++k)
    scores[k] = k < make_index_range(first_visible) ? scores[k] : broadcast(-kInfinity);
  Floats maximum = scores[0], sum{};
  for (int64_t k = 1; k < key_count; ++k) maximum = select_max(maximum, scores[k]);
  for (int64_t k = 0; k < key_count; ++k)
    sum += scores[k] = compute_exp((scores[k] - maximum) * scale);
  float inverse_sums[kLanes];
  store(inverse_sums, 1.0f / sum);

  for (int64_t n = 0; n < rows.size(); n += 4) {
    const Range tile{rows.begin + n, std::min(rows.begin + n + 4, rows.end)};
    sum_weighted_values<4>(inputs, bounds, tile, head,
                           {reinterpret_cast<float*>(scores) + n, kLanes,
                            count_visible_keys(bounds, tile.end - 1), inverse_sums + n, nullptr});
  }
}

inline void attend_rows(const AttentionInputs& inputs, AttentionBounds bounds, Range rows,
                        Range heads) {
  if (bounds.key_begin == bounds.key_end) {
    const int64_t head_dim = inputs.out.columns / inputs.head_count;
    for (int64_t row = rows.begin; row < rows.end; ++row)
      std::fill_n(inputs.out.get_row<float>(row) + heads.begin * head_dim, heads.size() * head_dim,
                  0.0f);
    return;
  }
  // Computed from the full sentence, so that results do not depend on the split among threads.
  constexpr int kMaxRowwiseQueries = kLanes / 4;
  const int64_t remainder = (bounds.query_end - bounds.query_begin) % kLanes;
  const int64_t rowwise_begin = std::clamp<int64_t>(
      inputs.key_rows ? 0 : bounds.query_end - (remainder <= kMaxRowwiseQueries ? remainder : 0),
      rows.begin, rows.end);
  for (int64_t head = heads.begin; head < heads.end; ++head)
    for (int64_t first = rows.begin; first < rowwise_begin; first += kLanes)
      attend_block(inputs, bounds, {first, std::min(first + kLanes, rowwise_begin)}, head);
  for (int64_t row = rowwise_begin; row < rows.end; ++row) attend_row(inputs, bounds, row, heads);
}

}  // namespace srcmtm
