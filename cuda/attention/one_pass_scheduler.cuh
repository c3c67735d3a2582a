// The keys of a block of the one-pass backward, and the order in which it visits their tiles of
// rows.
//
// Blocks take turns at a tile's sums in the order of their keys or its reverse, so the sum is the
// same every run. A block draws its keys when it starts, in that order too. It therefore waits only
// for blocks that are already running, and cannot deadlock.
#pragma once

#include "attention/visits.cuh"

namespace jax_ops::attention {

// Heads are cut into sections. In each, the tickets go through the heads for one block of keys
// after another.
struct Ticket {
  int sequence, head, index;
  int section_heads, in_section;
  bool is_reversed;  // The section starts with its last keys.
};

struct KeyBlockPlan {
  static constexpr int64_t kCachedBytes = 36 << 20;
  // Of neighbouring blocks that are so many steps apart, the second no longer finds a tile in L2.
  static constexpr int kTooManySteps = 6;
  static constexpr int kReversedHeads = 8;  // To a section.

  RowTiles tiles;
  VisitTable table;
  int period;         // The most tiles that a block's window meets.
  int section_heads;  // Blocks that run together take this many.
  int wave;           // So many blocks run together.
  bool alternates, reverses, regroups;

  KeyBlockPlan(const AttentionArgs& args, int multiprocessors, int least_section_heads)
      : tiles(args), table(args), wave(multiprocessors) {
    period =
        std::min<int64_t>(WindowSpan(args, Side::kKeys, kSummedBlockKeys, tiles.rows), tiles.count);
    // With more heads, fewer blocks queue at each tile. But L2 must hold their sums, and as many
    // bytes again of rows, or each block fetches every tile from DRAM.
    const bool has_window = args.left + args.right < args.keys - 1;
    const int64_t head_bytes = int64_t{2} * tiles.count * sizeof(TileSums);
    const int64_t cached_heads = kCachedBytes / head_bytes;
    const int64_t all_heads = int64_t{args.batch} * args.kv_heads;

    // Under a causal mask, blocks that start together end one after another, and so the next ones
    // start. Going up from their diagonals instead, they move in step and end together.
    const int stagger = kSummedBlockKeys * args.group / tiles.rows;
    const bool is_triangle = args.IsTriangle() && !args.visits;
    alternates = is_triangle && stagger >= kTooManySteps;
    // If the last keys go first too, each block stays behind the one before, and none queues. That
    // leaves the longest blocks for the end, which the last section cannot afford.
    reverses = is_triangle && !alternates && cached_heads >= kReversedHeads;

    // Equal sections: a small last one would keep few multiprocessors busy.
    const int64_t wanted =
        reverses ? kReversedHeads : std::clamp<int64_t>(cached_heads, least_section_heads, 64);
    const int64_t sections = std::max<int64_t>((all_heads + wanted / 2) / wanted, 1);
    section_heads = has_window ? 16 : CeilDiv(all_heads, sections);

    // Windows that start before the first row, as in a halo, end one after another too. All later
    // blocks are of one length and would stay so far apart, unless they wait to start together.
    const int64_t heads = std::min<int64_t>(section_heads, all_heads);
    const int64_t short_blocks = heads * CeilDiv(args.left + args.right, kSummedBlockKeys);
    regroups = has_window && !args.visits && stagger * short_blocks >= kTooManySteps * wave;
  }

  int64_t CountBlocks(const AttentionArgs& args) const {
    return int64_t{args.batch} * args.kv_heads * table.key_blocks;
  }

  __device__ Ticket Read(const Problem& p, int ticket) const {
    const int first_head = ticket / table.key_blocks / section_heads * section_heads;
    const int heads = min(section_heads, p.batch * p.kv_heads - first_head);
    const int rest = ticket - first_head * table.key_blocks, member = first_head + rest % heads;
    const bool is_reversed = reverses && first_head + heads < p.batch * p.kv_heads;
    const int index = is_reversed ? table.key_blocks - 1 - rest / heads : rest / heads;
    return {member / p.kv_heads, member % p.kv_heads, index, heads, rest, is_reversed};
  }

  // One thread of each block calls this first, and Finish last.
  __device__ int DrawTicket(const Problem& p) const {
    const int number = atomicAdd(&tiles.sums->blocks_started, 1);
    if (!regroups) return number;
    const Ticket ticket = Read(p, number);
    const int in_wave = ticket.in_section % wave, last_wave = ticket.in_section - in_wave - wave;
    const int last_first_key = last_wave / ticket.section_heads * kSummedBlockKeys;
    if (last_wave >= 0 && last_first_key + Band<Side::kKeys>(p, ticket.sequence).lower < 0) {
      while (atomicAdd(&tiles.sums->blocks_finished, 0) < number - in_wave) __nanosleep(500);
    }
    return number;
  }
  __device__ void Finish() const {
    if (regroups) atomicAdd(&tiles.sums->blocks_finished, 1);
  }
};

// With `is_listed` the block takes a step for each visit in the table, and otherwise for each tile
// in its window.
class KeyBlock {
 public:
  int sequence, head, index;
  int steps;

  __device__ KeyBlock(const Problem& p, const KeyBlockPlan& plan, int number, bool is_listed) {
    const Ticket ticket = plan.Read(p, number);
    sequence = ticket.sequence, head = ticket.head, index = ticket.index;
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
    is_reversed_ = !is_listed && ticket.is_reversed;
    if (is_reversed_ || (!is_listed && plan.alternates && ticket.in_section / plan.wave % 2))
      start_ = begin_, direction_ = 1;
  }

  // The tile that lies so far round the circle.
  __device__ int Tile(int distance) const {
    const int tile = start_ + direction_ * distance;
    return tile + (tile < begin_ ? count_ : 0);
  }

  __device__ Visit VisitInWindow(const Problem& p, const KeyBlockPlan& plan,
                                 const Band<Side::kQueries>& band, int distance) const {
    const int tile = Tile(distance);
    const Range keys = band.Union(p, tile * plan.tiles.rows, plan.tiles.rows);
    return {tile, is_reversed_ ? (keys.end - 1) / kSummedBlockKeys - index
                               : index - keys.begin / kSummedBlockKeys};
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
  bool is_reversed_;
};

}  // namespace jax_ops::attention
