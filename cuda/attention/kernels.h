// The attention kernels, which plan.cc chooses among.
//
// The backward is two passes. Each recomputes the probabilities and writes only rows that it owns,
// so neither needs atomics. The first writes delta, and the queries' gradient if it is wanted; the
// second reads delta. On Hopper, wide windows and narrow ones each have a one-pass backward too.
#pragma once

#include "attention/api.h"

namespace jax_ops::attention {

cudaError_t LaunchForward(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchKeySpans(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchDecodePieces(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchQueryGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchKeyValueGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchBiasGrad(const AttentionArgs& args, const Queue& queue);

cudaError_t LaunchIdBounds(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchMaskTiles(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperForward(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperPagedForward(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchBadPages(const DecodeArgs& args, const Queue& queue);
cudaError_t LaunchHopperQueryGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperKeyValueGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperBiasGrad(const AttentionArgs& args, const Queue& queue);
cudaError_t LaunchHopperOnePassBackward(const AttentionArgs& args, const Queue& queue);

bool FitsHopperNarrowBackward(const AttentionArgs& args, const Device& device);
cudaError_t LaunchHopperNarrowBackward(const AttentionArgs& args, const Queue& queue);

}  // namespace jax_ops::attention
