#include "sparse_matmul.h"

#include <array>

#include "dots.h"
#include "parallel.h"

namespace srcmtm {
namespace {

constexpr int kUnitInputs = 4;  // Inputs per lane of a dot-product instruction.
constexpr int kVectorBytes = sizeof(Uints);
constexpr int kTileVectors = kLanes == 4 ? 4 : 2, kTileOutputs = kTileVectors * kVectorBytes;

// The positive inputs of one row. Both arrays are padded with zeros after `count`.
struct SparseRow {
  float* values;
  int32_t* columns;
  int64_t count;
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each lane mask, the indices of its set bits in ascending order, one byte each.
constexpr auto kCompressIndices = [] {
  std::array<uint64_t, 256> indices{};
  for (int mask = 0; mask < 256; ++mask)
    for (int lane = 7; lane >= 0; --lane)
      if (mask >> lane & 1) indices[mask] = indices[mask] << 8 | lane;
  return indices;
}();
#endif

// Branch-free, since the sparsity pattern is unpredictable.
inline void append_positive(SparseRow& sparse_row, Floats values, int32_t first_column) {
  const uint32_t mask = mask_greater_than(values, 0);
#if defined(__AVX512F__)
  // The zero-masking forms have a false output dependency on AMD CPUs.
  const __m512i lane_columns = (__m512i)make_index_range(first_column);
  const Ints columns = (Ints)_mm512_mask_compress_epi32(lane_columns, mask, lane_columns);
  values = _mm512_mask_compress_ps(values, mask, values);
#elif defined(__AVX2__)
  const Ints lanes = (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kCompressIndices[mask]));
  values = _mm256_permutevar8x32_ps(values, (__m256i)lanes);
  const Ints columns = lanes + first_column;
#else
  Ints columns{};
  for (int lane = 0, count = 0; lane < kLanes; count += mask >> lane++ & 1)
    columns[count] = first_column + lane, values[count] = values[lane];
#endif
  store(sparse_row.values + sparse_row.count, values);
  store(reinterpret_cast<float*>(sparse_row.columns + sparse_row.count), (Floats)columns);
  sparse_row.count += __builtin_popcount(mask);
}

// Interleaves the low or the high halves of each 16 bytes of two vectors: one instruction on x86.
template <class Element, int Half>
struct Unpack {
  typedef Element Vector __attribute__((vector_size(kVectorBytes)));
  static constexpr int kSize = kVectorBytes / sizeof(Element), kSegmentSize = 16 / sizeof(Element);

  static constexpr int get_source_lane(int lane) {
    return lane / kSegmentSize * kSegmentSize + Half * kSegmentSize / 2 + lane % kSegmentSize / 2 +
           lane % 2 * kSize;
  }
  static Uints apply(Uints a, Uints b) {
    return (Uints)shuffle<Unpack>((Vector)a, (Vector)b, std::make_integer_sequence<int, kSize>{});
  }
};

// The byte index of an output's weight, chosen so that unpacking leaves the outputs in order.
constexpr int64_t get_packed_index(int64_t output) {
  const int64_t accumulator = output % kVectorBytes / kLanes, lane = output % kLanes;
  return output - output % kVectorBytes + lane / 4 * 16 + accumulator * 4 + lane % 4;
}

// The quantized positive inputs of one row, as a range of the arrays that all rows share.
struct EncodedRow {
  int64_t begin, end;
  float scale;
};

// Interleaves the weights of four positive inputs into the unit layout of the dense matmul.
template <class Dot>
void accumulate_tile(const EncodedRow& row, const int32_t* columns, const uint32_t* units,
                     const Uints* weights, const Uints* next_weights, Ints* totals) {
  Ints sums[kTileVectors][kUnitInputs] = {};
  for (uint64_t n = row.begin, end = row.end; n < end; n += kUnitInputs) {
    const Uints input = broadcast_unit(units[n / kUnitInputs]);
    const Uints* rows[kUnitInputs];
#pragma GCC unroll 4
    for (int i = 0; i < kUnitInputs; ++i) {
      const int64_t offset = int64_t(columns[n + i]) * kTileVectors;
      rows[i] = weights + offset;
#pragma GCC unroll 2
      for (int byte = 0; byte < kTileOutputs; byte += 64)
        __builtin_prefetch(next_weights + offset + byte / kVectorBytes, 0, 2);
    }
    const auto [a, b, c, d] = rows;
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      const Uints low_ab = Unpack<uint8_t, 0>::apply(a[v], b[v]),
                  high_ab = Unpack<uint8_t, 1>::apply(a[v], b[v]);
      const Uints low_cd = Unpack<uint8_t, 0>::apply(c[v], d[v]),
                  high_cd = Unpack<uint8_t, 1>::apply(c[v], d[v]);
      Dot::accumulate(sums[v][0], input, Unpack<uint16_t, 0>::apply(low_ab, low_cd));
      Dot::accumulate(sums[v][1], input, Unpack<uint16_t, 1>::apply(low_ab, low_cd));
      Dot::accumulate(sums[v][2], input, Unpack<uint16_t, 0>::apply(high_ab, high_cd));
      Dot::accumulate(sums[v][3], input, Unpack<uint16_t, 1>::apply(high_ab, high_cd));
    }
  }
#pragma GCC unroll 16
  for (int n = 0; n < kTileVectors * kUnitInputs; ++n)
    totals[n] = sums[n / kUnitInputs][n % kUnitInputs];
}

}  // namespace

SparseWeights::SparseWeights(Tensor values, Tensor scales)
    : input_count_(values.columns),
      scales_(scales.get_floats(), scales.get_floats() + scales.columns),
      weights_(allocate_weights(get_byte_size())) {
  require(values.check_dtype(DType::kInt8).rows == scales.columns,
          "expected one scale per int8 row");
  require(values.rows % kLanes == 0 && values.columns % kLanes == 0,
          "both dimensions of values must be multiples of the SIMD width");
  // Four consecutive outputs are adjacent in the packed order, so they are stored as one unit.
  for (int64_t output = 0; output < values.rows; output += 4) {
    uint32_t* units = reinterpret_cast<uint32_t*>(weights_.get()) + get_byte_index(output) / 4;
    const int64_t stride = values.row_stride;
    const uint8_t* bytes = values.get_row<uint8_t>(output);
    for (int64_t c = 0; c < values.columns; ++c)
      units[c * kTileOutputs / 4] = bytes[c] | bytes[stride + c] << 8 |
                                    bytes[2 * stride + c] << 16 |
                                    uint32_t(bytes[3 * stride + c]) << 24;
  }
}

void SparseWeights::unpack(const Tensor& values) const {
  require(values.check_dtype(DType::kInt8).rows == int64_t(scales_.size()) &&
              values.columns == input_count_,
          "values must have the shape of the packed matrix");
  for (int64_t output = 0; output < values.rows; ++output) {
    const int8_t* bytes = reinterpret_cast<const int8_t*>(weights_.get()) + get_byte_index(output);
    for (int64_t c = 0; c < values.columns; ++c)
      values.get_row<int8_t>(output)[c] = bytes[c * kTileOutputs];
  }
}

int64_t SparseWeights::get_byte_index(int64_t output) const {
  return output / kTileOutputs * input_count_ * kTileOutputs +
         get_packed_index(output % kTileOutputs);
}

int64_t SparseWeights::get_byte_size() const {
  return get_tile_count() * input_count_ * kTileOutputs;
}

int64_t SparseWeights::get_tile_count() const {
  return round_up(scales_.size(), kTileOutputs) / kTileOutputs;
}

void SparseWeights::multiply(const Tensor& input, Range rows, Range tiles,
                             const Tensor& out) const {
  const auto tile_kernel =
      has_int8_dot() ? accumulate_tile<NativeInt8Dot> : accumulate_tile<Int8Dot>;
  // All rows of a block use one tile of the weights while it is in the cache.
  constexpr int64_t kBlockRows = 128;
  const int64_t row_capacity = input.columns + kLanes,
                capacity = std::min(rows.size(), kBlockRows) * row_capacity;
  float* values = get_scratch(row_capacity + capacity + capacity / kUnitInputs);
  int32_t* columns = reinterpret_cast<int32_t*>(values + row_capacity);
  uint32_t* units = reinterpret_cast<uint32_t*>(columns + capacity);
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const int64_t row_count = std::min(kBlockRows, rows.end - first);
    EncodedRow encoded[kBlockRows];
    for (int64_t r = 0, begin = 0; r < row_count; begin = encoded[r++].end) {
      SparseRow sparse_row{values, columns + begin, 0};
      const float* row = input.get_row<float>(first + r);
#pragma GCC unroll 2
      for (int64_t c = 0, end = input.columns; c < end; c += kLanes)
        append_positive(sparse_row, load(row + c), c);
      store(values + sparse_row.count, Floats{});
      std::fill_n(sparse_row.columns + sparse_row.count, kUnitInputs, 0);
      Floats maximum = broadcast(1e-30f);
      for (int64_t n = 0; n < sparse_row.count; n += kLanes)
        maximum = select_max(maximum, load(values + n));
      const float scale = reduce_max(maximum) / get_max_input_code();
      store_quantized(values, sparse_row.count, 1 / scale, 0, units + begin / kUnitInputs);
      encoded[r] = {begin, begin + round_up(sparse_row.count, kUnitInputs), scale};
    }
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const int64_t tile_size = input_count_ * kTileVectors, first_output = tile * kTileOutputs;
      const int64_t output_count = std::min<int64_t>(kTileOutputs, out.columns - first_output);
      const Uints* weights = weights_.get() + tile * tile_size;
      for (int64_t r = 0; r < row_count; ++r) {
        Ints totals[kTileOutputs / kLanes];
        tile_kernel(encoded[r], columns, units, weights,
                    weights + (tile + 1 < tiles.end) * tile_size, totals);
        float* destination = out.get_row<float>(first + r) + first_output;
        const float scale = encoded[r].scale, *output_scales = &scales_[first_output];
        for (int64_t c = 0; c < output_count; c += kLanes)
          store(destination + c, __builtin_convertvector(totals[c / kLanes], Floats) *
                                     load(output_scales + c) * scale);
      }
    }
  }
}

}  // namespace srcmtm
