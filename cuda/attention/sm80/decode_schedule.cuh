// Which keys each team of the decode kernel takes.
//
// The stages of all tiles of rows, by the sequences' real lengths, make one line. Teams take equal
// shares of it. The part of a tile that falls in one share is a piece. With one team there is no
// line: each tile has a block, or a cluster, whose warps may cut it into equal parts.
#pragma once

#include <bit>

#include "attention/sm80/decode_tiling.h"
#include "attention/sm80/merge.cuh"

namespace jax_ops::attention {

struct DecodeParams {
  Problem problem;
  Logits logits;
  PageTable table;
  DecodeTiling tiling;
  const int32_t* key_spans;
  float* pieces;
  int teams, tiles;
  int parts = 1, blocks_log2 = 0;  // See TileParts.
  int merge_lanes_log2;
  Divisor by_heads, by_rows, by_tiles, by_page;

  DecodeParams(const DecodeArgs& args, const Device& device)
      : problem(args),
        logits(args),
        table(args.table),
        tiling(args, device),
        key_spans(args.key_spans),
        pieces(args.pieces),
        teams(args.teams),
        tiles(args.batch * tiling.tiles_per_sequence),
        by_heads(args.kv_heads),
        by_rows(tiling.tile_rows),
        by_tiles(tiling.tiles_per_sequence),
        by_page(std::max(table.page_size, 1)) {
    if (teams == 1) {
      const TileParts cut = tiling.CutTiles(args, device);
      parts = cut.parts, blocks_log2 = cut.blocks_log2;
    }
    // The longest tiles of a line have about twice the usual pieces. More lanes shorten a join only
    // while threads are idle.
    const unsigned loads = CeilDiv(teams == 1 ? all_parts() : 2 * teams / tiles + 1, kMergeLoads);
    const int64_t tile_items = tiling.tile_rows * tiling.width / 4;
    const uint64_t spare =
        teams == 1 ? (grid().threads << blocks_log2) / tile_items
                   : 1024 * device.multiprocessors / (tile_items * cuts() * args.kv_heads);
    merge_lanes_log2 =
        std::min<int>(std::min<int>(std::bit_width(loads - 1), std::bit_width(spare / 2)), 3);
  }

  Grid grid() const {
    return {int64_t{teams > 1 ? teams : tiles} * problem.kv_heads << blocks_log2,
            kWarpSize * tiling.warps * parts, tiling.shared_bytes * parts};
  }

  __host__ __device__ int all_parts() const { return parts << blocks_log2; }

  // Which 16 of a tile's rows the warp has.
  __device__ int WarpInTile() const { return parts > 1 ? 0 : Uniform(WarpIndex()); }

  // A team has two pieces at most that are not whole tiles: its first, and one that starts a tile.
  __device__ float* Piece(int head, int team, bool starts_tile) const {
    return pieces + (int64_t{head * teams + team} * 2 + starts_tile) * tiling.piece_words;
  }
  __device__ Denominator* Denominators(float* piece) const {
    return reinterpret_cast<Denominator*>(piece + tiling.tile_rows * tiling.result_words);
  }

  // There is a Cut for each tile or for each team, whichever are fewer.
  __host__ __device__ int cuts() const { return tiles < teams ? tiles : teams; }
  __device__ Cut& CutAt(int head, int index) const {
    return reinterpret_cast<Cut*>(Piece(head, index, false) + tiling.piece_words)[-1];
  }
};

struct DecodeTile {
  int sequence, first_row;
  Band<Side::kQueries> band;
  Range keys;  // That any of its rows sees.
  bool has_bad_length = false;

  __device__ DecodeTile(const DecodeParams& params, int index) {
    const Problem& p = params.problem;
    const auto [quotient, remainder] = params.by_tiles.DivMod(index);
    sequence = quotient, first_row = remainder * params.tiling.tile_rows;
    Range real{0, p.keys};
    if (params.table.entries) {
      const int length = params.table.lengths[sequence];
      has_bad_length = length < 0 || length > p.keys;
      real.end = has_bad_length ? 0 : length;
      band = {p.first_key.At(real.end - p.queries), p.last_key.At(real.end - p.queries)};
    } else {
      band = {p, sequence};
      if (params.key_spans) real = reinterpret_cast<const Range*>(params.key_spans)[sequence];
    }
    const Range window = band.Union(p, first_row, params.tiling.tile_rows);
    keys = {max(window.begin, real.begin), min(window.end, real.end)};
  }

  // A tile with no keys has one stage, so that a team writes its zeros.
  __device__ int Stages(int stage_keys) const {
    return max(CeilDiv(keys.end - keys.begin, stage_keys), 1);
  }
};

struct TeamShare {
  int tile, stage;  // The first.
  int stages;       // A part may have none.
  int size;         // The stages of every team but the last, or 0 for a team with no work.
};

// The whole warp calls this.
template <int kStageKeys>
__device__ TeamShare FindShare(const DecodeParams& params, int team, int part) {
  const auto stages_of = [&](int tile) {
    return tile < params.tiles ? DecodeTile(params, tile).Stages(kStageKeys) : 0;
  };
  if (params.teams == 1) {
    const int tile = params.tiles - 1 - team;  // A prompt's last rows have the most keys.
    const int stages = stages_of(tile), size = CeilDiv(stages, params.all_parts());
    const int start = min(part * size, stages);
    return {tile, start, min(size, stages - start), size};
  }
  int total = 0, longest = 0;
#pragma unroll 2
  for (int tile = LaneIndex(); tile < params.tiles; tile += kWarpSize) {
    const int stages = stages_of(tile);
    total += stages, longest = max(longest, stages);
  }
  total = Uniform(LaneSum(total)), longest = Uniform(LaneMax(longest));
  int size = max(CeilDiv(total, params.teams), kLeastTeamStages);
  // Equal tiles then need no joining, and a few idle teams cost the memory nothing.
  if (const int whole = RoundUp(size, longest); whole - size <= size / 8) size = whole;
  const int start = team * size;
  if (start >= total) return {};
#pragma unroll 1
  for (int done = 0, before = 0;; done += kWarpSize) {
    const int stages = stages_of(done + LaneIndex()), end = before + LaneScan(stages);
    if (const unsigned later = __ballot_sync(kAllLanes, end > start)) {
      const int lane = __ffs(later) - 1;
      return {done + lane, start - __shfl_sync(kAllLanes, end - stages, lane),
              min(size, total - start), size};
    }
    before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
}

}  // namespace jax_ops::attention
