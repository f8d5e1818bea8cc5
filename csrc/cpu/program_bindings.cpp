// A program takes and returns numpy arrays, so that it runs without torch.
#define TENSOR_DEVICE_FLAG "is_cpu"
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "arguments_caster.h"
#include "parallel.h"
#include "program.h"
#include "shortlists.h"

namespace py = pybind11;

namespace srcmtm {
namespace {

// A vector becomes one column.
Tensor to_tensor(py::handle object) {
  if (object.is_none()) return {};
  require(py::isinstance<py::array>(object), "expected a numpy array");
  const auto array = py::reinterpret_borrow<py::array>(object);
  const char kind = array.dtype().kind();
  require(array.itemsize() == 4 && (kind == 'i' || kind == 'f'), "expected int32 or float32");
  const py::ssize_t last_axis = array.ndim() - 1;
  require((last_axis == 0 || last_axis == 1) &&
              (array.shape(last_axis) <= 1 || array.strides(last_axis) == 4),
          "expected a vector or a matrix with contiguous rows");
  return {const_cast<void*>(array.data()),
          array.shape(0),
          last_axis ? array.shape(1) : 1,
          last_axis ? array.strides(0) / 4 : 1,
          kind == 'i' ? DType::kInt32 : DType::kFloat32,
          true};
}

py::list run_program(const Program& program, const py::list& inputs, int thread_count) {
  std::vector<Tensor> tensors;
  tensors.reserve(program.get_buffers().size());
  for (py::handle input : inputs) tensors.push_back(to_tensor(input));
  py::list outputs;
  for (size_t n = tensors.size(); n < program.get_buffers().size(); ++n) {
    const Buffer& buffer = program.get_buffers()[n];
    tensors.emplace_back();
    if (!buffer.is_output) continue;
    const std::vector<int64_t> shape{tensors.at(buffer.row_kind == RowKind::kCandidates).rows,
                                     buffer.columns};
    const py::array output(buffer.is_int32 ? py::dtype::of<int32_t>() : py::dtype::of<float>(),
                           shape);
    tensors.back() = to_tensor(output);
    outputs.append(output);
  }
  const py::gil_scoped_release no_gil;
  program.run(std::move(tensors), thread_count > 0 ? thread_count : get_thread_count());
  return outputs;
}

}  // namespace

// The three builds of this module can be loaded in one process, so all types are module-local.
void bind_program(py::module_ module) {
  py::enum_<Format>(module, "Format", py::module_local())
      .value("fp32", Format::kFloat32)
      .value("bf16", Format::kBFloat16)
      .value("int8", Format::kInt8);
  py::enum_<RowKind>(module, "RowKind", py::module_local())
      .value("candidates", RowKind::kCandidates)
      .value("buffer_rows", RowKind::kBufferRows);
  py::class_<Operand>(module, "Operand", py::module_local())
      .def(py::init<int, int, int, int, bool>());
  py::class_<PackedWeights, std::shared_ptr<PackedWeights>>(module, "PackedWeights",
                                                            py::module_local())
      .def(py::init<Tensor, Tensor, Format, bool, Tensor>(), py::keep_alive<1, 3>(),
           py::arg("matrix"), py::arg("bias"), py::arg("format"), py::arg("keeps_rows"),
           py::arg("scales") = py::none())
      .def("unpack",
           [](const PackedWeights& weights, Tensor values) { weights.panels.unpack(values); });
  py::class_<SparseWeights, std::shared_ptr<SparseWeights>>(module, "SparseWeights",
                                                            py::module_local())
      .def(py::init<Tensor, Tensor>())
      .def("unpack", &SparseWeights::unpack);
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init<int, int64_t>())
      .def("add_constant", &Program::add_constant, py::keep_alive<1, 2>())
      .def("add_buffer", &Program::add_buffer)
      .def("gather_rows", &Program::gather_rows)
      .def("gather_int8_rows", &Program::gather_int8_rows, py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>())
      .def("scatter_rows", &Program::scatter_rows)
      .def("add", &Program::add)
      .def("linear", &Program::linear, py::keep_alive<1, 3>())
      .def("sparse_linear", &Program::sparse_linear)
      .def("attention", &Program::attention)
      .def("add_norm", &Program::add_norm)
      .def("topk_tokens", &Program::topk_tokens, py::keep_alive<1, 3>())
      .def("search_op", &Program::search_op)
      .def("begin_loop", &Program::begin_loop)
      .def("run", run_program);
  module.def("get_thread_count", get_thread_count);
  module.def("set_thread_count", set_thread_count);
  module.def("build_shortlists",
             [](Tensor translations, Tensor common_tokens, Tensor tokens, Tensor offsets) {
               const Shortlists shortlists = build_shortlists(
                   translations.check_dtype(DType::kInt32), common_tokens, tokens, offsets);
               const auto to_array = [](const auto& values) {
                 return py::array(values.size(), values.data());
               };
               return py::make_tuple(to_array(shortlists.token_ids), to_array(shortlists.offsets));
             });
}

void bind_search_ops(py::module_ module) {
  for (const auto& [name, op] : kSearchOps) {
    const char* submodule_name =
        name == "collapse_slots" || name == "edit_drafts" ? "edit" : name.c_str();
    module.def_submodule(submodule_name).def(name.c_str(), [op = op](const py::args& nested) {
      ArgumentReader reader = flatten_arguments(nested);
      if (reader.get_candidate_range().size()) op(reader, reader.get_candidate_range());
    });
  }
}

}  // namespace srcmtm
