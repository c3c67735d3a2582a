// Hopper's forward on a pool of pages. A tile of keys comes in pieces, none of which leaves a page.
#pragma once

#include "attention/pool.cuh"
#include "attention/sm90/loader.cuh"

namespace jax_ops::attention {

struct TiledPool : Pool {
  int piece_rows;

  TiledPool() = default;
  TiledPool(const PageTable& table, int tile_rows)
      : Pool(table), piece_rows(std::gcd(table.page_size, tile_rows)) {}

  cudaError_t Describe(const Queue& queue, CUtensorMap (&maps)[2], AttentionArgs args) const {
    const int batch = args.batch;
    args.keys = table.pages * table.page_size;
    cudaError_t error = cudaSuccess;
    for (int array = 0; array < 2 && !error; ++array) {
      args.batch = batch / by_repeat[array].value();
      error = DescribeArrays(queue, maps + array, args, {array ? args.value : args.key},
                             Side::kKeys, piece_rows);
    }
    return error;
  }

  // A piece with no page is loaded from here, as zeros.
  __device__ int End() const { return table.pages * table.page_size; }

  // Where the lane's piece of the tile from key `first` on lies in the pool.
  __device__ int FindPiece(int sequence, int first, int rows) const {
    const int row = min(ptx::Opaque(LaneIndex()) * piece_rows, rows - piece_rows);
    return Locate(sequence, first + row, End());
  }
};

// The panels that 8-bit rows land in.
template <typename Mma>
struct Float8Panels : Mma {
  static constexpr int kPanels = CeilDiv(Mma::kPanels, 2);
};

// For a TileLoader.
struct PagedTileSource : TileSource<Side::kKeys> {
  const TiledPool& pool;
  int array;
  int piece;  // From FindPiece.

  template <typename Mma>
  __device__ void Start(const Problem& p, Use use, const CUtensorMap& map, ptx::SharedAddress tile,
                        int panel_bytes, ptx::Barrier& filled, ptx::Barrier& landed) const {
    const Place where{pool.by_repeat[array].Divide(sequence), head};
#pragma unroll 1
    for (int row = 0, lane = 0; row < rows; row += pool.piece_rows, ++lane) {
      const int key = use == Use::kNone ? pool.End() : __shfl_sync(kAllLanes, piece, lane);
      const auto load = [&]<typename Panels>() {
        LoadTile<Panels, Side::kKeys>(p, where, key, pool.piece_rows, map, tile + row * 128,
                                      panel_bytes, use == Use::kSome ? landed : filled);
      };
      if (!ptx::IsLeader()) continue;
      pool.table.is_float8 ? load.template operator()<Float8Panels<Mma>>()
                           : load.template operator()<Mma>();
    }
    if (use == Use::kSome && ptx::IsLeader()) landed.Arrive();
  }
};

}  // namespace jax_ops::attention
