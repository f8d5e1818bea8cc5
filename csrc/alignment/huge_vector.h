// A vector backed by huge pages, which avoid TLB misses on random access to a large table.
#pragma once

#include <sys/mman.h>

#include <new>
#include <vector>

namespace srcmtm::alignment {

template <class T>
struct HugePageAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
#endif
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t count) { munmap(memory, count * sizeof(T)); }
  bool operator==(HugePageAllocator) const { return true; }
  bool operator!=(HugePageAllocator) const { return false; }
};

template <class T>
using HugeVector = std::vector<T, HugePageAllocator<T>>;

}  // namespace srcmtm::alignment
