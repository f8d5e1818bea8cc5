#include "pair_table.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace srcmtm::alignment {

PairTable::PairTable(const FormPairs& pairs, int32_t source_form_count, bool update_counts,
                     int thread_count)
    : channel_count(pairs.values.width),
      row_offsets_(source_form_count + 1),
      bucket_counts_(source_form_count) {
  std::vector<int64_t> pair_offsets(source_form_count + 1);
  for (int64_t pair = 0; pair < pairs.values.rows; ++pair) ++pair_offsets[pairs.sources[pair] + 1];
  std::partial_sum(pair_offsets.begin(), pair_offsets.end(), pair_offsets.begin());

  // Probing does not wrap around: a row ends with an empty slot after its last occupied one.
#pragma omp parallel for schedule(dynamic, 64) num_threads(thread_count)
  for (int32_t source = 0; source < source_form_count; ++source) {
    thread_local std::vector<int32_t> bucket_sizes;
    bucket_counts_[source] = (pair_offsets[source + 1] - pair_offsets[source]) * 3 / 2;
    bucket_sizes.assign(bucket_counts_[source], 0);
    for (int64_t pair = pair_offsets[source]; pair < pair_offsets[source + 1]; ++pair)
      ++bucket_sizes[hash_to_bucket(pairs.targets[pair], bucket_counts_[source])];
    int32_t overflow = 0;
    for (int32_t bucket_size : bucket_sizes) overflow = std::max(overflow + bucket_size - 1, 0);
    row_offsets_[source + 1] = bucket_counts_[source] + overflow + 1;
  }
  std::partial_sum(row_offsets_.begin(), row_offsets_.end(), row_offsets_.begin());
  keys_.assign(row_offsets_.back() + kLanes, kEmpty);
  values_.resize(row_offsets_.back() * channel_count);
  counts_.resize(update_counts ? values_.size() : 0);

#pragma omp parallel for schedule(dynamic, 64) num_threads(thread_count)
  for (int32_t source = 0; source < source_form_count; ++source)
    for (int64_t pair = pair_offsets[source]; pair < pair_offsets[source + 1]; ++pair) {
      int64_t slot =
          row_offsets_[source] + hash_to_bucket(pairs.targets[pair], bucket_counts_[source]);
      while (keys_[slot] != kEmpty) ++slot;
      keys_[slot] = pairs.targets[pair];
      for (int channel = 0; channel < channel_count; ++channel)
        values_[slot * channel_count + channel] = pairs.values[pair][channel];
    }
}

void PairTable::read_counts(const FormPairs& pairs, float* out, int thread_count) const {
  require(!counts_.empty(), "this PairTable was created without counts");
#pragma omp parallel for num_threads(thread_count)
  for (int64_t pair = 0; pair < pairs.values.rows; ++pair) {
    const int64_t slot = Row(*this, pairs.sources[pair]).find_slot(pairs.targets[pair]);
    for (int channel = 0; channel < channel_count; ++channel)
      out[pair * channel_count + channel] = counts_[slot * channel_count + channel] / kCountUnit;
  }
}

// Processes one source form at a time through an inverted index of sentences, so that only the
// pairs with at least `min_cooccurrences` use memory.
std::vector<Cooccurrences> count_cooccurrences(TextWithForms source, TextWithForms target,
                                               int64_t sentence_count, int min_cooccurrences,
                                               int channel_count, int thread_count) {
  const int64_t token_count = source.text.offsets[sentence_count];
  std::vector<int64_t> form_offsets(source.form_count + 2);
  for (int64_t token = 0; token < token_count; ++token)
    ++form_offsets[source.form_ids[source.text.word_ids[token]] + 2];
  std::partial_sum(form_offsets.begin(), form_offsets.end(), form_offsets.begin());
  std::vector<int32_t> occurrences(token_count);
  for (int64_t sentence = 0; sentence < sentence_count; ++sentence)
    for (int64_t token = source.text.offsets[sentence]; token < source.text.offsets[sentence + 1];
         ++token)
      occurrences[form_offsets[source.form_ids[source.text.word_ids[token]] + 1]++] = sentence;

  struct PairStatistics {
    double forward, reverse;
    int32_t sentence_count, last_sentence;
  };
  constexpr int kFormsPerChunk = 16, kPrefetchDistance = 4;
  std::vector<Cooccurrences> chunks((source.form_count + kFormsPerChunk - 1) / kFormsPerChunk);
#pragma omp parallel num_threads(thread_count)
  {
    std::vector<PairStatistics> statistics(target.form_count, {0, 0, 0, -1});
    std::vector<int32_t> touched(target.form_count + 1);
#pragma omp for schedule(dynamic)
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk)
      for (int32_t form = chunk * kFormsPerChunk;
           form < std::min<int64_t>((chunk + 1) * kFormsPerChunk, source.form_count); ++form) {
        int32_t touched_count = 0;
        for (int64_t index = form_offsets[form]; index < form_offsets[form + 1]; ++index) {
          const int32_t later_sentence =
              occurrences[std::min(index + 2 * kPrefetchDistance, token_count - 1)];
          __builtin_prefetch(source.text.offsets + later_sentence);
          __builtin_prefetch(target.text.offsets + later_sentence);
          const SentenceView next =
              target.text[occurrences[std::min(index + kPrefetchDistance, token_count - 1)]];
          __builtin_prefetch(next.first);
          __builtin_prefetch(next.first + next.length);
          const int32_t sentence = occurrences[index];
          const SentenceView words = target.text[sentence];
          const double forward = 1.0 / (source.text[sentence].length + 1),
                       reverse = 1.0 / (words.length + 1);
          for (int j = 1; j <= words.length; ++j) {
            const int32_t target_form = target.form_ids[words[j]];
            PairStatistics& pair = statistics[target_form];
            touched[touched_count] = target_form, touched_count += pair.sentence_count == 0;
            pair = {pair.forward + forward, pair.reverse + reverse,
                    pair.sentence_count + (pair.last_sentence != sentence), sentence};
          }
        }
        Cooccurrences& out = chunks[chunk];
        for (int32_t n = 0; n < touched_count; ++n) {
          const PairStatistics pair = std::exchange(statistics[touched[n]], {0, 0, 0, -1});
          if (pair.sentence_count < min_cooccurrences) continue;
          out.sources.push_back(form), out.targets.push_back(touched[n]);
          out.values.push_back(channel_count == 1 ? std::sqrt(pair.forward * pair.reverse)
                                                  : pair.forward);
          if (channel_count == 2) out.values.push_back(pair.reverse);
        }
      }
  }
  return chunks;
}

}  // namespace srcmtm::alignment
