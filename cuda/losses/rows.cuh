// A row's arithmetic for each target. The kernels share it, and differ in where the logits are kept
// between passes, and in how many threads share a row. They call, in this order:
//   AddMoments for each vector, PrepareGradients, and SetMoments with the merged moments;
//   StoreLoss from one thread, and StoreGradients for each vector.
// Some dense rows need a second pass before their loss. The others need TakeSingleLogits
// before the merge. A list needs LoadList and Mark first, and StoreListedGradients last.
#pragma once

#include "losses/dense_row.cuh"
#include "losses/label_row.cuh"
#include "losses/list_row.cuh"

namespace jax_ops::losses {

// Calls `launch.template operator()<Row>()` for the call's target and types.
template <typename Launcher>
cudaError_t DispatchRow(const Problem& p, Launcher launch) {
  if (p.target == LossTarget::kDense) {
    return DispatchFloatPair(p.a.type, p.b.type, [&]<typename A, typename B>() {
      return launch.template operator()<DenseRow<A, B>>();
    });
  }
  return DispatchFloat(p.b.type, [&]<typename T>() {
    return p.target == LossTarget::kLabel ? launch.template operator()<LabelRow<T>>()
                                          : launch.template operator()<ListRow<T>>();
  });
}

}  // namespace jax_ops::losses
