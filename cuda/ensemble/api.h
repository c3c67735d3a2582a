#pragma once

#include "common/cotangent.h"
#include "common/queue.h"

namespace jax_ops {

inline constexpr int kShortLength = 8;  // Models are short below this mean length.

// Weights, means, cotangents and their gradients are in the logits' sum type. Lengths and offsets
// are int32.
struct Segments {
  DType type;
  int64_t batch, length;
  int models;
  const void* logits;   // [batch, length]
  Shared lengths;       // [batch, models]
  Shared offsets;       // [batch, models], or absent.
  Cotangent cotangent;  // Of each batch element's weighted sum.
  // Each may be null.
  void* means;        // [batch, models]
  void* total;        // [batch]: the means' weighted sum.
  void* logits_grad;  // [batch, length]

  bool AreShort() const { return length < int64_t{kShortLength} * models; }
  // Whether summing them in any order costs less than finding out if they are in order.
  bool SuitAnyOrder() const { return offsets.data && !logits_grad && AreShort(); }
};

inline constexpr int kMostTinyModels = 32, kMostTinyLogits = 256;
// A block has a thread for each model, and shared memory for each sigmoid.
constexpr int MostSmallModels(int sum_bytes) { return 4096 / sum_bytes; }
constexpr int MostSmallLogits(int sum_bytes) { return 65536 / sum_bytes; }

// The whole operator in one launch.
struct SmallEnsembleArgs : Segments {
  Shared weights;          // [batch, models], or absent.
  const void* means_grad;  // [batch, models]: the cotangent, where there are no weights.
  void* weights_grad;
  bool normalize, is_signed;
};

// Where a tile of logits starts among the models.
struct alignas(16) TileStart {
  int64_t position;  // Of the model's first logit.
  int32_t model, length;
};

inline constexpr int kEnsembleTileBytes = 16384, kEnsembleGroupModels = 4096;

// Both fit in a block's shared memory, on any GPU.
constexpr int MostFewModels(int sum_bytes) { return 16384 / sum_bytes; }
constexpr int MostSliceLogits(int sum_bytes) { return 49152 / sum_bytes; }
inline constexpr int kMostFewLogits = 1 << 23;  // So that a block's positions add up in 31 bits.

// See sm80/any_order_sums.cu.
inline constexpr int kLongSegment = 512, kLargestChunk = 32768, kChunkSums = 273, kMostTerms = 1024;
// See sm80/any_order_gradient.cu.
inline constexpr int kEdgeTileSize = 2048, kTileLists = 128, kEdgeBytes = 16;

constexpr int CountShareDigits(int share_bytes) { return share_bytes == 4 ? 11 : 68; }

struct DigitRange {
  int32_t least, most;
};

// For many segments that may not lie in order. Without it, their results are undefined.
struct AnyOrderWorkspace {
  // For the sums.
  uint32_t* long_regions;  // [batch, groups]: a bit for each region that a long segment may meet.
  void* chunk_sums;        // [batch, kChunkSums * largest chunks]
  void* terms;             // [batch, up to kMostTerms]
  // For the gradient.
  void* edges;         // [batch, 2, models]
  uint32_t* heads;     // [batch, edge tiles, kTileLists]
  int64_t* trees;      // [batch, digits, edge tiles]
  DigitRange* ranges;  // [batch]
};

// Segments of any number and lengths.
struct StreamEnsembleArgs : Segments {
  Shared weights;  // [batch, models]: the gradient is that of the means' weighted sum.
  int64_t tiles;
  int groups, slices;
  // Workspace.
  int64_t* group_lengths;  // [batch, groups]
  TileStart* tile_starts;  // [batch, tiles]; the last only marks the end of the segments.
  // [batch, tiles]: the tile's share of a model that began before it, or else of the total.
  void* tile_heads;
  void* slice_sums;  // [batch, models, slices], for few models; or null.
  // [batch], for many models with offsets: whether the segments that are not empty lie in order
  // inside the logits, with no overlap.
  int32_t* in_order;
  AnyOrderWorkspace any_order;

  // Both leave room for the logits to start inside a vector, and for a position after the last.
  __host__ __device__ int64_t CountLargestChunks() const {
    return (length + 7) / kLargestChunk + 1;
  }
  __host__ __device__ int64_t CountEdgeTiles() const { return (length + 7) / kEdgeTileSize + 1; }
};

int64_t CountEnsembleTiles(const Segments& args);
int CountEnsembleGroups(const Segments& args);
cudaError_t LaunchSmallEnsemble(const SmallEnsembleArgs& args, const Queue& queue);
// Its two kernels.
cudaError_t LaunchTinyEnsembles(const SmallEnsembleArgs& args, const Queue& queue);
cudaError_t LaunchEnsembleTeams(const SmallEnsembleArgs& args, const Queue& queue);
int64_t CountEnsembleSlices(const Segments& args);
// Whether each slice of logits can afford to look at every model.
bool HasFewModels(const Segments& args);
cudaError_t LaunchStreamEnsemble(const StreamEnsembleArgs& args, const Queue& queue);
// Its two kernels.
cudaError_t LaunchFewModels(const StreamEnsembleArgs& args, const Queue& queue);
cudaError_t LaunchManyModels(const StreamEnsembleArgs& args, const Queue& queue);

}  // namespace jax_ops
