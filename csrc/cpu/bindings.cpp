#define TENSOR_DEVICE_FLAG "is_cpu"
#include "ctc.h"
#include "ops.h"
#include "tensor_caster.h"

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace srcmtm {
void bind_program(pybind11::module_ module);
void bind_search_ops(pybind11::module_ module);
namespace alignment {
void bind_alignment(pybind11::module_ module);
}
}  // namespace srcmtm

namespace {

void keep_freed_memory() {
#if defined(__GLIBC__)
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

const char* detect_instruction_set() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return "avx512";
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "portable";
}

}  // namespace

PYBIND11_MODULE(MODULE_NAME, module) {
  using namespace srcmtm;
  const pybind11::call_guard<pybind11::gil_scoped_release> no_gil;
  const pybind11::arg any;  // A positional argument.
  const pybind11::arg_v position_bias = pybind11::arg("position_bias") = pybind11::none();
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("detect_instruction_set", detect_instruction_set);
  module.def_submodule("attention")
      .def("forward", attention_forward, no_gil, any, any, any, any, any, any, position_bias)
      .def("backward", attention_backward, no_gil, any, any, any, any, any, any, any, any, any,
           position_bias);
  module.def_submodule("add_norm")
      .def("forward", add_norm_forward, no_gil)
      .def("backward", add_norm_backward, no_gil, any, any, any, any, any, any, any, any, any, any,
           any, pybind11::arg("is_rms") = false);
  module.def_submodule("feed_forward")
      .def("activation_forward", activation_forward, no_gil)
      .def("activation_backward", activation_backward, no_gil);
  module.def_submodule("ctc")
      .def("compute_emissions", ctc::compute_emissions, no_gil)
      .def("compute_occupancy", ctc::compute_occupancy, no_gil)
      .def("compute_gradient", ctc::compute_gradient, no_gil)
      .def("find_best_path", ctc::find_best_path, no_gil)
      .def("find_best_symbols", ctc::find_best_symbols, no_gil)
      .def("collapse_symbols", ctc::collapse_symbols, no_gil)
      .def("label_drafts", ctc::label_drafts, no_gil);
  module.def_submodule("vocabulary_head").def("cross_entropy", compute_cross_entropy, no_gil);
  module.def_submodule("topk_tokens").def("topk_tokens", topk_tokens, no_gil);
  module.def_submodule("review_loss").def("review_loss", compute_review_loss, no_gil);
  bind_search_ops(module);
  auto linear = module.def_submodule("linear");
#if defined(__AVX512F__)
  linear.def("add_weight_gradient", add_weight_gradient, no_gil);
#endif
  alignment::bind_alignment(module.def_submodule("alignment"));
  bind_program(module.def_submodule("program"));
  module.def_submodule("gather_rows").def("scatter_add_rows", scatter_add_rows, no_gil);
}
