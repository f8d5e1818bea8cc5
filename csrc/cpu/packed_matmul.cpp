#include "packed_matmul.h"

#include <cmath>
#include <numeric>
#include <tuple>

#include "parallel.h"

namespace srcmtm {
namespace {

constexpr int kMaxTileRows = 6;  // Limited by the registers for accumulators.

// The tiles that share the prefetch of the next panel, with one cache line for each unit.
constexpr int kPrefetchSlices = kLanes == 16 ? kPanelVectors : 1;

struct Panel {
  const EncodedMatrix& input;
  const Uints *weights, *next_weights;
  const float *scales, *offsets, *biases;
  int64_t columns;
  Activation activation;
  int64_t out_stride;
};

__attribute__((noinline)) void activate_tile(Activation activation, float* out, int64_t stride,
                                             int rows, int64_t columns) {
  for (int r = 0; r < rows; ++r, out += stride)
    for (int64_t c = 0; c < columns; c += kLanes)
      store(out + c, apply_activation(load(out + c), activation));
}

// Multiplies `tile_count` consecutive tiles of `Rows` rows by one panel.
template <class Dot, int Rows>
void multiply_tiles(const Panel& panel, int64_t first_row, int64_t tile_count, float* out) {
  const int64_t stride = panel.input.stride, unit_count = panel.input.unit_count;
  const auto [weights, out_stride, columns] =
      std::tuple(panel.weights, panel.out_stride, panel.columns);
  for (int64_t row = first_row; row < first_row + tile_count * Rows;
       row += Rows, out += Rows * out_stride) {
    const uint32_t* input = panel.input.get_row(row);
    // The first tiles each prefetch one slice of the next panel.
    const Uints* prefetch_address = panel.next_weights + row / Rows % kPrefetchSlices * unit_count;
    const auto load_input = [=](int r, int64_t unit) {
      return broadcast_unit(input[r * stride + unit]);
    };
    const auto load_weights = [=, weights = weights](int v, int64_t unit) {
      if (v == 0)
        __builtin_prefetch(prefetch_address + unit * (kPanelVectors / kPrefetchSlices), 0, 2);
      return weights[unit * kPanelVectors + v];
    };
    typename Dot::Accumulator sums[Rows][kPanelVectors];
    compute_dots(Dot{}, sums, unit_count, load_input, load_weights);

    const Floats lower_bound = broadcast(panel.activation == Activation::kRelu ? 0 : -kInfinity);
    const float* row_scales = panel.input.scales.data() + row;
    const float* row_offsets = panel.input.offsets.data() + row;
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      if (v * kLanes >= columns) break;
      const Floats scale = load(panel.scales + v * kLanes),
                   offset = load(panel.offsets + v * kLanes);
      const Floats bias = load(panel.biases + v * kLanes);
      float* destination = out + v * kLanes;
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r, destination += out_stride) {
        Floats values = __builtin_convertvector(sums[r][v], Floats);
        if constexpr (kIsGrouped<Dot>)
          values = values * scale * row_scales[r] + bias;
        else if constexpr (std::is_same_v<typename Dot::Accumulator, Ints>)
          values = values * scale * row_scales[r] + (offset * row_offsets[r] + bias);
        else
          values += bias;
        store(destination, select_max(lower_bound, values));
      }
    }
    if (panel.activation > Activation::kRelu)
      activate_tile(panel.activation, out, out_stride, Rows, columns);
  }
}

using TileKernel = void (*)(const Panel&, int64_t, int64_t, float*);

template <class Dot, int... Row>
const TileKernel* make_tile_kernels(std::integer_sequence<int, Row...>) {
  static constexpr TileKernel kernels[] = {nullptr, multiply_tiles<Dot, Row + 1>...};
  return kernels;
}

const TileKernel* get_tile_kernels(Format format) {
  return dispatch_dot(format, [](auto dot) {
    return make_tile_kernels<decltype(dot)>(std::make_integer_sequence<int, kMaxTileRows>{});
  });
}

std::pair<float, float> find_min_max(const float* row, int64_t columns) {
  Floats maximum = load(row), negated = -maximum;
  for (int64_t c = kLanes; c < columns; c += kLanes) {
    maximum = select_max(maximum, load(row + c));
    negated = select_max(negated, -load(row + c));
  }
  return {-reduce_max(negated), reduce_max(maximum)};
}

void store_bfloat16(const float* row, int64_t columns, void* destination) {
  for (int64_t c = 0; c < columns; c += kLanes)
    store(static_cast<BFloat16*>(destination) + c, load(row + c));
}

template <class T>
void ensure_size(std::vector<T>& vector, size_t size) {
  if (vector.size() < size) vector.resize(size);
}

}  // namespace

uint32_t* EncodedMatrix::reserve(int64_t rows, int64_t columns, Format new_format,
                                 int64_t extra_units) {
  format = new_format;
  unit_count = columns / (format == Format::kInt8 ? 4 : format == Format::kBFloat16 ? 2 : 1);
  stored_unit_count = round_up(round_up(unit_count, kLanes) + extra_units, kLanes);
  stride = stored_unit_count;
  ensure_size(memory_, rows * stride / kLanes);
  ensure_size(scales, rows);
  ensure_size(offsets, rows);
  uint32_t* first = reinterpret_cast<uint32_t*>(memory_.data());
  first_ = first;
  return first;
}

void EncodedMatrix::encode_input(const Tensor& matrix, Range rows, const PackedMatrix& weights) {
  const int64_t columns = matrix.columns;
#if defined(SRCMTM_GROUPED_INT8)
  if (is_grouped(weights.format)) {
    using Dot = GroupedInt8Dot;
    constexpr int64_t kBlockRows = 8;  // Separate loops let the reductions of these rows overlap.
    const int64_t group_count = Dot::count_groups(columns);
    uint32_t* encoded = reserve(rows.size(), columns, Format::kInt8, 2 * group_count);
    Floats* norms = reinterpret_cast<Floats*>(get_scratch(kBlockRows * group_count * kLanes));
    for (int64_t first = 0; first < rows.size(); first += kBlockRows) {
      const int64_t end = std::min(first + kBlockRows, rows.size());
      for (int64_t r = first; r < end; ++r)
        scales[r] = Dot::measure_row(matrix.get_row<float>(rows.begin + r), columns,
                                     norms + (r - first) * group_count);
      for (int64_t r = first; r < end; ++r) {
        scales[r] = Dot::encode_row(matrix.get_row<float>(rows.begin + r), columns,
                                    norms + (r - first) * group_count, scales[r],
                                    weights.max_group_norm, encoded + r * stride);
        offsets[r] = 0;
      }
    }
    return;
  }
#endif
  uint32_t* destination = reserve(rows.size(), columns, weights.format);
  if (format == Format::kFloat32) {
    first_ = matrix.get_row<uint32_t>(rows.begin), stride = matrix.row_stride;
    return;
  }
  if (format == Format::kBFloat16) {
    for (int64_t r = 0; r < rows.size(); ++r)
      store_bfloat16(matrix.get_row<float>(rows.begin + r), columns, destination + r * stride);
    return;
  }
  const float max_code = get_max_input_code();
  // Separate loops let the reductions of consecutive rows overlap.
  for (int64_t r = 0; r < rows.size(); ++r) {
    const auto [minimum, maximum] = find_min_max(matrix.get_row<float>(rows.begin + r), columns);
    offsets[r] = minimum;
    scales[r] = std::max({maximum - minimum, 1e-3f * std::abs(minimum), 1e-30f}) / max_code;
  }
  for (int64_t r = 0; r < rows.size(); ++r) {
    const float factor = 1 / scales[r];
    store_quantized(matrix.get_row<float>(rows.begin + r), columns, factor, -offsets[r] * factor,
                    destination + r * stride);
  }
}

void EncodedMatrix::encode_weights(const Tensor& matrix, const Tensor& row_scales, Range rows,
                                   Format new_format) {
  const bool is_int8 = new_format == Format::kInt8;
  const int64_t columns = matrix.check_dtype(is_int8 ? DType::kInt8 : DType::kFloat32).columns;
  require(columns % kLanes == 0, "the column count must be a multiple of the SIMD width");
  require(!is_int8 || row_scales.columns == matrix.rows, "expected one scale per int8 row");
  uint32_t* destination = reserve(rows.size(), columns, new_format);
  for (int64_t r = 0; r < rows.size(); ++r, destination += stride) {
    if (is_int8) {
      const int8_t* row = matrix.get_row<int8_t>(rows.begin + r);
      std::memcpy(destination, row, columns);
      scales[r] = row_scales.get_floats()[rows.begin + r];
      offsets[r] = scales[r] * std::accumulate(row, row + columns, 0);
    } else if (format == Format::kBFloat16) {
      store_bfloat16(matrix.get_row<float>(rows.begin + r), columns, destination);
    } else {
      std::memcpy(destination, matrix.get_row<float>(rows.begin + r), columns * sizeof(float));
    }
  }
#if defined(SRCMTM_GROUPED_INT8)
  if (is_grouped(format))
    for (Uints& units : memory_) units ^= GroupedInt8Dot::kZeroWeights;
#endif
}

PackedMatrix::PackedMatrix(const Tensor& matrix, const Tensor& row_scales, const float* bias,
                           Format format)
    : format(format), columns_(round_up(matrix.rows, kLanes)) {
  const int64_t padded_columns = get_panel_count() * kPanelWidth;
  for (auto* vector : {&scales_, &offsets_, &biases_}) vector->resize(padded_columns);
  for (int64_t first = 0; first < padded_columns; first += kLanes) {
    // Padding repeats the last row.
    const Range rows{std::min(first, matrix.rows - 1), std::min(first + kLanes, matrix.rows)};
    EncodedMatrix block;
    block.encode_weights(matrix, row_scales, rows, format);
    if (first == 0) depth_ = block.stride, units_ = allocate_weights(get_byte_size());
    for (int64_t column = first; column < first + kLanes; ++column) {
      const int64_t row = std::min(column - first, rows.size() - 1);
      scales_[column] = block.scales[row], offsets_[column] = block.offsets[row];
      biases_[column] = column >= matrix.rows ? -kInfinity : bias ? bias[column] : 0;
    }
    Uints* destination =
        &units_[first / kPanelWidth * depth_ * kPanelVectors + first % kPanelWidth / kLanes];
    transpose_rows_to_lanes(block.to_tensor(rows.size()), 0, depth_,
                            reinterpret_cast<Floats*>(destination), kPanelVectors);
#if defined(SRCMTM_GROUPED_INT8)
    if (is_grouped(format))
      max_group_norm = std::max(max_group_norm,
                                GroupedInt8Dot::find_max_norm(destination, depth_, kPanelVectors));
#endif
  }
}

void PackedMatrix::unpack(const Tensor& values) const {
  require(format == Format::kInt8 && values.check_dtype(DType::kInt8).rows <= columns_ &&
              values.columns <= 4 * depth_,
          "values must have the dtype and shape of the packed matrix");
  const auto* units = reinterpret_cast<const uint32_t*>(units_.get());
  for (int64_t row = 0; row < values.rows; ++row)
    for (int64_t unit = 0; unit < values.columns / 4; ++unit) {
      const int64_t index = (row / kPanelWidth * depth_ + unit) * kPanelWidth + row % kPanelWidth;
      const uint32_t bytes = units[index] ^ (is_grouped(format) ? 0x80808080 : 0);
      std::memcpy(values.get_row<int8_t>(row) + 4 * unit, &bytes, sizeof bytes);
    }
}

void PackedMatrix::multiply(const EncodedMatrix& input, Range rows, Range panels,
                            Activation activation, float* out, int64_t out_stride) const {
  const TileKernel* tile_kernels = get_tile_kernels(input.format);
  const int64_t tile_count = (rows.size() + kMaxTileRows - 1) / kMaxTileRows,
                panel_size = depth_ * kPanelVectors;
  if (tile_count == 0) return;
  // Balances the tile heights, since a single row cannot saturate the multipliers.
  const int64_t min_height = rows.size() / tile_count, taller_tile_count = rows.size() % tile_count;
  for (int64_t panel = panels.begin; panel < panels.end; ++panel, out += kPanelWidth) {
    const Uints* weights = &units_[panel * panel_size];
    const Uints* next_panel = panel + 1 < get_panel_count() ? weights + panel_size : weights;
    const int64_t c = panel * kPanelWidth;
    const Panel operands{input,
                         weights,
                         next_panel,
                         &scales_[c],
                         &offsets_[c],
                         &biases_[c],
                         std::min(kPanelWidth, columns_ - c),
                         activation,
                         out_stride};
    if (taller_tile_count)
      tile_kernels[min_height + 1](operands, rows.begin, taller_tile_count, out);
    const int64_t row = taller_tile_count * (min_height + 1);
    tile_kernels[min_height](operands, rows.begin + row, tile_count - taller_tile_count,
                             out + row * out_stride);
  }
}

}  // namespace srcmtm
