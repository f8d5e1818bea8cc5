// Packs the active rows of the candidates, and builds their attention layouts.
#include <algorithm>

#include "search_ops.h"

namespace srcmtm {
namespace {

// Skips the layout's tiles and spans, which only GPU kernels read.
AttentionBounds* read_layout(ArgumentReader& reader) {
  AttentionBounds* bounds = reader.read_bounds();
  reader.read_tensor(), reader.read_tensor();
  return bounds;
}

void pad_column(const Tensor& column, int begin, int32_t value) {
  std::fill(column.get_ints() + begin, column.get_ints() + column.columns, value);
}

}  // namespace

void select_rows(ArgumentReader& reader, Range candidate_range) {
  const Candidates candidates = Candidates::read(reader);
  const bool is_causal = reader.read_int(), is_cached = reader.read_int(),
             is_single_row = reader.read_int();
  const int32_t mask_id = reader.read_int(), padding_row = reader.read_int();
  const Tensor tokens = reader.read_tensor(), next_tokens = reader.read_tensor(),
               positions = reader.read_tensor(), buffer_rows = reader.read_tensor(),
               cache_rows = reader.read_tensor(), masked_rows = reader.read_tensor(),
               masked_buffer_rows = reader.read_tensor();
  AttentionBounds *self_bounds = read_layout(reader), *cross_bounds = read_layout(reader),
                  *masked_cross_bounds = read_layout(reader);
  const int64_t last_row = reader.tensors[0].rows * reader.tensors[0].columns - 1;

  // Each chunk of candidates packs its rows starting at its first allocated row.
  int32_t key_row = candidates.offsets[candidate_range.begin],
          row = is_single_row ? candidate_range.begin : key_row, masked_row = row;
  for (int64_t c = candidate_range.begin; c < candidate_range.end; ++c) {
    const int32_t active_rows = candidates.count_active_rows(c),
                  key_count = active_rows ? candidates.ends[c] : 0, offset = candidates.offsets[c];
    const int32_t key_begin = is_cached && !candidates.parent_rows ? offset : key_row;
    const int32_t* source_bounds = candidates.source_offsets + candidates.sources[c];
    self_bounds[c] = {row, row + active_rows, key_begin, key_begin + key_count,
                      is_causal * (key_count - active_rows + 1)};
    cross_bounds[c] = {row, row + active_rows, source_bounds[0],
                       active_rows ? source_bounds[1] : source_bounds[0], false};
    masked_cross_bounds[c] = cross_bounds[c];
    masked_cross_bounds[c].query_begin = masked_row;
    for (int32_t position = key_count - active_rows; position < key_count; ++position, ++row) {
      const int32_t buffer_row = offset + position;
      tokens.get_ints()[row] = candidates.tokens[buffer_row];
      next_tokens.get_ints()[row] = candidates.tokens[std::min<int64_t>(buffer_row + 1, last_row)];
      positions.get_ints()[row] = position;
      buffer_rows.get_ints()[row] = buffer_row;
      if (!candidates.masked_counts || candidates.tokens[buffer_row] != mask_id) continue;
      masked_rows.get_ints()[masked_row] = row;
      masked_buffer_rows.get_ints()[masked_row++] = buffer_row;
    }
    masked_cross_bounds[c].query_end = masked_row;
    if (candidates.parent_rows)
      for (int32_t k = key_count - 1, buffer_row = offset + k; k >= 0;
           --k, buffer_row = candidates.parent_rows[buffer_row])
        cache_rows.get_ints()[key_row + k] = buffer_row;
    key_row += key_count;
  }
  if (padding_row < 0) return;
  for (const Tensor& column : {tokens, next_tokens, positions}) pad_column(column, row, 0);
  pad_column(buffer_rows, row, padding_row), pad_column(cache_rows, key_row, 0);
  pad_column(masked_rows, masked_row, 0), pad_column(masked_buffer_rows, masked_row, padding_row);
}

}  // namespace srcmtm
