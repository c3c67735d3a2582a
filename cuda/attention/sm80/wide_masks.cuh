// The masks of the portable kernels for wide windows, in which most tiles need none.
#pragma once

#include "attention/id_bounds.cuh"
#include "attention/pairs.cuh"
#include "attention/ranges.cuh"

namespace jax_ops::attention {

// The streamed indices whose scores with a warp's `count` own need no mask. The whole warp calls
// this.
template <Side kOwn, bool kGeneral>
__device__ Range FindUnmasked(const Problem& p, const WindowOf<kOwn, kGeneral>& window,
                              const Place& place, int count) {
  Range whole = window.Intersection(p, place.first, count);
  if (p.id_bounds)
    whole = TrimToOneDocument<kOwn>(p, place.sequence, {place.first, place.first + count}, whole);
  bool is_known = (!p.query_ids || p.id_bounds) & (place.first + count <= p.Count<kOwn>());
  if constexpr (kGeneral) is_known &= !window.HasHoles(p, place.first, count);
  return {whole.begin, is_known ? whole.end : 0};
}

__device__ inline bool IsUnmasked(Range unmasked, int first, int count) {
  // A vote, since ptxas would take a warp that branches on shared memory for divergent.
  return __any_sync(kAllLanes, (unmasked.begin <= first) & (first + count <= unmasked.end));
}

// A bit for each of kRows rows from index `first` on: whether it lies in `range`, and is neither
// padding nor without a range of its own. `unmasked` ones are neither. The whole warp calls this.
template <Side kSide, int kRows, bool kGeneral>
__device__ auto FindUsed(const Problem& p, const int& sequence, int first, Range range,
                         const Range& unmasked) {
  std::conditional_t<kRows == kWarpSize, uint32_t, uint64_t> used = 0;
  static_assert(8 * sizeof(used) == kRows);
#pragma unroll
  for (int done = 0; done < kRows; done += kWarpSize) {
    const int index = first + done + ptx::Opaque(LaneIndex());
    bool is_used = (range.begin <= index) & (index < range.end);
    if ((p.query_ids || (kGeneral && p.key_ranges)) &&
        (index < unmasked.begin) | (index >= unmasked.end)) {
      const int token = p.Locate<kSide>(min(index, p.Count<kSide>() - 1)).quotient;
      if (!kGeneral || p.query_ids) is_used &= ptx::Opaque(p.Ids<kSide>(sequence))[token] >= 0;
      if (kGeneral && p.key_ranges) is_used &= !Ranges<kSide>(sequence).MeetsNothing(p, token);
    }
    used |= static_cast<decltype(used)>(__ballot_sync(kAllLanes, is_used)) << done;
  }
  return used;
}

template <Side kOwn, int kGroups>
__device__ void HideHoles(const Problem& p, const Place& place, Scores (&s)[kGroups], int first) {
  const uint32_t contents = MaskContents<kOwn>(p, place.sequence, {place.first, place.first + 16},
                                               {first, first + 16 * kGroups});
  uint32_t holes = contents & kSomeVisible ? 0 : ~0u;
#pragma unroll 1  // For the registers' sake.
  for (int g = 0; contents == (kSomeVisible | kSomeHidden) && g < kGroups; ++g) {
    const int own = ptx::Opaque(place.Index(0));
    const Pairs<kOwn, 1> pairs(p, place.sequence, place.head, own, own + 8, first + 16 * g);
    holes |= pairs.Holes() << 8 * g;
  }
  Pairs<kOwn, kGroups>::Fill(s, holes, -kInfinity<float>);
}

// Has a Mask compare every score, which takes less time than to intersect ranges.
template <Side kOwn>
struct UnintersectedRanges : Ranges<kOwn> {
  __device__ Range Intersection(const Problem&, int, int) const { return {0, 0}; }
};

// Masks a warp's scores from streamed index `first` on, and hides all of an own index past the end.
// The first five are Mask's. To spare registers this makes a Mask each time,
// so ask IsUnmasked first.
template <Side kOwn, bool kGeneral, int kGroups>
__device__ void HideAtEdges(const Problem& p, const WindowOf<kOwn, kGeneral>& window,
                            const Place& place, bool has_ids, auto id_of, Scores (&s)[kGroups],
                            int first, const int32_t* streamed_ids) {
  using Window = std::conditional_t<kGeneral, UnintersectedRanges<kOwn>, Band<kOwn>>;
  Mask<kOwn> mask(p, Window{window}, place, has_ids, id_of);
  [[maybe_unused]] bool has_holes = false;  // Read with the mask's ranges, in one wait.
  if constexpr (kGeneral) has_holes = window.HasHoles(p, place);
  mask.HideMissing(p, place);
  mask.ApplyToTile(s, first, has_ids, [&] { return streamed_ids; });
  if constexpr (kGeneral) {
    if (has_holes) HideHoles<kOwn>(p, place, s, first);
  }
}

}  // namespace jax_ops::attention
