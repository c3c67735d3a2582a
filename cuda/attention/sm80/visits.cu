// Fills the table of visits.cuh. The spans are read off the words, so that the two cannot disagree:
// a block that missed its turn would leave the next waiting for ever.

#include "attention/id_bounds.cuh"
#include "attention/kernels.h"
#include "attention/ranges.cuh"
#include "attention/visits.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kWarps = 8;
static_assert(kVisitWordKeys == kWarpSize * kSummedBlockKeys);

struct Params {
  Problem problem;
  VisitTable table;
  int tile_rows;
};

// Each side lies in at most two of the mask's blocks.
__device__ bool MaskShowsAny(const Problem& p, int sequence, Range rows, Range keys) {
  uint32_t contents = 0;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner)
    contents |= MaskTileAt(p, sequence, rows, keys, corner);
  return contents & kSomeVisible;
}

// A warp takes a tile, and a lane one block of keys in each word.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    VisitWordsKernel(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const VisitTable& table = params.table;
  const int64_t index = int64_t{blockIdx.x} * kWarps + WarpIndex();
  const int sequence = index / table.tiles, tile = index % table.tiles;
  if (sequence >= p.batch) return;
  const Range rows{tile * params.tile_rows, (tile + 1) * params.tile_rows};
  const Range met = Ranges<Side::kQueries>(sequence).Union(p, rows.begin, params.tile_rows);
  const IdSpan ids = p.id_bounds ? IdsIn<Side::kQueries>(p, sequence, rows) : IdSpan{};
  int earlier = 0;
  for (int first = 0; first < table.key_blocks; first += kWarpSize) {
    const int key = (first + LaneIndex()) * kSummedBlockKeys;
    const Range keys{max(key, met.begin), min(key + kSummedBlockKeys, met.end)};
    const bool visits = keys.begin < keys.end &&
                        (!p.id_bounds || ids.Meets(IdsIn<Side::kKeys>(p, sequence, keys))) &&
                        (!p.mask_tiles || MaskShowsAny(p, sequence, rows, keys));
    const uint32_t blocks = __ballot_sync(kAllLanes, visits);
    if (LaneIndex() == 0) table.WordOf(sequence, first, tile) = {blocks, earlier};
    earlier += __popc(blocks);
  }
}

// A block takes a block of keys.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    VisitSpansKernel(const __grid_constant__ Params params) {
  const VisitTable& table = params.table;
  const int sequence = blockIdx.x / table.key_blocks, key_block = blockIdx.x % table.key_blocks;
  int visits = 0, end = 0, from_last = 0;  // The last is the end, counted from the other side.
#pragma unroll 4
  for (int tile = threadIdx.x; tile < table.tiles; tile += kWarps * kWarpSize) {
    if (table.TurnOf(sequence, key_block, tile) >= 0)
      ++visits, end = tile + 1, from_last = max(from_last, table.tiles - tile);
  }
  end = BlockMaxScan<kWarps>(end).total, from_last = BlockMaxScan<kWarps>(from_last).total;
  visits = BlockScan<kWarps>(visits).total;
  const int begin = min(table.tiles - from_last, end);
  if (threadIdx.x == 0) table.SpanOf(sequence, key_block) = {begin, end - begin, visits};
}

}  // namespace

cudaError_t LaunchVisits(const AttentionArgs& args, const Queue& queue) {
  const Params params{Problem(args), VisitTable(args), RowTiles(args).rows};
  const auto launch = [&](void (*kernel)(Params), int64_t blocks) {
    return Launch("sm80/visits", kernel, {blocks, kWarps * kWarpSize}, queue, params);
  };
  const int64_t batch = args.batch;
  const cudaError_t error = launch(VisitWordsKernel, CeilDiv(batch * params.table.tiles, kWarps));
  return error ? error : launch(VisitSpansKernel, batch * params.table.key_blocks);
}

}  // namespace jax_ops::attention
