// A layer's instances are cut into runs, one to a block. Backward, each run has a share of dW and
// db, and a second kernel adds the shares in order.
#pragma once

#include <algorithm>
#include <climits>

#include "batch_fc/api.h"
#include "common/vector.cuh"

namespace jax_ops::batch_fc {

struct RunParams : BatchFcArgs {
  int runs;  // To a layer.
  int run_rows;

  // Cuts the instances into at most `most_runs` runs, each a multiple of `rows`.
  void CutIntoRuns(int64_t most_runs, int rows) {
    run_rows = std::min(RoundUp(CeilDiv(instances, most_runs), rows), kMostSplitInstances);
    runs = CeilDiv(instances, run_rows);
  }

  __device__ int RowsOf(int run) const {
    return min(int64_t{run_rows}, instances - int64_t{run} * run_rows);
  }
};

// Results in the sum type hold the first run's share themselves, which makes room for one more run.
template <typename T>
inline constexpr int kSharesInResult = sizeof(T) > 2;

template <typename T>
int64_t MostRuns(const BatchFcArgs& args) {
  return args.partials ? args.splits + kSharesInResult<T> : INT_MAX;
}

// Where a run's share of an element of dW, or after those of db, goes.
template <typename T>
__device__ Sum<T>* Share(const BatchFcArgs& p, int64_t layer, int run, int element) {
  using S = Sum<T>;
  const int weights = p.inputs * p.outputs;
  if (run >= kSharesInResult<T>) {
    return static_cast<S*>(p.partials) +
           (layer * p.splits + run - kSharesInResult<T>)*(weights + p.outputs) + element;
  }
  return element < weights ? static_cast<S*>(p.weight_grad) + layer * weights + element
                           : static_cast<S*>(p.bias_grad) + layer * p.outputs + element - weights;
}

// Does nothing where the results are already whole.
cudaError_t LaunchAddShares(const RunParams& params, cudaStream_t stream);

}  // namespace jax_ops::batch_fc
