// Which block of keys visits which tile of rows in the one-pass backward, where ids, ranges or a
// mask decide that. All heads of a sequence share the answer.
#pragma once

#include "attention/query_grad_sums.cuh"

namespace jax_ops::attention {

// Of one tile, and kVisitWordKeys keys.
struct alignas(8) VisitWord {
  uint32_t blocks;  // A bit for each visitor.
  int earlier;      // The visitors in the words before.
};

// A block's visits lie among `count` tiles from `begin` on.
struct alignas(16) VisitSpan {
  int begin, count, visits;
};

struct Visit {
  int tile;
  int turn;  // How many blocks add to the tile before this one.
};

struct VisitTable {
  VisitWord* words;  // [batch, words_per_tile, tiles]
  VisitSpan* spans;  // [batch, key_blocks]
  int tiles, key_blocks, words_per_tile;

  explicit VisitTable(const AttentionArgs& args)
      : words(static_cast<VisitWord*>(args.visits)),
        spans(static_cast<VisitSpan*>(args.visit_spans)),
        tiles(args.summed_tiles_per_head()),
        key_blocks(CeilDiv(args.keys, kSummedBlockKeys)),
        words_per_tile(CeilDiv(args.keys, kVisitWordKeys)) {}

  __device__ VisitWord& WordOf(int sequence, unsigned key_block, int tile) const {
    return words[(int64_t{sequence} * words_per_tile + key_block / kWarpSize) * tiles + tile];
  }
  __device__ VisitSpan& SpanOf(int sequence, int key_block) const {
    return spans[int64_t{sequence} * key_blocks + key_block];
  }

  // Negative if the block does not visit the tile.
  __device__ int TurnOf(int sequence, unsigned key_block, int tile) const {
    const VisitWord word = WordOf(sequence, key_block, tile);
    const uint32_t bit = 1u << key_block % kWarpSize;
    return word.blocks & bit ? word.earlier + __popc(word.blocks & (bit - 1)) : -1;
  }
};

}  // namespace jax_ops::attention
