// Matrix multiplication too small for a library call: one attention head of one sentence.
#pragma once

#include "simd.h"

namespace srcmtm {

// Rows are processed in multiples of this, so buffers are padded to it.
constexpr int kRowStep = 4;

// The left operand. It is read one element at a time, so it may be transposed.
struct StridedMatrix {
  const float* data;
  int64_t row_stride, column_stride;
};

template <int Rows, int Vectors, bool Accumulate>
inline void multiply_small_tile(StridedMatrix a, const float* b, float* out, int64_t depth,
                                int64_t columns) {
  Floats sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v)
      sums[r][v] = Accumulate ? load(out + r * columns + v * kLanes) : Floats{};
  for (int64_t k = 0; k < depth; ++k)
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] +=
            a.data[r * a.row_stride + k * a.column_stride] * load(b + k * columns + v * kLanes);
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) store(out + r * columns + v * kLanes, sums[r][v]);
}

template <int Rows, bool Accumulate>
inline void multiply_row_block(StridedMatrix a, const float* b, float* out, int64_t depth,
                               int64_t columns) {
  int64_t c = 0;
  for (; c + 2 * kLanes <= columns; c += 2 * kLanes)
    multiply_small_tile<Rows, 2, Accumulate>(a, b + c, out + c, depth, columns);
  if (c < columns) multiply_small_tile<Rows, 1, Accumulate>(a, b + c, out + c, depth, columns);
}

// out[rows, columns] (+)= a[rows, depth] b[depth, columns]
template <bool Accumulate = false>
void multiply_matrices(StridedMatrix a, const float* b, float* out, int64_t rows, int64_t depth,
                       int64_t columns) {
  constexpr int kMaxTileRows = kLanes == 16 ? 2 * kRowStep : kRowStep;  // AVX-512 has 32 registers
  for (int64_t r = 0; r < rows;) {
    const StridedMatrix block{a.data + r * a.row_stride, a.row_stride, a.column_stride};
    if (rows - r > kRowStep) {
      multiply_row_block<kMaxTileRows, Accumulate>(block, b, out + r * columns, depth, columns);
      r += kMaxTileRows;
    } else {
      multiply_row_block<kRowStep, Accumulate>(block, b, out + r * columns, depth, columns);
      r += kRowStep;
    }
  }
}

}  // namespace srcmtm
