// Who sees whom. A kernel owns one side, query rows or keys, and streams the other past it.
#pragma once

#include <algorithm>
#include <climits>

#include "arch/sm80/ptx.cuh"
#include "attention/api.h"
#include "common/divmod.cuh"
#include "common/math.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace jax_ops::attention {

enum class Side { kQueries, kKeys };

constexpr Side Other(Side side) { return side == Side::kQueries ? Side::kKeys : Side::kQueries; }

// The query offset plus a constant, kept between -queries and keys with no 64-bit arithmetic.
class WindowEdge {
 public:
  WindowEdge(const AttentionArgs& args, int64_t shift) {
    const auto clamp = [](int64_t x, int least, int most) {
      return std::clamp<int64_t>(x, least, most);
    };
    least_ = clamp(-args.queries - shift, INT_MIN, INT_MAX),
    most_ = clamp(args.keys - shift, INT_MIN, INT_MAX);
    shift_ = clamp(least_ + shift, -args.queries, args.keys) - least_;
  }

  __device__ int At(int offset) const { return min(max(offset, least_), most_) + shift_; }

 private:
  int least_, most_;
  unsigned shift_;
};

// The arguments, with what is worth computing once on the host.
struct Problem : AttentionArgs {
  Divisor by_group, by_offset_repeat;
  WindowEdge first_key, last_key;  // Of query 0.
  bool aligned;
  bool may_have_unused;   // See Band::IsUnused.
  bool has_aligned_bias;  // Each of its rows is whole pieces of 16 bytes.
  Divisor by_mask_repeat, by_bias_repeat;

  explicit Problem(const AttentionArgs& args)
      : AttentionArgs(args),
        by_group(group),
        by_offset_repeat(query_offset.repeat),
        first_key(args, -left),
        last_key(args, right),
        aligned(IsAligned()),
        may_have_unused(query_ids || key_ranges || query_offset.data || queries != keys),
        has_aligned_bias(bias.key_stride && int64_t{keys} * SizeOf(bias.type) % 16 == 0 &&
                         AreAligned(16, bias.whole.data)),
        by_mask_repeat(mask.whole.repeat),
        by_bias_repeat(bias.whole.repeat) {}

  __device__ float Scale(int sequence) const {
    return scale_factor ? scale * scale_factor[sequence] : scale;
  }

  template <Side kSide>
  __host__ __device__ int Count() const {
    return kSide == Side::kQueries ? rows() : keys;
  }

  template <Side kSide>
  __host__ __device__ int PerToken() const {
    return kSide == Side::kQueries ? group : 1;
  }

  // The token of a row or key, and the row's head within its group.
  template <Side kSide>
  __device__ Divisor::Result Locate(int index) const {
    return kSide == Side::kQueries ? by_group.DivMod(index) : Divisor::Result{index, 0};
  }

  template <Side kSide>
  __device__ const int32_t* Ids(int sequence) const {
    return kSide == Side::kQueries ? query_ids + int64_t{sequence} * queries
                                   : key_ids + int64_t{sequence} * keys;
  }

  // Where row 0 of a head is in lse and the arrays like it.
  __device__ int64_t FirstStatistic(int sequence, int head) const {
    return (int64_t{sequence} * kv_heads + head) * rows();
  }
};

// The most blocks of `block_size` streamed indices that a tile of `tile_size` own indices meets.
inline int64_t WindowSpan(const AttentionArgs& args, Side own, int tile_size, int block_size) {
  const int own_per_token = own == Side::kQueries ? args.group : 1;
  const int streamed_per_token = own == Side::kQueries ? 1 : args.group;
  const auto blocks = [&](int64_t tokens) {
    return CeilDiv(
        std::min<int64_t>(tokens, std::max(args.queries, args.keys)) * streamed_per_token,
        block_size);
  };
  const int tokens = CeilDiv(tile_size, own_per_token);
  const bool on_block_edges = !args.query_offset.data && tile_size % own_per_token == 0 &&
                              int64_t{tokens} * streamed_per_token % block_size == 0;
  return blocks(tokens) + blocks(args.left) + blocks(args.right) + !on_block_edges;
}

// Where a warp is.
struct Place {
  int sequence, head, slice;
  int first;  // Its first own index.

  // The lane's two own indices.
  __device__ int Index(int half) const { return first + LaneIndex() / 4 + 8 * half; }
};

// Starts to copy the segment id of a row or key, if there are ids.
template <Side kSide>
__device__ void CopyId(const Problem& p, int sequence, int index, const void* destination) {
  if (!p.query_ids) return;
  const int32_t* id = p.Ids<kSide>(sequence) + p.Locate<kSide>(index).quotient;
  ptx::CopyAsync<4>(ptx::ToShared(destination), id, index < p.Count<kSide>());
}

// Starts to copy a row's entry in an array like lse. Writes 0 if there is no such array or row.
__device__ inline void CopyStatistic(const Problem& p, const float* array, int sequence, int head,
                                     int row, const void* destination) {
  ptx::CopyAsync<4>(ptx::ToShared(destination),
                    (array ? array : p.lse) + p.FirstStatistic(sequence, head) + row,
                    array && row < p.rows());
}

struct Range {
  int begin, end;
};

// Tiles, cut among teams as evenly as can be.
struct Shares {
  int least, extra;

  Shares() = default;
  Shares(int tiles, int teams) : least(tiles / teams), extra(tiles % teams) {}

  __device__ Range Of(int team) const {
    const int begin = team * least + min(team, extra);
    return {begin, begin + least + (team < extra)};
  }
};

// The window of one sequence: own token t meets streamed tokens t + lower to t + upper.
template <Side kOwn>
struct Band {
  int lower, upper;

  Band() = default;
  __device__ Band(int lower, int upper) : lower(lower), upper(upper) {}
  __device__ Band(const Problem& p, int sequence) {
    const auto* offsets = static_cast<const int32_t*>(p.query_offset.data);
    const int offset = offsets ? offsets[p.by_offset_repeat.Divide(sequence)] : 0;
    const int first = p.first_key.At(offset), last = p.last_key.At(offset);
    lower = kOwn == Side::kQueries ? first : -last;
    upper = kOwn == Side::kQueries ? last : -first;
  }

  // The streamed indices that an own index meets. Indices past the end count as the last.
  __device__ Range Of(const Problem& p, int index) const {
    const int token = p.Locate<kOwn>(min(index, p.Count<kOwn>() - 1)).quotient;
    const int tokens = kOwn == Side::kQueries ? p.keys : p.queries;
    const int per_token = p.PerToken<Other(kOwn)>();
    return {min(max(token + lower, 0), tokens) * per_token,
            min(max(token + upper + 1, 0), tokens) * per_token};
  }

  __device__ Band<Other(kOwn)> Reversed() const { return {-upper, -lower}; }

  // Whether an own index is padding, or has an empty window, as the unused part of a cache does.
  // Its rows may hold NaN, which a weight of 0 does not hide, so the kernels replace them by zeros.
  __device__ bool IsUnused(const Problem& p, int sequence, int index) const {
    const int token = p.Locate<kOwn>(min(index, p.Count<kOwn>() - 1)).quotient;
    return (p.query_ids && p.Ids<kOwn>(sequence)[token] < 0) | MeetsNothing(p, token);
  }
  __device__ bool MeetsNothing(const Problem& p, int token) const {
    return (token + upper < 0) | (token + lower >= (kOwn == Side::kQueries ? p.keys : p.queries));
  }

  // What any of `count` own indices meets, and what all of them meet.
  __device__ Range Union(const Problem& p, int first, int count) const {
    return {Of(p, first).begin, Of(p, first + count - 1).end};
  }
  __device__ Range Intersection(const Problem& p, int first, int count) const {
    return {Of(p, first + count - 1).begin, Of(p, first).end};
  }
};

// A warp's 16 own indices against 16 streamed ones, in the tensor cores' accumulator layout.
// Element [j][i] has the own index lane / 4 + 8 * (i / 2),
// and the streamed index 8 * j + 2 * (lane % 4) + i % 2.
using Scores = float[2][4];

// The streamed index of element [j][i] of group g, counted from the first group's start.
__device__ inline int ColumnOf(int g, int j, int i) {
  return 16 * g + 8 * j + LaneIndex() % 4 * 2 + i % 2;
}

// Of 16 scalars in shared memory, the one for the streamed index of element [j][i].
__device__ inline float ColumnScalar(const void* scalars, int j, int i) {
  return Vector<float, 2>::Load(static_cast<const float*>(scalars) + 8 * j +
                                LaneIndex() % 4 * 2)[i % 2];
}

// The mask of a warp's 16 own indices.
template <Side kOwn>
class Mask {
 public:
  // `band` is a Band, or Ranges. With `has_ids`, `id_of(index)` gives an own index's segment id.
  template <typename Window, typename IdOf>
  __device__ Mask(const Problem& p, const Window& band, const Place& place, bool has_ids,
                  IdOf id_of)
      : unmasked_(band.Intersection(p, place.first, 16)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = min(place.Index(half), p.Count<kOwn>() - 1);
      const Range range = band.Of(p, index);
      ids_[half] = has_ids ? id_of(index) : 0;
      // Opaque, or the compiler would work these out again for every group.
      begin_[half] = ptx::Opaque(range.begin - 2 * (LaneIndex() % 4));
      width_[half] = ptx::Opaque(ids_[half] < 0 ? 0 : range.end - range.begin);
    }
    if (has_ids) {
      const int32_t id = Uniform(ids_[0]);
      is_own_mixed_ = __any_sync(kAllLanes, (ids_[0] != id) | (ids_[1] != id));
      // Padding sees nothing, not even other padding, so its empty window applies everywhere.
      if (__any_sync(kAllLanes, (ids_[0] | ids_[1]) < 0)) unmasked_ = {0, 0};
    }
  }

  // Own indices past the end otherwise see what the last one does. That is harmless until their
  // scores enter a sum over own indices.
  __device__ void HideMissing(const Problem& p, const Place& place) {
    if (place.first + 16 > p.Count<kOwn>()) unmasked_ = {0, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (place.Index(half) >= p.Count<kOwn>()) width_[half] = 0;
    }
  }

  __device__ bool IsUnused(int half) const { return width_[half] == 0; }

  // Whether any pair may differ in segment, given that the lanes between them pass every streamed
  // id. Most tiles lie inside one document, and skip the comparisons.
  __device__ bool IsMixed(int32_t first_id, int32_t second_id) const {
    return __any_sync(kAllLanes, is_own_mixed_ | (first_id != ids_[0]) | (second_id != ids_[0]));
  }

  // Sets hidden pairs to -inf, in kGroups consecutive groups from streamed index `first` on.
  // `ids_of(g)` points at a group's 16 ids.
  template <int kGroups, typename IdsOf>
  __device__ void Apply(Scores (&s)[kGroups], int first, bool mixed, IdsOf ids_of) const {
    if (!mixed && IsInWindow(first, 16 * kGroups)) return;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      if (kGroups > 1 && IsInWindow(first + 16 * g, 16)) continue;
      ForEachSum<1>([&](int, int j, int i) {
        const unsigned position = first - begin_[i / 2] + 16 * g + 8 * j + i % 2;
        if (position >= width_[i / 2]) s[g][j][i] = -kInfinity<float>;
      });
    }
    if (!mixed) return;
    ForEachSum<kGroups>([&](int g, int j, int i) {
      if (BitCast<int32_t>(ColumnScalar(ids_of(g), j, i)) != ids_[i / 2])
        s[g][j][i] = -kInfinity<float>;
    });
  }

  // The same for whole tiles, whose ids lie side by side at `ids()`.
  template <int kGroups, typename Ids>
  __device__ void ApplyToTile(Scores (&s)[kGroups], int first, bool has_ids, Ids ids) const {
    const bool mixed = has_ids && IsTileMixed<kGroups>(ids());
    Apply(s, first, mixed, [&](int g) { return ids() + 16 * g; });
  }

  // Whether that would hide nothing.
  template <int kGroups, typename Ids>
  __device__ bool SparesTile(int first, bool has_ids, Ids ids) const {
    return IsInWindow(first, 16 * kGroups) && !(has_ids && IsTileMixed<kGroups>(ids()));
  }

 private:
  __device__ bool IsInWindow(int first, int count) const {
    return unmasked_.begin <= first && first + count <= unmasked_.end;
  }

  template <int kGroups>
  __device__ bool IsTileMixed(const int32_t* ids) const {
    bool mixed = false;
#pragma unroll
    for (int i = 0; i < 16 * kGroups; i += 2 * kWarpSize) {
      const auto pair = Vector<int32_t, 2>::Load(ids + i + 2 * (LaneIndex() % (8 * kGroups)));
      mixed |= IsMixed(pair.words[0], pair.words[1]);
    }
    return mixed;
  }

  Range unmasked_;
  int begin_[2];
  unsigned width_[2];
  int32_t ids_[2];
  bool is_own_mixed_ = false;
};

}  // namespace jax_ops::attention
