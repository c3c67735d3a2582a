// What a block of large.cu does with its tile.
#pragma once

#include "ensemble/sm80/tile.cuh"

namespace jax_ops::ensemble {

// One tile, as one thread sees it. Indices count from the tile's start.
template <typename T, bool kGradient, bool kHasOffsets>
class TileWork {
 public:
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>, kSize = kTileSize<T>;

  __device__ TileWork(const Params& p, int element, int tile)
      : p_(p),
        element_(element),
        entry_(element * p.tiles + tile),
        start_(p.tile_starts[entry_]),
        tile_(p, element, tile) {
    const int skew = p.Skew<T>(element);
    const int64_t origin = int64_t{tile} * kSize, limit = skew + p.length - origin;
    // A model that reaches into the tile is shorter than 2^31, so 32 bits tell all that matters.
    limit_ = min(max(limit, int64_t{0}), int64_t{UINT32_MAX});
    first_ = {start_.model, static_cast<int>(max(start_.position - origin, int64_t{INT_MIN})),
              start_.length};
    if constexpr (kHasOffsets) {
      shift_ = skew - origin;
      first_.begin = BeginOf(start_.position - skew);
    }
  }

  __device__ void Run(RangeSums<T>& range_sums) const {
    const bool starts_in_gap = kHasOffsets && first_.begin > tile_.span.begin;
    if (!starts_in_gap && first_.length > 0 &&
        int64_t{first_.begin} + first_.length >= tile_.span.end)
      return RunOneModel();
    RunManyModels(range_sums);
  }

 protected:
  struct Model {
    int index, begin, length;
  };

  // A model's elements in this tile, and where those of the block's last one end.
  struct Share {
    int from, to, block_end;
  };

  // For the gradient the tile is cut into stretches: each model, and with offsets the gap before
  // it.
  static constexpr int kModelStretches = 1 + kHasOffsets, kStretches = kModelStretches * kThreads;

  __device__ int BeginOf(int offset) const {
    return min(max(offset + shift_, int64_t{INT_MIN}), int64_t{kSize});
  }

  __device__ int EndOf(const Model& model) const {
    return model.length > 0 ? min(int64_t{model.begin} + model.length, int64_t{tile_.span.end}) : 0;
  }

  // Without offsets: how far a model moves the next, if the block's first is at `reached`.
  __device__ int CountOf(const Model& model, int reached) const {
    return model.index == first_.index ? first_.begin + model.length - reached
                                       : min(max(model.length, 0), kSize);
  }

  __device__ int64_t FindEndOfModels() const {
    return p_.tile_starts[(element_ + 1) * p_.tiles - 1].position -
           (entry_ - element_ * p_.tiles) * kSize;
  }

  __device__ bool IsValid(const Model& model) const {
    return model.length > 0 && static_cast<unsigned>(model.begin) + model.length <= limit_;
  }

  __device__ S WeightOf(int model) const {
    const bool is_needed = (kGradient || p_.total) && model < p_.models;
    return is_needed ? p_.weights.At<S>(element_, p_.models)[model] : 0;
  }

  // What the slope of each of a model's sigmoids is multiplied by.
  __device__ S ScaleOf(const Model& model, S weight) const {
    return IsValid(model) ? p_.cotangent.At<S>(element_) * weight / model.length : 0;
  }

  // Takes the sum of the part of a model that lies in this tile. For the total, it stores
  // nothing, and returns that part's term.
  __device__ S Deliver(const Model& model, S weight, S sum) const {
    // TotalKernel finds a model that is out of range.
    if (p_.total) return weight * (sum * Reciprocal(static_cast<S>(model.length)));
    if (!IsValid(model)) return 0;
    if (model.begin < 0) {
      static_cast<S*>(p_.tile_heads)[entry_] = sum;
    } else {
      static_cast<S*>(p_.means)[int64_t{element_} * p_.models + model.index] =
          model.length <= kSize - model.begin ? sum / model.length : sum;
    }
    return 0;
  }

  __device__ void StoreTotal(S total) const {
    if (p_.total && threadIdx.x == 0) static_cast<S*>(p_.tile_heads)[entry_] = total;
  }

  __device__ void RunOneModel() const {
    const S weight = WeightOf(first_.index), scale = kGradient ? ScaleOf(first_, weight) : 0;
    S sum = tile_.template RunEvenly<kGradient>(p_, scale);
    if (!p_.HasSums()) return;
    sum = BlockSum(sum);
    if (threadIdx.x == 0) StoreTotal(Deliver(first_, weight, sum));
  }

  // The whole block runs this, on the models from `reached` on. It also sets the model's begin.
  __device__ Share Place(Model& model, int offset, int reached) const {
    if constexpr (kHasOffsets) {
      model.begin = BeginOf(offset);
      const int end = EndOf(model);
      const Scan<int> scan = BlockMaxScan<kThreads / kWarpSize>(end);
      const int from = max(max(reached, scan.before), min(model.begin, end));
      return {from, max(from, end), max(reached, scan.total)};
    } else {
      const int count = CountOf(model, reached);
      const Scan<int> scan = BlockScan<kThreads / kWarpSize>(count);
      const int from = reached + scan.before;
      model.begin = model.index == first_.index ? first_.begin : from;
      return {from, from + count, reached + scan.total};
    }
  }

  // Takes the models a block's worth at a time, until the tile or the last of them ends.
  __device__ void RunManyModels(RangeSums<T>& range_sums) const {
    __shared__ int ends[kStretches + 1];
    __shared__ S scales[kStretches + 1];
    Model model{first_.index + static_cast<int>(threadIdx.x)};
    model.length = p_.LengthOf(element_, model.index);
    int offset = kHasOffsets ? p_.OffsetOf(element_, model.index) : 0;
    S weight = WeightOf(model.index);
    const int64_t covered = FindEndOfModels();
    if (p_.HasSums()) tile_.PutSigmoids(range_sums), range_sums.SumRuns();

    const int end = min(max(covered, int64_t{0}), int64_t{tile_.span.end});
    int reached = tile_.span.begin;
    S total = 0;
    while (reached < end) {
      // Its barriers also publish range_sums, and protect the last ends and scales.
      const Share share = Place(model, offset, reached);
      const int from = share.from, to = min(share.to, tile_.span.end);
      if (kGradient) {
        const int gap = kModelStretches * threadIdx.x, own = gap + kHasOffsets;
        if (kHasOffsets) ends[gap] = from, scales[gap] = 0;
        ends[own] = share.to;
        scales[own] = from < to ? ScaleOf(model, weight) : 0;
        if (threadIdx.x == 0) ends[kStretches] = INT_MAX, scales[kStretches] = 0;
        __syncthreads();  // Every end and scale is written.
      }
      if (p_.HasSums() && from < to) total += Deliver(model, weight, range_sums.Of(from, to));
      const Span<N> part{reached, min(share.block_end, tile_.span.end), p_.aligned};
      if (kGradient) StoreGradients(part, ends, scales);
      reached = part.end;
      if (reached >= end) break;
      model.index += kThreads;
      model.length = p_.LengthOf(element_, model.index), weight = WeightOf(model.index);
      if (kHasOffsets) offset = p_.OffsetOf(element_, model.index);
    }
    if (p_.total) StoreTotal(BlockSum(total));

#pragma unroll 1
    for (int load = 0; kGradient && reached < tile_.span.end && load < kLoads; ++load)
      Span<N>{reached, tile_.span.end, p_.aligned}.Store(
          static_cast<T*>(p_.logits_grad) + tile_.base, tile_.IndexOf(load), {});
  }

  __device__ void StoreGradients(const Span<N>& part, const int* ends, const S* scales) const {
    int stretches[kLoads] = {};
#pragma unroll
    for (int step = kStretches / 2; step > 0; step /= 2) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        if (ends[stretches[load] + step - 1] <= tile_.IndexOf(load)) stretches[load] += step;
      }
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int index = tile_.IndexOf(load);
      if (index + N <= part.begin || index >= part.end) continue;
      S gradient[N];
#pragma unroll
      for (S& scale : gradient) scale = scales[stretches[load]];
#pragma unroll 1
      for (int stretch = stretches[load]; ends[stretch] < index + N; ++stretch) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          gradient[i] = index + i < ends[stretch] ? gradient[i] : scales[stretch + 1];
      }
      tile_.StoreGradient(p_, part, load, gradient);
    }
  }

  const Params& p_;
  int element_;
  int64_t entry_;
  unsigned limit_;  // Where the batch element's logits end.
  Model first_;
  int64_t shift_;  // With offsets only: from an offset to an index.
  // Loaded ahead of the logits, behind which it would wait. The models' loads depend on it.
  const TileStart start_;
  const Tile<T> tile_;
};

}  // namespace jax_ops::ensemble
