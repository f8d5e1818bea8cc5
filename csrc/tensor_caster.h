// Converts a torch tensor whose attribute TENSOR_DEVICE_FLAG is true to a Tensor. CPU modules also
// accept contiguous numpy arrays.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

#include "tensor.h"

template <>
struct pybind11::detail::type_caster<srcmtm::Tensor> {
  PYBIND11_TYPE_CASTER(srcmtm::Tensor, const_name("Tensor"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    if (std::string_view(TENSOR_DEVICE_FLAG) == "is_cpu" && PyObject_CheckBuffer(tensor.ptr()))
      return load_array(tensor);
    srcmtm::require(tensor.attr(TENSOR_DEVICE_FLAG).cast<bool>(), "a tensor is on another device");
    const tuple shape = tensor.attr("shape"), stride = tensor.attr("stride")();
    const size_t rank = shape.size();
    srcmtm::require(rank == 1 || rank == 2, "expected a vector or a matrix");
    value.rows = rank == 2 ? shape[0].cast<int64_t>() : 1;
    value.columns = shape[rank - 1].cast<int64_t>();
    value.row_stride = rank == 2 ? stride[0].cast<int64_t>() : 0;
    srcmtm::require(value.rows == 0 || value.columns <= 1 || stride[rank - 1].cast<int64_t>() == 1,
                    "a tensor's last dimension must be contiguous");
    value.dtype = convert_dtype(tensor.attr("dtype"));
    value.data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
    value.is_defined = true;
    return true;
  }

  bool load_array(handle array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT))
      throw error_already_set();
    // The format characters are in the order of DType.
    const size_t dtype_index = std::string_view("f i?b").find(view.format);
    const int64_t columns = view.ndim ? view.shape[view.ndim - 1] : 1;
    const int64_t rows = view.ndim == 2 ? view.shape[0] : 1, stride = view.ndim == 2 ? columns : 0;
    value = {view.buf, rows, columns, stride, srcmtm::DType(dtype_index), true};
    PyBuffer_Release(&view);  // The caller's reference keeps the buffer alive.
    srcmtm::require(dtype_index != std::string_view::npos, "expected float32, int32, int8 or bool");
    return true;
  }

  static srcmtm::DType convert_dtype(handle dtype) {
    const auto get_torch_dtype = [](const char* name) -> handle {
      return object(module_::import("torch").attr(name)).release();
    };
    // In the order of DType. torch is already imported, so this never releases the GIL.
    static const handle torch_dtypes[] = {get_torch_dtype("float32"), get_torch_dtype("bfloat16"),
                                          get_torch_dtype("int32"), get_torch_dtype("bool")};
    for (int index = 0; index < 4; ++index)
      if (dtype.is(torch_dtypes[index])) return static_cast<srcmtm::DType>(index);
    throw std::invalid_argument("expected float32, bfloat16, int32 or bool");
  }
};
