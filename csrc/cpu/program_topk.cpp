// The topk_tokens step: fuses the output projection and softmax, by blocks of the vocabulary.
#include <cmath>

#include "parallel.h"
#include "program.h"
#include "shortlist_matmul.h"
#include "softmax.h"

namespace srcmtm {
namespace {

// Per-row online softmax and top-k state over one thread's slice of the vocabulary.
class PartialSoftmax {
 public:
  PartialSoftmax(float* memory, int64_t k) : memory_(memory), k_(k) {}
  static int64_t get_floats_per_row(int64_t k) { return 2 * k + 3; }

  float* get_values(int64_t row) const { return memory_ + row * get_floats_per_row(k_); }
  int32_t* get_indices(int64_t row) const {
    return reinterpret_cast<int32_t*>(get_values(row) + k_);
  }
  int32_t& get_scored_index(int64_t row) const { return get_indices(row)[k_]; }
  float& get_scored_logit(int64_t row) const { return get_values(row)[2 * k_ + 1]; }
  // The sum of e^(logit - maximum).
  float& get_exp_sum(int64_t row) const { return get_values(row)[2 * k_ + 2]; }
  TopK get_topk(int64_t row) const { return {get_indices(row), get_values(row), k_}; }

  void clear(int64_t row, int32_t scored_index) const {
    get_topk(row).reset();
    get_scored_index(row) = scored_index, get_scored_logit(row) = -kInfinity, get_exp_sum(row) = 0;
  }

  // Overwrites the logits.
  void update(int64_t r, float* logits, int64_t columns, int64_t first_index) const {
    const int64_t scored_index = get_scored_index(r) - first_index;
    if (0 <= scored_index && scored_index < columns)
      get_scored_logit(r) = std::max(get_scored_logit(r), logits[scored_index]);
    const float previous_maximum = *get_values(r);
    get_topk(r).push(logits, columns, first_index);
    if (*get_values(r) == -kInfinity) return;
    if (*get_values(r) != previous_maximum)
      get_exp_sum(r) *= std::exp(previous_maximum - *get_values(r));
    get_exp_sum(r) += exponentiate(logits, columns, *get_values(r));
  }

  void update(const EncodedMatrix& input, Range rows, const PackedMatrix& weights,
              Range panels) const {
    constexpr int64_t kBlockColumns = 256, kStride = kBlockColumns + 16;
    float* logits = get_scratch(rows.size() * kStride);
    for (int64_t panel = panels.begin; panel < panels.end; panel += kBlockColumns / kPanelWidth) {
      const Range block{panel, std::min(panel + kBlockColumns / kPanelWidth, panels.end)};
      weights.multiply(input, rows, block, Activation::kNone, logits, kStride);
      for (int64_t r = rows.begin; r < rows.end; ++r)
        update(r, logits + (r - rows.begin) * kStride, weights.count_columns(block),
               panel * kPanelWidth);
    }
  }

 private:
  float* memory_;
  int64_t k_;
};

// Restricts `rows` to the tokens shortlist_ids[shortlist_range], which are sorted.
void update_from_shortlist(const PartialSoftmax& partial, const EncodedMatrix& input, Range rows,
                           const PackedWeights& weights, const int32_t* shortlist_ids,
                           Range shortlist_range, int64_t input_rows) {
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    int32_t& scored_index = partial.get_scored_index(r);
    const int32_t* position = std::lower_bound(shortlist_ids + shortlist_range.begin,
                                               shortlist_ids + shortlist_range.end, scored_index);
    scored_index = position < shortlist_ids + shortlist_range.end && *position == scored_index
                       ? position - shortlist_ids
                       : -1;
  }
  const ShortlistWeights shortlist{weights.rows, weights.bias.get_floats(),
                                   shortlist_ids + shortlist_range.begin, shortlist_range.size(),
                                   input_rows};
  const int64_t padded_count = round_up(shortlist_range.size(), kLanes);
  float* logits = get_scratch(kLanes * padded_count);
  for (int64_t first = rows.begin; first < rows.end; first += kLanes) {
    const Range block{first, std::min(first + kLanes, rows.end)};
    multiply_shortlist(input, block, shortlist, logits);
    for (int64_t r = block.begin; r < block.end; ++r)
      partial.update(r, logits + (r - first) * padded_count, padded_count, shortlist_range.begin);
  }
}

}  // namespace

void Program::topk_tokens(Operand hidden, std::shared_ptr<PackedWeights> weights, Operand shortlist,
                          Operand shortlist_offsets, Operand scored_tokens, Operand token_ids,
                          Operand log_probs, Operand scored_log_probs) {
  if (shortlist.buffer < 0) register_weights(weights.get(), weights->panels.get_byte_size());
  const auto run = [=](const ThreadContext& context) {
    const Range rows = context.get_matmul_rows(hidden);
    const Tensor top_tokens = context[token_ids], scores = context[log_probs];
    const int64_t k = top_tokens.columns,
                  partial_size = rows.size() * PartialSoftmax::get_floats_per_row(k);
    const bool is_shared = context.splits_weights;
    const int partial_index = is_shared ? context.thread_index : 0,
              partial_count = is_shared ? context.team_size : 1;
    thread_local std::vector<float> thread_scratch;
    std::vector<float>& memory = is_shared ? *context.team_scratch : thread_scratch;
    if (partial_index == 0) memory.resize(partial_count * partial_size);
    if (is_shared) context.synchronize_team();
    const auto get_partial = [&](int thread) {
      return PartialSoftmax(memory.data() + thread * partial_size, k);
    };
    const PartialSoftmax partial = get_partial(partial_index);
    const int32_t *scored_ids = context[scored_tokens].get_ints(),
                  *shortlist_ids = context[shortlist].get_ints();
    for (int64_t r = 0; r < rows.size(); ++r)
      partial.clear(r, scored_ids ? scored_ids[rows.begin + r] : -1);

    thread_local EncodedMatrix input;
    input.encode_input(context[hidden], rows, weights->panels);
    if (!shortlist_ids)
      partial.update(input, {0, rows.size()}, weights->panels,
                     context.get_thread_columns({0, weights->panels.get_panel_count()}));
    const AttentionBounds* bounds = context.get_bounds(hidden.layout);
    for (int64_t c = context.candidate_range.begin;
         shortlist_ids && c < context.candidate_range.end; ++c) {
      const int32_t source = context.candidates.sources[c],
                    *offsets = context[shortlist_offsets].get_ints() + source;
      const int64_t first_row = bounds[c].query_begin, begin = std::max(first_row, rows.begin);
      while (c + 1 < context.candidate_range.end && context.candidates.sources[c + 1] == source)
        ++c;
      const int64_t end = std::min<int64_t>(bounds[c].query_end, rows.end);
      const Range shortlist_range = context.get_thread_columns({offsets[0], offsets[1]});
      if (begin < end && shortlist_range.size())
        update_from_shortlist(partial, input, {begin - rows.begin, end - rows.begin}, *weights,
                              shortlist_ids, shortlist_range, bounds[c].query_end - first_row);
    }
    if (is_shared) context.synchronize_team();

    const Range merged = context.get_thread_columns({0, rows.size()});
    for (int64_t r = merged.begin; r < merged.end; ++r) {
      int32_t* indices = top_tokens.get_row<int32_t>(rows.begin + r);
      float* values = scores.get_row<float>(rows.begin + r);
      TopK topk = TopK(indices, values, k).reset();
      for (int thread = 0; thread < partial_count; ++thread)
        for (int64_t rank = 0; rank < k; ++rank)
          topk.push(get_partial(thread).get_values(r)[rank],
                    get_partial(thread).get_indices(r)[rank]);
      float exp_sum = 0, scored_logit = -kInfinity;
      for (int thread = 0; thread < partial_count; ++thread) {
        exp_sum += get_partial(thread).get_exp_sum(r) *
                   std::exp(*get_partial(thread).get_values(r) - *values);
        scored_logit = std::max(scored_logit, get_partial(thread).get_scored_logit(r));
      }
      const float log_sum = *values + std::log(exp_sum);
      for (int64_t rank = 0; rank < k; ++rank) {
        values[rank] -= log_sum;
        if (shortlist_ids) indices[rank] = shortlist_ids[indices[rank]];
      }
      if (scored_ids)
        context[scored_log_probs].get_floats()[rows.begin + r] = scored_logit - log_sum;
    }
  };
  steps_.push_back({hidden, false, run});
}

}  // namespace srcmtm
