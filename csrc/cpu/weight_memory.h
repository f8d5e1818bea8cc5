// Memory for packed weights, in huge pages: decoding one sentence reads all weights for each token,
// which is slower with a TLB miss every 4 KB. Most matrices are smaller than a huge page, so they
// share blocks.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <mutex>

#include "simd.h"

namespace srcmtm {

// Zeroed, and aligned to a cache line. A block is unmapped when its last allocation is freed.
inline std::shared_ptr<Uints[]> allocate_weights(size_t byte_count) {
  constexpr size_t kMinBlockBytes = 32 << 20;
  static std::mutex mutex;
  static std::weak_ptr<char> last_block;
  static size_t used_bytes, block_bytes;
  const std::lock_guard lock(mutex);
  std::shared_ptr<char> block = last_block.lock();
  if (!block || used_bytes + byte_count > block_bytes) {
    const size_t size = round_up(byte_count + 1, kMinBlockBytes);
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    block.reset(static_cast<char*>(memory), [size](char* address) { munmap(address, size); });
    last_block = block, used_bytes = 0, block_bytes = size;
  }
  Uints* first = reinterpret_cast<Uints*>(block.get() + used_bytes);
  used_bytes += round_up(byte_count, 64);
  return {block, first};
}

}  // namespace srcmtm
