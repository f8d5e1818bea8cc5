// Accumulates a linear layer's weight gradient directly in float32.
//
// oneDNN transposes one operand and rounds the result to bf16, which then needs a cast and an add.
// The reduction runs over rows, so interleaving adjacent rows is all that vdpbf16ps needs.
#include "ops.h"
#include "parallel.h"

namespace srcmtm {

#if defined(__AVX512F__)
namespace {

constexpr int64_t kBlockRowPairs = 192;  // Two strips of the input then fill half of L1.
constexpr int64_t kTileRows = 8, kTileColumns = 2 * kLanes;
// Odd, so that strips map to different cache sets.
constexpr int64_t kStripStride = kBlockRowPairs + 1;

// Strip s holds, for each pair of rows, columns [16 s, 16 s + 16) of both, interleaved.
void pack_row_pairs(const Tensor& matrix, int64_t first_row, int64_t pair_count,
                    int64_t first_column, int64_t strip_count, Uints* packed) {
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    const int64_t row = first_row + 2 * pair;
    const BFloat16* even = matrix.get_row<BFloat16>(row) + first_column;
    const bool has_odd = row + 1 < matrix.rows;
    for (int64_t s = 0; s < strip_count; ++s, even += kLanes) {
      const Uints odd = has_odd ? (Uints)load(even + matrix.row_stride) : Uints{};
      packed[s * kStripStride + pair] = (Uints)load(even) >> 16 | odd;
    }
  }
}

__attribute__((target("avx512bf16"))) void accumulate_tile(const uint32_t* left, const Uints* right,
                                                           int64_t pair_count, float* d_weight,
                                                           int64_t stride) {
  __m512 sums[kTileRows][2] = {};
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    __builtin_prefetch(d_weight + r * stride, 1);
    __builtin_prefetch(d_weight + r * stride + kLanes, 1);
  }
  for (int64_t pair = 0; pair < pair_count; ++pair, left += kLanes) {
    const auto first = (__m512bh)right[pair], second = (__m512bh)right[kStripStride + pair];
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const auto factor = (__m512bh)_mm512_set1_epi32(left[r]);
      sums[r][0] = _mm512_dpbf16_ps(sums[r][0], first, factor);
      sums[r][1] = _mm512_dpbf16_ps(sums[r][1], second, factor);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    accumulate_into(d_weight + r * stride, sums[r][0]);
    accumulate_into(d_weight + r * stride + kLanes, sums[r][1]);
  }
}

}  // namespace

void add_weight_gradient(Tensor d_out, Tensor input, Tensor d_weight) {
  require(__builtin_cpu_supports("avx512bf16"), "this CPU does not support avx512bf16");
  require(d_out.check_dtype(DType::kBFloat16).rows == input.check_dtype(DType::kBFloat16).rows &&
              d_weight.check_dtype(DType::kFloat32).rows == d_out.columns &&
              d_weight.columns == input.columns,
          "the shapes of d_out, input and d_weight do not match");
  require(d_weight.rows % kTileColumns == 0 && d_weight.columns % kTileColumns == 0,
          "the dimensions of d_weight must be multiples of 32");
  // Large blocks amortize the packing; they shrink until the threads are evenly loaded.
  int64_t height = std::min<int64_t>(512, d_weight.rows),
          width = std::min<int64_t>(512, d_weight.columns);
  const auto count_column_blocks = [&] { return (d_weight.columns + width - 1) / width; };
  const auto count_blocks = [&] {
    return (d_weight.rows + height - 1) / height * count_column_blocks();
  };
  while (count_blocks() % get_thread_count() && count_blocks() < 4 * get_thread_count() &&
         height * width > 64 * 64) {
    int64_t& longer_side = height >= width ? height : width;
    longer_side = round_up(longer_side / 2, kTileColumns);
  }
  parallel_for(count_blocks(), input.rows * input.columns, [&](int64_t block) {
    const int64_t row_begin = block / count_column_blocks() * height,
                  column_begin = block % count_column_blocks() * width;
    const int64_t rows = std::min(height, d_weight.rows - row_begin);
    const int64_t columns = std::min(width, d_weight.columns - column_begin);
    Uints* packed_d_out = reinterpret_cast<Uints*>(get_scratch((rows + columns) * kStripStride));
    Uints* packed_input = packed_d_out + rows / kLanes * kStripStride;
    for (int64_t first_row = 0; first_row < input.rows; first_row += 2 * kBlockRowPairs) {
      const int64_t pair_count = std::min(kBlockRowPairs, (input.rows - first_row + 1) / 2);
      pack_row_pairs(d_out, first_row, pair_count, row_begin, rows / kLanes, packed_d_out);
      pack_row_pairs(input, first_row, pair_count, column_begin, columns / kLanes, packed_input);
      for (int64_t c = 0; c < columns; c += kTileColumns)
        for (int64_t r = 0; r < rows; r += kTileRows)
          accumulate_tile(
              reinterpret_cast<uint32_t*>(packed_d_out + r / kLanes * kStripStride) + r % kLanes,
              packed_input + c / kLanes * kStripStride, pair_count,
              d_weight.get_row<float>(row_begin + r) + column_begin + c, d_weight.row_stride);
    }
  });
}
#endif

}  // namespace srcmtm
