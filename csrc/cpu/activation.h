#pragma once

#include <string>

#include "simd.h"

namespace srcmtm {

enum class Activation { kNone, kRelu, kGelu, kSwish };

inline Activation parse_activation(const std::string& name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "swish") return Activation::kSwish;
  require(name == "none", "activation must be none, relu, gelu or swish");
  return Activation::kNone;
}

// Abramowitz and Stegun 7.1.26: erfc to within 1.5e-7.
inline Floats compute_normal_cdf(Floats x) {
  const Floats t = 1.0f / (1.0f + select_max(x, -x) * (0.3275911f * 0.70710678f));
  Floats series = broadcast(1.061405429f);
  for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = series * t + coefficient;
  const Floats tail = 0.5f * series * t * compute_exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

inline Floats compute_sigmoid(Floats x) {
  const Floats tail = compute_exp(-select_max(x, -x));
  return (x < 0.0f ? tail : broadcast(1)) / (1.0f + tail);
}

inline Floats apply_activation(Floats x, Activation activation) {
  if (activation == Activation::kRelu) return x < 0.0f ? Floats{} : x;
  return x * (activation == Activation::kGelu ? compute_normal_cdf(x) : compute_sigmoid(x));
}

}  // namespace srcmtm
