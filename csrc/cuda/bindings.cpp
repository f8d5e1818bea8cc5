// The tests build this file with host tensors too, around an emulated launch.
#ifndef TENSOR_DEVICE_FLAG
#define TENSOR_DEVICE_FLAG "is_cuda"
#endif
#include "arguments_caster.h"
#include "launch.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace srcmtm;
  module.attr("DEVICE_FLAG") = TENSOR_DEVICE_FLAG;
  module.def("remask", [](int device, uintptr_t stream, const pybind11::args& nested) {
    ArgumentReader reader = flatten_arguments(nested);
    launch_remask(RemaskParams::read(reader), reader.get_candidate_range().size(), device, stream);
  });
}
