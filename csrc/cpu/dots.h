// Dot-product steps for each weight format. A unit is 32 bits: one float, two bf16 or four int8.
#pragma once

#include <cstdlib>

#include "grouped_int8.h"
#include "simd.h"

namespace srcmtm {

enum class Format { kFloat32, kBFloat16, kInt8 };

inline Uints broadcast_unit(const uint32_t& unit) {
#if defined(SRCMTM_GROUPED_INT8)
  Uints units;  // On AMD CPUs, vpbroadcastd competes with the multiplications.
  asm("vbroadcastss %1, %0" : "=x"(units) : "m"(unit));
  return units;
#else
  return Uints{} + unit;
#endif
}

// Each struct adds the products of one unit to an accumulator. Inline assembly avoids a separate
// build of the module for each instruction set extension.
struct FloatDot {
  using Accumulator = Floats;
  static void accumulate(Accumulator& accumulator, Uints input, Uints weights) {
    accumulator += (Floats)input * (Floats)weights;
  }
};

struct BFloat16Dot {
  using Accumulator = Floats;
  static void accumulate(Accumulator& accumulator, Uints input, Uints weights) {
    FloatDot::accumulate(accumulator, input << 16, weights << 16);
    FloatDot::accumulate(accumulator, input & 0xffff0000u, weights & 0xffff0000u);
  }
};

struct Int8Dot {
  using Accumulator = Ints;
  static void accumulate(Accumulator& accumulator, Uints input, Uints weights) {
#if defined(__AVX512F__)
    accumulator += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)input, (__m512i)weights),
                                           _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    accumulator += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)input, (__m256i)weights),
                                           _mm256_set1_epi16(1));
#else
    for (int shift = 0; shift < 32; shift += 8)
      accumulator += (Ints)(input << shift >> 24) * ((Ints)(weights << shift) >> 24);
#endif
  }
};

#if defined(__AVX512F__)
struct NativeBFloat16Dot {
  using Accumulator = Floats;
  static void accumulate(Accumulator& accumulator, Uints input, Uints weights) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(accumulator) : "v"(input), "v"(weights));
  }
};

struct NativeInt8Dot {
  using Accumulator = Ints;
  static void accumulate(Accumulator& accumulator, Uints input, Uints weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(accumulator) : "v"(input), "v"(weights));
  }
};
inline bool has_bf16_dot() { return __builtin_cpu_supports("avx512bf16"); }
inline bool has_int8_dot() { return __builtin_cpu_supports("avx512vnni"); }
#elif defined(__AVX2__) && __GNUC__ >= 12
using NativeBFloat16Dot = BFloat16Dot;
struct NativeInt8Dot {
  using Accumulator = Ints;
  static void accumulate(Accumulator& accumulator, Uints input, Uints weights) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(accumulator) : "x"(input), "x"(weights));
  }
};
inline bool has_bf16_dot() { return false; }
inline bool has_int8_dot() {
  static const char* const limit = std::getenv("SRCMTM_CPU_ISA");  // See native.py.
  static const bool is_disabled = limit && std::strcmp(limit, "AVX2") == 0;
  return !is_disabled && __builtin_cpu_supports("avxvnni");
}
#else
using NativeBFloat16Dot = BFloat16Dot;
using NativeInt8Dot = Int8Dot;
inline bool has_bf16_dot() { return false; }
inline bool has_int8_dot() { return false; }
#endif

#if defined(SRCMTM_GROUPED_INT8)
using FallbackInt8Dot = GroupedInt8Dot;
#else
using FallbackInt8Dot = Int8Dot;
#endif
template <class Dot>
constexpr bool kIsGrouped = std::is_same_v<Dot, FallbackInt8Dot> && !std::is_same_v<Dot, Int8Dot>;

// Sets `sums` to the dot products of `Rows` inputs and `Columns` weights. Each loader takes the
// index of its row or column, and the index of a unit.
template <class Dot, int Rows, int Columns, class InputLoader, class WeightLoader>
__attribute__((always_inline)) inline void compute_dots(
    Dot, typename Dot::Accumulator (&sums)[Rows][Columns], int64_t unit_count,
    const InputLoader& load_input, const WeightLoader& load_weights) {
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int c = 0; c < Columns; ++c) sums[r][c] = typename Dot::Accumulator{};
  for (int64_t unit = 0; unit < unit_count; ++unit) {
    Uints weights[Columns];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Uints input = load_input(r, unit);
#pragma GCC unroll 8
      for (int c = 0; c < Columns; ++c) {
        if (r == 0) weights[c] = load_weights(c, unit);
        Dot::accumulate(sums[r][c], input, weights[c]);
      }
    }
  }
}

// Calls `body` with the fastest Dot type that this CPU supports for `format`.
template <class Body>
auto dispatch_dot(Format format, const Body& body) {
  if (format == Format::kInt8)
    return has_int8_dot() ? body(NativeInt8Dot{}) : body(FallbackInt8Dot{});
  if (format == Format::kBFloat16)
    return has_bf16_dot() ? body(NativeBFloat16Dot{}) : body(BFloat16Dot{});
  return body(FloatDot{});
}

// Whether dense products in `format` use grouped_int8.h.
inline bool is_grouped(Format format) {
  return kIsGrouped<FallbackInt8Dot> && format == Format::kInt8 && !has_int8_dot();
}

// The maximum quantized input value. Without VNNI, the sum of two products must fit in 16 bits.
inline float get_max_input_code() { return has_int8_dot() ? 255 : 127; }

// Stores round(row * factor + shift) as uint8.
inline void store_quantized(const float* row, int64_t columns, float factor, float shift,
                            void* destination) {
  for (int64_t c = 0; c < columns; c += kLanes) {
    const Floats shifted = load(row + c) * factor + shift + kRoundingBias;
#if defined(__AVX512F__)
    const auto bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)shifted);
#elif defined(__AVX2__)
    const __m256i low = (__m256i)((Uints)shifted & 255u);
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#else
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    const Bytes bytes = __builtin_convertvector((Uints)shifted, Bytes);
#endif
    std::memcpy(static_cast<uint8_t*>(destination) + c, &bytes, sizeof bytes);
  }
}

}  // namespace srcmtm
