// The keys of a block of the one-pass backward, and the order in which it visits their tiles of
// rows.
//
// Blocks take turns at a tile's sums in the order of their keys, so the sum is the same every run.
// A block draws its keys when it starts, in that order too. It therefore waits only for blocks that
// are already running, and cannot deadlock.
#pragma once

#include "attention/visits.cuh"

namespace jax_ops::attention {

struct KeyBlockPlan {
  static constexpr int64_t kCachedBytes = 36 << 20;

  RowTiles tiles;
  VisitTable table;
  int period;         // The most tiles that a block's window meets.
  int section_heads;  // Blocks that run together take this many.
  int wave;           // Sweeps change direction after so many blocks of a section.

  KeyBlockPlan(const AttentionArgs& args, int multiprocessors) : tiles(args), table(args) {
    period =
        std::min<int64_t>(WindowSpan(args, Side::kKeys, kSummedBlockKeys, tiles.rows), tiles.count);
    // Under a causal mask, blocks that start together end one after another, and so the next ones
    // start. With a large group they are then so many steps apart that a tile has left L2 before
    // the next block comes. Going up from their diagonals instead, they move in step and end
    // together.
    const bool has_window = args.left + args.right < args.keys - 1;
    const bool is_staggered = kSummedBlockKeys * args.group >= 6 * tiles.rows;
    wave = is_staggered && args.IsTriangle() && !args.visits ? multiprocessors : INT_MAX;
    // With more heads, fewer blocks queue at each tile. But L2 must hold their sums, and as many
    // bytes again of rows, or each block fetches every tile from DRAM.
    const int64_t head_bytes = int64_t{2} * tiles.count * sizeof(TileSums);
    section_heads = has_window ? 16 : std::clamp<int64_t>(kCachedBytes / head_bytes, 8, 64);
  }

  int64_t CountBlocks(const AttentionArgs& args) const {
    return int64_t{args.batch} * args.kv_heads * table.key_blocks;
  }

  __device__ int DrawTicket() const { return atomicAdd(&tiles.sums->blocks_started, 1); }
};

// With `is_listed` the block takes a step for each visit in the table, and otherwise for each tile
// in its window.
class KeyBlock {
 public:
  int sequence, head, index;
  int steps;

  __device__ KeyBlock(const Problem& p, const KeyBlockPlan& plan, int ticket, bool is_listed) {
    const int blocks = plan.table.key_blocks;
    const int first_head = ticket / blocks / plan.section_heads * plan.section_heads;
    const int heads = min(plan.section_heads, p.batch * p.kv_heads - first_head);
    const int rest = ticket - first_head * blocks, member = first_head + rest % heads;
    sequence = member / p.kv_heads, head = member % p.kv_heads, index = rest / heads;
    if (is_listed) {
      const VisitSpan span = plan.table.SpanOf(sequence, index);
      begin_ = Uniform(span.begin), count_ = Uniform(span.count), steps = Uniform(span.visits);
    } else {
      const Range rows =
          Band<Side::kKeys>(p, sequence).Union(p, index * kSummedBlockKeys, kSummedBlockKeys);
      begin_ = rows.begin / plan.tiles.rows;
      steps = count_ = rows.begin == rows.end ? 0 : CeilDiv(rows.end, plan.tiles.rows) - begin_;
    }
    // Tiles are visited downwards and in a circle, from one that neighbouring blocks start at too.
    // They then reach every tile at about the same time, and find it in L2.
    start_ = begin_ + min((plan.tiles.count - 1 - begin_) % plan.period, count_ - 1);
    if (!is_listed && rest / plan.wave % 2) start_ = begin_, direction_ = 1;
  }

  // The tile that lies so far round the circle.
  __device__ int Tile(int distance) const {
    const int tile = start_ + direction_ * distance;
    return tile + (tile < begin_ ? count_ : 0);
  }

  __device__ Visit VisitInWindow(const Problem& p, const KeyBlockPlan& plan,
                                 const Band<Side::kQueries>& band, int distance) const {
    const int tile = Tile(distance);
    return {tile, index - band.Of(p, tile * plan.tiles.rows).begin / kSummedBlockKeys};
  }

  // The first listed visit from `distance` on, which then passes it. A whole warp calls this.
  __device__ Visit FindVisit(const VisitTable& table, int& distance) const {
    for (;; distance += kWarpSize) {
      const int turn =
          table.TurnOf(sequence, index, Tile(min(distance + ptx::Opaque(LaneIndex()), count_ - 1)));
      if (const unsigned lanes = __ballot_sync(kAllLanes, turn >= 0)) {
        distance += __ffs(lanes);
        return {Tile(distance - 1), __shfl_sync(kAllLanes, turn, __ffs(lanes) - 1)};
      }
    }
  }

 private:
  int begin_, count_, start_, direction_ = -1;
};

}  // namespace jax_ops::attention
