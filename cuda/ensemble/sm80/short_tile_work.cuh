// A tile whose models have a few logits each. A thread visits those of its own models one by one:
// to add their sigmoids, and then to put their scales in the sigmoids' place.
#pragma once

#include "ensemble/sm80/tile_work.cuh"

namespace jax_ops::ensemble {

template <typename T, bool kGradient, bool kHasOffsets>
class ShortTileWork : TileWork<T, kGradient, kHasOffsets> {
  using Base = TileWork<T, kGradient, kHasOffsets>;
  using Base::N, Base::kSize, Base::p_, Base::element_, Base::first_, Base::tile_;
  using typename Base::Model, typename Base::S;

 public:
  using Base::Base;

  __device__ static bool Suits(const Params& p, int element, int tile) {
    const TileStart* const start = p.tile_starts + element * p.tiles + tile;
    return start[1].model - start[0].model > kSize / kShortLength;
  }

  __device__ void Run(RangeSums<T>& range_sums) const {
    S* const singles = range_sums.singles;
    const int end = min(max(this->FindEndOfModels(), int64_t{0}), int64_t{tile_.span.end});
    PrefetchModels(first_.index);
    if (p_.HasSums()) {
      tile_.PutSigmoids(range_sums);
      __syncthreads();  // Every sigmoid is written.
      S total = 0;
      ForEachModel(end, [&](const Model& model, S weight, int from, int to) {
        S sum = 0;
        Visit(
            from, to, [&](int i) { sum += singles[i]; },
            [&](int owner, int first, int last) {
              double part = 0;
#pragma unroll 1
              for (int i = first + LaneIndex(); i < last; i += kWarpSize) part += singles[i];
              const S whole = LaneSum(static_cast<S>(part));
              if (LaneIndex() == owner) sum = whole;
            });
        if (from < to) total += this->Deliver(model, weight, sum);
      });
      if (p_.total) this->StoreTotal(BlockSum(total));
    }
    if (!kGradient) return;
    __syncthreads();  // The sigmoids have been read.
#pragma unroll
    for (int load = 0; load < kLoads; ++load) Vector<S, N>{}.Store(singles + tile_.IndexOf(load));
    __syncthreads();  // What no model owns is 0.
    ForEachModel(end, [&](const Model& model, S weight, int from, int to) {
      const S scale = this->ScaleOf(model, weight);
      Visit(
          from, to, [&](int i) { singles[i] = scale; },
          [&](int owner, int first, int last) {
            const S shared = __shfl_sync(kAllLanes, scale, owner);
#pragma unroll 1
            for (int i = first + LaneIndex(); i < last; i += kWarpSize) singles[i] = shared;
          });
    });
    // From the cache, having had no registers to wait in.
    const Tile<T> again(p_, element_, this->entry_ - element_ * p_.tiles);
    __syncthreads();  // Every scale is written.
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      auto scales = Vector<S, N>::Load(singles + again.IndexOf(load));
      again.StoreGradient(p_, again.span, load, scales.words);
    }
  }

 private:
  static constexpr int kOwnModels = 4;

  // Calls `alone(i)` for each index of a short range. For each lane with a long one, the whole warp
  // then calls `together(lane, from, to)`, which must replace what `alone` did.
  __device__ __forceinline__ static void Visit(int from, int to, auto alone, auto together) {
    const bool is_long = to - from > kWarpSize;
    const auto four_from = [&](int first) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < to - first) alone(first + i);
      }
    };
    four_from(from);
    if (!__any_sync(kAllLanes, to - from > 4)) return;
#pragma unroll 1
    for (int first = from + 4; !is_long && first < to; first += 4) four_from(first);
#pragma unroll 1
    for (unsigned rest = __ballot_sync(kAllLanes, is_long); rest; rest &= rest - 1) {
      const int owner = __ffs(rest) - 1;
      together(owner, __shfl_sync(kAllLanes, from, owner), __shfl_sync(kAllLanes, to, owner));
    }
  }

  // Of the tile's models from `first` on, a block's worth of cache lines.
  __device__ void PrefetchModels(int first) const {
    const int64_t model = int64_t{first} + threadIdx.x * kWarpSize;
    if (model >= p_.tile_starts[this->entry_ + 1].model) return;
    ptx::PrefetchToL2(p_.lengths.template At<int32_t>(element_, p_.models) + model);
    if (kHasOffsets)
      ptx::PrefetchToL2(p_.offsets.template At<int32_t>(element_, p_.models) + model);
    if (kGradient || p_.total)
      ptx::PrefetchToL2(p_.weights.template At<S>(element_, p_.models) + model);
  }

  // The whole block calls `use(model, weight, from, to)`, until the models reach `end`.
  // Neighbouring lanes have neighbouring models, to keep out of each other's banks.
  __device__ __forceinline__ void ForEachModel(int end, auto use) const {
    constexpr int kAtOnce = kOwnModels * kThreads;
    const int own = WarpIndex() * kOwnModels * kWarpSize + LaneIndex();
    const int32_t* const lengths = p_.lengths.template At<int32_t>(element_, p_.models);
    const int32_t* const offsets = p_.offsets.template At<int32_t>(element_, p_.models);
    const S* const all_weights = p_.weights.template At<S>(element_, p_.models);
#pragma unroll 1
    for (int first = first_.index, reached = tile_.span.begin; reached < end; first += kAtOnce) {
      if ((first - first_.index) % (kThreads * kWarpSize) == 2 * kAtOnce)
        PrefetchModels(first - 2 * kAtOnce + kThreads * kWarpSize);
      Model models[kOwnModels] = {};
      S weights[kOwnModels] = {};
#pragma unroll
      for (int i = 0; i < kOwnModels; ++i) {
        const int index = models[i].index = first + own + i * kWarpSize;
        if (index >= p_.models) continue;
        models[i].length = lengths[index];
        if (kHasOffsets) models[i].begin = offsets[index];
        if (kGradient || p_.total) weights[i] = all_weights[index];
      }
      if constexpr (!kHasOffsets) {
        int warp_count = 0;
#pragma unroll
        for (Model& model : models) {
          const int count = this->CountOf(model, reached), sum = LaneScan(count);
          model.begin = warp_count + sum - count;
          warp_count += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
        }
        const Scan<int> scan =
            BlockScan<kThreads / kWarpSize>(LaneIndex() == kWarpSize - 1 ? warp_count : 0);
#pragma unroll
        for (Model& model : models)
          model.begin =
              model.index == first_.index ? first_.begin : model.begin + reached + scan.before;
        reached += scan.total;
      }
      bool is_last = false;
#pragma unroll
      for (int i = 0; i < kOwnModels; ++i) {
        Model& model = models[i];
        if (kHasOffsets) model.begin = this->BeginOf(model.begin);
        const int to = this->EndOf(model);
        is_last |= to >= end;
        use(model, weights[i], max(model.begin, tile_.span.begin), to);
      }
      if (kHasOffsets && __syncthreads_or(is_last)) break;
    }
  }
};

}  // namespace jax_ops::ensemble
