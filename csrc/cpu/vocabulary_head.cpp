// Softmax over the vocabulary, with each row of logits read from memory once.
#include <cmath>

#include "ops.h"
#include "parallel.h"
#include "random.h"
#include "softmax.h"

namespace srcmtm {
namespace {

struct RowStatistics {
  float maximum, sum;
  int32_t argmax;  // The first index of the maximum.
};

// Copies the logits to `row` as float32.
template <class T>
RowStatistics load_row(const T* logits, int64_t vocabulary_size, float* row) {
  Floats maximum = broadcast(-kInfinity), sums{};
  Ints argmax{};
  for (int64_t c = 0; c < vocabulary_size; c += kLanes) {
    const Floats values = load(logits + c);
    store(row + c, values);
    argmax = values > maximum ? make_index_range(c) : argmax;
    maximum = select_max(values, maximum);
    sums += values;
  }
  RowStatistics statistics{reduce_max(maximum), reduce_sum(sums), int32_t(vocabulary_size - 1)};
  for (int lane = 0; lane < kLanes; ++lane)
    if (maximum[lane] == statistics.maximum)
      statistics.argmax = std::min(statistics.argmax, argmax[lane]);
  return statistics;
}

// Returns the first token at which the cumulative sum of `weights` exceeds `mass`.
int32_t sample_token(const float* weights, int64_t vocabulary_size, double mass) {
  int64_t token = 0;
  for (float block_mass;
       token + kLanes < vocabulary_size && (block_mass = reduce_sum(load(weights + token))) <= mass;
       token += kLanes)
    mass -= block_mass;
  while (token + 1 < vocabulary_size && (mass -= weights[token]) >= 0) ++token;
  return token;
}

}  // namespace

void compute_cross_entropy(Tensor logits, Tensor targets, Tensor keys, float smoothing,
                           Tensor losses, Tensor draft) {
  const int64_t vocabulary_size = logits.columns;
  const int32_t *target_ids = targets.get_ints(), *row_keys = keys.get_ints();
  int32_t* draft_ids = draft.get_ints();
  float* row_losses = losses.get_floats();
  require(std::all_of(target_ids, target_ids + logits.rows,
                      [=](int32_t token) { return token < vocabulary_size; }),
          "a target token is outside the vocabulary");
  dispatch_element_type(logits, {}, [&](auto element) {
    using T = decltype(element);
    parallel_for(logits.rows, logits.rows * vocabulary_size, [=](int64_t r) {
      T* logit_row = logits.get_row<T>(r);
      float* row = get_scratch(vocabulary_size);
      const int32_t target = target_ids[r];
      const RowStatistics statistics = load_row(logit_row, vocabulary_size, row);
      const float target_logit =
          (1 - smoothing) * row[std::max(target, 0)] + smoothing * statistics.sum / vocabulary_size;
      const float exp_sum = exponentiate(row, vocabulary_size, statistics.maximum);
      draft_ids[r] = row_keys
                         ? sample_token(row, vocabulary_size, to_uniform(row_keys[r]) * exp_sum)
                         : statistics.argmax;
      if (target < 0) {
        row_losses[r] = 0;
        std::fill_n(logit_row, vocabulary_size, T{});
        return;
      }
      row_losses[r] = statistics.maximum + std::log(exp_sum) - target_logit;
      row[target] -= (1 - smoothing) * exp_sum;
      const float inverse_sum = 1 / exp_sum, uniform_mass = smoothing / vocabulary_size;
      for (int64_t c = 0; c < vocabulary_size; c += kLanes)
        store(logit_row + c, load(row + c) * inverse_sum - uniform_mass);
    });
  });
}

}  // namespace srcmtm
