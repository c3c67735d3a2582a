// Chooses between the portable and the Hopper kernels.

#include "attention/kernels.h"
#include "common/launch.cuh"

namespace jax_ops {
namespace {

using namespace attention;

struct Kernels {
  decltype(&LaunchForward) forward, query_grad, key_value_grad;
};

Kernels ChooseKernels(const AttentionArgs& args) {
  if constexpr (kHasHopperKernels) {
    const bool fits = SizeOf(args.type) == 2 &&
                      std::max(args.key.row_bytes, args.value.row_bytes) <= 256 &&
                      64 % args.group == 0;  // A tile of 64 rows must hold whole tokens.
    const int64_t items =
        int64_t{args.batch} * args.kv_heads * CeilDiv(std::max(args.rows(), args.keys), 128);
    // A few rows, as in decoding, would leave most of a tile empty.
    if (fits && items < (1 << 30) && args.rows() > 64 && args.splits == 1 &&
        CurrentDevice().is_hopper) {
      return {LaunchHopperForward, LaunchHopperQueryGrad, LaunchHopperKeyValueGrad};
    }
  }
  return {LaunchForward, LaunchQueryGrad, LaunchKeyValueGrad};
}

}  // namespace

cudaError_t LaunchAttentionForward(const AttentionArgs& args, cudaStream_t stream) {
  return ChooseKernels(args).forward(args, stream);
}

cudaError_t LaunchAttentionBackward(const AttentionArgs& args, cudaStream_t stream) {
  const Kernels kernels = ChooseKernels(args);
  if (const cudaError_t error = kernels.query_grad(args, stream)) return error;
  if (!args.key_grad.data && !args.value_grad.data) return cudaSuccess;
  return kernels.key_value_grad(args, stream);
}

}  // namespace jax_ops
