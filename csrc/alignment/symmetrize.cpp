#include "symmetrize.h"

namespace srcmtm::alignment {

void symmetrize(const PositionMatrix& forward, const PositionMatrix& reverse,
                Symmetrization symmetrization, PositionMatrix& links) {
  thread_local std::vector<char> source_is_linked, target_is_linked;
  thread_local std::vector<std::pair<int, int>> candidates;
  links.clear(forward.rows, forward.columns);
  source_is_linked.assign(links.rows + 1, false), target_is_linked.assign(links.columns + 1, false);
  const auto add_link = [&](int i, int j) {
    links[i][j] = source_is_linked[i] = target_is_linked[j] = 1;
  };
  if (symmetrization == Symmetrization::kForward || symmetrization == Symmetrization::kUnion)
    forward.for_each_above(0, add_link);
  if (symmetrization == Symmetrization::kReverse || symmetrization == Symmetrization::kUnion)
    reverse.for_each_above(0, add_link);
  if (symmetrization == Symmetrization::kForward || symmetrization == Symmetrization::kReverse ||
      symmetrization == Symmetrization::kUnion)
    return;

  candidates.clear();
  forward.for_each_above(
      0, [&](int i, int j) { reverse[i][j] > 0 ? add_link(i, j) : candidates.push_back({i, j}); });
  if (symmetrization == Symmetrization::kIntersection) return;
  reverse.for_each_above(0, [&](int i, int j) {
    if (forward[i][j] <= 0) candidates.push_back({i, j});
  });
  std::sort(candidates.begin(), candidates.end());
  const auto has_linked_neighbor = [&](int i, int j) {
    float neighbor_count = 0;
    for (int row = i - 1; row <= i + 1; ++row)
      neighbor_count += links[row][j - 1] + links[row][j] + links[row][j + 1];
    return neighbor_count > 0;
  };
  for (bool has_changed = true; std::exchange(has_changed, false);)
    for (const auto& [i, j] : candidates)
      if (!(source_is_linked[i] && target_is_linked[j]) && has_linked_neighbor(i, j))
        add_link(i, j), has_changed = true;
  if (symmetrization == Symmetrization::kGrowDiag) return;

  const int max_linked_ends = symmetrization == Symmetrization::kGrowDiagFinal ? 1 : 0;
  for (const PositionMatrix* direction : {&forward, &reverse})
    direction->for_each_above(0, [&](int i, int j) {
      if (source_is_linked[i] + target_is_linked[j] <= max_linked_ends) add_link(i, j);
    });
}

}  // namespace srcmtm::alignment
