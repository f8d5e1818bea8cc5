// Counter-based random numbers for scalars and vectors, as specified by srcmtm_kernels/rng.py.
#pragma once

#include "simd.h"

namespace srcmtm {

template <class Unsigned>
inline Unsigned derive_key(uint32_t key, Unsigned value) {
  Unsigned bits = key + (value + 1u) * 0x9e3779b9u;
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

inline float to_uniform(uint32_t key) { return float(key >> 8) / float(1 << 24); }

class RowDropout {
 public:
  RowDropout(const int32_t* keys, int64_t row, uint32_t site, float rate)
      : is_enabled_(keys != nullptr),
        key_(is_enabled_ ? derive_key(keys[row], site) : 0),
        threshold_(int32_t(rate * float(1 << 24))),
        scale_(1.0f / (1.0f - rate)) {}

  Floats apply(Floats values, int64_t first_column) const {
    if (!is_enabled_) return values;
    const Ints random_bits = (Ints)(derive_key(key_, (Uints)make_index_range(first_column)) >> 8);
    return random_bits >= threshold_ ? values * scale_ : Floats{};
  }

 private:
  bool is_enabled_;
  uint32_t key_;
  int32_t threshold_;
  float scale_;
};

}  // namespace srcmtm
