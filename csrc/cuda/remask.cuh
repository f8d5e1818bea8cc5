// Batched top-k re-masking, with one thread block per candidate.
//
// Candidates are short, so a token's rank is the count of tokens that precede it, which needs no
// sort, scan or lock. Masking reads the new scores of all candidates of the source, so merging and
// masking are separate launches.
#pragma once

#include "remask_params.h"

namespace srcmtm {

constexpr int kRemaskThreads = 64;

__global__ void remask_merge_kernel(RemaskParams params) {
  const int candidate = blockIdx.x, thread = threadIdx.x;
  if (!params.is_active(candidate)) return;
  const AttentionBounds bounds = params.predictions.bounds[candidate];
  for (int prediction = bounds.query_begin + thread; prediction < bounds.query_end;
       prediction += kRemaskThreads)
    params.merge_prediction(prediction);
  __syncthreads();
  for (int row = params.get_begin(candidate) + thread; row < params.get_end(candidate);
       row += kRemaskThreads)
    params.update_confidence(candidate, row);
  if (thread == 0) params.update_score(candidate);
}

__global__ void remask_mask_kernel(RemaskParams params) {
  __shared__ float tile[kRemaskThreads];
  __shared__ int mask_count;
  const int candidate = blockIdx.x, thread = threadIdx.x, begin = params.get_begin(candidate),
            end = params.get_end(candidate);
  if (thread == 0)
    params.set_masked_count(candidate, mask_count = params.compute_mask_count(candidate));
  __syncthreads();

  for (int first_row = begin; first_row < end; first_row += kRemaskThreads) {
    const int row = first_row + thread;
    const float confidence = row < end ? params.confidences[row] : INFINITY;
    int rank = 0;
    for (int tile_begin = begin; mask_count && tile_begin < end; tile_begin += kRemaskThreads) {
      const int tile_size = end - tile_begin < kRemaskThreads ? end - tile_begin : kRemaskThreads;
      if (thread < tile_size) tile[thread] = params.confidences[tile_begin + thread];
      __syncthreads();
      for (int i = 0; i < tile_size; ++i)
        rank += RemaskParams::precedes(tile[i], tile_begin + i, confidence, row);
      __syncthreads();
    }
    if (row < end)
      params.candidates.tokens[row] = rank < mask_count ? params.mask_id : params.token_ids[row];
  }
}

}  // namespace srcmtm
