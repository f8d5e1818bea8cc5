// Runs a search that was traced in Python, without returning to Python between ops.
//
// No op mixes the rows of two sources, so each thread runs all steps on one chunk of candidates, in
// its private cache. With too few rows for that, a team of threads splits each op instead: by rows,
// which needs little synchronization or traffic between cores; or by weights, when loading them
// dominates.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>

#include "packed_matmul.h"
#include "search_ops.h"
#include "sparse_matmul.h"

namespace srcmtm {

// A column slice of a buffer. A negative `buffer` represents None.
struct Operand {
  int buffer, first_column, columns;
  // The buffer of the attention layout whose query or key rows are valid. If negative, all are.
  int layout;
  bool uses_key_rows;
};

enum class RowKind { kExternal, kCandidates, kBufferRows };

struct Buffer {
  RowKind row_kind;
  int64_t columns;
  bool is_output, is_int32;
  bool is_contiguous;  // Otherwise rows are padded, so that full vectors can be stored.
  Tensor constant;
};

struct PackedWeights {
  // If `scales` is defined, `matrix` is int8 with one scale per row.
  PackedWeights(Tensor matrix, Tensor bias, Format format, bool keeps_rows, Tensor scales);

  Tensor bias;
  EncodedMatrix rows;  // Unpacked, for shortlists.
  PackedMatrix panels;
};

// The state of one thread while it processes `candidate_range`.
class ThreadContext {
 public:
  const std::vector<Buffer>& buffers;
  std::vector<Tensor> tensors;
  Candidates candidates;
  Range candidate_range;
  int thread_index, team_size;
  bool splits_weights;
  std::vector<float>* team_scratch;  // Shared by the threads of the team.
  std::atomic<bool>* has_invalid_index;

  Tensor operator[](Operand operand) const;
  Range get_allocated_rows(RowKind row_kind) const;
  Range get_rows(Operand operand) const;
  Range get_thread_rows(Operand operand) const { return get_thread_slice(get_rows(operand)); }
  // An op with weights or heads is split by columns if `splits_weights`, and otherwise by rows.
  Range get_matmul_rows(Operand operand) const {
    return splits_weights ? get_rows(operand) : get_thread_rows(operand);
  }
  Range get_thread_columns(Range range) const {
    return splits_weights ? get_thread_slice(range) : range;
  }
  Range get_thread_slice(Range range) const;
  const AttentionBounds* get_bounds(int layout) const {
    return tensors[layout].get_row<AttentionBounds>(0);
  }
  // An exception must not escape an OpenMP thread, so an invalid index is flagged and replaced.
  int32_t check_index(int32_t index, int64_t size) const;
  bool has_active_candidate() const;
  void synchronize_team() const;
};

class Program {
 public:
  // The first `input_count` buffers are the inputs, starting with the fields of `Candidates`.
  // `width` limits how many threads can split an op by weights.
  Program(int input_count, int64_t width);

  int add_constant(Tensor tensor);
  int add_buffer(RowKind row_kind, int64_t columns, bool is_output, bool is_int32,
                 bool is_contiguous);

  void gather_rows(Operand matrix, Operand indices, Operand out);
  void gather_int8_rows(Tensor values, Tensor scales, Operand indices, Operand out);
  void scatter_rows(Operand matrix, Operand indices, Operand updates);
  void add(Operand left, Operand right, float alpha, Operand out);
  void linear(Operand input, std::shared_ptr<PackedWeights> weights,
              const std::string& activation_name, Operand out);
  void sparse_linear(Operand input, std::shared_ptr<SparseWeights> weights, Operand out);
  void attention(Operand query, Operand key, Operand value, Operand layout, int head_count,
                 Operand position_bias, Operand out, Operand key_rows);
  void add_norm(Operand branch, Operand bias, Operand residual, Operand norm_weight,
                Operand norm_bias, float epsilon, Operand summed, Operand normed);
  void topk_tokens(Operand hidden, std::shared_ptr<PackedWeights> weights, Operand shortlist,
                   Operand shortlist_offsets, Operand scored_tokens, Operand token_ids,
                   Operand log_probs, Operand scored_log_probs);
  void search_op(const std::string& name, std::vector<Operand> tensors,
                 std::vector<double> scalars);
  // Steps added after this call repeat while any candidate is active.
  void begin_loop() { loop_begin_ = steps_.size(); }

  const std::vector<Buffer>& get_buffers() const { return buffers_; }
  // `tensors` is indexed by buffer, and holds the inputs and outputs. Thread-safe.
  void run(std::vector<Tensor> tensors, int thread_count) const;

 private:
  struct Step {
    Operand rows;  // The step is skipped if this operand has no rows.
    bool reads_other_rows;
    std::function<void(const ThreadContext&)> run;
  };

  bool is_external(Operand operand) const {
    return buffers_[operand.buffer].row_kind == RowKind::kExternal;
  }
  void register_weights(const void* weights, int64_t bytes);
  void allocate_temporaries(ThreadContext& context) const;
  void run_steps(const ThreadContext& context, size_t first, size_t end) const;
  void run_all_steps(const ThreadContext& context) const;

  const int64_t width_;
  std::vector<Buffer> buffers_;
  std::vector<Step> steps_;
  size_t loop_begin_ = SIZE_MAX;
  std::vector<const void*> weights_;
  int64_t weight_bytes_ = 0;
};

}  // namespace srcmtm
