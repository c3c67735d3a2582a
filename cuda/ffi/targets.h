// Every FFI target. Programs saved with jax.export hold these names, with the names of each call's
// buffers and attributes: an incompatible change gets a new version, and the old one stays.
#pragma once

#include "ffi/handler.h"

namespace jax_ops {

Status AttentionForward(Call& call);
Status AttentionBackward(Call& call);
Status AvgPool3dForward(Call& call);
Status AvgPool3dBackward(Call& call);
Status BatchFcForward(Call& call);
Status BatchFcBackward(Call& call);
Status CrossEntropy(Call& call);
Status Distillation(Call& call);
Status EnsembleSmall(Call& call);
Status EnsembleStream(Call& call);
Status KlDiv(Call& call);
Status LinearCrossEntropy(Call& call);
Status PagedAttention(Call& call);
Status TopKDistillation(Call& call);

struct Target {
  const char* name;
  Status (*handler)(Call&);
  XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*);
};

template <Status (*kHandler)(Call&)>
constexpr Target MakeTarget(const char* name) {
  return {name, kHandler, Entry<kHandler>};
}

inline constexpr Target kTargets[] = {
    MakeTarget<AttentionForward>("jax_ops_attention_forward_v1"),
    MakeTarget<AttentionBackward>("jax_ops_attention_backward_v1"),
    MakeTarget<AvgPool3dForward>("jax_ops_avg_pool3d_forward_v1"),
    MakeTarget<AvgPool3dBackward>("jax_ops_avg_pool3d_backward_v1"),
    MakeTarget<BatchFcForward>("jax_ops_batch_fc_forward_v1"),
    MakeTarget<BatchFcBackward>("jax_ops_batch_fc_backward_v1"),
    MakeTarget<CrossEntropy>("jax_ops_cross_entropy_v1"),
    MakeTarget<Distillation>("jax_ops_distillation_v1"),
    MakeTarget<EnsembleSmall>("jax_ops_ensemble_small_v1"),
    MakeTarget<EnsembleStream>("jax_ops_ensemble_stream_v1"),
    MakeTarget<KlDiv>("jax_ops_kl_div_v1"),
    MakeTarget<LinearCrossEntropy>("jax_ops_linear_cross_entropy_v1"),
    MakeTarget<PagedAttention>("jax_ops_paged_attention_v1"),
    MakeTarget<TopKDistillation>("jax_ops_top_k_distillation_v1"),
};

}  // namespace jax_ops
