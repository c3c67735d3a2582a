// Finds the tiles that a mask hides, and those that it leaves whole.
//
// A block takes one block of queries, and its warps take the blocks of keys in turn. They read the
// mask only where the queries' ranges have holes.

#include "attention/kernels.h"
#include "attention/ranges.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kWarps = 8;

// A whole warp calls this.
__device__ uint32_t ReadTile(const Problem& p, int sequence, Range tokens, Range keys) {
  const auto* const mask = static_cast<const uint8_t*>(p.mask.whole.data) +
                           p.by_mask_repeat.Divide(sequence) * p.mask.size;
  const int heads = p.mask.head_stride ? p.kv_heads * p.group : 1;
  uint32_t contents = 0;
  for (int head = 0; head < heads && contents != (kSomeVisible | kSomeHidden); ++head) {
#pragma unroll 8
    for (int token = tokens.begin; token < tokens.end; ++token) {
      const Reach& reach = p.key_ranges[int64_t{sequence} * p.queries + token];
#pragma unroll
      for (int done = 0; done < kIdBlockTokens; done += kWarpSize) {
        const int key = min(keys.begin + done + LaneIndex(), keys.end - 1);
        const bool is_set = mask[p.mask.Offset(head, token) + key * p.mask.key_stride];
        contents |= is_set & (reach.begin <= key) & (key < reach.end) ? kSomeVisible : kSomeHidden;
      }
    }
    contents = __reduce_or_sync(kAllLanes, contents);
  }
  return contents;
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    MaskTilesKernel(const __grid_constant__ Problem p) {
  const int query_blocks = CeilDiv(p.queries, kIdBlockTokens);
  const int key_blocks = CeilDiv(p.keys, kIdBlockTokens);
  const int sequence = blockIdx.x / query_blocks,
            token = blockIdx.x % query_blocks * kIdBlockTokens;
  if (blockIdx.x == 0 && threadIdx.x == 0 && p.runs_drawn) *p.runs_drawn = 0;
  const Ranges<Side::kQueries> ranges(sequence);
  const int row = token * p.group, rows = kIdBlockTokens * p.group;
  const Range any = ranges.Union(p, row, rows), all = ranges.Intersection(p, row, rows);
  const bool has_holes = ranges.HasHoles(p, row, rows);
  for (int block = WarpIndex(); block < key_blocks; block += kWarps) {
    const Range keys{block * kIdBlockTokens, min((block + 1) * kIdBlockTokens, p.keys)};
    uint32_t contents = kSomeHidden;
    if (any.begin < keys.end && keys.begin < any.end) {
      const bool is_inside = all.begin <= keys.begin && keys.end <= all.end;
      contents = has_holes
                     ? ReadTile(p, sequence, {token, min(token + kIdBlockTokens, p.queries)}, keys)
                 : is_inside ? kSomeVisible
                             : kSomeVisible | kSomeHidden;
    }
    if (LaneIndex() == 0) p.mask_tiles[int64_t{blockIdx.x} * key_blocks + block] = contents;
  }
}

}  // namespace

cudaError_t LaunchMaskTiles(const AttentionArgs& args, const Queue& queue) {
  const int64_t blocks = int64_t{args.batch} * CeilDiv(args.queries, kIdBlockTokens);
  return Launch("sm80/mask_tiles", MaskTilesKernel, {blocks, kWarps * kWarpSize}, queue,
                Problem(args));
}

}  // namespace jax_ops::attention
