#include "corpus_pass.h"

#include <cmath>

#include "emissions.h"
#include "fertility.h"
#include "trellis.h"

namespace srcmtm::alignment {
namespace {

// Sets flush-to-zero within a scope: path probabilities often underflow, and denormals are slow.
class FlushDenormals {
#if defined(__AVX2__)
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_;
#endif
};

void compute_ibm1_posteriors(DirectionState& direction) {
  direction.posteriors.clear(direction.target.length, direction.source.length);
  direction.log_likelihood = -direction.target.length * std::log(direction.source.length + 1.0);
  for (int j = 1; j <= direction.target.length; ++j) {
    Floats sums{};
    for (int i = 0; i < direction.emissions.width; i += kLanes)
      sums += load(direction.emissions[j] + i);
    const float sum = reduce_sum(sums) + direction.null_emissions[j];
    for (int i = 0; i < direction.emissions.width; i += kLanes)
      store(direction.posteriors[j] + i, load(direction.emissions[j] + i) * (1 / sum));
    direction.null_posteriors[j] = direction.null_emissions[j] / sum;
    direction.log_likelihood += std::log(sum);
  }
}

template <class Function>
void combine_matrices(PositionMatrix& out, const PositionMatrix& first,
                      const PositionMatrix& second, const Function& function) {
  for (int r = 1; r <= out.rows; ++r)
    for (int c = 0; c < out.width; c += kLanes)
      store(out[r] + c, function(load(first[r] + c), load(second[r] + c)));
}

// One thread's models and buffers. Side 0 is the forward direction, and side 1 the reverse.
class Worker {
 public:
  explicit Worker(const PassConfig& config)
      : config_(config),
        emissions_(config.source, config.target, config.tables),
        directions_{{config.source, config.target}, {config.target, config.source}},
        trellises_{Trellis(directions_[0]), Trellis(directions_[1])},
        fertility_models_{FertilityModel(directions_[0]), FertilityModel(directions_[1])} {}

  bool load_sentence(int64_t sentence) {
    for (DirectionState& direction : directions_) direction.load_sentence(sentence);
    if (!get_forward().source.length || !get_forward().target.length) return false;
    emissions_.compute_probabilities(get_forward().source, get_forward().target,
                                     get_forward().emissions, get_reverse().emissions);
    for (DirectionState& direction : directions_)
      if (direction.source_language.phrase_lengths.width > 1) direction.compute_bigram_factors();
    if (const EmissionWeights& weights = config_.weights; weights.factors) {
      const float* factor = weights.factors + weights.offsets[sentence - weights.first_pair];
      for (DirectionState& direction : directions_)
        for (int j = 1; j <= direction.target.length; ++j)
          for (int i = 0; i <= direction.source.length; ++i) {
            float& emission = i ? direction.emissions[j][i] : direction.null_emissions[j];
            emission = std::pow(emission, weights.lexical_exponent) * *factor++;
          }
    }
    return true;
  }

  void run_e_step(bool update_counts, double* log_likelihoods) {
    const bool is_constrained = config_.coupling == Coupling::kAgreement;
    for (int side = 0; side < 2; ++side) {
      if (config_.model != AlignmentModel::kIbm1)
        trellises_[side].initialize(config_.null_probability);
      if (config_.model == AlignmentModel::kIbm1) {
        compute_ibm1_posteriors(directions_[side]);
      } else if (config_.model == AlignmentModel::kHmm) {
        trellises_[side].run_forward_backward(directions_[side].emissions,
                                              update_counts && !is_constrained);
      } else {
        trellises_[side].run_viterbi();
        fertility_models_[side].initialize(config_.model == AlignmentModel::kIbm4,
                                           config_.spurious_probability);
        if (config_.hill_climbing) fertility_models_[side].run_hill_climbing();
        fertility_models_[side].run_e_step(update_counts);
      }
      log_likelihoods[side] = directions_[side].log_likelihood;
    }
    if (is_constrained) project_to_agreement(update_counts);
    forward_by_source_.assign_transposed(get_forward().posteriors);
  }

  void count_lexical_links() {
    const SentenceView sources = get_forward().source, targets = get_forward().target;
    const auto count_channel = [&](const PositionMatrix& weights, int channel) {
      emissions_.accumulate_counts(sources, targets, weights, config_.min_posterior, channel);
    };
    if (config_.coupling == Coupling::kProduct) {
      combine_matrices(forward_by_source_, forward_by_source_, get_reverse().posteriors,
                       [](Floats a, Floats b) { return a * b; });
    } else {
      count_channel(get_reverse().posteriors, 1);
    }
    count_channel(forward_by_source_, 0);
    for (const DirectionState& direction : directions_)
      for (int j = 1; j <= direction.target.length; ++j)
        if (direction.null_posteriors[j] > config_.min_posterior)
          add_count(*direction.target_language.null_counts[direction.target[j]],
                    direction.null_posteriors[j]);
  }

  void flush() {
    for (int side = 0; side < 2; ++side) trellises_[side].flush(), fertility_models_[side].flush();
  }

  void decode_links(LinkOptions options, std::vector<Link>& out) {
    const PositionMatrix &forward = forward_by_source_, &reverse = get_reverse().posteriors;
    const Symmetrization symmetrization = options.symmetrization;
    const auto get_posterior = [&](int i, int j) {
      return symmetrization == Symmetrization::kForward   ? forward[i][j]
             : symmetrization == Symmetrization::kReverse ? reverse[i][j]
                                                          : (forward[i][j] + reverse[i][j]) / 2;
    };
    const auto append_link = [&](int i, int j) {
      out.push_back({int16_t(i - 1), int16_t(j - 1), get_posterior(i, j)});
    };
    if (symmetrization == Symmetrization::kPosterior) {
      links_.clear(forward.rows, forward.columns);
      combine_matrices(links_, forward, reverse, [](Floats a, Floats b) { return (a + b) / 2; });
      return links_.for_each_above(options.threshold, append_link);
    }
    for (int side = 0; side < 2; ++side) {
      PositionMatrix& selected = selected_[side];
      selected.clear(forward.rows, forward.columns);
      if (options.threshold >= 0) {
        (side ? reverse : forward).for_each_above(options.threshold, [&](int i, int j) {
          selected[i][j] = 1;
        });
        continue;
      }
      const std::vector<int>& path = find_best_path(side);
      for (int step = 1; step <= directions_[side].target.length; ++step)
        if (path[step]) (side ? selected[step][path[step]] : selected[path[step]][step]) = 1;
    }
    symmetrize(selected_[0], selected_[1], symmetrization, links_);
    links_.for_each_above(0, append_link);
  }

  std::vector<double> compute_gains(const std::vector<int>& path) {
    std::copy(path.begin(), path.end(), get_forward().path.begin() + 1);
    FertilityModel& model = fertility_models_[0];
    model.initialize(config_.model == AlignmentModel::kIbm4, config_.spurious_probability);
    std::vector<double> gains;
    const int target_length = path.size();
    for (int j = 1; j <= target_length; ++j)
      for (int i = 0; i <= get_forward().source.length; ++i)
        gains.push_back(model.compute_move_gain(j, i));
    for (int j = 1; j <= target_length; ++j)
      for (int other = 1; other <= target_length; ++other)
        gains.push_back(model.compute_swap_gain(j, other));
    return gains;
  }

 private:
  DirectionState& get_forward() { return directions_[0]; }
  DirectionState& get_reverse() { return directions_[1]; }

  const std::vector<int>& find_best_path(int side) {
    if (config_.model == AlignmentModel::kIbm1) directions_[side].set_path_from_posteriors();
    if (config_.model == AlignmentModel::kHmm) trellises_[side].run_viterbi();
    return directions_[side].path;
  }

  // The projection of Ganchev et al.: each step scales a link's emission down in the direction with
  // the higher posterior, and up in the other. Viterbi then uses the scaled emissions.
  void project_to_agreement(bool update_counts) {
    const float euler = std::exp(1.0f);
    for (int step = 1; step <= config_.agreement_steps; ++step) {
      for (int side = 0; side < 2; ++side)
        selected_[side].assign_transposed(directions_[1 - side].posteriors);
      for (int side = 0; side < 2; ++side) {
        DirectionState& direction = directions_[side];
        combine_matrices(selected_[side], selected_[side], direction.posteriors,
                         [=](Floats opposite, Floats current) {
                           return compute_exp(opposite - current - 1) * euler;
                         });
        combine_matrices(direction.emissions, direction.emissions, selected_[side],
                         [](Floats a, Floats b) { return a * b; });
        trellises_[side].run_forward_backward(direction.emissions,
                                              update_counts && step == config_.agreement_steps);
      }
    }
  }

  const PassConfig& config_;
  EmissionModel emissions_;
  DirectionState directions_[2];
  Trellis trellises_[2];
  FertilityModel fertility_models_[2];
  PositionMatrix forward_by_source_, selected_[2], links_;
};

int64_t count_chunks(int64_t begin, int64_t end) {
  return (end - begin + kPairsPerChunk - 1) / kPairsPerChunk;
}

// Calls visit(worker, chunk, pair index - begin) for each pair without an empty side.
template <class Visit>
void for_each_pair(const PassConfig& config, int64_t begin, int64_t end, const Visit& visit) {
#pragma omp parallel num_threads(config.thread_count)
  {
    [[maybe_unused]] const FlushDenormals denormal_guard;
    Worker worker(config);
#pragma omp for schedule(dynamic)
    for (int64_t chunk = 0; chunk < count_chunks(begin, end); ++chunk) {
      for (int64_t n = chunk * kPairsPerChunk;
           n < std::min((chunk + 1) * kPairsPerChunk, end - begin); ++n)
        if (worker.load_sentence(begin + n)) visit(worker, chunk, n);
      worker.flush();
    }
  }
}

}  // namespace

void accumulate_counts(const PassConfig& config, int64_t begin, int64_t end,
                       double* log_likelihoods) {
  for_each_pair(config, begin, end, [&](Worker& worker, int64_t, int64_t n) {
    worker.run_e_step(true, log_likelihoods + 2 * n);
    worker.count_lexical_links();
  });
}

std::vector<Link> align_sentences(const PassConfig& config, LinkOptions options, int64_t begin,
                                  int64_t end, double* log_likelihoods, int32_t* link_counts) {
  std::vector<std::vector<Link>> chunks(count_chunks(begin, end));
  for_each_pair(config, begin, end, [&](Worker& worker, int64_t chunk, int64_t n) {
    const size_t previous_size = chunks[chunk].size();
    worker.run_e_step(false, log_likelihoods + 2 * n);
    worker.decode_links(options, chunks[chunk]);
    link_counts[n] = chunks[chunk].size() - previous_size;
  });
  std::vector<Link> links;
  for (const auto& chunk : chunks) links.insert(links.end(), chunk.begin(), chunk.end());
  return links;
}

std::vector<double> compute_gains(const PassConfig& config, int64_t sentence,
                                  const std::vector<int>& path) {
  Worker worker(config);
  require(worker.load_sentence(sentence) && int(path.size()) == config.target.text[sentence].length,
          "the pair must be non-empty, and path must have one element per target word");
  return worker.compute_gains(path);
}

}  // namespace srcmtm::alignment
