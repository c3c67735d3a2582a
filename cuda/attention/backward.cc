#include "attention/backward.h"

namespace jax_ops {

cudaError_t LaunchAttentionBackward(const AttentionArgs& args, cudaStream_t stream) {
  if (const cudaError_t error = attention::LaunchQueryGrad(args, stream)) return error;
  if (!args.key_grad.data && !args.value_grad.data) return cudaSuccess;
  return attention::LaunchKeyValueGrad(args, stream);
}

}  // namespace jax_ops
