#pragma once

#include "common/types.h"

namespace jax_ops {

// The cotangent of each row of a loss, in the sum type; 1 where absent.
//
// A scalar loss nearly always has the cotangent 1, so its forward call writes the gradients too.
// The backward call gets those buffers back, and skips the rows for which they are already right.
struct Cotangent {
  Shared values;
  bool holds_unit_grads = false;

  template <typename S>
  __device__ S At(int64_t row) const {
    return values.data ? *values.At<S>(row) : 1;
  }

  template <typename S>
  __device__ bool IsDone(int64_t row) const {
    return holds_unit_grads && At<S>(row) == 1;
  }

  // Looks only at a cotangent that all the rows share.
  template <typename S>
  __device__ bool IsAllDone(int64_t rows) const {
    return values.repeat == rows && IsDone<S>(0);
  }
};

}  // namespace jax_ops
