// T5's relative-position bias. srcmtm_kernels/attention/__init__.py specifies it.
#pragma once

#include "simd.h"

namespace srcmtm {

class PositionBias {
 public:
  PositionBias(const Tensor& bias, int head_count)
      : values_(bias.get_floats()), max_distance_(bias.columns / head_count / 2) {}

  bool is_defined() const { return values_; }

  // Lane i is the bias for key position - query position == distance + Step * i.
  template <int Step>
  Floats load_lanes(int64_t head, int64_t distance) const {
    const float* center = values_ + head * (2 * max_distance_ + 1) + max_distance_;
    if (std::abs(distance) + kLanes <= max_distance_) {
      const Floats lanes = load(center + distance - (Step < 0) * (kLanes - 1));
      return Step > 0 ? lanes
                      : shuffle<ButterflyPermutation<kLanes - 1>>(lanes, lanes, LaneSequence{});
    }
    Floats lanes{};
    for (int i = 0; i < kLanes; ++i)
      lanes[i] = center[std::clamp(distance + Step * i, -max_distance_, max_distance_)];
    return lanes;
  }

 private:
  const float* values_;
  int64_t max_distance_;
};

}  // namespace srcmtm
