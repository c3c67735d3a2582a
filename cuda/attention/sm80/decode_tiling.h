// How the decode kernel divides a problem among blocks and lays out shared memory.
#pragma once

#include "attention/api.h"

namespace jax_ops::attention {

inline constexpr int kMostDecodeWarps = 8;
inline constexpr int kRingStages = 3;
// A team takes at least so many stages, or it would write about as much as it reads.
inline constexpr int kLeastTeamStages = 2;

// A stage of the ring: some keys, their values, and their ids. The rows are SwizzledRows, for
// whose sake a stage is a multiple of 128 bytes.
struct StageLayout {
  int keys;
  int values, ids, bytes;

  constexpr explicit StageLayout(int data_bytes)
      : keys(data_bytes < 512 ? 32 : 16),
        values(keys * data_bytes),
        ids(2 * values),
        bytes(ids + 128) {}
};

// Where a team that starts a tile leaves word of the teams that finish it.
struct alignas(16) Cut {
  int tile, first_team, teams;
};

// With one team, a tile goes to 2^blocks_log2 blocks, in each of which `parts` warps have a ring
// and keys of their own. A tile of over 16 rows has one part to a block.
struct TileParts {
  int parts, blocks_log2;
};

struct DecodeTiling {
  int width;  // Heads are padded with zeros to this.
  StageLayout stage;
  int warps, tile_rows, tiles_per_sequence;
  size_t shared_bytes;  // Of a ring, and its warps' queries.
  // A piece has `tile_rows` float32 results, then their denominators, then a Cut.
  int result_words, piece_words;

  DecodeTiling(const DecodeArgs& args, const Device& device)
      : width(WidthOf(args.head_size())),
        stage(args.table.is_float8 ? width : width * SizeOf(args.type)) {
    const int ring_bytes = kRingStages * stage.bytes;
    const int query_bytes = 16 * (width * SizeOf(args.type) + 16);
    const int most_warps =
        std::min<int>((device.shared_bytes_per_block - ring_bytes) / query_bytes, kMostDecodeWarps);
    warps = CeilDiv(args.rows(), 16 * CeilDiv(args.rows(), 16 * most_warps));
    tile_rows = std::min(16 * warps, args.rows());
    tiles_per_sequence = CeilDiv(args.rows(), tile_rows);
    shared_bytes = ring_bytes + warps * query_bytes;
    result_words = args.out.row_bytes / SizeOf(args.type);
    piece_words = RoundUp(tile_rows * (result_words + 2), 4) + sizeof(Cut) / 4;
  }

  // As many as run at once, with a block for each head. 1 leaves every tile to a team of its own.
  int CountTeams(const DecodeArgs& args, const Device& device) const {
    const int64_t tiles = int64_t{args.batch} * tiles_per_sequence;
    const int64_t stages = MostStages(args);
    // Every block counts the stages of all the tiles, in 32 bits. Where those are many, the GPU's
    // own scheduler keeps it full.
    if (tiles > 1024 || tiles * stages > (1 << 30)) return 1;
    const int64_t teams = std::max(CountResident(device, 1) / args.kv_heads, 1);
    // Short tiles end before a join would, unless they leave most of the GPU idle.
    const int64_t part = CeilDiv(stages, MostParts(device) << CutTiles(args, device).blocks_log2);
    if (part <= std::min<int64_t>(6 + 2 * tiles * stages / teams, 16)) return 1;
    return std::min(teams, tiles * stages / kLeastTeamStages);
  }

  TileParts CutTiles(const DecodeArgs& args, const Device& device) const {
    const int64_t stages = MostStages(args), blocks = int64_t{args.batch} * args.kv_heads;
    int parts = std::min<int64_t>(MostParts(device), stages);
    // Parts cost a join, and short tiles need them only to fill the GPU.
    while (stages <= 32 && parts > 1 && blocks > CountResident(device, parts)) parts /= 2;
    int blocks_log2 = 0;
    while (TakesClusters(args, device) && blocks_log2 < 3) {
      const int64_t doubled = blocks * tiles_per_sequence << (blocks_log2 + 1);
      const int64_t part = CeilDiv(stages, parts << blocks_log2);
      // Half the multiprocessors about fill the memory's bandwidth, and larger clusters would not
      // all find room at once. But a long part may be a long sequence among short ones.
      const bool may_fill = blocks_log2 == 0 && part >= 12;
      if (part <= 2 || doubled > device.multiprocessors * (may_fill ? 1 : 0.625)) break;
      ++blocks_log2;
    }
    return {parts, blocks_log2};
  }

 private:
  // sm90/decode.cu is built for 16-bit caches. A block leaves its piece in its own memory.
  bool TakesClusters(const DecodeArgs& args, const Device& device) const {
    return kHasHopperKernels && device.is_hopper() && SizeOf(args.type) == 2 &&
           !args.table.is_float8 && sizeof(float) * piece_words <= shared_bytes;
  }

  int MostParts(const Device& device) const {
    return warps > 1
               ? 1
               : std::min<int>(device.shared_bytes_per_block / shared_bytes, kMostDecodeWarps);
  }

  // CUDA reserves 1 KB for each block, and registers always suffice for kMostDecodeWarps.
  int CountResident(const Device& device, int parts) const {
    const int fitting = (device.shared_bytes_per_block + 1024) / (parts * shared_bytes + 1024);
    return std::min(fitting, kMostDecodeWarps / (parts * warps)) * device.multiprocessors;
  }

  int64_t MostStages(const DecodeArgs& args) const {
    const int64_t span = std::min<int64_t>(args.keys, args.queries + args.left + args.right);
    return CeilDiv(std::max<int64_t>(span, 1), stage.keys);
  }

  static int WidthOf(int size) { return size <= 64 ? 64 : size <= 128 ? 128 : 256; }
};

}  // namespace jax_ops::attention
