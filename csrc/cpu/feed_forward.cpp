// The bias and activation between the two projections of a feed-forward block.
#include "activation.h"
#include "ops.h"
#include "parallel.h"

namespace srcmtm {
namespace {

// For GELU and swish.
inline Floats compute_derivative(Floats x, Activation activation) {
  if (activation == Activation::kGelu)
    return compute_normal_cdf(x) + x * 0.39894228f * compute_exp(-0.5f * x * x);
  const Floats sigmoid = compute_sigmoid(x);
  return sigmoid * (1.0f + x * (1.0f - sigmoid));
}

}  // namespace

void activation_forward(Tensor hidden, Tensor bias, const std::string& name, Tensor activated) {
  const Activation activation = parse_activation(name);
  const float* biases = bias.get_floats();
  const int64_t width = hidden.columns;
  dispatch_element_type(hidden, {activated}, [&](auto element) {
    using T = decltype(element);
    parallel_for(hidden.rows, hidden.rows * width, [=](int64_t r) {
      const T* input_row = hidden.get_row<T>(r);
      T* output_row = activated.get_row<T>(r);
      for (int64_t c = 0; c < width; c += kLanes) {
        const Floats x = load(input_row + c) + load(biases + c);
        store(output_row + c, apply_activation(x, activation));
      }
    });
  });
}

void activation_backward(Tensor hidden, Tensor bias, const std::string& name, Tensor gradient,
                         Tensor partials) {
  const Activation activation = parse_activation(name);
  const float* biases = bias.get_floats();
  const int64_t width = hidden.columns;
  require(partials.columns == width, "partials must have one column per bias element");
  dispatch_element_type(hidden, {gradient}, [&](auto element) {
    using T = decltype(element);
    parallel_for_chunks(hidden, partials, [=](float* d_bias, int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        const T* saved_row = hidden.get_row<T>(r);
        T* row = gradient.get_row<T>(r);
        for (int64_t c = 0; c < width; c += kLanes) {
          const Floats x = load(saved_row + c), upstream = load(row + c);
          const Floats d_hidden =
              activation == Activation::kRelu
                  ? (x > 0.0f ? upstream : Floats{})
                  : upstream * compute_derivative(x + load(biases + c), activation);
          store(row + c, d_hidden);
          accumulate_into(d_bias + c, d_hidden);
        }
      }
    });
  });
}

}  // namespace srcmtm
