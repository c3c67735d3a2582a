// mean[m] = sum(sigmoid(segment m)) / length[m], and in the same pass the gradient of the means'
// weighted sum, for segments that lie in order.
//
// A block owns 16 KB of logits, whatever the lengths, so the time does not depend on how they
// fall. It reads them once and writes their gradient once. A last kernel finishes the models that
// span tiles, or, if only the weighted sum is wanted, adds up a term from each tile.

#include "common/dispatch.cuh"
#include "ensemble/sm80/any_order.cuh"
#include "ensemble/sm80/edge_lists.cuh"
#include "ensemble/sm80/short_tile_work.cuh"
#include "ensemble/sm80/tile_starts.cuh"
#include "ensemble/sm80/total.cuh"

namespace jax_ops {
namespace ensemble {
namespace {

template <typename T, bool kGradient, bool kHasOffsets, bool kMayBeShort = false>
__device__ __forceinline__ void RunTile(const Params& p, int element, int tile) {
  __shared__ RangeSums<T> range_sums;
  if (!kHasOffsets || p.in_order[element]) {
    if constexpr (kMayBeShort) {
      using Short = ShortTileWork<T, kGradient, kHasOffsets>;
      if (Short::Suits(p, element, tile)) return Short(p, element, tile).Run(range_sums);
    }
    return TileWork<T, kGradient, kHasOffsets>(p, element, tile).Run(range_sums);
  }
  // With nothing else to do, it saves any_order_gradient.cu a launch.
  if (kGradient && p.any_order.edges) Lists<Sum<T>>(p, element).Clear(tile, p.by_tiles.value());
}

// A gradient with offsets has more barriers to wait at, which a fifth block hides.
template <typename T, bool kGradient, bool kHasOffsets>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2
                                            : kGradient    ? 4 + (kHasOffsets && sizeof(T) == 4)
                                                           : 6)
    TilesKernel(const __grid_constant__ Params p) {
  const auto [element, tile] = p.by_tiles.DivMod(blockIdx.x);
  RunTile<T, kGradient, kHasOffsets>(p, element, tile);
}

// Apart from the other, since short models take more registers.
template <typename T, bool kGradient, bool kHasOffsets>
__global__ void __launch_bounds__(kThreads, kGradient ? 3 : 4)
    ShortTilesKernel(const __grid_constant__ Params p) {
  const auto [element, tile] = p.by_tiles.DivMod(blockIdx.x);
  RunTile<T, kGradient, kHasOffsets, /*kMayBeShort=*/true>(p, element, tile);
}

// For a launch that will most likely find nothing to do, and so is kept to one wave.
template <typename T, bool kHasOffsets>
__global__ void __launch_bounds__(kThreads, 2) RedoKernel(const __grid_constant__ Params p) {
  if (p.cotangent.IsAllDone<Sum<T>>(p.batch)) return;
  for (int64_t index = blockIdx.x; index < p.batch * p.by_tiles.value(); index += gridDim.x) {
    const auto [element, tile] = p.by_tiles.DivMod(index);
    if (!p.cotangent.IsDone<Sum<T>>(element)) RunTile<T, true, kHasOffsets>(p, element, tile);
  }
}

// A thread looks at each tile. If a model enters it from the tile before, where it began, that
// model is finished here: by the thread if it ends soon, and otherwise by the whole warp.
template <typename T>
__global__ void __launch_bounds__(kWarpSize)
    SpanningModelsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  constexpr int kParts = 64;  // Loads in flight: this kernel is all latency.
  const int64_t entry = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const int64_t element = p.batch == 1 ? entry >= p.tiles : entry / p.tiles;
  const int64_t origin = (entry - element * p.tiles) * kTileSize<T>;
  const bool has_start = element < p.batch && p.IsInOrder(element);
  const TileStart start = has_start ? p.tile_starts[entry] : TileStart{};
  const int64_t end = start.position + start.length;
  const bool enters = start.length > 0 && origin - kTileSize<T> <= start.position &&
                      start.position < origin && end <= p.Skew<T>(element) + p.length;
  const int tiles = enters ? CeilDiv(end - origin, kTileSize<T>) : 0;
  const S* const heads = static_cast<const S*>(p.tile_heads) + entry;

  S* const mean = static_cast<S*>(p.means) + element * p.models + start.model;
  const S first_part = enters ? *mean : 0;

  // At most one of a warp's models can be longer than the warp.
  const bool is_short = tiles <= kWarpSize;
  double sum = SumStrided<kWarpSize>(heads, is_short ? tiles : 0, 1);
  if (const unsigned owners = __ballot_sync(kAllLanes, !is_short)) {
    const int owner = __ffs(owners) - 1, count = __shfl_sync(kAllLanes, tiles, owner);
    double shared_sum = 0;
    for (int first = LaneIndex(); first < count; first += kParts * kWarpSize)
      shared_sum +=
          SumStrided<kParts>(heads + owner - LaneIndex() + first, count - first, kWarpSize);
    shared_sum = LaneSum(shared_sum);
    if (LaneIndex() == owner) sum = shared_sum;
  }
  if (enters) *mean = static_cast<S>(first_part + sum) / start.length;
}

template <typename T, typename Models>
cudaError_t LaunchTyped(Params& p, const Queue& queue) {
  constexpr bool kHasOffsets = Models::kHasOffsets;
  const int64_t blocks = p.batch * (p.tiles - 1);
  if (p.ignores_order) {
    const cudaError_t error = LaunchAnyOrderSums(p, queue);
    return error || !p.total ? error : LaunchTotal<T>(p, queue);
  }
  cudaError_t error = LaunchTilePlan<T, Models>(p, queue);
  if (error || !(p.HasSums() || p.logits_grad)) return error;
  if (p.cotangent.holds_unit_grads) {
    const auto kernel = RedoKernel<T, kHasOffsets>;
    error = Launch("sm80/large", kernel,
                   {std::min<int64_t>(blocks, ResidentBlocks(queue, kernel, kThreads)), kThreads},
                   queue, p);
  } else {
    auto kernel =
        p.logits_grad ? TilesKernel<T, true, kHasOffsets> : TilesKernel<T, false, kHasOffsets>;
    if constexpr (sizeof(T) < 8) {
      if (p.AreShort() && p.logits_grad) kernel = ShortTilesKernel<T, true, kHasOffsets>;
      if constexpr (!kHasOffsets) {
        if (p.AreShort() && !p.logits_grad) kernel = ShortTilesKernel<T, false, false>;
      }
    }
    error = Launch("sm80/large", kernel, {blocks, kThreads}, queue, p);
  }
  if (!error && p.any_order.edges) error = LaunchAnyOrderGradient(p, queue);
  if (!error && p.any_order.terms) error = LaunchAnyOrderSums(p, queue);
  if (error || !p.HasSums()) return error;
  if (p.total) return LaunchTotal<T>(p, queue);
  return Launch("sm80/spanning_models", SpanningModelsKernel<T>,
                {CeilDiv(p.batch * p.tiles, kWarpSize), kWarpSize}, queue, p);
}

}  // namespace
}  // namespace ensemble

cudaError_t LaunchManyModels(const StreamEnsembleArgs& args, const Queue& queue) {
  using namespace ensemble;
  Params p(args);
  return DispatchFloat(p.type, [&]<typename T>() {
    return p.offsets.data ? LaunchTyped<T, Placed>(p, queue) : LaunchTyped<T, Adjacent>(p, queue);
  });
}

}  // namespace jax_ops
