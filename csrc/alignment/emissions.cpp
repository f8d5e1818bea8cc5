#include "emissions.h"

namespace srcmtm::alignment {

void EmissionModel::compute_probabilities(SentenceView sources, SentenceView targets,
                                          PositionMatrix& forward, PositionMatrix& reverse) {
  const int table_count = tables_.size();
  for (PositionMatrix* matrix : {&values_[0], &forward_by_source_, &reverse})
    matrix->clear(sources.length, targets.length);
  by_target_.clear(1, targets.length);
  for (int table_index = 0; table_index < table_count; ++table_index) {
    look_up_values(table_index, sources, targets);
    add_term(table_index, sources, targets, &values_[0],
             &values_[tables_[table_index]->channel_count - 1], reverse);
  }
  if (source_.bigram_masks) {
    compare_spellings(sources, targets);
    add_term(table_count, sources, targets, &values_[0], &values_[0], reverse);
  }
  add_term(table_count + 1, sources, targets, nullptr, nullptr, reverse);
  forward.assign_transposed(forward_by_source_);
}

// Atomic additions stall on cache misses, so all addresses are prefetched first.
void EmissionModel::accumulate_counts(SentenceView sources, SentenceView targets,
                                      const PositionMatrix& weights, float threshold, int channel) {
  additions_.clear();
  weights.for_each_above(threshold, [&](int i, int j) {
    for (size_t table_index = 0; table_index < tables_.size(); ++table_index) {
      const PairTable::Row row(*tables_[table_index], source_.form_ids[sources[i]][table_index]);
      Count* total = tables_[table_index]->get_count_pointer(
          row.find_slot(target_.form_ids[targets[j]][table_index]), channel);
      __builtin_prefetch(total, 1);
      additions_.push_back({total, weights[i][j]});
    }
  });
  for (const auto& [total, weight] : additions_)
    if (total) add_count(*total, weight);
}

void EmissionModel::look_up_values(int table_index, SentenceView sources, SentenceView targets) {
  const PairTable& table = *tables_[table_index];
  target_forms_.resize(targets.length + 1);
  int32_t* form_ids = target_forms_.data();
  for (int j = 1; j <= targets.length; ++j) form_ids[j] = target_.form_ids[targets[j]][table_index];
  if (table.channel_count == 2) values_[1].clear(sources.length, targets.length);
  for (int i = 1; i <= sources.length; ++i) {
    const PairTable::Row row(table, source_.form_ids[sources[i]][table_index]);
    const PairTable::Row next_row(
        table, source_.form_ids[sources[std::min(i + 1, sources.length)]][table_index]);
    for (int j = 1; j <= targets.length; ++j) table.prefetch(next_row.get_home_slot(form_ids[j]));
    float* first_channel = values_[0][i];
    if (table.channel_count == 1) {
      const float* values = table.get_values(0);
      for (int j = 1; j <= targets.length; ++j)
        first_channel[j] = values[row.find_slot(form_ids[j])];
      continue;
    }
    float* second_channel = values_[1][i];
    for (int j = 1; j <= targets.length; ++j) {
      const float* entry = table.get_values(row.find_slot(form_ids[j]));
      first_channel[j] = entry[0], second_channel[j] = entry[1];
    }
  }
}

// A bigram mask has one bit per hashed character bigram. The similarity is the Dice coefficient of
// two masks, minus the level that unrelated words reach by chance.
void EmissionModel::compare_spellings(SentenceView sources, SentenceView targets) {
  constexpr float kChanceSimilarity = 0.4f;
  target_masks_.resize(targets.length + 1);
  uint64_t* target_masks = target_masks_.data();
  float* bigram_counts = by_target_[0];
  for (int j = 1; j <= targets.length; ++j)
    bigram_counts[j] = __builtin_popcountll(target_masks[j] = target_.bigram_masks[targets[j]]);
  for (int i = 1; i <= sources.length; ++i) {
    const uint64_t source_mask = source_.bigram_masks[sources[i]];
    float* row = values_[0][i];
    for (int j = 1; j <= targets.length; ++j)
      row[j] = __builtin_popcountll(source_mask & target_masks[j]);
  }
  for (int i = 1; i <= sources.length; ++i) {
    const float bigram_count = std::max(__builtin_popcountll(source_.bigram_masks[sources[i]]), 1);
    float* row = values_[0][i];
    for (int j = 0; j < values_[0].width; j += kLanes) {
      const Floats dice = 2 * load(row + j) / (load(bigram_counts + j) + bigram_count);
      const Floats similarity =
          select_max(dice - kChanceSimilarity, Floats{}) * (1 / (1 - kChanceSimilarity));
      store(row + j, similarity * similarity);
    }
  }
}

void EmissionModel::add_term(int term, SentenceView sources, SentenceView targets,
                             const PositionMatrix* forward_values,
                             const PositionMatrix* reverse_values, PositionMatrix& reverse) {
  float *target_conditioning = by_target_[1], *target_emission = by_target_[2];
  for (int j = 1; j <= targets.length; ++j) {
    target_conditioning[j] = target_.conditioning_factors[targets[j]][term];
    target_emission[j] = target_.emission_factors[targets[j]][term];
  }
  for (int i = 1; i <= sources.length; ++i) {
    const float source_conditioning = source_.conditioning_factors[sources[i]][term],
                source_emission = source_.emission_factors[sources[i]][term];
    float *forward_row = forward_by_source_[i], *reverse_row = reverse[i];
    for (int j = 0; j < reverse.width; j += kLanes) {
      accumulate_into(forward_row + j,
                      source_conditioning * load(target_emission + j) *
                          (forward_values ? load((*forward_values)[i] + j) : broadcast(1)));
      accumulate_into(reverse_row + j,
                      source_emission * load(target_conditioning + j) *
                          (reverse_values ? load((*reverse_values)[i] + j) : broadcast(1)));
    }
  }
}

}  // namespace srcmtm::alignment
