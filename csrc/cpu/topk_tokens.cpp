// The k most probable tokens of each row of float32 logits.
#include <cmath>

#include "ops.h"
#include "parallel.h"
#include "softmax.h"

namespace srcmtm {

void topk_tokens(Tensor logits, Tensor bias, Tensor scored_tokens, Tensor token_ids,
                 Tensor log_probs, Tensor scored_log_probs) {
  const int64_t vocabulary_size = logits.check_dtype(DType::kFloat32).columns,
                k = token_ids.check_dtype(DType::kInt32).columns;
  require(k > 0 && log_probs.check_dtype(DType::kFloat32).columns == k,
          "token_ids and log_probs must have the same, positive column count");
  const int32_t* scored_ids = scored_tokens.get_ints();
  const float* biases = bias.get_floats();
  float* scored_outputs = scored_log_probs.get_floats();
  parallel_for(logits.rows, logits.rows * vocabulary_size, [=](int64_t r) {
    float *row = get_scratch(vocabulary_size), *scores = log_probs.get_row<float>(r);
    for (int64_t c = 0; c < vocabulary_size; c += kLanes)
      store(row + c, load(logits.get_row<float>(r) + c) + load(biases + c));
    TopK(token_ids.get_row<int32_t>(r), scores, k).reset().push(row, vocabulary_size, 0);
    const float scored_logit =
        scored_ids ? row[std::clamp<int64_t>(scored_ids[r], 0, vocabulary_size - 1)] : 0;
    const float log_sum = *scores + std::log(exponentiate(row, vocabulary_size, *scores));
    for (int64_t rank = 0; rank < k; ++rank) scores[rank] -= log_sum;
    if (scored_ids) scored_outputs[r] = scored_logit - log_sum;
  });
}

}  // namespace srcmtm
