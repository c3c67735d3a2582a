// A warp finds the bounds (id_bounds.cuh) of one block of tokens.

#include "attention/id_bounds.cuh"
#include "attention/kernels.h"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(kWarps* kWarpSize)
    IdBoundsKernel(const __grid_constant__ Problem p) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + WarpIndex();
  const int sequence = index / p.id_blocks(), block = index % p.id_blocks();
  if (sequence >= p.batch) return;
  const int query_blocks = CeilDiv(p.queries, kIdBlockTokens);
  const bool of_keys = block >= query_blocks;
  const int32_t* const ids =
      of_keys ? p.Ids<Side::kKeys>(sequence) : p.Ids<Side::kQueries>(sequence);
  const int first = (of_keys ? block - query_blocks : block) * kIdBlockTokens + LaneIndex();
  IdBounds bounds{INT_MAX, -1};
#pragma unroll
  for (int i = 0; i < kIdBlockTokens; i += kWarpSize) {
    const int32_t id = first + i < (of_keys ? p.keys : p.queries) ? ids[first + i] : -1;
    if (id >= 0) bounds = {min(bounds.least, id), max(bounds.greatest, id)};
  }
  bounds = {__reduce_min_sync(kAllLanes, bounds.least),
            __reduce_max_sync(kAllLanes, bounds.greatest)};
  if (LaneIndex() == 0) p.id_bounds[index] = bounds;
}

}  // namespace

cudaError_t LaunchIdBounds(const AttentionArgs& args, cudaStream_t stream) {
  const int64_t blocks = CeilDiv(int64_t{args.batch} * args.id_blocks(), kWarps);
  return Launch(IdBoundsKernel, {blocks, kWarps * kWarpSize}, stream, Problem(args));
}

}  // namespace jax_ops::attention
