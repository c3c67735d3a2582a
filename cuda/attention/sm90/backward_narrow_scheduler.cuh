// The order in which the narrow backward (backward_narrow.cu) takes a sequence.
//
// A block owns runs of consecutive key tiles of one head, and the row tiles that start among their
// tokens. It takes a step for every row tile that meets its keys. The steps at a run's two ends are
// therefore taken by its neighbours too, and each block stores only what it owns.
#pragma once

#include "attention/sm90/tiles.cuh"
#include "common/grid.h"

namespace jax_ops::attention {

inline constexpr int kLiveKeyTiles = 3;

// A tile of query rows, and the key tiles that it meets.
struct alignas(16) Step {
  int sequence, head, first_row;
  int first_key;
  int key_tiles;  // 0 when there are no more steps.
  int retiring;   // This many of them, the first, are in no later step.
  Range owned;    // Tokens.

  __device__ int FirstKey(int age) const { return first_key + age * kTileRows; }
  __device__ bool Owns(int token) const { return owned.begin <= token && token < owned.end; }
  __device__ bool OwnsRows(const Problem& p) const { return Owns(p.by_group.Divide(first_row)); }
};

struct StepPlan {
  int rows;                  // To a tile, which holds whole tokens.
  Divisor key_tiles, heads;  // To a sequence.
  int teams;                 // Of a block for each head, which between them read whole tokens.
  Shares shares;

  StepPlan(const AttentionArgs& args, int multiprocessors)
      : rows(kTileRows / args.group * args.group),
        key_tiles(CeilDiv(args.keys, kTileRows)),
        heads(args.kv_heads),
        teams(CountRuns(args.batch * key_tiles.value(), args.kv_heads, multiprocessors,
                        kLiveKeyTiles - 1, INT_MAX)),
        shares(args.batch * key_tiles.value(), teams) {}

  // False if none of the block's steps has a negative id. The whole block calls this.
  __device__ bool MeetsPadding(const Problem& p) const {
    const Range share = shares.Of(heads.Divide(blockIdx.x));
    const auto token_of = [&](int index) {
      const auto [sequence, tile] = key_tiles.DivMod(index);
      return int64_t{sequence} * p.keys + tile * kTileRows;
    };
    // A step's rows lie among its keys, and one of those tiles is the block's.
    constexpr int kMargin = kLiveKeyTiles * kTileRows;
    const int64_t end = min(token_of(share.end) + kMargin, int64_t{p.batch} * p.keys);
    int32_t signs = 0;
#pragma unroll 4
    for (int64_t i = max(token_of(share.begin) - kMargin, int64_t{0}) + threadIdx.x; i < end;
         i += blockDim.x)
      signs |= p.query_ids[i] | p.key_ids[i];
    return __syncthreads_or(signs < 0);
  }

  // Calls `visit(step)` for each of the block's steps.
  template <typename Visit>
  __device__ void ForEachStep(const Problem& p, Visit visit) const {
    const auto [team, head] = heads.DivMod(blockIdx.x);
    const Range share = shares.Of(team);
    for (int next = share.begin, left = share.end - next; left > 0;) {
      const auto [sequence, tile] = key_tiles.DivMod(next);
      const int count = min(left, key_tiles.value() - tile);
      next += count, left -= count;
      const Range owned{tile * kTileRows, (tile + count) * kTileRows};
      const Range met = Band<Side::kKeys>(p, 0).Union(p, owned.begin, count * kTileRows);
      for (int row = met.begin / rows * rows; row < met.end; row += rows) {
        const Band<Side::kQueries> band(p, 0);
        const Range keys = band.Union(p, row, rows);
        const int begin = keys.begin / kTileRows, end = CeilDiv(keys.end, kTileRows);
        const int kept = row + rows < met.end ? band.Of(p, row + rows).begin / kTileRows : end;
        visit(Step{sequence, head, row, begin * kTileRows, end - begin, kept - begin, owned});
      }
    }
  }
};

}  // namespace jax_ops::attention
