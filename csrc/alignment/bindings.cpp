// The aligners take numpy arrays and do not use torch. srcmtm/alignment validates their contents.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "corpus_pass.h"

namespace py = pybind11;

namespace srcmtm::alignment {
namespace {

// Views the array `owner.name`, which `owner` keeps alive. None gives an empty view.
template <class T>
MatrixView<T> read_matrix(py::handle owner, const char* name) {
  using Array = py::array_t<std::remove_const_t<T>, py::array::c_style>;
  const py::object object = owner.attr(name);
  if (object.is_none()) return {};
  require(py::isinstance<Array>(object), name);
  const auto array = py::reinterpret_borrow<Array>(object);
  return {const_cast<T*>(array.data()), array.shape(0), array.ndim() > 1 ? array.shape(1) : 1};
}

EncodedText read_text(py::handle text) {
  return {read_matrix<const int32_t>(text, "word_ids").data,
          read_matrix<const int64_t>(text, "offsets").data};
}

LanguageParams read_language(py::handle side) {
  const py::object lexical = side.attr("lexical"), position_model = side.attr("position_model"),
                   counts = side.attr("counts");
  const auto read_floats = read_matrix<const float>;
  return {read_text(side.attr("text")),
          read_matrix<const int32_t>(lexical, "form_ids"),
          read_floats(lexical, "conditioning_factors"),
          read_floats(lexical, "emission_factors"),
          read_floats(lexical, "null_probabilities").data,
          read_matrix<const uint64_t>(lexical, "bigram_masks").data,
          read_matrix<const int32_t>(lexical, "class_ids").data,
          read_floats(position_model, "jumps"),
          read_floats(position_model, "phrase_lengths"),
          read_floats(position_model, "fertilities"),
          read_floats(position_model, "distortions"),
          read_matrix<const int32_t>(side, "phrase_bigrams"),
          read_matrix<Count>(counts, "null"),
          read_matrix<Count>(counts, "jumps"),
          read_matrix<Count>(counts, "phrase_lengths"),
          read_matrix<Count>(counts, "fertilities"),
          read_matrix<Count>(counts, "distortions")};
}

FormPairs read_pairs(py::handle pairs) {
  return {read_matrix<const int32_t>(pairs, "sources").data,
          read_matrix<const int32_t>(pairs, "targets").data,
          read_matrix<const float>(pairs, "values")};
}

template <class Enum>
Enum parse_enum(const std::string& name, std::initializer_list<const char*> names) {
  const auto match = std::find(names.begin(), names.end(), name);
  require(match != names.end(), "unknown model, coupling or symmetrization name");
  return Enum(match - names.begin());
}

EmissionWeights read_weights(py::handle weights) {
  if (weights.is_none()) return {};
  return {read_matrix<const float>(weights, "factors").data,
          read_matrix<const int64_t>(weights, "offsets").data,
          weights.attr("first_pair").cast<int64_t>(),
          weights.attr("lexical_exponent").cast<float>()};
}

PassConfig read_config(py::handle config) {
  const py::object stage = config.attr("stage");
  return {read_language(config.attr("source")),
          read_language(config.attr("target")),
          config.attr("tables").cast<std::vector<PairTable*>>(),
          parse_enum<AlignmentModel>(stage.attr("model").cast<std::string>(),
                                     {"ibm1", "hmm", "ibm3", "ibm4"}),
          parse_enum<Coupling>(stage.attr("coupling").cast<std::string>(),
                               {"none", "product", "agreement"}),
          stage.attr("hill_climbing").cast<bool>(),
          stage.attr("agreement_steps").cast<int>(),
          stage.attr("null_probability").cast<float>(),
          stage.attr("spurious_probability").cast<float>(),
          stage.attr("min_posterior").cast<float>(),
          config.attr("threads").cast<int>(),
          read_weights(config.attr("weights"))};
}

template <class T>
py::array_t<T> make_zeros(std::vector<int64_t> shape) {
  py::array_t<T> array(shape);
  std::fill_n(array.mutable_data(), array.size(), T{});
  return array;
}

template <class T>
py::array_t<T> concatenate_field(std::vector<Cooccurrences>& chunks,
                                 std::vector<T> Cooccurrences::* field) {
  size_t size = 0;
  for (const Cooccurrences& chunk : chunks) size += (chunk.*field).size();
  py::array_t<T> result(size);
  T* next = result.mutable_data();
  for (Cooccurrences& chunk : chunks) {
    next = std::copy((chunk.*field).begin(), (chunk.*field).end(), next);
    std::vector<T>().swap(chunk.*field);
  }
  return result;
}

using FormArray = py::array_t<int32_t, py::array::c_style | py::array::forcecast>;

py::tuple py_count_cooccurrences(py::handle source, FormArray source_forms, py::handle target,
                                 FormArray target_forms, int min_cooccurrences, int channel_count,
                                 int thread_count) {
  const auto attach_forms = [](py::handle text, const FormArray& forms) {
    return TextWithForms{
        read_text(text), forms.data(),
        forms.size() ? 1 + *std::max_element(forms.data(), forms.data() + forms.size()) : 0};
  };
  const TextWithForms sides[] = {attach_forms(source, source_forms),
                                 attach_forms(target, target_forms)};
  const int64_t sentence_count = read_matrix<const int64_t>(source, "offsets").rows - 1;
  std::vector<Cooccurrences> chunks;
  {
    const py::gil_scoped_release no_gil;
    chunks = count_cooccurrences(sides[0], sides[1], sentence_count, min_cooccurrences,
                                 channel_count, thread_count);
  }
  return py::make_tuple(concatenate_field(chunks, &Cooccurrences::sources),
                        concatenate_field(chunks, &Cooccurrences::targets),
                        concatenate_field(chunks, &Cooccurrences::values));
}

py::array_t<double> py_accumulate_counts(py::handle object, int64_t begin, int64_t end) {
  const PassConfig config = read_config(object);
  auto likelihoods = make_zeros<double>({end - begin, 2});
  double* out = likelihoods.mutable_data();
  {
    const py::gil_scoped_release no_gil;
    accumulate_counts(config, begin, end, out);
  }
  return likelihoods;
}

py::tuple py_align_sentences(py::handle object, const std::string& symmetrization, float threshold,
                             int64_t begin, int64_t end) {
  const PassConfig config = read_config(object);
  const LinkOptions options{
      parse_enum<Symmetrization>(symmetrization,
                                 {"forward", "reverse", "intersection", "union", "grow-diag",
                                  "grow-diag-final", "grow-diag-final-and", "posterior"}),
      threshold};
  auto likelihoods = make_zeros<double>({end - begin, 2});
  auto counts = make_zeros<int32_t>({end - begin});
  const auto outputs = std::pair(likelihoods.mutable_data(), counts.mutable_data());
  std::vector<Link> links;
  {
    const py::gil_scoped_release no_gil;
    links = align_sentences(config, options, begin, end, outputs.first, outputs.second);
  }
  return py::make_tuple(
      py::bytes(reinterpret_cast<char*>(links.data()), links.size() * sizeof(Link)), counts,
      likelihoods);
}

}  // namespace

void bind_alignment(py::module_ module) {
  module.attr("PAIRS_PER_CHUNK") = kPairsPerChunk;
  module.attr("COUNT_UNIT") = kCountUnit, module.attr("MAX_JUMP") = kMaxJump;
  module.attr("FERTILITY_COUNT") = kFertilityCount, module.attr("MAX_DISTORTION") = kMaxDistortion;
  py::class_<PairTable>(module, "PairTable", py::module_local())
      .def(py::init([](py::handle pairs, int32_t form_count, bool update_counts, int thread_count) {
        return new PairTable(read_pairs(pairs), form_count, update_counts, thread_count);
      }))
      .def("read_counts", [](const PairTable& table, py::handle object, int thread_count) {
        const FormPairs pairs = read_pairs(object);
        py::array_t<float> counts({pairs.values.rows, pairs.values.width});
        table.read_counts(pairs, counts.mutable_data(), thread_count);
        return counts;
      });
  module.def("count_cooccurrences", py_count_cooccurrences)
      .def("accumulate_counts", py_accumulate_counts)
      .def("align", py_align_sentences);
  module.def("compute_gains",
             [](py::handle config, int64_t sentence, const std::vector<int>& path) {
               return compute_gains(read_config(config), sentence, path);
             });
}

}  // namespace srcmtm::alignment
