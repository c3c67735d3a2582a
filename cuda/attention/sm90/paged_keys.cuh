// Hopper's forward on a pool of pages. A tile of keys comes in pieces, none of which leaves a page.
#pragma once

#include "attention/pool.cuh"
#include "attention/sm90/loader.cuh"

namespace jax_ops::attention {

// Where a pass finds its streamed arrays.
enum class Cache { kContiguous, kPaged, kPagedFloat8 };

struct TiledPool : Pool {
  int piece_rows, tile_pieces;

  TiledPool() = default;
  TiledPool(const PageTable& table, int tile_rows)
      : Pool(table),
        piece_rows(std::gcd(table.page_size, tile_rows)),
        tile_pieces(tile_rows / piece_rows) {}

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
};

// Where the pieces of a stream lie in the pool. Each lane looks one up, so that several tiles share
// the wait for the table.
struct Pieces {
  int place = 0;
  int first_lane = 0;  // The tile's.

  // A whole warp calls this for each tile in turn.
  __device__ void Enter(const TiledPool& pool, const TileSource<Side::kKeys>& tile, bool is_first) {
    first_lane = is_first ? 0 : (first_lane + pool.tile_pieces) % kWarpSize;
    if (first_lane > 0) return;
    const int key = tile.first + ptx::Opaque(LaneIndex()) * pool.piece_rows;
    place = pool.Locate(tile.sequence, key, pool.End());
  }
};

// For a TileLoader.
template <Cache kCache>
struct PagedTileSource : TileSource<Side::kKeys> {
  const TiledPool& pool;
  int array;
  Pieces pieces;

  // Small pages take many copies, so there is little else between them.
  template <typename Mma>
  __device__ void Start(const Problem&, Use use, const CUtensorMap& map, ptx::SharedAddress tile,
                        int panel_bytes, ptx::Barrier& filled, ptx::Barrier& landed) const {
    constexpr int kPanels = CeilDiv(Mma::kPanels, kCache == Cache::kPagedFloat8 ? 2 : 1);
    const int owner = pool.by_repeat[array].Divide(sequence);
    int keys[Mma::kGroups];
#pragma unroll
    for (int i = 0; i < Mma::kGroups; ++i)
      keys[i] = __shfl_sync(kAllLanes, use == Use::kNone ? pool.End() : pieces.place,
                            pieces.first_lane + i);
    if (!ptx::IsLeader()) return;
    ptx::Barrier& barrier = use == Use::kSome ? landed : filled;
    barrier.Expect(kPanels * Mma::kStreamedPanelBytes);
#pragma unroll
    for (int i = 0; i < Mma::kGroups; ++i) {
      if (i == pool.tile_pieces) break;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::LoadBox(tile + panel * panel_bytes + i * pool.piece_rows * 128, &map,
                     {panel * kPanelColumns, 0, head, keys[i], owner}, barrier);
      }
    }
    if (use == Use::kSome) landed.Arrive();
  }
};

}  // namespace jax_ops::attention
