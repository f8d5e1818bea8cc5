// The int8 product for AVX2 without VNNI.
//
// There, widening each vpmaddubsw result to 32 bits takes a second multiplication, which halves the
// rate. So a group of 8 units is summed in 16 bits and widened once. Each 16-bit lane then sums 16
// products. The encoder limits the norm of their 16 inputs, so that by the Cauchy-Schwarz
// inequality the sum fits. Widening multiplies by an integer scale for those 16 inputs, so an
// outlier costs only its neighbors their precision.
//
// Inputs are signed, and weights are stored plus 128, as vpmaddubsw requires. A sum starts at -128
// times the sum of its inputs, and may wrap around before its last term.
#pragma once

#include <cmath>

#include "simd.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define SRCMTM_GROUPED_INT8

namespace srcmtm {

struct GroupedInt8Dot {
  using Accumulator = Ints;
  // An encoded group holds its units, its two initial sums, and its two scales.
  static constexpr int kUnits = 8, kInitialSums = 8, kScales = 9, kStride = 10;
  static constexpr uint32_t kZeroWeights = 0x80808080;

  static __m256i multiply_pairs(Uints input, Uints weights) {
    return _mm256_maddubs_epi16((__m256i)weights, (__m256i)input);
  }
  static Ints widen(__m256i sums, Uints scales) {
    return (Ints)_mm256_madd_epi16(sums, (__m256i)scales);
  }

  // The products of one encoded group and 8 consecutive units of one weight row.
  static Ints multiply_group(const uint32_t* group, Uints weights) {
    const Uints input = (Uints)load(reinterpret_cast<const float*>(group));
    const __m256i pairs = _mm256_sub_epi16(multiply_pairs(input, weights),
                                           multiply_pairs(input, Uints{} + kZeroWeights));
    return widen(pairs, Uints{} + group[kScales]);
  }

  // The largest norm of 16 weights that share a sum. Each lane of `weights` is one weight row, and
  // its units are `step` vectors apart.
  static float find_max_norm(const Uints* weights, int64_t unit_count, int step) {
    Floats maximum{};
    for (int64_t first = 0; first < unit_count; first += kUnits) {
      Ints low{}, high{};
      for (int64_t unit = first; unit < first + kUnits; ++unit) {
        const Uints sizes = (Uints)_mm256_abs_epi8((__m256i)(weights[unit * step] ^ kZeroWeights));
        const Uints squares = (Uints)multiply_pairs(sizes, sizes);
        low += (Ints)(squares & 0xffff), high += (Ints)(squares >> 16);
      }
      maximum = select_max(maximum, __builtin_convertvector(low > high ? low : high, Floats));
    }
    return std::sqrt(reduce_max(maximum));
  }

  static int64_t count_groups(int64_t columns) { return (columns + 31) / 32; }

  // `columns` is a multiple of 16, so the last group may be half empty.
  static Floats load_vector(const float* row, int64_t columns, int64_t group, int v) {
    return v < 2 || 32 * group + 16 < columns ? load(row + 32 * group + v * kLanes) : Floats{};
  }

  // Sums the lanes whose products share a 16-bit lane.
  template <class Vector>
  static Vector sum_by_half(Vector lanes) {
    lanes += shuffle<ButterflyPermutation<1>>(lanes, lanes, LaneSequence{});
    return lanes + shuffle<ButterflyPermutation<4>>(lanes, lanes, LaneSequence{});
  }

  // Writes one element of `norms` for each group. Returns the factor from a norm to its scale.
  static float measure_row(const float* row, int64_t columns, Floats* norms) {
    const int64_t group_count = count_groups(columns);
    Floats maximum = broadcast(1e-15f);
    for (int64_t group = 0; group < group_count; ++group) {
      Floats squares{};
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v)
        squares += load_vector(row, columns, group, v) * load_vector(row, columns, group, v);
      maximum = select_max(maximum, norms[group] = _mm256_sqrt_ps(sum_by_half(squares)));
    }
    return (float(INT16_MAX) / group_count - 2) /
           reduce_max(maximum);  // The total fits in 32 bits.
  }

  // Returns the scale of the row.
  static float encode_row(const float* row, int64_t columns, const Floats* norms, float to_scale,
                          float max_weight_norm, uint32_t* encoded) {
    const int64_t group_count = count_groups(columns);
    // With a norm of 90.5, one pair cannot saturate vpmaddubsw. Rounding adds up to 2 to a norm.
    const float max_norm = std::min(90.5f, INT16_MAX / max_weight_norm) - 2;
    for (int64_t group = 0; group < group_count; ++group, encoded += kStride) {
      const Ints scales = __builtin_convertvector(norms[group] * to_scale + 1, Ints);
      const Floats factors = max_norm * to_scale / __builtin_convertvector(scales, Floats);
      __m256i codes[4];
      Ints sums{};
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v)
        sums +=
            (Ints)(codes[v] = _mm256_cvtps_epi32(load_vector(row, columns, group, v) * factors));
      const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                               _mm256_packs_epi32(codes[2], codes[3]));
      store(reinterpret_cast<float*>(encoded),
            _mm256_permutevar8x32_ps((Floats)bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
      const __m256i header =
          _mm256_blend_epi32((__m256i)(-128 * sum_by_half(sums)), (__m256i)scales, 0b1010);
      _mm_storeu_si64(
          encoded + kInitialSums,
          _mm_shuffle_epi8(_mm256_castsi256_si128(header), _mm_set1_epi64x(0x0d0c050409080100)));
    }
    return 1 / (max_norm * to_scale);
  }
};

// The overload of dots.h's `compute_dots` for this format.
template <int Rows, int Columns, class InputLoader, class WeightLoader>
__attribute__((always_inline)) inline void compute_dots(GroupedInt8Dot dot,
                                                        Ints (&totals)[Rows][Columns],
                                                        int64_t unit_count,
                                                        const InputLoader& load_input,
                                                        const WeightLoader& load_weights) {
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int c = 0; c < Columns; ++c) totals[r][c] = Ints{};
  for (int64_t first = 0, index = 0; first < unit_count;
       first += dot.kUnits, index += dot.kStride) {
    __m256i sums[Rows][Columns];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
      for (int c = 0; c < Columns; ++c)
        sums[r][c] = (__m256i)load_input(r, index + dot.kInitialSums);
#pragma GCC unroll 8
    for (int unit = 0; unit < dot.kUnits; ++unit) {
      Uints weights[Columns];
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const Uints input = load_input(r, index + unit);
#pragma GCC unroll 8
        for (int c = 0; c < Columns; ++c) {
          if (r == 0) weights[c] = load_weights(c, first + unit);
          sums[r][c] = _mm256_add_epi16(sums[r][c], dot.multiply_pairs(input, weights[c]));
          asm("" : "+x"(sums[r][c]));  // GCC would reassociate the sums, and spill their terms.
        }
      }
    }
    asm("" : "+m"(totals));  // Leaves the registers to the 16-bit sums.
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Uints scales = load_input(r, index + dot.kScales);
#pragma GCC unroll 8
      for (int c = 0; c < Columns; ++c) totals[r][c] += dot.widen(sums[r][c], scales);
    }
  }
}

}  // namespace srcmtm
#endif
