// The tensors that the search ops share. srcmtm_kernels/candidates.py documents them.
#pragma once

#include <vector>

#include "tensor.h"

namespace srcmtm {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// One sentence of an attention layout. Under a causal mask, the first query attends to
// `first_visible_keys` keys and each later query to one more. 0 means no mask.
struct AttentionBounds {
  int32_t query_begin, query_end, key_begin, key_end, first_visible_keys;

  // Counts the cached keys that precede the first query.
  int64_t get_query_position(int64_t row) const {
    return row - query_begin + (first_visible_keys ? first_visible_keys - 1 : 0);
  }
};

// The flattened arguments of an op. Tensors and scalars are each read in argument order.
class ArgumentReader {
 public:
  std::vector<Tensor> tensors;
  std::vector<double> scalars;

  const Tensor& read_tensor() { return tensors.at(tensor_cursor_++); }
  int32_t* read_ints() { return read_tensor().get_ints(); }
  float* read_floats() { return read_tensor().get_floats(); }
  AttentionBounds* read_bounds() { return reinterpret_cast<AttentionBounds*>(read_ints()); }
  float read_float() { return scalars.at(scalar_cursor_++); }
  int32_t read_int() { return scalars.at(scalar_cursor_++); }
  // For a call from Python, whose first argument is `Candidates`.
  Range get_candidate_range() const { return {0, tensors.at(1).columns}; }

 private:
  size_t tensor_cursor_ = 0, scalar_cursor_ = 0;
};

struct Candidates {
  int32_t *tokens, *offsets, *starts, *ends, *sources, *source_offsets, *parent_rows,
      *masked_counts;

  static Candidates read(ArgumentReader& reader) {
    return {reader.read_ints(), reader.read_ints(), reader.read_ints(), reader.read_ints(),
            reader.read_ints(), reader.read_ints(), reader.read_ints(), reader.read_ints()};
  }
  int count_active_rows(int64_t candidate) const {
    return ends[candidate] > starts[candidate] ? ends[candidate] - starts[candidate] : 0;
  }
};

struct Predictions {
  const AttentionBounds* bounds;
  const int32_t *buffer_rows, *token_ids;
  const float *log_probs, *next_log_probs, *keep_logits;

  static Predictions read(ArgumentReader& reader) {
    return {reader.read_bounds(), reader.read_ints(),   reader.read_ints(),
            reader.read_floats(), reader.read_floats(), reader.read_floats()};
  }
};

}  // namespace srcmtm
