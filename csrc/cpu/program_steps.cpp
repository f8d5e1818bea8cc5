// The steps of a program, except topk_tokens. Activations between steps are float32.
#include "add_norm.h"
#include "program.h"
#include "program_attention.h"

namespace srcmtm {
namespace {

const float* check_bias(const Tensor& bias, int64_t row_count) {
  require(!bias.is_defined || bias.columns == row_count,
          "bias must have one element per weight row");
  return bias.get_floats();
}

}  // namespace

PackedWeights::PackedWeights(Tensor matrix, Tensor bias, Format format, bool keeps_rows,
                             Tensor scales)
    : bias(bias), panels(matrix, scales, check_bias(bias, matrix.rows), format) {
  if (keeps_rows) rows.encode_weights(matrix, scales, {0, matrix.rows}, format);
}

void Program::gather_rows(Operand matrix, Operand indices, Operand out) {
  const auto run = [=](const ThreadContext& context) {
    const Tensor source = context[matrix], destination = context[out];
    const int32_t* row_indices = context[indices].get_ints();
    const Range rows = context.get_thread_rows(out);
    for (int64_t r = rows.begin; r < rows.end; ++r)
      std::memcpy(destination.get_row<float>(r),
                  source.get_row<float>(context.check_index(row_indices[r], source.rows)),
                  destination.columns * sizeof(float));
  };
  steps_.push_back({out, !is_external(matrix), run});
}

void Program::gather_int8_rows(Tensor values, Tensor scales, Operand indices, Operand out) {
  require(values.check_dtype(DType::kInt8).columns == out.columns,
          "values and out have different column counts");
  require(scales.check_dtype(DType::kFloat32).columns == values.rows,
          "expected one scale per int8 row");
  const auto run = [=](const ThreadContext& context) {
    const Tensor destination = context[out];
    const int32_t* row_indices = context[indices].get_ints();
    const Range rows = context.get_thread_rows(out);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const int32_t row = context.check_index(row_indices[r], values.rows);
      const int8_t* bytes = values.get_row<int8_t>(row);
      std::transform(bytes, bytes + values.columns, destination.get_row<float>(r),
                     [scale = scales.get_floats()[row]](int8_t byte) { return scale * byte; });
    }
  };
  steps_.push_back({out, false, run});
}

void Program::scatter_rows(Operand matrix, Operand indices, Operand updates) {
  const auto run = [=](const ThreadContext& context) {
    const Tensor source = context[updates], destination = context[matrix];
    const int32_t* row_indices = context[indices].get_ints();
    const Range rows = context.get_thread_rows(updates);
    for (int64_t r = rows.begin; r < rows.end; ++r)
      std::memcpy(destination.get_row<float>(context.check_index(row_indices[r], destination.rows)),
                  source.get_row<float>(r), source.columns * sizeof(float));
  };
  steps_.push_back({updates, false, run});
}

void Program::add(Operand left, Operand right, float alpha, Operand out) {
  const auto run = [=](const ThreadContext& context) {
    const Tensor a = context[left], b = context[right], destination = context[out];
    const Range rows = context.get_thread_rows(out);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const float *left_row = a.get_row<float>(r), *right_row = b.get_row<float>(r);
      float* sum = destination.get_row<float>(r);
      for (int64_t c = 0; c < destination.columns; ++c) sum[c] = left_row[c] + alpha * right_row[c];
    }
  };
  steps_.push_back({out, false, run});
}

void Program::linear(Operand input, std::shared_ptr<PackedWeights> weights,
                     const std::string& activation_name, Operand out) {
  const Activation activation = parse_activation(activation_name);
  register_weights(weights.get(), weights->panels.get_byte_size());
  // The matmul stores full vectors, and only the rows of temporaries are padded for that.
  require(!buffers_[out.buffer].is_output || out.columns % kLanes == 0,
          "the column count of an output must be a multiple of the SIMD width");
  const auto run = [=](const ThreadContext& context) {
    thread_local EncodedMatrix encoded_input;
    const Range rows = context.get_matmul_rows(out),
                panels = context.get_thread_columns({0, weights->panels.get_panel_count()});
    const Tensor destination = context[out];
    // When weights are split, each thread quantizes all rows, which is cheaper than a barrier.
    encoded_input.encode_input(context[input], rows, weights->panels);
    weights->panels.multiply(encoded_input, {0, rows.size()}, panels, activation,
                             destination.get_row<float>(rows.begin) + panels.begin * kPanelWidth,
                             destination.row_stride);
  };
  steps_.push_back({out, false, run});
}

void Program::sparse_linear(Operand input, std::shared_ptr<SparseWeights> weights, Operand out) {
  register_weights(weights.get(), weights->get_byte_size());
  const auto run = [=](const ThreadContext& context) {
    weights->multiply(context[input], context.get_matmul_rows(out),
                      context.get_thread_columns({0, weights->get_tile_count()}), context[out]);
  };
  steps_.push_back({out, false, run});
}

void Program::attention(Operand query, Operand key, Operand value, Operand layout, int head_count,
                        Operand position_bias, Operand out, Operand key_rows) {
  const auto run = [=](const ThreadContext& context) {
    const AttentionInputs inputs{context[query],
                                 context[key],
                                 context[value],
                                 context[out],
                                 head_count,
                                 {context[position_bias], head_count},
                                 context[key_rows].get_ints()};
    const AttentionBounds* all_bounds = context.get_bounds(layout.buffer);
    const Range rows = context.get_matmul_rows(out),
                head_range = context.get_thread_columns({0, head_count});
    for (int64_t c = context.candidate_range.begin; c < context.candidate_range.end; ++c) {
      AttentionBounds bounds = all_bounds[c];
      if (bounds.query_begin == bounds.query_end) continue;
      // Candidates of the same source share their keys, so their queries are merged.
      while (!bounds.first_visible_keys && c + 1 < context.candidate_range.end &&
             all_bounds[c + 1].key_begin == bounds.key_begin)
        bounds.query_end = all_bounds[++c].query_end;
      const Range query_rows{std::max<int64_t>(rows.begin, bounds.query_begin),
                             std::min<int64_t>(rows.end, bounds.query_end)};
      if (query_rows.size() > 0) attend_rows(inputs, bounds, query_rows, head_range);
    }
  };
  steps_.push_back({out, !is_external(key), run});
}

void Program::add_norm(Operand branch, Operand bias, Operand residual, Operand norm_weight,
                       Operand norm_bias, float epsilon, Operand summed, Operand normed) {
  const auto run = [=](const ThreadContext& context) {
    const NormParams norm{context[bias].get_floats(), context[norm_weight].get_floats(),
                          context[norm_bias].get_floats(), epsilon};
    const Tensor source = context[branch], residual_rows = context[residual], sum = context[summed],
                 destination = context[normed];
    const Range rows = context.get_thread_rows(normed);
    const auto make_identity_dropout = [](int64_t r) { return RowDropout(nullptr, r, 0, 0); };
    for (int64_t r = rows.begin; r < rows.end; r += kNormBlockRows)
      add_and_norm<float>(source, residual_rows, {r, std::min(r + kNormBlockRows, rows.end)}, norm,
                          make_identity_dropout, sum, destination);
  };
  steps_.push_back({normed, false, run});
}

void Program::search_op(const std::string& name, std::vector<Operand> tensors,
                        std::vector<double> scalars) {
  const SearchOp op = kSearchOps.at(name);
  const auto run = [=](const ThreadContext& context) {
    if (context.thread_index > 0) return;
    ArgumentReader arguments;
    arguments.scalars = scalars;
    arguments.tensors.reserve(tensors.size());
    for (const Operand& operand : tensors) arguments.tensors.push_back(context[operand]);
    op(arguments, context.candidate_range);
  };
  steps_.push_back({tensors.at(0), true, run});
}

}  // namespace srcmtm
