#include "launch.h"
#include "remask.cuh"

namespace srcmtm {
namespace {

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void launch_remask(const RemaskParams& params, int candidate_count, int device, uintptr_t stream) {
  if (candidate_count == 0) return;
  int previous_device;
  check_cuda(cudaGetDevice(&previous_device));
  check_cuda(cudaSetDevice(device));
  const auto cuda_stream = reinterpret_cast<cudaStream_t>(stream);
  remask_merge_kernel<<<candidate_count, kRemaskThreads, 0, cuda_stream>>>(params);
  remask_mask_kernel<<<candidate_count, kRemaskThreads, 0, cuda_stream>>>(params);
  const cudaError_t launch_status = cudaGetLastError();
  if (previous_device != device) check_cuda(cudaSetDevice(previous_device));
  check_cuda(launch_status);
}

}  // namespace srcmtm
