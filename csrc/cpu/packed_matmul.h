// Inference matmul with a weight matrix that is quantized and packed once.
//
// Every format uses 32-bit units: one float, two bf16 or four int8. A panel interleaves the units
// of kPanelWidth weight rows, so the inner loop multiplies it by one broadcast input unit.
#pragma once

#include <algorithm>
#include <vector>

#include "activation.h"
#include "candidates.h"
#include "dots.h"
#include "weight_memory.h"

namespace srcmtm {

constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

class PackedMatrix;

// A matrix encoded in a Format. An int8 row represents scale * bytes, plus `offset` for an input.
class EncodedMatrix {
 public:
  // Encodes the input of `weights`. For int8, quantizes each row independently: in groups, or else
  // to uint8, from its minimum to its maximum.
  void encode_input(const Tensor& matrix, Range rows, const PackedMatrix& weights);
  // For int8, `matrix` has signed bytes. A row's offset is the sum of its values, which multiplies
  // the input's offset. Call it once, on a new object.
  void encode_weights(const Tensor& matrix, const Tensor& row_scales, Range rows, Format format);

  const uint32_t* get_row(int64_t index) const { return first_ + index * stride; }
  // Views the units of the first `rows` rows as float32.
  Tensor to_tensor(int64_t rows) const {
    return {const_cast<uint32_t*>(first_), rows, stored_unit_count, stride, DType::kFloat32, true};
  }

  Format format;
  int64_t unit_count, stride;
  int64_t stored_unit_count;  // Includes padding, and the headers of groups.
  std::vector<float> scales, offsets;

 private:
  uint32_t* reserve(int64_t rows, int64_t columns, Format format, int64_t extra_units = 0);

  std::vector<Uints> memory_;
  const uint32_t* first_;
};

class PackedMatrix {
 public:
  // Padding columns have a bias of -inf.
  PackedMatrix(const Tensor& matrix, const Tensor& row_scales, const float* bias, Format format);

  // Writes the int8 values that the constructor received.
  void unpack(const Tensor& values) const;

  // Writes activation(input weights^T + bias) for `panels`. `out` points to the first of them.
  void multiply(const EncodedMatrix& input, Range rows, Range panels, Activation activation,
                float* out, int64_t out_stride) const;

  int64_t get_byte_size() const {
    return get_panel_count() * kPanelVectors * depth_ * sizeof(Uints);
  }
  int64_t get_panel_count() const { return (columns_ + kPanelWidth - 1) / kPanelWidth; }
  int64_t count_columns(Range panels) const {
    return std::min(panels.end * kPanelWidth, columns_) - panels.begin * kPanelWidth;
  }

  Format format;
  float max_group_norm = 1;  // For grouped_int8.h.

 private:
  int64_t columns_, depth_ = 0;
  std::shared_ptr<Uints[]> units_;
  std::vector<float> scales_, offsets_, biases_;
};

}  // namespace srcmtm
