// The values and counts of a model's pairs of word forms.
#pragma once

#include <vector>

#include "cpu/simd.h"
#include "huge_vector.h"
#include "language.h"

namespace srcmtm::alignment {

// Sorted by source. A pair has one value for both directions, or one for each.
struct FormPairs {
  const int32_t *sources, *targets;
  MatrixView<const float> values;
};

// One linear-probing hash table per source form. A probe ends at its key or at an empty slot, whose
// value is 0, so a missing pair needs no branch.
class PairTable {
 public:
  class Row {
   public:
    Row(const PairTable& table, int32_t source)
        : keys_(table.keys_.data()),
          offset_(table.row_offsets_[source]),
          bucket_count_(table.bucket_counts_[source]) {}

    int64_t get_home_slot(int32_t target) const {
      return offset_ + hash_to_bucket(target, bucket_count_);
    }

    int64_t find_slot(int32_t target) const {
      for (int64_t slot = get_home_slot(target);; slot += kLanes)
        if (const uint32_t mask = mask_equal_to_either(keys_ + slot, target, kEmpty))
          return slot + __builtin_ctz(mask);
    }

   private:
    const int32_t* keys_;
    int64_t offset_;
    uint32_t bucket_count_;
  };

  PairTable(const FormPairs& pairs, int32_t source_form_count, bool update_counts,
            int thread_count);

  void prefetch(int64_t slot) const {
    __builtin_prefetch(&keys_[slot]), __builtin_prefetch(get_values(slot));
  }
  const float* get_values(int64_t slot) const { return &values_[slot * channel_count]; }
  Count* get_count_pointer(int64_t slot, int channel) {
    return keys_[slot] == kEmpty ? nullptr : &counts_[slot * channel_count + channel];
  }
  void read_counts(const FormPairs& pairs, float* out, int thread_count) const;

  const int channel_count;

 private:
  static constexpr int32_t kEmpty = -1;

  static uint32_t hash_to_bucket(int32_t target, uint32_t bucket_count) {
    return uint64_t(uint32_t(target) * 0x9e3779b1u) * bucket_count >> 32;
  }

  std::vector<int64_t> row_offsets_;
  std::vector<uint32_t> bucket_counts_;
  HugeVector<int32_t> keys_;
  HugeVector<float> values_;
  HugeVector<Count> counts_;
};

// Model 1's initial counts, from uniform probabilities, for a chunk of source forms.
struct Cooccurrences {
  std::vector<int32_t> sources, targets;
  std::vector<float> values;  // Forward and reverse, or their geometric mean in one channel.
};

struct TextWithForms {
  EncodedText text;
  const int32_t* form_ids;
  int32_t form_count;
};

std::vector<Cooccurrences> count_cooccurrences(TextWithForms source, TextWithForms target,
                                               int64_t sentence_count, int min_cooccurrences,
                                               int channel_count, int thread_count);

}  // namespace srcmtm::alignment
