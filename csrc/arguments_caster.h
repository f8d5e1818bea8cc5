// Flattens the nested tuples that Python passes to a search op.
#pragma once

#include "candidates.h"
#include "tensor_caster.h"

namespace srcmtm {

inline void flatten_into(ArgumentReader& reader, pybind11::handle argument) {
  if (PyTuple_Check(argument.ptr()))
    for (pybind11::handle element : argument) flatten_into(reader, element);
  else if (PyLong_Check(argument.ptr()) || PyFloat_Check(argument.ptr()))
    reader.scalars.push_back(argument.cast<double>());
  else
    reader.tensors.push_back(argument.cast<Tensor>());
}

inline ArgumentReader flatten_arguments(pybind11::handle nested) {
  ArgumentReader reader;
  flatten_into(reader, nested);
  return reader;
}

}  // namespace srcmtm
