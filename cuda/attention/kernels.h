// The attention kernels, which plan.cc chooses among.
//
// The backward is two passes. Each recomputes the probabilities and writes only rows that it owns,
// so neither needs atomics. The first writes delta, and the queries' gradient if it is wanted; the
// second reads delta. Wide windows have a one-pass backward too, and on Hopper so have narrow ones.
#pragma once

#include "attention/api.h"

namespace jax_ops::attention {

cudaError_t LaunchForward(const AttentionArgs& args, const Queue& queue);
// The rows that a multiprocessor holds in the next two.
constexpr int WideForwardRows(int head_size) { return head_size <= 128 ? 256 : 128; }
cudaError_t LaunchWideForward(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchWidePagedForward(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchBadPages(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchKeySpans(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchDecodePieces(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchQueryGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchKeyValueGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchQueryGradInPairs(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchKeyValueGradInPairs(const AttentionArgs& args, const Queue& queue);
// A block's tile in the next, for 16-bit heads up to 128, and in LaunchHopperBiasGrad.
inline constexpr int kBiasTileTokens = 128, kBiasTileKeys = 64;
cudaError_t LaunchBiasGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchSumBiasSplits(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchIdBounds(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchMaskTiles(const AttentionArgs& args, const Queue& queue);

// One pass comes between either of the next two and the third. The first writes delta, unless
// it is refined, and all of each TileSums but its query_grad, which the second also clears. The
// third writes the queries' gradient from the sums.
cudaError_t LaunchOpenSums(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchOpenClearSums(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchCloseSums(const AttentionArgs& args, const Queue& queue);
// After the bounds of the ids and the mask's tiles, if there are any.
cudaError_t LaunchVisits(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchOnePassBackward(const AttentionArgs& args, const Queue& queue);

bool SuitsLongTiles(const AttentionArgs& args);  // Of 128 keys, in the next.
cudaError_t LaunchHopperForward(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperPagedForward(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchHopperDecode(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchHopperQueryGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperKeyValueGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperBiasGrad(const AttentionArgs& args, const Queue& queue);
int LeastSectionHeads(const AttentionArgs& args);  // In the next.
cudaError_t LaunchHopperOnePassBackward(const AttentionArgs& args, const Queue& queue);

bool FitsHopperNarrowBackward(const AttentionArgs& args, const Device& device);
cudaError_t LaunchHopperNarrowBackward(const AttentionArgs& args, const Queue& queue);

}  // namespace jax_ops::attention
