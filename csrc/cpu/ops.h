// The Python wrappers in srcmtm_kernels document arguments, check shapes and allocate outputs.
#pragma once

#include <string>

#include "tensor.h"

namespace srcmtm {

void attention_forward(Tensor query, Tensor key, Tensor value, Tensor layout, int head_count,
                       Tensor out, Tensor position_bias);
void attention_backward(Tensor query, Tensor key, Tensor value, Tensor layout, int head_count,
                        Tensor d_out, Tensor d_query, Tensor d_key, Tensor d_value,
                        Tensor position_bias);

void add_norm_forward(Tensor branch, Tensor bias, Tensor residual, Tensor norm_weight,
                      Tensor norm_bias, Tensor keys, int site, float rate, float epsilon,
                      Tensor summed, Tensor normed);
void add_norm_backward(Tensor summed, Tensor norm_weight, Tensor d_summed, Tensor d_normed,
                       Tensor keys, int site, float rate, float epsilon, Tensor d_branch,
                       Tensor d_residual, Tensor partials, bool is_rms);

void activation_forward(Tensor hidden, Tensor bias, const std::string& name, Tensor activated);
void activation_backward(Tensor hidden, Tensor bias, const std::string& name, Tensor gradient,
                         Tensor partials);

void compute_cross_entropy(Tensor logits, Tensor targets, Tensor keys, float smoothing,
                           Tensor losses, Tensor draft);

void topk_tokens(Tensor logits, Tensor bias, Tensor scored_tokens, Tensor token_ids,
                 Tensor log_probs, Tensor scored_log_probs);

void compute_review_loss(Tensor hidden, Tensor weight, Tensor bias, Tensor draft, Tensor targets,
                         Tensor d_logits, Tensor partials);

void add_weight_gradient(Tensor d_out, Tensor input, Tensor d_weight);  // AVX-512 only.

void scatter_add_rows(Tensor destination, Tensor indices, Tensor rows);

}  // namespace srcmtm
