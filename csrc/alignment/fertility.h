// IBM Models 3 and 4: hill climbing by moves and swaps, and counts over the result's neighbors.
#pragma once

#include <array>

#include "direction.h"

namespace srcmtm::alignment {

class FertilityModel {
 public:
  explicit FertilityModel(DirectionState& direction)
      : direction_(direction), distortion_counts_(direction.source_language.distortion_counts) {}

  // Starts from the direction's path. `spurious_probability` is the models' p1: the probability
  // that an aligned word generates an additional word from NULL.
  void initialize(bool is_model_4, float spurious_probability);
  // Applies moves and swaps until none improves the path, for at most kMaxIterations passes.
  void run_hill_climbing();
  // Computes the posteriors and the likelihood over the path and its neighbors.
  void run_e_step(bool update_counts);
  void flush() { distortion_counts_.flush(); }

  // The ratio of the new to the old path probability, or 0 if that ratio without the distortion
  // terms is below `min_gain`.
  double compute_move_gain(int j, int i, double min_gain = 0);
  double compute_swap_gain(int j, int other, double min_gain = 0);

 private:
  // Aligns word j to position `to`. In a swap, word `other` gets the old position of j.
  struct Change {
    int j, to, other;
  };
  struct Neighbor {
    Change change;
    double gain;
  };
  // The source positions whose distortions a change can alter. Unused elements are 0.
  using AffectedCepts = std::array<int, 4>;

  template <class Visit>
  void for_each_change(int j, double min_gain, const Visit& visit);
  double get_emission(int j, int i) const {
    return i ? direction_.emissions[j][i] : direction_.null_emissions[j];
  }
  double compute_fertility_ratio(int i, int fertility) const;
  double compute_distortion(int i) const;
  double compute_gain(Change change, double partial_gain);
  template <class Visit>
  void for_each_distortion(int i, bool is_model_4, const Visit& visit) const;
  void count_distortions(int i, float weight);
  AffectedCepts find_affected_cepts(Change change) const;
  void move_word(int j, int to);
  Change apply_change(Change change);
  void commit_change(Change change);

  DirectionState& direction_;
  bool is_model_4_;
  double spurious_probability_;
  std::vector<std::vector<int>> cepts_;  // Sorted target words per source position.
  std::vector<double> distortions_;      // Per cept.
  std::vector<Neighbor> neighbors_;
  std::vector<std::array<float, kFertilityCount>> fertility_counts_;
  CountBuffer distortion_counts_;
};

}  // namespace srcmtm::alignment
