#pragma once

#include <string>

#include "common/queue.h"

namespace jax_ops {

inline constexpr int kMaxHeadBytes = 1024;
inline constexpr int kMaxUsualHeadSize = 256;  // Larger heads have only the general kernels.
inline constexpr int kMaxDecodeHeadBytes = 512;
inline constexpr int64_t kUnboundedWindow = int64_t{1} << 40;

// A [batch, tokens, kv_heads, group, width] array whose tokens may be further apart than their
// size, as they are in a packed QKV array. Keys and values have a group of 1.
struct HeadArray {
  void* data = nullptr;
  int64_t sequence_bytes = 0;
  int token_bytes = 0;
  int row_bytes = 0;  // A multiple of 16.
};

inline constexpr int kIdBlockTokens = 64;

// The size of the workspace for a tile of rows in the one-pass backward (query_grad_sums.cuh).
inline constexpr int kTileSumsWords = 8480;
// The keys of one of its blocks, and those of a word of its visits (visits.cuh).
inline constexpr int kSummedBlockKeys = 128, kVisitWordKeys = 32 * kSummedBlockKeys;

// Of the segment ids in a block of tokens, padding aside. With none, least exceeds greatest.
struct alignas(8) IdBounds {
  uint32_t least : 31, has_padding : 1;
  int32_t greatest;
};

// A row's softmax denominator, total * 2^shift. Its logarithm, in one float, would round the total
// away beside a large shift.
struct alignas(8) Denominator {
  float shift, total;
};

// The tokens of the other side that a token meets: all from `begin` to `end`, or with holes only
// some of them. An empty one is all zeros.
struct Reach {
  int32_t begin, end, has_holes;
};

// What a block of queries and a block of keys have between them, over all heads.
enum TileContents : uint32_t { kSomeVisible = 1, kSomeHidden = 2 };

// An array that broadcasts to [batch, kv_heads * group, queries, keys]. Strides are in elements.
struct PairArray {
  Shared whole;
  DType type;
  int64_t size, head_stride, token_stride;
  int key_stride;

  // Where one query's keys start, within its sequence's part.
  __host__ __device__ int64_t Offset(int query_head, int token) const {
    return query_head * head_stride + token * token_stride;
  }
};

// The queries' pass makes delta from the rounded `out`. At full precision in 16 bits it runs twice
// instead: to sum delta from the probabilities, and then for the gradient.
enum class QueryPass { kWhole, kDeltaOnly, kGradientOnly };

// A "row" is one query head at one token. The rows of a key head are numbered token * group + head.
struct AttentionArgs {
  DType type;
  bool full_precision;
  bool only_large_denominators;  // Those of the other rows are neither written nor read.
  bool odd_seeds;                // Dropout's, which Hopper's kernels need.
  int batch, queries, keys, kv_heads, group;
  int64_t left, right;
  float scale;
  const float* scale_factor;  // [batch], which multiplies `scale`; or null.
  float soft_cap;             // 0 for none.

  HeadArray query, key, value, out;
  float* lse;                          // [batch, kv_heads, rows]; may be null in the forward.
  Denominator* denominators;           // Like lse, or null. See IsLarge in softmax.cuh.
  const float* sinks;                  // [batch, kv_heads, group] or null.
  const int32_t *query_ids, *key_ids;  // [batch, queries] and [batch, keys], or both null.
  Shared query_offset;                 // [batch] int32, or absent.
  IdBounds* id_bounds;  // Workspace, [batch, id_blocks()], the queries' blocks first; or null.
  // Workspace, or null. Where runs of tiles differ by the data, blocks draw them from this counter.
  unsigned* runs_drawn;

  // Only the general kernels take these. Each may be absent.
  const Reach* key_ranges;    // [batch, queries], inside the window.
  const Reach* query_ranges;  // [batch, keys]: the same pairs, from the keys' side.
  PairArray mask;             // Says which pairs are the holes.
  uint32_t* mask_tiles;       // Workspace, [batch, query blocks, key blocks] of TileContents.
  PairArray bias;
  float* bias_grad;                       // Like the bias, which then has every key.
  const float* dropout_rate;              // [batch]
  const uint32_t *row_seeds, *key_seeds;  // Like lse, and [batch, keys].

  // Forward only. With few queries, `splits` blocks share each window and a second kernel merges.
  int splits = 1;
  float* split_out;                 // [batch, kv_heads, splits, rows, value width]
  Denominator* split_denominators;  // [batch, kv_heads, splits, rows]
  float* split_lse;                 // In their place, in programs saved with the first release.

  // Backward only. A gradient whose data is null is not wanted.
  HeadArray out_grad, query_grad, key_grad, value_grad;
  const float* lse_grad;  // Like lse, or null.
  float* delta;           // Like lse: the sum of out * out_grad along the row, less lse_grad.
  // Workspace, [batch, kv_heads, summed_tiles_per_head()], or null for two passes.
  void* tile_sums;
  void *visits, *visit_spans;  // Workspace, which one pass needs with ids or ranges.
  // Where the bias has too few tiles to fill the GPU, `bias_splits` blocks divide the sequences
  // that share each. A second kernel adds up their sums.
  float* split_bias_grads;  // Workspace, [bias_splits] arrays like bias_grad.
  int64_t bias_splits = 1;
  // Last: a lone word here puts Problem's first divisor where one load takes its two constants.
  QueryPass query_pass = QueryPass::kWhole;

  // From a Call (ffi/call.h), which has seen the queries. `sequences` is their axis, if it has one.
  template <typename Call>
  void ReadOptions(Call& call, const std::string& sequences = "") {
    const auto floats = [&](const char* name, const char* axes) {
      return static_cast<const float*>(call.OptionalInput(name, sequences + axes, DType::kFloat32));
    };
    left = call.Integer("left", 0, kUnboundedWindow);
    right = call.Integer("right", 0, kUnboundedWindow);
    scale = call.Real("scale");
    scale_factor = floats("scale_factor", "");
    soft_cap = call.Real("soft_cap");
    sinks = floats("sinks", "kg");
    query_offset = call.SharedInput("query_offset", "", DType::kInt32);
    full_precision = call.Flag("full_precision");
  }

  __host__ __device__ int rows() const { return queries * group; }
  __host__ __device__ int id_blocks() const {
    return CeilDiv(queries, kIdBlockTokens) + CeilDiv(keys, kIdBlockTokens);
  }
  // Only `out` tells the width of 8-bit values.
  int head_size() const {
    return std::max({query.row_bytes, value.row_bytes, out.row_bytes}) / SizeOf(type);
  }
  // Of the bias and its gradient, over the whole batch.
  __host__ __device__ int64_t bias_elements() const {
    return batch / bias.whole.repeat * bias.size;
  }
  bool ChangesWeights() const { return bias.whole.data || dropout_rate; }
  // Causal self-attention with no window.
  bool IsTriangle() const {
    return left >= keys - 1 && right == 0 && queries == keys && !query_offset.data;
  }
  bool IsGeneral() const {
    return key_ranges || ChangesWeights() || head_size() > kMaxUsualHeadSize;
  }
  // XLA may pass a slice of a larger array in place, wherever it starts.
  bool IsAligned() const {
    return AreAligned(16, query.data, key.data, value.data, out.data, out_grad.data,
                      query_grad.data, key_grad.data, value_grad.data);
  }
  int summed_tile_rows() const { return key.row_bytes <= 128 && value.row_bytes <= 128 ? 128 : 64; }
  int summed_tiles_per_head() const { return CeilDiv(queries, summed_tile_rows() / group); }
};

// The keys and values of `key` and `value` are then a pool of pages, which sequences share.
struct PageTable {
  const int32_t* entries;  // [batch, columns], or null for contiguous keys.
  const int32_t* lengths;  // [batch]. The queries are a sequence's last positions.
  int columns, pages, page_size;
  bool is_float8;
  int64_t key_repeat = 1, value_repeat = 1;  // How many sequences have the same pool.
  Shared key_scale, value_scale;             // [batch, kv_heads] float32, or absent.
};

// The forward of few queries against a long cache.
struct DecodeArgs : AttentionArgs {
  PageTable table;
  int32_t* key_spans;  // Workspace, [batch, 2]: the first key that is not padding, and the end.
  // With two teams or more, they divide all the keys evenly. The workspace then holds the results
  // of the pieces where a team starts and ends: [kv_heads, teams, 2, DecodeWorkspace::piece_words].
  int teams;
  float* pieces;
};

struct DecodeWorkspace {
  int teams, piece_words;
};

// What the fastest kernels need. Given less, the launchers choose others.
struct AttentionWorkspace {
  int splits;
  bool has_id_bounds, has_tile_sums, has_mask_tiles, draws_runs;
};

// Where so many `sequences` share each part of the bias.
int CountBiasSplits(const AttentionArgs& args, int sequences, const Device& device);
AttentionWorkspace PlanAttentionWorkspace(const AttentionArgs& args, const Device& device);
// Null where the kernels are faster.
const char* WhyXlaIsFaster(const AttentionArgs& args, const Device& device);
bool SuitsDecode(const AttentionArgs& args, const Device& device);
DecodeWorkspace PlanDecodeWorkspace(const DecodeArgs& args, const Device& device);
cudaError_t LaunchDecode(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchPagedAttention(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchAttentionForward(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchAttentionBackward(const AttentionArgs& args, const Queue& queue);

}  // namespace jax_ops
