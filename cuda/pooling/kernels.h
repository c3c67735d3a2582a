// The kernels, which plan.cc chooses among.
#pragma once

#include "pooling/api.h"

namespace jax_ops::pooling {

// Takes any regular windows, also from the others.
cudaError_t LaunchManyChannels(const AvgPool3dArgs& args, const Queue& queue);
bool FitsSmallDisjoint(const AvgPool3dArgs& args);
cudaError_t LaunchSmallDisjoint(const AvgPool3dArgs& args, const Queue& queue);
cudaError_t LaunchOverlapping(const AvgPool3dArgs& args, const Queue& queue);
// Of Flattened work.
bool FitsGlobalGradient(const AvgPool3dArgs& args);
cudaError_t LaunchGlobalGradient(const AvgPool3dArgs& args, const Queue& queue);
// These take dilated and adaptive windows.
inline constexpr int kMostOneAxisTaps = 8;
bool FitsOneAxis(const AvgPool3dArgs& args);
cudaError_t LaunchOneAxis(const AvgPool3dArgs& args, const Queue& queue);
bool FitsFewChannels(const AvgPool3dArgs& args);
cudaError_t LaunchFewChannels(const AvgPool3dArgs& args, const Queue& queue);
cudaError_t LaunchLargeWindows(const AvgPool3dArgs& args, const Queue& queue);
cudaError_t LaunchIrregular(const AvgPool3dArgs& args, const Queue& queue);

}  // namespace jax_ops::pooling
