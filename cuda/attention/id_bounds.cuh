// Finds the work that segment ids make needless. The least and the greatest id in each block of
// tokens tell that part of a wide window lies in other documents, without reading all its ids.
#pragma once

#include <climits>

#include "attention/window.cuh"

namespace jax_ops::attention {

template <Side kSide>
__device__ IdBounds BoundsOf(const Problem& p, int sequence, int block) {
  const int query_blocks = CeilDiv(p.queries, kIdBlockTokens);
  const int64_t index =
      int64_t{sequence} * p.id_blocks() + (kSide == Side::kKeys ? query_blocks : 0) + block;
  return BitCast<IdBounds>(Vector<uint32_t, 2>::Load(p.id_bounds + index));
}

template <Side kSide>
__device__ int BlockOf(const Problem& p, int index) {
  return p.Locate<kSide>(min(index, p.Count<kSide>() - 1)).quotient / kIdBlockTokens;
}

// The least and the greatest of some ids, padding aside.
struct IdSpan {
  int least = INT_MAX, greatest = -1;

  __device__ bool Meets(IdSpan other) const {
    return max(other.least, least) <= min(other.greatest, greatest);
  }
};

// Of the blocks that hold these indices.
template <Side kSide>
__device__ IdSpan IdsIn(const Problem& p, int sequence, Range range) {
  IdSpan ids;
#pragma unroll 1
  for (int block = BlockOf<kSide>(p, range.begin); block <= BlockOf<kSide>(p, range.end - 1);
       ++block) {
    const IdBounds bounds = BoundsOf<kSide>(p, sequence, block);
    ids = {min(ids.least, static_cast<int>(bounds.least)), max(ids.greatest, bounds.greatest)};
  }
  return ids;
}

// The mask's TileContents at one of the four corners of these pairs.
__device__ inline uint32_t MaskTileAt(const Problem& p, int sequence, Range rows, Range keys,
                                      int corner) {
  const int row_block = BlockOf<Side::kQueries>(p, corner & 1 ? rows.begin : rows.end - 1);
  const int key_block = BlockOf<Side::kKeys>(p, corner & 2 ? keys.begin : keys.end - 1);
  const int64_t line = int64_t{sequence} * CeilDiv(p.queries, kIdBlockTokens) + row_block;
  return p.mask_tiles[line * CeilDiv(p.keys, kIdBlockTokens) + key_block];
}

// Of all those pairs, if each side lies in at most two blocks. A whole warp calls this.
template <Side kOwn>
__device__ uint32_t MaskContents(const Problem& p, int sequence, Range own, Range streamed) {
  if (!p.mask_tiles) return kSomeVisible | kSomeHidden;
  const Range rows = kOwn == Side::kQueries ? own : streamed,
              keys = kOwn == Side::kQueries ? streamed : own;
  return __reduce_or_sync(kAllLanes, MaskTileAt(p, sequence, rows, keys, ptx::Opaque(LaneIndex())));
}

// Whether `count` rows and the keys that they meet, at most kMostKeys, have one id that is not
// padding. A whole warp calls this. It reads the ids themselves, all at once.
template <int kMostKeys>
__device__ bool IsInOneDocument(const Problem& p, int sequence, const Band<Side::kQueries>& band,
                                int first, int count) {
  const Range keys = band.Union(p, first, count);
  const int32_t* const query_ids = p.Ids<Side::kQueries>(sequence);
  const auto row_id = [&](int i) {
    return query_ids[p.by_group.Divide(min(first + min(i, count - 1), p.rows() - 1))];
  };
  const int32_t id = row_id(LaneIndex());
  int32_t differences = id ^ row_id(LaneIndex() + kWarpSize);
  const int32_t* const key_ids =
      ptx::Opaque(p.Ids<Side::kKeys>(sequence) + keys.begin + LaneIndex());
#pragma unroll
  for (int i = 0; i < kMostKeys; i += kWarpSize)
    differences |= i + LaneIndex() < keys.end - keys.begin ? id ^ key_ids[i] : 0;
  return !__any_sync(kAllLanes, (differences != 0) | (id < 0) | (id != Uniform(id)));
}

// No index in `range` before this one is unused (Band::IsUnused). A whole warp calls this.
template <Side kSide>
__device__ int FirstDoubtful(const Problem& p, int sequence, Range range) {
  if (!p.id_bounds || p.key_ranges || p.query_offset.data || p.queries != p.keys)
    return p.may_have_unused ? 0 : INT_MAX;
  const int last = BlockOf<kSide>(p, max(range.end - 1, 0));
  int first = INT_MAX;
#pragma unroll 1
  for (int start = BlockOf<kSide>(p, range.begin); start <= last; start += kWarpSize) {
    const int block = min(start + ptx::Opaque(LaneIndex()), last);
    if (BoundsOf<kSide>(p, sequence, block).has_padding)
      first = min(first, block * kIdBlockTokens * p.PerToken<kSide>());
  }
  return __reduce_min_sync(kAllLanes, first);
}

template <Side kSide>
__device__ Range TrimToBlocks(const Problem& p, Range range, int first, int last) {
  const int block_size = kIdBlockTokens * p.PerToken<kSide>();
  return {max(range.begin, first * block_size), min(range.end, (last + 1) * block_size)};
}

// Narrows `streamed` to the blocks that may share an id with `own`. A whole warp calls this.
template <Side kOwn>
__device__ Range TrimToDocuments(const Problem& p, int sequence, Range own, Range streamed) {
  constexpr Side kStreamed = Other(kOwn);
  if (streamed.begin == streamed.end) return streamed;
  const IdSpan ids = IdsIn<kOwn>(p, sequence, own);
  const int last_block = BlockOf<kStreamed>(p, streamed.end - 1);
  int first = INT_MAX, last = -1;
#pragma unroll 1
  for (int start = BlockOf<kStreamed>(p, streamed.begin); start <= last_block; start += kWarpSize) {
    const int block = min(start + ptx::Opaque(LaneIndex()), last_block);
    const IdBounds bounds = BoundsOf<kStreamed>(p, sequence, block);
    if (ids.Meets({static_cast<int>(bounds.least), bounds.greatest}))
      first = min(first, block), last = block;
  }
  first = __reduce_min_sync(kAllLanes, first), last = __reduce_max_sync(kAllLanes, last);
  if (last < 0) return {0, 0};
  return TrimToBlocks<kStreamed>(p, streamed, first, last);
}

// The part of `streamed` in which all indices have the one id of all `own` ones, which lie in at
// most two blocks. Empty if that is not one run of blocks. A whole warp calls this.
template <Side kOwn>
__device__ Range TrimToOneDocument(const Problem& p, int sequence, Range own, Range streamed) {
  constexpr Side kStreamed = Other(kOwn);
  const IdBounds head = BoundsOf<kOwn>(p, sequence, BlockOf<kOwn>(p, own.begin)),
                 tail = BoundsOf<kOwn>(p, sequence, BlockOf<kOwn>(p, own.end - 1));
  const auto is_inside = [id = head.greatest](IdBounds bounds) {
    return !bounds.has_padding & (static_cast<int>(bounds.least) == id) & (bounds.greatest == id);
  };
  const int last_block = Uniform(BlockOf<kStreamed>(p, max(streamed.end - 1, 0)));
  int first = INT_MAX, last = -1, count = 0;
#pragma unroll 1
  for (int start = Uniform(BlockOf<kStreamed>(p, streamed.begin)); start <= last_block;
       start += kWarpSize) {
    const int block = start + ptx::Opaque(LaneIndex());
    if ((block <= last_block) & is_inside(BoundsOf<kStreamed>(p, sequence, min(block, last_block))))
      first = min(first, block), last = block, ++count;
  }
  first = __reduce_min_sync(kAllLanes, first), last = __reduce_max_sync(kAllLanes, last);
  const bool is_one_run = __reduce_add_sync(kAllLanes, count) == last + 1 - first;
  if (!(is_inside(head) & is_inside(tail) & is_one_run)) return {0, 0};
  return TrimToBlocks<kStreamed>(p, streamed, first, last);
}

}  // namespace jax_ops::attention
