// The steps of pairs.cuh, as a warp of a Hopper kernel takes them on one streamed tile after
// another.
#pragma once

#include <utility>

#include "attention/id_bounds.cuh"
#include "attention/pairs.cuh"
#include "attention/ranges.cuh"
#include "attention/sm90/staged_bias.cuh"
#include "attention/sm90/tiles.cuh"

namespace jax_ops::attention {

// In the usual form, every step does nothing. To spare registers, each step asks a `work`
// (mainloop.cuh) for what it needs. Tiles are ranges of streamed indices.
template <Side kOwn, int kGroups, Form kForm>
class PairSteps {
 public:
  __device__ PairSteps(const Problem& p, int sequence, Range own) {
    if (kTakesRanges<kForm>)
      has_holes_ = Uniform(Ranges<kOwn>(sequence).HasHoles(p, own.begin, own.end - own.begin));
  }

  // Comes first. False, in every warp with these own indices, if the mask hides all of the tile.
  // The other steps take kGroups of its groups, from `first_group` on.
  __device__ bool Enter(const auto& work, Range tile, int first_group = 0) {
    holes_ = 0;
    const bool is_fetched = std::exchange(is_next_fetched_, false);
    if (kTakesRanges<kForm> && has_holes_) {
      const uint32_t contents =
          MaskContents<kOwn>(work.p, work.job().sequence, work.OwnIndices(work.job()), tile);
      if (!(contents & kSomeVisible)) return holes_ = ~holes_, false;
      // A group at a time, for the registers' sake.
#pragma unroll 1
      for (int g = 0; contents & kSomeHidden && g < kGroups; ++g)
        holes_ |= Holes{PairsFrom(work, tile.begin + 16 * (first_group + g)).Holes()} << 8 * g;
    }
    if constexpr (kChangesWeights<kForm>) {
      if (HasBias(work.p) && !is_fetched) {
        StagedBias<kOwn>(work.BiasMemory()).Aim(work.p, work.ReadPlace());
        FetchBias(work, tile);
      }
    }
    return true;
  }

  // Best while the tensor cores work. The seeds are ForEachDropped's.
  __device__ void DrawDropout(const Problem& p, const void* own, const void* streamed,
                              const uint32_t& limit) {
    dropped_ = 0;
    if (!HasDropout(p)) return;
    ForEachDropped<kGroups>(own, streamed, limit, [&](int g, int j, int i) {
      dropped_ |= Pairs<kOwn, 4>::BitOf(g % 4, j, i);
    });
    dropped_ = ptx::Opaque(dropped_);
  }

  // To transformed scores.
  __device__ void AddBias(const auto& work, Range tile, Scores (&s)[kGroups]) {
    if constexpr (kChangesWeights<kForm>) {
      if (HasBias(work.p)) {
        StagedBias<kOwn>(work.BiasMemory()).AddTo(s, work.p.bias.type, work.params.logits);
        is_next_fetched_ = Uniform(tile.end < work.StreamEnd());
        if (is_next_fetched_) FetchBias(work, {tile.end, 2 * tile.end - tile.begin});
      }
    }
  }

  __device__ void HideHoles(Scores (&s)[kGroups]) const {
    if (!kTakesRanges<kForm> || !has_holes_) return;
    ForEachSum<kGroups>([&](int g, int j, int i) {
      if (holes_ >> 8 * g & Pairs<kOwn, 1>::BitOf(0, j, i)) s[g][j][i] = -kInfinity<float>;
    });
  }

  __device__ void Drop(const Problem& p, Scores (&weights)[kGroups]) const {
    if constexpr (kChangesWeights<kForm>) {
      if (HasDropout(p)) Pairs<kOwn, 4>::Fill(weights, dropped_, 0);
    }
  }
  // Takes the gradients of the weights after dropout to those of the weights before it.
  __device__ void UndoDropout(const Problem& p, Scores (&grad)[kGroups], const float& scale) const {
    if (!HasDropout(p)) return;
    ForEachSum<kGroups>([&](int g, int j, int i) { grad[g][j][i] *= scale; });
    Drop(p, grad);
  }

 private:
  using Holes = std::conditional_t<(kGroups > 4), uint64_t, uint32_t>;

  __device__ static bool HasBias(const Problem& p) {
    return kChangesWeights<kForm> && p.bias.whole.data;
  }
  __device__ static bool HasDropout(const Problem& p) {
    return kChangesWeights<kForm> && p.dropout_rate;
  }

  __device__ static void FetchBias(const auto& work, Range tile) {
    StagedBias<kOwn>(work.BiasMemory()).Fetch(work.p, [&] { return work.ReadPlace(); }, tile);
  }

  __device__ static Pairs<kOwn, 1> PairsFrom(const auto& work, int first) {
    const Place place = work.ReadPlace();
    const int own = place.first + ptx::Opaque(LaneIndex()) / 4;
    return {work.p, place.sequence, place.head, own, own + 8, first};
  }

  int has_holes_ = false,
      is_next_fetched_ = false;  // As bools, they would share a vector register.
  Holes holes_;
  uint32_t dropped_;
};

}  // namespace jax_ops::attention
