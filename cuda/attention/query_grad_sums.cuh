// What the three kernels of the one-pass backward share.
#pragma once

#include "attention/window.cuh"

namespace jax_ops::attention {

// A tile is 64 query rows of up to 128 columns, or 128 rows of up to 64: two squares either way.
struct TileSums {
  static constexpr int kSquare = 64 * 64, kMostRows = 128;

  float query_grad[2][kSquare];         // Unscaled, in the order of a warpgroup's registers.
  float statistics[2 * kMostRows];      // Each row's BackwardShift, and then each row's delta.
  int turn;                             // How many have added to query_grad. Clearing counts.
  int blocks_started, blocks_finished;  // In the first tile's only.
  int padding[29];

  // A piece is a warp's sums of 16 rows and 8 columns, four to a lane.
  __device__ static constexpr int PieceOffset(int row, int column) {
    return column / 8 * 512 + row / 16 * 128;
  }
  __device__ float* PieceOf(int row, int column) {
    return query_grad[row / 64 + column / 64] + PieceOffset(row % 64, column % 64);
  }
};
static_assert(sizeof(TileSums) == kTileSumsWords * sizeof(float));

struct RowTiles {
  TileSums* sums;
  int capacity, rows, count;  // A tile holds whole tokens, so it may have fewer rows than room.

  explicit RowTiles(const AttentionArgs& args)
      : sums(static_cast<TileSums*>(args.tile_sums)),
        capacity(args.summed_tile_rows()),
        rows(capacity / args.group * args.group),
        count(args.summed_tiles_per_head()) {}

  __device__ TileSums* Of(const Problem& p, int sequence, int head) const {
    return sums + (int64_t{sequence} * p.kv_heads + head) * count;
  }
};

}  // namespace jax_ops::attention
