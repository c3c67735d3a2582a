// Launches the decode kernel, and joins the pieces that its teams leave.

#include "attention/kernels.h"
#include "attention/sm80/decode_kernel.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kManyPieces = 3 * kMergeLoads, kJoinThreads = 256;

// A row of a Cut.
struct CutRow {
  const DecodeParams& params;
  int head, first_team, row_in_tile, sequence, row;
  int pieces = 0;  // Or the row needs no joining.

  __device__ CutRow(const DecodeParams& params, int index) : params(params) {
    const Divisor::Result by_row = params.by_rows.DivMod(index);
    const Divisor::Result by_head = params.by_heads.DivMod(by_row.quotient);
    row_in_tile = by_row.remainder, head = by_head.remainder;
    const Cut cut = by_head.quotient < params.cuts() ? params.CutAt(head, by_head.quotient) : Cut{};
    const Divisor::Result by_tile = params.by_tiles.DivMod(cut.tile);
    first_team = cut.first_team, sequence = by_tile.quotient;
    row = by_tile.remainder * params.tiling.tile_rows + row_in_tile;
    if (cut.teams > 1 && row < params.problem.rows()) pieces = cut.teams;
  }

  __device__ float* Piece(int i) const { return params.Piece(head, first_team + i, i == 0); }
  __device__ auto Denominators() const {
    return [&](int i) { return params.Denominators(Piece(i))[row_in_tile]; };
  }
  __device__ auto Results() const {
    return [&](int i) { return Piece(i) + row_in_tile * params.tiling.result_words; };
  }
};

// A block for each row.
template <typename T>
__global__ void __launch_bounds__(kWarpSize* kMostMergeWarps)
    JoinPiecesKernel(const __grid_constant__ DecodeParams params) {
  const CutRow cut(params, blockIdx.x);
  if (cut.pieces == 0) return;
  MergeRow<T>(params.problem, params.logits, cut.sequence, cut.head, cut.row, cut.pieces,
              cut.Denominators(), cut.Results());
}

// A few lanes for every four columns.
template <typename T>
__global__ void __launch_bounds__(kJoinThreads)
    JoinFewPiecesKernel(const __grid_constant__ DecodeParams params) {
  const unsigned item = (blockIdx.x * blockDim.x + threadIdx.x) >> params.merge_lanes_log2;
  const int vectors = params.tiling.width / 4, column = (item & (vectors - 1)) * 4;
  const CutRow cut(params, item >> (__ffs(vectors) - 1));
  MergeColumns<T>(params.problem, params.logits, cut.sequence, cut.head, cut.row, column,
                  column < params.tiling.result_words ? cut.pieces : 0,
                  1 << params.merge_lanes_log2, cut.Denominators(), cut.Results());
}

template <typename T>
cudaError_t LaunchJoin(const DecodeParams& params, const Queue& queue) {
  const int64_t rows = int64_t{params.cuts()} * params.problem.kv_heads * params.tiling.tile_rows;
  if (const int pieces = params.teams / params.tiles; pieces >= kManyPieces)
    return Launch("sm80/join_pieces", JoinPiecesKernel<T>, MergeGrid(rows, pieces), queue, params);
  const int64_t threads = rows * params.tiling.width / 4 << params.merge_lanes_log2;
  return Launch("sm80/join_pieces", JoinFewPiecesKernel<T>,
                {CeilDiv(threads, kJoinThreads), kJoinThreads}, queue, params);
}

}  // namespace

cudaError_t LaunchDecodePieces(const DecodeArgs& args, const Queue& queue) {
  const DecodeParams params(args, queue.device);
  return DispatchDecode(args, params.tiling, [&]<typename Mma>() {
    const cudaError_t error =
        Launch("sm80/decode", DecodeKernel<Mma, LoneBlock>, params.grid(), queue, params);
    return error || params.teams == 1 ? error : LaunchJoin<typename Mma::T>(params, queue);
  });
}

}  // namespace jax_ops::attention
