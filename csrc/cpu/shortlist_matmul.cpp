#include "shortlist_matmul.h"

namespace srcmtm {
namespace {

constexpr int kMaxRowwiseRows = kLanes / 2 - 1;
constexpr int kTokenBlock = std::min(kLanes, 8);  // Their row pointers fit in registers.

// kLanes consecutive tokens of a shortlist.
struct TokenGroup {
  const uint32_t* rows[kLanes];
  float scales[kLanes], offsets[kLanes], biases[kLanes];

  TokenGroup(const ShortlistWeights& shortlist, int64_t first) {
    const EncodedMatrix& weights = shortlist.weights;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int32_t token = shortlist.token_ids[std::min(first + lane, shortlist.count - 1)];
      rows[lane] = weights.get_row(token);
      scales[lane] = weights.scales[token], offsets[lane] = weights.offsets[token];
      biases[lane] = first + lane >= shortlist.count ? -kInfinity
                     : shortlist.bias                ? shortlist.bias[token]
                                                     : 0;
    }
  }

  Floats compute_logits(Floats sums, const EncodedMatrix&, int64_t) const {
    return sums + load(biases);
  }
  Floats compute_logits(Ints sums, const EncodedMatrix& input, int64_t row) const {
    return __builtin_convertvector(sums, Floats) * load(scales) * input.scales[row] +
           (load(offsets) * input.offsets[row] + load(biases));
  }
};

// Vectorized over the units of one input row.
template <class Dot>
__attribute__((noinline)) auto compute_row_dots(const uint32_t* input, const TokenGroup& group,
                                                int64_t unit_count) {
  typename Dot::Accumulator sums[kLanes];
#pragma GCC unroll 16
  for (auto& sum : sums) sum = typename Dot::Accumulator{};
  for (int64_t unit = 0; unit < unit_count; unit += kLanes) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      const Uints weights = *reinterpret_cast<const Uints*>(group.rows[lane] + unit);
      if constexpr (kIsGrouped<Dot>)
        sums[lane] += Dot::multiply_group(input + unit / Dot::kUnits * Dot::kStride, weights);
      else
        Dot::accumulate(sums[lane], (Uints)load(reinterpret_cast<const float*>(input + unit)),
                        weights);
    }
  }
  return reduce_sum_batch(sums);
}

// Vectorized over input rows, so the weights need no packing.
template <class Dot>
__attribute__((noinline)) void compute_token_dots(const Floats* input,
                                                  const uint32_t* const* weight_rows,
                                                  int64_t unit_count, Floats* dots) {
  typename Dot::Accumulator sums[1][kTokenBlock];
  const auto load_input = [=](int, int64_t unit) { return (Uints)input[unit]; };
  const auto load_weights = [=](int n, int64_t unit) {
    return broadcast_unit(weight_rows[n][unit]);
  };
  compute_dots(Dot{}, sums, unit_count, load_input, load_weights);
#pragma GCC unroll 8
  for (int n = 0; n < kTokenBlock; ++n) dots[n] = (Floats)sums[0][n];
}

template <class Dot>
void multiply_rowwise(const EncodedMatrix& input, Range rows, const ShortlistWeights& shortlist,
                      float* out) {
  const int64_t padded_count = round_up(shortlist.count, kLanes);
  for (int64_t first = 0; first < padded_count; first += kLanes) {
    const TokenGroup group(shortlist, first);
    shortlist.prefetch(first + kLanes, kLanes);
    for (int64_t r = rows.begin; r < rows.end; ++r)
      store(out + (r - rows.begin) * padded_count + first,
            group.compute_logits(compute_row_dots<Dot>(input.get_row(r), group, input.unit_count),
                                 input, r));
  }
}

template <class Dot>
void multiply_transposed(const EncodedMatrix& input, Range rows, const ShortlistWeights& shortlist,
                         float* out) {
  using Accumulator = typename Dot::Accumulator;
  const int64_t padded_count = round_up(shortlist.count, kLanes);
  thread_local std::vector<Floats> transposed;
  transposed.resize(input.stored_unit_count);
  transpose_rows_to_lanes(input.to_tensor(rows.end), rows.begin, input.stored_unit_count,
                          transposed.data());
  for (int64_t first = 0; first < padded_count; first += kLanes) {
    const TokenGroup group(shortlist, first);
    Floats sums[kLanes];
    for (int n = 0; n < kLanes; n += kTokenBlock) {
      shortlist.prefetch(first + kLanes + n, kTokenBlock);
      compute_token_dots<Dot>(transposed.data(), group.rows + n, input.unit_count, sums + n);
    }
    transpose(sums);
    for (int64_t n = 0; n < rows.size(); ++n)
      store(out + n * padded_count + first,
            group.compute_logits((Accumulator)sums[n], input, rows.begin + n));
  }
}

}  // namespace

void multiply_shortlist(const EncodedMatrix& input, Range rows, const ShortlistWeights& shortlist,
                        float* out) {
  // The two kernels sum floats in different orders, so the choice must not depend on the thread's
  // row count. Only in int8 does a weight row's zero padding cancel arbitrary input padding.
  const bool is_rowwise = input.format == Format::kInt8 ? rows.size() <= kMaxRowwiseRows
                                                        : shortlist.input_rows <= kMaxRowwiseRows &&
                                                              input.unit_count % kLanes == 0;
  dispatch_dot(input.format, [&](auto dot) {
    using Dot = decltype(dot);
    (is_rowwise ? multiply_rowwise<Dot> : multiply_transposed<Dot>)(input, rows, shortlist, out);
  });
}

}  // namespace srcmtm
