// Who sees whom in the general kernels, where each token may have a range of its own.
#pragma once

#include "attention/window.cuh"

namespace jax_ops::attention {

// Answers as Band does, from one sequence's Reach arrays if there are any. Ranges need not move
// forward from token to token, so a whole warp works out each union and intersection.
template <Side kOwn>
class Ranges {
 public:
  Ranges() = default;
  __device__ Ranges(const Problem&, int sequence) : sequence_(sequence) {}
  __device__ explicit Ranges(int sequence) : sequence_(sequence) {}

  __device__ Range Of(const Problem& p, int index) const {
    return p.key_ranges ? OfToken(p, TokenOf(p, index)) : BandOf(p).Of(p, index);
  }

  __device__ bool HasHoles(const Problem& p, int first, int count) const {
    if (!p.key_ranges) return false;
    bool any = false;
    ForEachToken(p, first, count, [&](int token) { any |= ReachOf(p, token).has_holes; });
    return __any_sync(kAllLanes, any);
  }

  // Of a warp's 16 indices. Each lane reads only its own two, as in Of.
  __device__ bool HasHoles(const Problem& p, const Place& place) const {
    const auto at = [&](int half) { return ReachOf(p, TokenOf(p, place.Index(half))).has_holes; };
    return p.key_ranges && __any_sync(kAllLanes, at(0) | at(1));
  }

  __device__ Ranges<Other(kOwn)> Reversed() const { return Ranges<Other(kOwn)>(sequence_); }

  __device__ bool MeetsNothing(const Problem& p, int token) const {
    if (!p.key_ranges) return BandOf(p).MeetsNothing(p, token);
    const Range range = OfToken(p, min(token, CountTokens(p) - 1));
    return range.begin == range.end;
  }

  __device__ bool IsUnused(const Problem& p, int index) const {
    return BandOf(p).IsUnused(p, sequence_, index) | MeetsNothing(p, TokenOf(p, index));
  }

  // The end of the streamed indices from `begin` on that either of two own ones meets with no
  // holes.
  __device__ int SurelyMetUpTo(const Problem& p, int begin, int first, int last) const {
    const int token = TokenOf(p, ptx::Opaque(LaneIndex()) % 2 ? first : last);
    const Range range = OfToken(p, token);
    return __reduce_max_sync(kAllLanes,
                             !ReachOf(p, token).has_holes && range.begin <= begin ? range.end : 0);
  }

  __device__ Range Union(const Problem& p, int first, int count) const {
    if (!p.key_ranges) return BandOf(p).Union(p, first, count);
    Range all{INT_MAX, 0};
    ForEachToken(p, first, count, [&](int token) {
      const Range range = OfToken(p, token);
      if (range.begin < range.end) all = {min(all.begin, range.begin), max(all.end, range.end)};
    });
#if __CUDA_ARCH__ >= 900  // With the other form, Hopper's scheduling warp spills.
    all = {-LaneMax(-all.begin), LaneMax(all.end)};
#else  // After shuffles here, ptxas takes the rest of a wide forward for divergent.
    all = {__reduce_min_sync(kAllLanes, all.begin), __reduce_max_sync(kAllLanes, all.end)};
#endif
    return {min(all.begin, all.end), all.end};
  }

  __device__ Range Intersection(const Problem& p, int first, int count) const {
    if (!p.key_ranges) return BandOf(p).Intersection(p, first, count);
    Range all{0, INT_MAX};
    ForEachToken(p, first, count, [&](int token) {
      const Range range = OfToken(p, token);
      all = {max(all.begin, range.begin), min(all.end, range.end)};
    });
    return {__reduce_max_sync(kAllLanes, all.begin), __reduce_min_sync(kAllLanes, all.end)};
  }

 private:
  // Not kept, to spare registers.
  __device__ Band<kOwn> BandOf(const Problem& p) const { return {p, sequence_}; }

  __device__ static int CountTokens(const Problem& p) {
    return kOwn == Side::kQueries ? p.queries : p.keys;
  }
  __device__ static int TokenOf(const Problem& p, int index) {
    return p.Locate<kOwn>(min(index, p.Count<kOwn>() - 1)).quotient;
  }

  __device__ const Reach& ReachOf(const Problem& p, int token) const {
    const Reach* const all = kOwn == Side::kQueries ? p.key_ranges : p.query_ranges;
    return all[int64_t{sequence_} * CountTokens(p) + token];
  }

  __device__ Range OfToken(const Problem& p, int token) const {
    const Reach& reach = ReachOf(p, token);
    const int per_token = p.PerToken<Other(kOwn)>();
    const int end = min(max(reach.end, 0), Ranges<Other(kOwn)>::CountTokens(p));
    return {min(max(reach.begin, 0), end) * per_token, end * per_token};
  }

  template <typename Visit>
  __device__ void ForEachToken(const Problem& p, int first, int count, Visit visit) const {
    const int last = TokenOf(p, first + count - 1);
#pragma unroll 1
    for (int token = TokenOf(p, first) + ptx::Opaque(LaneIndex()); token <= last;
         token += kWarpSize)
      visit(token);
  }

  friend class Ranges<Other(kOwn)>;

  int sequence_;
};

template <Side kOwn, bool kGeneral>
using WindowOf = std::conditional_t<kGeneral, Ranges<kOwn>, Band<kOwn>>;

}  // namespace jax_ops::attention
