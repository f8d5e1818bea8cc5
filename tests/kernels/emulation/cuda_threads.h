// Runs CUDA kernel source on the host: one host thread per CUDA thread, one block at a time.
#pragma once

#include <barrier>
#include <thread>
#include <vector>

#define __global__
#define __shared__ static

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;
inline thread_local std::barrier<>* block_barrier;

inline void __syncthreads() { block_barrier->arrive_and_wait(); }

template <class Kernel, class... Arguments>
void emulate_launch(Kernel kernel, unsigned block_count, unsigned thread_count,
                    Arguments... arguments) {
  std::barrier<> barrier(thread_count);
  std::vector<std::jthread> pool;
  for (unsigned thread = 0; thread < thread_count; ++thread)
    pool.emplace_back([&, thread] {
      block_barrier = &barrier;
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < block_count; ++blockIdx.x) {
        kernel(arguments...);
        barrier.arrive_and_wait();  // The next block reuses the shared memory.
      }
    });
}
