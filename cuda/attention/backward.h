// The two passes of the portable backward. Each recomputes the probabilities and writes only rows
// that it owns, so neither needs atomics.
#pragma once

#include "attention/api.h"

namespace jax_ops::attention {

// Writes delta, and the queries' gradient if it is wanted.
cudaError_t LaunchQueryGrad(const AttentionArgs& args, cudaStream_t stream);
// Reads delta.
cudaError_t LaunchKeyValueGrad(const AttentionArgs& args, cudaStream_t stream);

}  // namespace jax_ops::attention
