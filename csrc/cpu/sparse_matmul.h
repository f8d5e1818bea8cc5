// The int8 matmul after a ReLU. In a trained model, 80 to 97% of its inputs are 0.
#pragma once

#include <vector>

#include "candidates.h"
#include "weight_memory.h"

namespace srcmtm {

class SparseWeights {
 public:
  // `values` has one row per output, and `scales` one element per row.
  SparseWeights(Tensor values, Tensor scales);

  // Writes the values that the constructor received.
  void unpack(const Tensor& values) const;

  // Reads only the weights of positive inputs. `input` must be non-negative.
  void multiply(const Tensor& input, Range rows, Range tiles, const Tensor& out) const;

  int64_t get_byte_size() const;
  // A tile is a range of outputs.
  int64_t get_tile_count() const;

 private:
  int64_t get_byte_index(int64_t output) const;  // For the first input.

  int64_t input_count_;
  std::vector<float> scales_;
  std::shared_ptr<Uints[]> weights_;  // Indexed by tile, then input, then output.
};

}  // namespace srcmtm
