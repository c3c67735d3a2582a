// Chooses the Schedule of a Hopper kernel.

#include "attention/sm90/scheduler.cuh"
#include "common/grid.h"

namespace jax_ops::attention {

constexpr int kSectionBytes = 8 << 20;

Schedule::Schedule(const AttentionArgs& args, Side own, int tile_rows, int streamed_tile_rows,
                   int consumers, int ring_tiles, int halves, int all_multiprocessors)
    : halves_log2(halves - 1) {
  const int multiprocessors = std::max(all_multiprocessors / halves, 1);
  const bool owns_rows = own == Side::kQueries;
  const int own_per_token = owns_rows ? args.group : 1, per_token = owns_rows ? 1 : args.group;
  const int own_tokens = tile_rows / own_per_token, tokens = streamed_tile_rows / per_token;
  own_rows = Divisor(own_tokens * own_per_token), streamed_rows = Divisor(tokens * per_token);
  own_tiles = Divisor(CeilDiv(owns_rows ? args.queries : args.keys, own_tokens));
  heads = Divisor(args.kv_heads);

  // A warpgroup starts its next own tile only when it has finished this one, so the streamed
  // tiles that the two share stay in the ring together. With no room for them it would deadlock.
  int64_t shared_tokens = args.left + args.right - (consumers - 1) * own_tokens;
  // A short sequence fits whole. But only the other schedule skips what ids or ranges hide.
  if (!args.query_ids && !args.key_ranges)
    shared_tokens = std::min<int64_t>(shared_tokens, owns_rows ? args.keys : args.queries);
  // Teams drift apart. If heads end inside a sector, each of two neighbours then fetches it.
  const bool shares_sectors =
      args.head_size() > 64 && args.key.row_bytes % 32 && own_tiles.value() == 1;
  if (CeilDiv(std::max<int64_t>(shared_tokens, 0), tokens) + 1 < ring_tiles && !shares_sectors) {
    teams = CountRuns(args.batch * own_tiles.value(), args.kv_heads, multiprocessors, consumers,
                      INT_MAX);
    blocks = teams * args.kv_heads, shares = Shares(args.batch * own_tiles.value(), teams);
    return;
  }
  run_tiles = consumers, runs_per_head = CeilDiv(own_tiles.value(), run_tiles);
  const int all_heads = args.batch * args.kv_heads;
  runs = all_heads * runs_per_head, blocks = std::min(runs, multiprocessors);
  // A section takes two rounds or more, so that every block gets both long and short runs.
  int count = std::max(CeilDiv(2 * blocks, runs_per_head), 16);
  count = all_heads / std::max(all_heads / count, 1);
  int least_last = count;
  // Runs of one length need no evening out, and drawn ones need it only at the end. They can keep
  // to what L2 holds well.
  const bool is_even =
      args.left >= args.queries - 1 && args.right >= args.keys - 1 && !args.key_ranges;
  if (is_even || args.runs_drawn) {
    const int64_t head_bytes =
        int64_t{owns_rows ? args.keys : args.rows()} * (args.key.row_bytes + args.value.row_bytes);
    count = std::min<int64_t>(count, std::max<int64_t>(kSectionBytes / head_bytes, 4));
  }
  if (is_even) least_last = count;
  last_section = std::max(all_heads - least_last, 0) / count;
  section_heads = Divisor(count), section_runs = Divisor(count * runs_per_head);
  last_section_heads = Divisor(all_heads - last_section * count);
}

}  // namespace jax_ops::attention
