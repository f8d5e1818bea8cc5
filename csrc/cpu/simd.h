// SIMD vector types and helpers for the instruction set that this module is compiled for.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "tensor.h"

namespace srcmtm {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfUints = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneSequence = std::make_integer_sequence<int, kLanes>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRoundingBias = 12582912.0f;  // 1.5 * 2^23: adding it rounds into the low bits.

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

inline Floats broadcast(float value) { return value - Floats{}; }

template <int... Lane>
inline Ints get_lane_indices(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
inline Ints make_index_range(int64_t first) {
  return get_lane_indices(LaneSequence{}) + int32_t(first);
}

inline Floats load(const float* source) {
  Floats values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

inline Floats load(const BFloat16* source) {
  HalfUints halves;
  std::memcpy(&halves, source, sizeof halves);
  // GCC widens a generic vector in two halves; the intrinsics take one instruction.
#if defined(__AVX512F__)
  return (Floats)((Uints)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#elif defined(__AVX2__)
  return (Floats)((Uints)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Floats)(__builtin_convertvector(halves, Uints) << 16);
#endif
}

inline void store(float* destination, Floats values) {
  std::memcpy(destination, &values, sizeof values);
}

// Rounds to nearest even. Quiet NaNs stay NaN.
inline void store(BFloat16* destination, Floats values) {
  const Uints bits = (Uints)values;
  const Uints rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
#if defined(__AVX512F__)
  const auto halves = _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)rounded);
#else
  const auto halves = __builtin_convertvector(rounded, HalfUints);
#endif
  std::memcpy(destination, &halves, sizeof halves);
}

inline void accumulate_into(float* destination, Floats values) {
  store(destination, load(destination) + values);
}

inline Floats select_max(Floats a, Floats b) { return a > b ? a : b; }

// Bit i of the result is set if values[i] > threshold.
inline uint32_t mask_greater_than(Floats values, float threshold) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, broadcast(threshold), _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(values > threshold));
#else
  uint32_t mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= uint32_t(values[lane] > threshold) << lane;
  return mask;
#endif
}

// Bit i of the result is set if source[i] equals `first` or `second`.
inline uint32_t mask_equal_to_either(const int32_t* source, int32_t first, int32_t second) {
  Ints values;
  std::memcpy(&values, source, sizeof values);
#if defined(__AVX512F__)
  return _mm512_cmpeq_epi32_mask((__m512i)values, _mm512_set1_epi32(first)) |
         _mm512_cmpeq_epi32_mask((__m512i)values, _mm512_set1_epi32(second));
#else
  return mask_greater_than(values == first || values == second ? broadcast(1) : Floats{}, 0);
#endif
}

// Lane i of the result is lane Permutation::get_source_lane(i) of the concatenation of a and b.
template <class Permutation, class Vector, int... Lane>
inline Vector shuffle(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Permutation::get_source_lane(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Permutation::get_source_lane(Lane)...});
#endif
}

template <int Distance>
struct ButterflyPermutation {
  static constexpr int get_source_lane(int lane) { return lane ^ Distance; }
};

template <int Distance = kLanes / 2, class Combine>
inline float reduce(Floats values, Combine combine) {
  if constexpr (Distance == 0) {
    return values[0];
  } else {
    const Floats permuted = shuffle<ButterflyPermutation<Distance>>(values, values, LaneSequence{});
    return reduce<Distance / 2>(combine(values, permuted), combine);
  }
}

inline float reduce_sum(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return a + b; });
}
inline float reduce_max(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return select_max(a, b); });
}

template <int Half>
struct InterleavePermutation {
  static constexpr int get_source_lane(int lane) {
    return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
  }
};

// Interleaves within each half of 8 lanes.
template <int Half>
struct HalfInterleavePermutation {
  static constexpr int get_source_lane(int lane) {
    return lane / 4 * 4 + Half * 2 + lane % 4 / 2 + lane % 2 * kLanes;
  }
};

template <int Half>
struct ConcatenateHalvesPermutation {
  static constexpr int get_source_lane(int lane) { return Half * 4 + lane % 4 + lane / 4 * kLanes; }
};

// Transposes a kLanes x kLanes tile with log2(kLanes) perfect shuffles. On AVX2, only the first
// round crosses the halves of a vector, since a full interleave takes two instructions.
inline void transpose(Floats (&tile)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const Floats a = tile[i], b = tile[i + kLanes / 2];
      if (kLanes != 8) {
        next[2 * i] = shuffle<InterleavePermutation<0>>(a, b, LaneSequence{});
        next[2 * i + 1] = shuffle<InterleavePermutation<1>>(a, b, LaneSequence{});
      } else if (round == 1) {
        next[2 * i] = shuffle<ConcatenateHalvesPermutation<0>>(a, b, LaneSequence{});
        next[2 * i + 1] = shuffle<ConcatenateHalvesPermutation<1>>(a, b, LaneSequence{});
      } else {
        next[2 * i] = shuffle<HalfInterleavePermutation<0>>(a, b, LaneSequence{});
        next[2 * i + 1] = shuffle<HalfInterleavePermutation<1>>(a, b, LaneSequence{});
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) tile[i] = next[i];
  }
}

// Sets lane i of destination[c * step] to matrix[min(first + i, last row)][c].
inline void transpose_rows_to_lanes(const Tensor& matrix, int64_t first, int64_t columns,
                                    Floats* destination, int64_t step = 1) {
  const int64_t stride = matrix.row_stride, last = matrix.rows - 1;
  const float* data = matrix.get_row<float>(0);
  for (int64_t c = 0; c < columns; c += kLanes) {
    Floats tile[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) tile[i] = load(data + std::min(first + i, last) * stride + c);
    transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) destination[(c + i) * step] = tile[i];
  }
}

template <int First>
struct StrideTwoPermutation {
  static constexpr int get_source_lane(int lane) { return First + 2 * lane; }
};

// Lane i of the result is the sum of vector i. Overwrites the vectors.
template <class Vector>
inline Vector reduce_sum_batch(Vector (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int count = kLanes / 2; count > 0; count /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      const Floats a = (Floats)vectors[2 * i], b = (Floats)vectors[2 * i + 1];
      vectors[i] = (Vector)shuffle<StrideTwoPermutation<0>>(a, b, LaneSequence{}) +
                   (Vector)shuffle<StrideTwoPermutation<1>>(a, b, LaneSequence{});
    }
  return vectors[0];
}

// e^x for x <= 0, to about 2e-7. Returns 0 for x < -60, since denormals are slow.
inline Floats compute_exp(Floats x) {
  const Floats shifted = x * 1.44269504f + kRoundingBias;
  const Floats exponent = shifted - kRoundingBias;
  const Floats r = x - exponent * 0.693359375f + exponent * 2.12194440e-4f;  // ln 2 in two parts
  Floats series = broadcast(1.0f / 720);
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + coefficient;
  const Floats power_of_two = (Floats)(((Uints)shifted + 127u) << 23);
  return x < -60.0f ? Floats{} : series * power_of_two;
}

}  // namespace srcmtm
