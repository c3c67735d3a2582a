// Where each sequence's keys lie among its padding, so that decoding divides only those.
//
// A block owns a sequence, and reads the ids in its window.

#include "attention/kernels.h"
#include "attention/window.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kWarps = 32;

struct Params {
  Problem problem;
  int32_t* spans;
};

__global__ void __launch_bounds__(kWarpSize* kWarps)
    KeySpansKernel(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const Range window = Band<Side::kQueries>(p, blockIdx.x).Union(p, 0, p.rows());
  const int32_t* const ids = p.Ids<Side::kKeys>(blockIdx.x);
  int end = 0, from_last = 0;  // The second is the same, counted from the other end.
#pragma unroll 8
  for (int key = window.begin + threadIdx.x; key < window.end; key += kWarpSize * kWarps) {
    if (ids[key] >= 0) end = key + 1, from_last = max(from_last, p.keys - key);
  }
  end = BlockMaxScan<kWarps>(end).total, from_last = BlockMaxScan<kWarps>(from_last).total;
  if (threadIdx.x == 0)
    reinterpret_cast<Range*>(params.spans)[blockIdx.x] = {p.keys - from_last, end};
}

}  // namespace

cudaError_t LaunchKeySpans(const DecodeArgs& args, const Queue& queue) {
  return Launch("sm80/key_spans", KeySpansKernel, {args.batch, kWarpSize * kWarps}, queue,
                Params{Problem(args), args.key_spans});
}

}  // namespace jax_ops::attention
