// The kernels, which plan.cc chooses between.
#pragma once

#include "losses/api.h"

namespace jax_ops::losses {

cudaError_t LaunchAnyRows(const LossArgs& args, const Queue& queue);
cudaError_t LaunchKnownMoments(const LossArgs& args, const Queue& queue);
bool FitsLongRows(const LossArgs& args);
cudaError_t LaunchLongRows(const LossArgs& args, const Queue& queue);

// These write each row's `parts` partials, and the last merges them.
cudaError_t LaunchFusedProduct(const FusedLossArgs& args, const Queue& queue);
int CountHopperFusedParts(const FusedLossArgs& args, const Device& device);
cudaError_t LaunchHopperFusedProduct(const FusedLossArgs& args, const Queue& queue);
cudaError_t LaunchMergeParts(const FusedLossArgs& args, const Queue& queue);
cudaError_t LaunchFusedGradient(const FusedLossArgs& args, const Queue& queue);

}  // namespace jax_ops::losses
