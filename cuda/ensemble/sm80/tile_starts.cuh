// Finds the model that each tile of logits starts in, without storing every model's offset.
//
// Models are cut into groups. One kernel finds each group's reach. In the next, a block scans its
// group and looks up the tiles that start there.
#pragma once

#include "common/launch.cuh"
#include "common/math.cuh"
#include "ensemble/sm80/segments.cuh"

namespace jax_ops::ensemble {

template <typename T, typename Models>
__global__ void __launch_bounds__(kThreads) GroupLengthsKernel(const __grid_constant__ Params p) {
  const int64_t element = blockIdx.x / p.groups;
  if (p.cotangent.IsDone<Sum<T>>(element)) return;
  const int first = blockIdx.x % p.groups * p.group_size + threadIdx.x * kModelsPerThread;
  int64_t reach = 0;
#pragma unroll 1
  for (int done = 0; done < p.group_size; done += kModelsAtOnce)
    reach = Models::Join(reach, Models(p, element, first + done, p.Skew<T>(element)).Reach());
  reach = Models::JoinBlock(reach);
  if (threadIdx.x > 0) return;
  p.group_lengths[blockIdx.x] = reach;
  if (Models::kHasOffsets && first == 0)
    p.in_order[element] = true;  // Until a group finds otherwise.
}

// Also writes the means that no tile will: 0 for an empty model, and NaN for one out of range.
template <typename T, typename Models>
__global__ void __launch_bounds__(kThreads) TileStartsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  __shared__ int64_t begins[kThreads];  // Where the models before each thread's end.
  const int helper = blockIdx.x % p.helpers, group = blockIdx.x / p.helpers % p.groups;
  const int64_t element = blockIdx.x / p.helpers / p.groups;
  if (p.cotangent.IsDone<S>(element)) return;
  const int skew = p.Skew<T>(element);
  const int64_t limit = skew + p.length;
  TileStart* const starts = p.tile_starts + element * p.tiles;
  const auto first_tile_from = [&](int64_t position) {
    return min(position == skew ? 0 : CeilDiv(position, kTileSize<T>), p.tiles - 1);
  };
  const int rank = helper * kThreads + threadIdx.x, ranks = p.helpers * kThreads;
  const auto first_model = [&](int done, int thread) {
    return group * p.group_size + done + thread * kModelsPerThread;
  };

  int64_t position = 0;
  bool in_order = true, has_long = false;
#pragma unroll 1
  for (int done = 0; done < p.group_size; done += kModelsAtOnce) {
    const int first = first_model(done, threadIdx.x);
    const Models models(p, element, first, skew);
    if (done == 0) {
#pragma unroll 4
      for (int g = threadIdx.x; g < group; g += kThreads)
        position = Models::Join(position, p.group_lengths[element * p.groups + g]);
      position = Models::Join(skew, group > 0 ? Models::JoinBlock(position) : 0);
    }
    // Its barriers also protect the last begins.
    const Scan<int64_t> scan = Models::ScanBlock(models.Reach());
    int64_t end = begins[threadIdx.x] = Models::Join(position, scan.before);
    if constexpr (Models::kHasOffsets)
      in_order &= models.AreInOrder(end, limit), has_long |= HasLong(models.lengths);
    if (p.means && helper == 0) {
      S* const means = static_cast<S*>(p.means) + element * p.models + first;
#pragma unroll
      for (int i = 0; i < kModelsPerThread; ++i) {
        if (!Models::kHasOffsets) end += models.lengths[i];
        if (i < p.models - first && (models.lengths[i] == 0 || end > limit))
          means[i] = models.lengths[i] == 0 ? 0 : kNaN<S>;
      }
    }
    in_order = !__syncthreads_or(!in_order);  // Also, every begin is written.

    const int64_t next = Models::Join(position, scan.total), last_tile = first_tile_from(next);
#pragma unroll 1
    for (int64_t tile = first_tile_from(position) + rank; in_order && tile < last_tile;
         tile += ranks) {
      const int64_t logit = max(tile * kTileSize<T>, int64_t{skew});
      int thread = 0;
      for (int step = kThreads / 2; step > 0; step /= 2)
        thread += begins[thread + step] <= logit ? step : 0;
      const int model = first_model(done, thread);
      starts[tile] = Models(p, element, model, skew).Find({begins[thread], model, 0}, logit);
    }
    position = next;
  }
  if constexpr (Models::kHasOffsets) {
    has_long = __syncthreads_or(has_long);
    if (rank == 0 && p.any_order.long_regions)
      p.any_order.long_regions[element * p.groups + group] = has_long ? ~0u : 0;
    if (rank == 0 && (p.groups == 1 || !in_order)) p.in_order[element] = in_order;
  }

  if (group < p.groups - 1) return;
  for (int64_t tile = first_tile_from(position) + rank; tile < p.tiles; tile += ranks)
    starts[tile] = {position, p.models, 0};
}

template <typename T, typename Models>
cudaError_t LaunchTilePlan(Params& p, const Queue& queue) {
  p.helpers = std::clamp<int64_t>(256 / (p.batch * p.groups), 1, CeilDiv(p.tiles, kThreads));
  if (p.groups > 1) {
    const cudaError_t error = Launch("sm80/group_lengths", GroupLengthsKernel<T, Models>,
                                     {p.batch * p.groups, kThreads}, queue, p);
    if (error) return error;
  }
  return Launch("sm80/tile_starts", TileStartsKernel<T, Models>,
                {p.batch * p.groups * p.helpers, kThreads}, queue, p);
}

}  // namespace jax_ops::ensemble
