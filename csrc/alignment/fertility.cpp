#include "fertility.h"

#include <cmath>

namespace srcmtm::alignment {
namespace {

// Per word beyond a fertility limit. Nonzero, so that any initial path can climb to a valid one.
constexpr double kOverLimitPenalty = 1e-4;
// A neighbor's distortions are computed only if its gain without them reaches these thresholds.
constexpr double kMinClimbGain = 1e-3, kMinCountGain = 1e-4;
constexpr double kMinImprovement = 1.0001;
// These keep the cost proportional to source length x target length. Longer moves share a bucket.
constexpr int kMaxChangeDistance = 2 * (kMaxDistortion + 1), kMaxIterations = 20;

int get_distortion_bucket(int distance) {
  return std::clamp(distance, -kMaxDistortion, kMaxDistortion) + kMaxDistortion;
}

}  // namespace

void FertilityModel::initialize(bool is_model_4, float spurious_probability) {
  is_model_4_ = is_model_4, spurious_probability_ = spurious_probability;
  const int source_length = direction_.source.length;
  if (int(cepts_.size()) <= source_length) cepts_.resize(source_length + 1);
  for (int i = 0; i <= source_length; ++i) cepts_[i].clear();
  for (int j = 1; j <= direction_.target.length; ++j) cepts_[direction_.path[j]].push_back(j);
  distortions_.assign(source_length + 1, 1);
  for (int i = 1; i <= source_length; ++i) distortions_[i] = compute_distortion(i);
}

// The probability ratio of `fertility` + 1 words to `fertility` words at source position i.
double FertilityModel::compute_fertility_ratio(int i, int fertility) const {
  if (i == 0) {
    const int aligned_count = direction_.target.length - fertility,
              free_count = aligned_count - fertility;
    if (free_count < 2) return kOverLimitPenalty;
    return free_count * (free_count - 1.0) / (aligned_count * (fertility + 1.0)) *
           spurious_probability_ / ((1 - spurious_probability_) * (1 - spurious_probability_));
  }
  if (fertility + 1 >= kFertilityCount) return kOverLimitPenalty;
  const float* probabilities = direction_.source_language.fertilities[direction_.source[i]];
  return double(probabilities[fertility + 1]) / probabilities[fertility] *
         (is_model_4_ ? 1 : fertility + 1);
}

// The rows of `distortions`: Model 3's offset from the diagonal; Model 4's offset within a cept, by
// target class; and Model 4's offset from the center of the previous cept, by both classes.
template <class Visit>
void FertilityModel::for_each_distortion(int i, bool is_model_4, const Visit& visit) const {
  const std::vector<int>& cept = cepts_[i];
  if (cept.empty()) return;
  if (!is_model_4) {
    const int diagonal =
        (2 * i - 1) * direction_.target.length / (2 * direction_.source.length) + 1;
    for (int j : cept) visit(0, get_distortion_bucket(j - diagonal));
    return;
  }
  const int class_count = direction_.source_language.jumps.rows;
  const auto get_class = [&](int j) {
    return direction_.target_language.class_ids[direction_.target[j]];
  };
  int previous = i - 1, center = 0;
  while (previous && cepts_[previous].empty()) --previous;
  if (previous) {
    for (int j : cepts_[previous]) center += j;
    if (const int size = cepts_[previous].size(); size > 1) center = (center + size - 1) / size;
  }
  const int previous_class = previous
                                 ? direction_.source_language.class_ids[direction_.source[previous]]
                                 : class_count - 1;
  visit(1 + (1 + previous_class) * class_count + get_class(cept[0]),
        get_distortion_bucket(cept[0] - center));
  for (size_t n = 1; n < cept.size(); ++n)
    visit(1 + get_class(cept[n]), get_distortion_bucket(cept[n] - cept[n - 1]));
}

double FertilityModel::compute_distortion(int i) const {
  double product = 1;
  for_each_distortion(i, is_model_4_, [&](int row, int bucket) {
    product *= direction_.source_language.distortions[row][bucket];
  });
  return std::max(product, 1e-60);  // A product of four must not underflow, for any cept size.
}

FertilityModel::AffectedCepts FertilityModel::find_affected_cepts(Change change) const {
  const int from = direction_.path[change.j];
  AffectedCepts affected{from, change.to, 0, 0};
  for (int n = 0; n < 2; ++n) {
    int next = affected[n] + 1;
    while (next <= direction_.source.length &&
           (cepts_[next].empty() || next == from || next == change.to))
      ++next;
    if (affected[n] && next <= direction_.source.length && next != affected[2])
      affected[2 + n] = next;
  }
  return affected;
}

void FertilityModel::move_word(int j, int to) {
  std::vector<int>&old_cept = cepts_[direction_.path[j]], &new_cept = cepts_[to];
  old_cept.erase(std::find(old_cept.begin(), old_cept.end(), j));
  new_cept.insert(std::upper_bound(new_cept.begin(), new_cept.end(), j), j);
  direction_.path[j] = to;
}

// Returns the inverse change.
FertilityModel::Change FertilityModel::apply_change(Change change) {
  const int from = direction_.path[change.j];
  move_word(change.j, change.to);
  if (change.other) move_word(change.other, from);
  return {change.j, from, change.other};
}

void FertilityModel::commit_change(Change change) {
  const AffectedCepts affected = find_affected_cepts(change);
  apply_change(change);
  for (int i : affected)
    if (i) distortions_[i] = compute_distortion(i);
}

double FertilityModel::compute_gain(Change change, double partial_gain) {
  const AffectedCepts affected = find_affected_cepts(change);
  double before = 1, after = 1;
  for (int i : affected) before *= distortions_[i];
  const Change undo = apply_change(change);
  for (int i : affected)
    if (i) after *= compute_distortion(i);
  apply_change(undo);
  return partial_gain * after / before;
}

double FertilityModel::compute_move_gain(int j, int i, double min_gain) {
  const int from = direction_.path[j];
  if (i == from) return 1;
  const double partial_gain =
      get_emission(j, i) * compute_fertility_ratio(i, cepts_[i].size()) /
      (get_emission(j, from) * compute_fertility_ratio(from, cepts_[from].size() - 1));
  return partial_gain < min_gain ? 0 : compute_gain({j, i, 0}, partial_gain);
}

double FertilityModel::compute_swap_gain(int j, int other, double min_gain) {
  const int position = direction_.path[j], other_position = direction_.path[other];
  if (position == other_position) return 1;
  const double after = get_emission(j, other_position) * get_emission(other, position),
               before = get_emission(j, position) * get_emission(other, other_position);
  return after < min_gain * before ? 0 : compute_gain({j, other_position, other}, after / before);
}

// Calls visit(change, gain) for word j's moves to nearby positions and to NULL, and for its swaps
// with the following words.
template <class Visit>
void FertilityModel::for_each_change(int j, double min_gain, const Visit& visit) {
  const std::vector<int>& path = direction_.path;
  int linked = j;  // A NULL-aligned word uses the position of the last aligned word.
  while (linked > 1 && !path[linked]) --linked;
  const int first = std::max(path[linked] - kMaxChangeDistance, 1),
            last = std::min(path[linked] + kMaxChangeDistance, direction_.source.length);
  if (path[j]) visit(Change{j, 0, 0}, compute_move_gain(j, 0, min_gain));
  for (int i = first; i <= last; ++i)
    if (i != path[j]) visit(Change{j, i, 0}, compute_move_gain(j, i, min_gain));
  for (int other = j + 1; other <= std::min(j + kMaxChangeDistance, direction_.target.length);
       ++other)
    if (path[other] != path[j])
      visit(Change{j, path[other], other}, compute_swap_gain(j, other, min_gain));
}

// Applies each word's best change in turn, so that a long sentence needs few iterations.
void FertilityModel::run_hill_climbing() {
  bool improved = true;
  for (int iteration = 0; iteration < kMaxIterations && std::exchange(improved, false); ++iteration)
    for (int j = 1; j <= direction_.target.length; ++j) {
      Neighbor best{{}, kMinImprovement};
      for_each_change(j, kMinClimbGain, [&](Change change, double gain) {
        if (gain > best.gain) best = {change, gain};
      });
      if (best.change.j) commit_change(best.change), improved = true;
    }
}

// Counts for both models, so that Model 4 is initialized from Model 3's alignments.
void FertilityModel::count_distortions(int i, float weight) {
  for (bool is_model_4 : {false, true})
    for_each_distortion(i, is_model_4,
                        [&](int row, int bucket) { distortion_counts_[row][bucket] += weight; });
}

void FertilityModel::run_e_step(bool update_counts) {
  const int source_length = direction_.source.length, target_length = direction_.target.length;
  std::vector<int>& path = direction_.path;
  neighbors_.clear();
  double total = 1;
  const auto add_neighbor = [&](Change change, double gain) {
    if (gain > 0) neighbors_.push_back({change, gain}), total += gain;
  };
  for (int j = 1; j <= target_length; ++j) for_each_change(j, kMinCountGain, add_neighbor);

  double& likelihood = direction_.log_likelihood =
      std::log(total) + target_length * std::log(1 - spurious_probability_);
  direction_.posteriors.clear(target_length, source_length);
  fertility_counts_.assign(source_length + 1, {});
  const auto count_fertility = [&](int i, float weight) {
    fertility_counts_[i][std::min<int>(cepts_[i].size(), kFertilityCount - 1)] += weight;
  };
  for (int j = 1; j <= target_length; ++j)
    direction_.posteriors[j][path[j]] = 1, likelihood += std::log(get_emission(j, path[j]));
  for (int i = 0; i <= source_length; ++i) {
    if (i)
      likelihood += std::log(direction_.source_language.fertilities[direction_.source[i]][0] *
                             distortions_[i]);
    for (size_t size = 0; size < cepts_[i].size(); ++size)
      likelihood += std::log(compute_fertility_ratio(i, size));
    if (i && update_counts) count_fertility(i, 1), count_distortions(i, 1);
  }

  // A neighbor's counts differ from the path's only in the affected cepts.
  for (const auto& [change, gain] : neighbors_) {
    const float posterior = gain / total;
    const int from = path[change.j];
    direction_.posteriors[change.j][from] -= posterior;
    direction_.posteriors[change.j][change.to] += posterior;
    if (change.other) {
      direction_.posteriors[change.other][change.to] -= posterior;
      direction_.posteriors[change.other][from] += posterior;
    }
    if (!update_counts || posterior < kMinCountGain) continue;
    const AffectedCepts affected = find_affected_cepts(change);
    const auto update_affected_counts = [&](float weight) {
      for (int i : affected)
        if (i) count_fertility(i, weight), count_distortions(i, weight);
    };
    update_affected_counts(-posterior);
    const Change undo = apply_change(change);
    update_affected_counts(posterior);
    apply_change(undo);
  }
  for (int j = 1; j <= target_length; ++j)
    direction_.null_posteriors[j] = std::exchange(direction_.posteriors[j][0], 0);
  for (int i = 1; update_counts && i <= source_length; ++i)
    for (int size = 0; size < kFertilityCount; ++size)
      if (const float weight = fertility_counts_[i][size]; weight > 0)
        add_count(direction_.source_language.fertility_counts[direction_.source[i]][size], weight);
}

}  // namespace srcmtm::alignment
