#pragma once

#include "common/cotangent.h"
#include "common/queue.h"

namespace jax_ops {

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
};

inline constexpr int kMaxSmallModels = 256, kMaxSmallLength = 8192;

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

// The tiles in which a model begins and ends, and its sum in the last.
struct alignas(16) ModelSpan {
  int32_t first_tile, last_tile;
  double tail;
};

inline constexpr int kMaxFewModels = 4096;

// Segments of any number and lengths.
struct StreamEnsembleArgs : Segments {
  Shared weights;  // [batch, models]: the gradient is that of the means' weighted sum.
  // [batch], with offsets: whether the segments that are not empty lie in order inside the logits,
  // with no overlap. Where they do not, the other results are undefined. Few models can do without
  // it, and may then lie in any order.
  int32_t* in_order;
  int64_t tiles;
  int groups;
  // Workspace.
  int64_t* group_lengths;  // [batch, groups]
  TileStart* tile_starts;  // [batch, tiles]; the last only marks the end of the segments.
  // [batch, tiles]: the tile's share of a model that began before it, or else of the total.
  void* tile_heads;
  ModelSpan* model_spans;  // [batch, models], for few models; or null.
};

int64_t CountEnsembleTiles(const Segments& args);
int CountEnsembleGroups(const Segments& args);
cudaError_t LaunchSmallEnsemble(const SmallEnsembleArgs& args, const Queue& queue);
// Whether each tile of logits can afford to look at every model.
bool HasFewModels(const Segments& args);
cudaError_t LaunchStreamEnsemble(const StreamEnsembleArgs& args, const Queue& queue);
// Its two kernels.
cudaError_t LaunchFewModels(const StreamEnsembleArgs& args, const Queue& queue);
cudaError_t LaunchManyModels(const StreamEnsembleArgs& args, const Queue& queue);

}  // namespace jax_ops
