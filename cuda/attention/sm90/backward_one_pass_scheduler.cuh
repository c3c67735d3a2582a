// The keys of a block of backward_one_pass.cu, and the order in which it visits their tiles of
// rows.
#pragma once

#include "arch/sm90/ptx.cuh"
#include "attention/sm90/visits.cuh"

namespace jax_ops::attention {

struct KeyBlockPlan {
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
    const bool is_triangle = !has_window && args.right == 0 && args.queries == args.keys &&
                             !args.query_offset.data && !args.visits;
    wave = is_staggered && is_triangle ? multiprocessors : INT_MAX;
    // With more heads, fewer blocks queue at each tile, but L2 must hold more tiles.
    section_heads = has_window || (is_staggered && args.visits) ? 16 : 32;
  }
};

// With kListed the block takes a step for each visit in the table, and otherwise for each tile in
// its window.
template <bool kListed>
class KeyBlock {
 public:
  int sequence, head, index;
  int steps;

  __device__ KeyBlock(const Problem& p, const KeyBlockPlan& plan, int ticket) {
    const int blocks = plan.table.key_blocks;
    const int first_head = ticket / blocks / plan.section_heads * plan.section_heads;
    const int heads = min(plan.section_heads, p.batch * p.kv_heads - first_head);
    const int rest = ticket - first_head * blocks, member = first_head + rest % heads;
    sequence = member / p.kv_heads, head = member % p.kv_heads, index = rest / heads;
    if constexpr (kListed) {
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
    if (!kListed && rest / plan.wave % 2) start_ = begin_, direction_ = 1;
  }

  // The tile that lies so far round the circle.
  __device__ int Tile(int distance) const {
    const int tile = start_ + direction_ * distance;
    return tile + (tile < begin_ ? count_ : 0);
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

// The loading warp finds the listed visits, and tells the other warps through this.
struct VisitMailbox {
  // More than the steps between the loading warp and the slowest adding one.
  static constexpr unsigned kSize = 8;

  Visit visits[kSize];
  ptx::Barrier posted[kSize];

  __device__ void Init() {
    for (ptx::Barrier& barrier : posted) barrier.Init(1);
  }

  __device__ void Post(int step, Visit visit) {
    visits[step % kSize] = visit;
    posted[step % kSize].Arrive();
  }

  __device__ Visit Await(int step) {
    posted[step % kSize].Wait(step / kSize);
    return Read(step);
  }

  // For those who have waited for the step's rows.
  __device__ Visit Read(int step) const { return visits[step % kSize]; }
};

}  // namespace jax_ops::attention
