// The emulated replacement for csrc/cuda/launch.cu.
#include "cuda/launch.h"

#include "cuda_threads.h"
// Must follow cuda_threads.h, which defines the CUDA keywords.
#include "cuda/remask.cuh"

void srcmtm::launch_remask(const RemaskParams& params, int candidate_count, int, uintptr_t) {
  emulate_launch(remask_merge_kernel, candidate_count, kRemaskThreads, params);
  emulate_launch(remask_mask_kernel, candidate_count, kRemaskThreads, params);
}
