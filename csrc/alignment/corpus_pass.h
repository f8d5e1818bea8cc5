// One pass over a range of sentence pairs in both directions, to accumulate counts or to align.
#pragma once

#include "pair_table.h"
#include "symmetrize.h"

namespace srcmtm::alignment {

constexpr int64_t kPairsPerChunk = 128;  // A thread flushes its CountBuffers after each chunk.

enum class AlignmentModel { kIbm1, kHmm, kIbm3, kIbm4 };
// How training couples the two directions.
enum class Coupling { kNone, kProduct, kAgreement };

// srcmtm/alignment/similarity.py documents the fields. `factors` is null without an encoder.
struct EmissionWeights {
  const float* factors = nullptr;
  const int64_t* offsets = nullptr;
  int64_t first_pair = 0;
  float lexical_exponent = 1;
};

struct PassConfig {
  LanguageParams source, target;
  std::vector<PairTable*> tables;
  AlignmentModel model;
  Coupling coupling;
  bool hill_climbing;  // Otherwise a fertility model counts the neighbors of the HMM's path.
  int agreement_steps;
  float null_probability, spurious_probability, min_posterior;
  int thread_count;
  EmissionWeights weights;
};

struct LinkOptions {
  Symmetrization symmetrization;
  float threshold;  // Of the posteriors. If negative, each direction uses its Viterbi path.
};

struct Link {
  int16_t source, target;
  float posterior;
};

// `log_likelihoods` has two elements per pair in [begin, end). Skips pairs with an empty side.
void accumulate_counts(const PassConfig& config, int64_t begin, int64_t end,
                       double* log_likelihoods);
std::vector<Link> align_sentences(const PassConfig& config, LinkOptions options, int64_t begin,
                                  int64_t end, double* log_likelihoods, int32_t* link_counts);

// For a forward path, the gains of all moves, [j][i], and then of all swaps, [j][other].
std::vector<double> compute_gains(const PassConfig& config, int64_t sentence,
                                  const std::vector<int>& path);

}  // namespace srcmtm::alignment
