// One side of a corpus and its parameters, which srcmtm/alignment/parameters.py documents.
#pragma once

#include <cstdint>

namespace srcmtm::alignment {

// Each jump distance up to kMaxJump has a bucket. Longer jumps share the bucket kFarJump.
constexpr int kMaxJump = 7;
constexpr int kFarJump = 2 * kMaxJump + 1;
constexpr int kJumpBuckets = kFarJump + 1;
constexpr int kMaxPhraseLength = 4;
constexpr int kFertilityCount = 10;
constexpr int kMaxDistortion = 31, kDistortionBuckets = 2 * kMaxDistortion + 1;

// Counts are fixed-point, so their sums do not depend on the order of the threads' additions.
using Count = int64_t;
constexpr float kCountUnit = 1 << 24;

inline void add_count(Count& total, float weight) {
  __atomic_fetch_add(&total, Count(weight * kCountUnit), __ATOMIC_RELAXED);
}

template <class T>
struct MatrixView {
  T* data = nullptr;
  int64_t rows = 0, width = 0;

  T* operator[](int64_t row) const { return data + row * width; }
  int64_t size() const { return rows * width; }
};

// Indexed from 1, like PositionMatrix.
struct SentenceView {
  const int32_t* first;
  int length;

  int32_t operator[](int position) const { return first[position - 1]; }
};

struct EncodedText {
  const int32_t* word_ids;
  const int64_t* offsets;

  SentenceView operator[](int64_t sentence) const {
    return {word_ids + offsets[sentence], int(offsets[sentence + 1] - offsets[sentence])};
  }
};

// How often `word` follows `previous` inside a phrase that `source` emits.
struct PhraseBigram {
  int32_t previous, source, word, count;
};

struct LanguageParams {
  EncodedText text;
  // Indexed by word id.
  MatrixView<const int32_t> form_ids;
  MatrixView<const float> conditioning_factors, emission_factors;
  const float* null_probabilities;
  const uint64_t* bigram_masks;
  const int32_t* class_ids;
  // For the direction in which this language is the source.
  MatrixView<const float> jumps, phrase_lengths, fertilities, distortions;
  MatrixView<const int32_t> phrase_bigrams;  // Each row is a PhraseBigram. The rows are sorted.

  MatrixView<Count> null_counts, jump_counts, phrase_length_counts, fertility_counts,
      distortion_counts;
};

}  // namespace srcmtm::alignment
