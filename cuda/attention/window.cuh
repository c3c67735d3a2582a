// Who sees whom. A kernel owns one side, query rows or keys, and streams the other past it.
#pragma once

#include "attention/api.h"
#include "common/divmod.cuh"
#include "common/reduce.cuh"

namespace jax_ops::attention {

enum class Side { kQueries, kKeys };

constexpr Side Other(Side side) { return side == Side::kQueries ? Side::kKeys : Side::kQueries; }

// The arguments, with what is worth computing once on the host.
struct Problem : AttentionArgs {
  Divisor by_group;

  explicit Problem(const AttentionArgs& args) : AttentionArgs(args), by_group(args.group) {}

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

struct Range {
  int begin, end;
};

// The window of one sequence: own token t meets streamed tokens t + lower to t + upper.
template <Side kOwn>
struct Band {
  int lower, upper;

  Band() = default;
  __device__ Band(const Problem& p, int sequence) {
    const int64_t offset = p.query_offset.data ? *p.query_offset.At<int32_t>(sequence) : 0;
    const auto clamp = [&](int64_t shift) {
      return static_cast<int>(min(max(shift, int64_t{-p.queries}), int64_t{p.keys}));
    };
    const int first = clamp(offset - p.left), last = clamp(offset + p.right);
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

  // What any of `count` own indices meets, and what all of them meet.
  __device__ Range Union(const Problem& p, int first, int count) const {
    return {Of(p, first).begin, Of(p, first + count - 1).end};
  }
  __device__ Range Intersection(const Problem& p, int first, int count) const {
    return {Of(p, first + count - 1).begin, Of(p, first).end};
  }
};

// A warp's 16 own indices against 16 streamed ones, in the tensor cores' accumulator layout:
// element [j][i] is own index lane / 4 + 8 * (i / 2), streamed index 8 * j + 2 * (lane % 4) + i
// % 2.
using Scores = float[2][4];

// The mask of a warp's 16 own indices.
template <Side kOwn>
class Mask {
 public:
  Mask() = default;
  __device__ Mask(const Problem& p, const Band<kOwn>& band, int sequence, int first) {
    unmasked_ = p.query_ids ? Range{0, 0} : band.Intersection(p, first, 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = min(first + LaneIndex() / 4 + 8 * half, p.Count<kOwn>() - 1);
      const Range range = band.Of(p, index);
      ids_[half] = p.query_ids ? p.Ids<kOwn>(sequence)[p.Locate<kOwn>(index).quotient] : 0;
      begin_[half] = range.begin - 2 * (LaneIndex() % 4);
      width_[half] = ids_[half] < 0 ? 0 : range.end - range.begin;
    }
  }

  // Overwrites the hidden pairs. `ids` holds the 16 streamed ids, from index `first` on.
  __device__ void Apply(const Problem& p, Scores& scores, int first, const int32_t* ids,
                        float hidden) const {
    if (unmasked_.begin <= first && first + 16 <= unmasked_.end) return;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned position = first - begin_[i / 2] + 8 * j + i % 2;
        if (position >= width_[i / 2]) scores[j][i] = hidden;
      }
    }
    if (!p.query_ids) return;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (ids[8 * j + 2 * (LaneIndex() % 4) + i % 2] != ids_[i / 2]) scores[j][i] = hidden;
      }
    }
  }

 private:
  Range unmasked_;
  int begin_[2];
  unsigned width_[2];
  int32_t ids_[2];
};

}  // namespace jax_ops::attention
