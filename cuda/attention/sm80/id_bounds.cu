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
  if (index == 0 && p.runs_drawn && LaneIndex() == 0) *p.runs_drawn = 0;
  const int query_blocks = CeilDiv(p.queries, kIdBlockTokens);
  const bool of_keys = block >= query_blocks;
  const int32_t* const ids =
      of_keys ? p.Ids<Side::kKeys>(sequence) : p.Ids<Side::kQueries>(sequence);
  const int first = (of_keys ? block - query_blocks : block) * kIdBlockTokens + LaneIndex();
  int least = INT_MAX, greatest = -1;
  bool has_padding = false;
#pragma unroll
  for (int i = 0; i < kIdBlockTokens; i += kWarpSize) {
    const int32_t id = ids[min(first + i, (of_keys ? p.keys : p.queries) - 1)];
    if (id >= 0) least = min(least, id), greatest = max(greatest, id);
    has_padding |= id < 0;
  }
  const IdBounds bounds{static_cast<uint32_t>(__reduce_min_sync(kAllLanes, least)),
                        __any_sync(kAllLanes, has_padding) != 0,
                        __reduce_max_sync(kAllLanes, greatest)};
  if (LaneIndex() == 0) p.id_bounds[index] = bounds;
}

}  // namespace

cudaError_t LaunchIdBounds(const AttentionArgs& args, const Queue& queue) {
  const int64_t blocks = CeilDiv(int64_t{args.batch} * args.id_blocks(), kWarps);
  return Launch("sm80/id_bounds", IdBoundsKernel, {blocks, kWarps * kWarpSize}, queue,
                Problem(args));
}

}  // namespace jax_ops::attention
