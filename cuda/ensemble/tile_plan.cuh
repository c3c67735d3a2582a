// Finds the model that each tile of logits starts in, without storing every model's offset.
//
// Models are cut into groups. One kernel sums each group's lengths. In the next, a block scans its
// group and looks up the tiles that start there.
#pragma once

#include "common/divmod.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "ensemble/api.h"

namespace jax_ops::ensemble {

inline constexpr int kThreads = 256;
inline constexpr int kModelsPerThread = 4, kModelsAtOnce = kThreads * kModelsPerThread;

template <typename T>
inline constexpr int kTileSize = kEnsembleTileBytes / sizeof(T);

struct Params : StreamEnsembleArgs {
  int group_size;
  int helpers;  // Blocks that share a group's tiles, which matters when there are few groups.
  bool aligned;
  Divisor by_tiles;  // That hold logits.

  // Positions count from the 16-byte boundary at or before a batch element's first logit.
  template <typename T>
  __device__ int Skew(int64_t element) const {
    return static_cast<unsigned>(element) * static_cast<unsigned>(length) % kVectorSize<T>;
  }

  __device__ int LengthOf(int64_t element, int model) const {
    return model < models ? max(lengths.At<int32_t>(element, models)[model], 0) : 0;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) GroupLengthsKernel(const __grid_constant__ Params p) {
  const int64_t element = blockIdx.x / p.groups;
  if (p.cotangent.IsDone<Sum<T>>(element)) return;
  const int first = blockIdx.x % p.groups * p.group_size;
  int64_t sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.group_size; i += kThreads) sum += p.LengthOf(element, first + i);
  sum = BlockSum(sum);
  if (threadIdx.x == 0) p.group_lengths[blockIdx.x] = sum;
}

// Also writes the means that no tile will: 0 for an empty model, and NaN for one out of range.
template <typename T>
__global__ void __launch_bounds__(kThreads) TileStartsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  __shared__ int64_t bounds[kModelsAtOnce + 1 + kThreads];
  const auto bound = [&](int i) -> int64_t& {
    return bounds[i + i / kModelsPerThread];
  };  // Spreads the banks.
  const int helper = blockIdx.x % p.helpers, group = blockIdx.x / p.helpers % p.groups;
  const int64_t element = blockIdx.x / p.helpers / p.groups;
  if (p.cotangent.IsDone<S>(element)) return;
  const int skew = p.Skew<T>(element);
  TileStart* const starts = p.tile_starts + element * p.tiles;
  const auto first_tile_from = [&](int64_t position) {
    return position == skew ? 0 : CeilDiv(position, kTileSize<T>);
  };
  const int rank = helper * kThreads + threadIdx.x, ranks = p.helpers * kThreads;

  const int mine = threadIdx.x * kModelsPerThread;
  int lengths[kModelsPerThread];
  const auto load_lengths = [&](int done) {
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i)
      lengths[i] = p.LengthOf(element, group * p.group_size + done + mine + i);
  };
  load_lengths(0);
  int64_t position = 0;
#pragma unroll 4
  for (int g = threadIdx.x; g < group; g += kThreads)
    position += p.group_lengths[element * p.groups + g];
  position = skew + (group > 0 ? BlockSum(position) : 0);

  for (int done = 0; done < p.group_size; done += kModelsAtOnce) {
    const int first_model = group * p.group_size + done;
    if (done > 0) load_lengths(done);
    int64_t sum = 0;
#pragma unroll
    for (const int length : lengths) sum += length;
    const Scan<int64_t> scan =
        BlockScan<kThreads / kWarpSize>(sum);  // Its barriers also protect the last bounds.
    int64_t end = position + scan.before;
    if (threadIdx.x == 0) bound(0) = position;
#pragma unroll
    for (int i = 0; i < kModelsPerThread; ++i) {
      const int model = first_model + mine + i;
      bound(mine + i + 1) = end += lengths[i];
      if (p.means && helper == 0 && model < p.models &&
          (lengths[i] == 0 || end > skew + p.length)) {
        static_cast<S*>(p.means)[element * p.models + model] = lengths[i] == 0 ? 0 : kNaN<S>;
      }
    }
    __syncthreads();  // Every bound is written.

    const int64_t last_tile = min(first_tile_from(position + scan.total), p.tiles - 1);
    for (int64_t tile = first_tile_from(position) + rank; tile < last_tile; tile += ranks) {
      const int64_t first_logit = max(tile * kTileSize<T>, int64_t{skew});
      int i = 0;
      for (int step = kModelsAtOnce / 2; step > 0; step /= 2)
        i += bound(i + step) <= first_logit ? step : 0;
      starts[tile] = {bound(i), first_model + i, static_cast<int32_t>(bound(i + 1) - bound(i))};
    }
    position += scan.total;
  }

  if (group < p.groups - 1) return;
  for (int64_t tile = min(first_tile_from(position), p.tiles - 1) + rank; tile < p.tiles;
       tile += ranks) {
    starts[tile] = {position, p.models, 0};
  }
}

template <typename T>
cudaError_t LaunchTilePlan(Params& p, cudaStream_t stream) {
  p.group_size = RoundUp(CeilDiv(p.models, p.groups), kModelsAtOnce);
  p.groups = CeilDiv(p.models, p.group_size);
  p.helpers = std::clamp<int64_t>(256 / (p.batch * p.groups), 1, CeilDiv(p.tiles, kThreads));
  if (p.groups > 1) {
    const cudaError_t error =
        Launch(GroupLengthsKernel<T>, {p.batch * p.groups, kThreads}, stream, p);
    if (error) return error;
  }
  return Launch(TileStartsKernel<T>, {p.batch * p.groups * p.helpers, kThreads}, stream, p);
}

}  // namespace jax_ops::ensemble
