// The CTC loss and Viterbi alignment. Each row of `emissions` and `occupancy` is a slot, with one
// column per target token of its sentence, and then one for the blank.
#include "ctc.h"

#include <cmath>

#include "parallel.h"
#include "softmax.h"

namespace srcmtm::ctc {
namespace {

constexpr float kLogZero = -1e30f;  // reference.LOG_ZERO

struct CtcSentence {
  int64_t first_slot, slot_count;
  const int32_t* targets;
  int64_t length;

  int32_t get_symbol(int64_t column, int32_t blank_id) const {
    return column < length ? targets[column] : blank_id;
  }
};

// Calls `body` for each sentence that has slots, and fewer targets than `emissions` has columns.
template <class Body>
void for_each_sentence(const Tensor& emissions, const Tensor& slot_offsets, const Tensor& targets,
                       const Tensor& target_offsets, const Body& body) {
  const RaggedOffsets slot_ranges(slot_offsets, emissions.check_dtype(DType::kFloat32).rows);
  const RaggedOffsets target_ranges(target_offsets, targets.columns);
  const int32_t* target_ids = targets.get_ints();
  parallel_for(
      slot_ranges.get_sentence_count(), emissions.rows * emissions.columns, [&](int64_t i) {
        if (slot_ranges.get_length(i) > 0 && target_ranges.get_length(i) < emissions.columns)
          body(i,
               CtcSentence{slot_ranges.get_begin(i), slot_ranges.get_length(i),
                           target_ids + target_ranges.get_begin(i), target_ranges.get_length(i)});
      });
}

// Scores grow with the sentence length, so they are doubles. Differences need only floats.
double compute_log_add_exp(double a, double b) {
  const float difference = std::abs(a - b);
  const double maximum = std::max(a, b);
  return difference > 17 ? maximum : maximum + std::log(1 + std::exp(-difference));
}

// Runs the trellis recursion, and returns the scores of all paths reduced with `combine`. Calls
// visit(slot, column, token score before the slot's emission, backpointer) for each cell. A
// backpointer holds how many states the best path advanced: bit 0 into the blank before the token,
// and bits 1 and 2 into the token.
template <bool Backward, class Combine, class Visit>
double run_trellis(const Tensor& emissions, const CtcSentence& sentence, Combine combine,
                   Visit visit) {
  const int64_t length = sentence.length;
  std::vector<double> blank_scores(length + 1, kLogZero), token_scores(length, kLogZero);
  blank_scores[0] = 0;
  for (int64_t step = 0; step < sentence.slot_count; ++step) {
    const int64_t slot = Backward ? sentence.slot_count - 1 - step : step;
    const float* emission_row = emissions.get_row<float>(sentence.first_slot + slot);
    double left_score = kLogZero;
    for (int64_t j = 0; j <= length; ++j) {
      const double blank_score = blank_scores[j], blank_arrival = combine(blank_score, left_score);
      const int from_left = left_score > blank_score;
      blank_scores[j] = blank_arrival + emission_row[length];
      if (j == length) {
        visit(slot, length, double(kLogZero), from_left);
        break;
      }
      const int64_t column = Backward ? length - 1 - j : j;
      const bool can_skip_blank =
          j && sentence.targets[column] != sentence.targets[column + (Backward ? 1 : -1)];
      const double entering = can_skip_blank ? blank_arrival : blank_score,
                   token_arrival = combine(token_scores[j], entering);
      const int advance = entering > token_scores[j] ? 1 + (can_skip_blank && from_left) : 0;
      visit(slot, column, token_arrival, from_left | advance << 1);
      left_score = std::exchange(token_scores[j], token_arrival + emission_row[column]);
    }
  }
  return length ? combine(blank_scores[length], token_scores[length - 1]) : blank_scores[0];
}

// Rounded to T like the logits of the matmul, so that the two agree.
template <class T>
float compute_logit(const T* hidden, const T* weight, int64_t width) {
  Floats sums{};
  for (int64_t c = 0; c < width; c += kLanes) sums += load(hidden + c) * load(weight + c);
  T rounded[kLanes];
  store(rounded, broadcast(reduce_sum(sums)));
  return load(rounded)[0];
}

// Copies the logits to `row` as float32, and returns their maximum.
template <class T>
float upcast_row(const T* logits, int64_t column_count, float* row) {
  Floats maximum = broadcast(-kInfinity);
  for (int64_t c = 0; c < column_count; c += kLanes) {
    const Floats values = load(logits + c);
    store(row + c, values);
    maximum = select_max(values, maximum);
  }
  return reduce_max(maximum);
}

}  // namespace

void compute_emissions(Tensor hidden, Tensor weight, Tensor forced, Tensor slot_offsets,
                       Tensor targets, Tensor target_offsets, int blank_id, Tensor emissions) {
  const RaggedOffsets target_ranges(target_offsets, targets.columns);
  require(
      std::all_of(
          targets.get_ints() + target_ranges.get_begin(0),
          targets.get_ints() + target_ranges.get_begin(target_ranges.get_sentence_count()),
          [=](int32_t token) { return token >= 0 && token < weight.rows && token != blank_id; }),
      "a reference token is the blank, or is outside the vocabulary");
  const int32_t* forced_ids = forced.get_ints();
  dispatch_element_type(hidden, {weight}, [&](auto element) {
    using T = decltype(element);
    const auto process_sentence = [&](int64_t, const CtcSentence& sentence) {
      for (int64_t r = sentence.first_slot; r < sentence.first_slot + sentence.slot_count; ++r)
        for (int64_t column = 0; column <= sentence.length; ++column) {
          const int32_t symbol = sentence.get_symbol(column, blank_id);
          emissions.get_row<float>(r)[column] =
              forced_ids && forced_ids[r] >= 0 && forced_ids[r] != symbol
                  ? kLogZero
                  : compute_logit(hidden.get_row<T>(r), weight.get_row<T>(symbol), hidden.columns);
        }
    };
    for_each_sentence(emissions, slot_offsets, targets, target_offsets, process_sentence);
  });
}

void compute_occupancy(Tensor emissions, Tensor slot_offsets, Tensor targets, Tensor target_offsets,
                       Tensor occupancy, Tensor sentence_ids, Tensor losses) {
  int32_t* row_sentence_ids = sentence_ids.get_ints();
  float* row_losses = losses.get_floats();
  const auto add_log_probs = [](double a, double b) { return compute_log_add_exp(a, b); };
  const auto process_sentence = [&](int64_t index, const CtcSentence& sentence) {
    const int64_t first = sentence.first_slot, length = sentence.length;
    std::vector<double> forward(sentence.slot_count * (length + 1));
    const double log_likelihood = run_trellis<false>(
        emissions, sentence, add_log_probs, [&](int64_t slot, int64_t column, double score, int) {
          forward[slot * (length + 1) + column] = score;
        });
    if (log_likelihood < kLogZero / 2) return;
    std::fill_n(row_sentence_ids + first, sentence.slot_count, index);
    std::fill_n(row_losses + first, sentence.slot_count, -log_likelihood / sentence.slot_count);
    float token_mass = 0;  // Of this slot. The blank is visited last, and gets the remainder.
    run_trellis<true>(
        emissions, sentence, add_log_probs, [&](int64_t slot, int64_t column, double score, int) {
          float& posterior = occupancy.get_row<float>(first + slot)[column];
          if (column == length) {
            posterior = 1 - std::exchange(token_mass, 0);
            return;
          }
          const float log_posterior = forward[slot * (length + 1) + column] + score -
                                      log_likelihood +
                                      emissions.get_row<float>(first + slot)[column];
          token_mass += posterior =
              log_posterior < -60 ? 0 : std::exp(log_posterior);  // Denormals are slow.
        });
  };
  for_each_sentence(emissions, slot_offsets, targets, target_offsets, process_sentence);
}

void compute_gradient(Tensor logits, Tensor occupancy, Tensor sentence_ids, Tensor targets,
                      Tensor target_offsets, int blank_id, Tensor losses) {
  const RaggedOffsets target_ranges(target_offsets, targets.columns);
  const int64_t vocabulary_size = logits.columns;
  const int32_t *row_sentence_ids = sentence_ids.get_ints(), *target_ids = targets.get_ints();
  float* row_losses = losses.get_floats();
  dispatch_element_type(logits, {}, [&](auto element) {
    using T = decltype(element);
    parallel_for(logits.rows, logits.rows * vocabulary_size, [&](int64_t r) {
      T* logit_row = logits.get_row<T>(r);
      if (row_sentence_ids[r] < 0) {
        std::fill_n(logit_row, vocabulary_size, T{});
        return;
      }
      float* row = get_scratch(vocabulary_size);
      const float maximum = upcast_row(logit_row, vocabulary_size, row);
      const float exp_sum = exponentiate(row, vocabulary_size, maximum), inverse_sum = 1 / exp_sum;
      row_losses[r] = row_losses[r] + maximum + std::log(exp_sum);
      const float* posteriors = occupancy.get_row<float>(r);
      const int32_t* sentence_targets = target_ids + target_ranges.get_begin(row_sentence_ids[r]);
      const int64_t length = target_ranges.get_length(row_sentence_ids[r]);
      for (int64_t column = 0; column < length; ++column)
        row[sentence_targets[column]] -= posteriors[column] * exp_sum;
      row[blank_id] -= posteriors[length] * exp_sum;
      for (int64_t c = 0; c < vocabulary_size; c += kLanes)
        store(logit_row + c, load(row + c) * inverse_sum);
    });
  });
}

void find_best_path(Tensor emissions, Tensor slot_offsets, Tensor targets, Tensor target_offsets,
                    int blank_id, Tensor aligned) {
  int32_t* symbols = aligned.get_ints();
  const auto backtrack = [&](int64_t, const CtcSentence& sentence) {
    const int64_t length = sentence.length;
    std::vector<uint8_t> backpointers(sentence.slot_count * (length + 1));
    bool ends_in_token = false;  // The last comparison is between the two final states.
    const auto select_larger = [&](double a, double b) { return (ends_in_token = b > a) ? b : a; };
    const double best_score =
        run_trellis<false>(emissions, sentence, select_larger,
                           [&](int64_t slot, int64_t column, double, int backpointer) {
                             backpointers[slot * (length + 1) + column] = backpointer;
                           });
    if (!(best_score > kLogZero / 2)) return;
    int64_t state = 2 * length - ends_in_token;
    for (int64_t slot = sentence.slot_count - 1; slot >= 0; --slot) {
      state = std::max<int64_t>(state, 0);  // Infinite logits can give invalid backpointers.
      const int backpointer = backpointers[slot * (length + 1) + state / 2];
      symbols[sentence.first_slot + slot] = state % 2 ? sentence.targets[state / 2] : blank_id;
      state -= state % 2 ? backpointer >> 1 : backpointer & 1;
    }
  };
  for_each_sentence(emissions, slot_offsets, targets, target_offsets, backtrack);
}

void find_best_symbols(Tensor logits, int blank_id, Tensor best_tokens, Tensor blank_margins) {
  int32_t* best_ids = best_tokens.get_ints();
  float* margins = blank_margins.get_floats();
  dispatch_element_type(logits, {}, [&](auto element) {
    parallel_for(logits.rows, logits.rows * logits.columns, [=](int64_t r) {
      float *row = get_scratch(logits.columns), maximum;
      upcast_row(logits.get_row<decltype(element)>(r), logits.columns, row);
      const float blank_logit = std::exchange(row[blank_id], -kInfinity);
      TopK(best_ids + r, &maximum, 1).reset().push(row, logits.columns, 0);
      margins[r] = blank_logit - maximum;
    });
  });
}

}  // namespace srcmtm::ctc
