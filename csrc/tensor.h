// A non-owning view of a tensor. The modules do not link libtorch, so any torch version works.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace srcmtm {

enum class DType { kFloat32, kBFloat16, kInt32, kBool, kInt8 };

struct BFloat16 {
  uint16_t bits;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A vector is a matrix with one row. Python's None has `is_defined == false`.
struct Tensor {
  void* data = nullptr;
  int64_t rows = 0, columns = 0, row_stride = 0;
  DType dtype = DType::kFloat32;
  bool is_defined = false;

  template <class T>
  T* get_row(int64_t index) const {
    return static_cast<T*>(data) + index * row_stride;
  }
  const Tensor& check_dtype(DType expected) const {
    require(!is_defined || dtype == expected, "a tensor has the wrong dtype");
    return *this;
  }
  float* get_floats() const { return check_dtype(DType::kFloat32).get_row<float>(0); }
  int32_t* get_ints() const { return check_dtype(DType::kInt32).get_row<int32_t>(0); }
};

}  // namespace srcmtm
