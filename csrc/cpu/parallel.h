// Parallel loops, thread-local scratch memory, and dispatch on the element type.
#pragma once

#include <algorithm>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "simd.h"

namespace srcmtm {

inline int get_thread_count() {
#if defined(_OPENMP)
  return omp_get_max_threads();
#else
  return 1;
#endif
}

inline void set_thread_count([[maybe_unused]] int thread_count) {
#if defined(_OPENMP)
  omp_set_num_threads(thread_count);
#endif
}

// Uses the same OpenMP pool as torch, so torch.set_num_threads applies. Each item writes only its
// outputs, so results are independent of the thread count.
template <class Body>
void parallel_for(int64_t item_count, int64_t element_count, const Body& body) {
  constexpr int64_t kMinParallelElements = 16384;
#pragma omp parallel for schedule(guided) if (element_count >= kMinParallelElements)
  for (int64_t item = 0; item < item_count; ++item) body(item);
}

// Calls body(partial, begin, end) for each chunk of rows. `partial` is the chunk's zeroed row of
// `partials`, in which it accumulates sums over rows.
template <class Body>
void parallel_for_chunks(const Tensor& matrix, const Tensor& partials, const Body& body) {
  if (matrix.rows == 0) return;
  require(partials.dtype == DType::kFloat32 && partials.rows > 0, "partials must be float32");
  const int64_t chunk_rows = (matrix.rows + partials.rows - 1) / partials.rows;
  parallel_for(partials.rows, matrix.rows * matrix.columns, [&](int64_t chunk) {
    float* partial = partials.get_row<float>(chunk);
    std::fill_n(partial, partials.columns, 0.0f);
    body(partial, chunk * chunk_rows, std::min(matrix.rows, (chunk + 1) * chunk_rows));
  });
}

// Prefetches rows [begin, end). Saved activations are no longer in the cache.
template <class T>
void prefetch(const Tensor& matrix, int64_t begin, int64_t end) {
  for (int64_t r = begin; r < std::min(end, matrix.rows); ++r)
    for (int64_t c = 0; c < matrix.columns; c += 64 / sizeof(T)) {
      __builtin_prefetch(matrix.get_row<T>(r) + c, 0, 2);
      asm volatile("");  // GCC deletes a function that only prefetches.
    }
}

// Returns an aligned buffer that is valid until the next call on the same thread.
inline float* get_scratch(int64_t float_count) {
  thread_local std::vector<Floats> buffer;
  const size_t vector_count = round_up(float_count, kLanes) / kLanes;
  if (buffer.size() < vector_count) buffer.resize(vector_count);
  return reinterpret_cast<float*>(buffer.data());
}

// Calls `body` with a value of the element type that `matrix` and all defined `others` share.
template <class Body>
void dispatch_element_type(const Tensor& matrix, std::initializer_list<Tensor> others,
                           const Body& body) {
  require(matrix.columns % kLanes == 0, "the column count must be a multiple of the SIMD width");
  for (const Tensor& other : others)
    require(!other.check_dtype(matrix.dtype).is_defined || other.columns == matrix.columns,
            "tensors have different column counts");
  if (matrix.dtype == DType::kBFloat16) return body(BFloat16{});
  matrix.check_dtype(DType::kFloat32);
  body(float{});
}

}  // namespace srcmtm
