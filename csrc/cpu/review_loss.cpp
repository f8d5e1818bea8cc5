// The review head, its binary cross-entropy and their gradients.
#include <cmath>

#include "ops.h"
#include "parallel.h"

namespace srcmtm {

void compute_review_loss(Tensor hidden, Tensor weight, Tensor bias, Tensor draft, Tensor targets,
                         Tensor d_logits, Tensor partials) {
  const int64_t width = hidden.columns;
  const float *weights = weight.get_floats(), bias_value = *bias.get_floats();
  const int32_t *draft_ids = draft.get_ints(), *target_ids = targets.get_ints();
  float* row_gradients = d_logits.get_floats();
  require(partials.columns >= width + 3,
          "partials must have width + 3 columns: d_weight, d_bias, loss, correct count");
  dispatch_element_type(hidden, {}, [&](auto element) {
    parallel_for_chunks(hidden, partials, [=](float* d_weight, int64_t begin, int64_t end) {
      float &d_bias = d_weight[width], &loss = d_weight[width + 1],
            &correct_count = d_weight[width + 2];
      for (int64_t r = begin; r < end; ++r) {
        row_gradients[r] = 0;
        if (target_ids[r] < 0) continue;
        const auto* row = hidden.get_row<decltype(element)>(r);
        Floats products{};
        for (int64_t c = 0; c < width; c += kLanes) products += load(row + c) * load(weights + c);
        const float logit = reduce_sum(products) + bias_value;
        const bool is_correct = draft_ids[r] == target_ids[r];
        const float negative_margin = is_correct ? -logit : logit;
        const float gradient = (is_correct ? -1.0f : 1.0f) / (1.0f + std::exp(-negative_margin));
        loss += std::max(negative_margin, 0.0f) + std::log1p(std::exp(-std::fabs(negative_margin)));
        correct_count += (logit > 0) == is_correct;
        d_bias += row_gradients[r] = gradient;
        for (int64_t c = 0; c < width; c += kLanes)
          accumulate_into(d_weight + c, load(row + c) * gradient);
      }
    });
  });
}

}  // namespace srcmtm
