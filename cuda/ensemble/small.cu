// The ensemble and its gradients in one launch, for calls so small that launches are the cost.
//
// A block owns one batch element. A warp sums each model; for the gradient, each logit gathers
// from the models that hold it, in order, so overlaps need no atomics.

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "ensemble/api.h"

namespace jax_ops {
namespace {

template <typename T, int kThreads>
__global__ void __launch_bounds__(kThreads, (sizeof(T) < 8 ? 1024 : 512) / kThreads)
    SmallKernel(const __grid_constant__ SmallEnsembleArgs p) {
  using S = Sum<T>;
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ int begins[kThreads], ends[kThreads];
  __shared__ S sums[kThreads], scales[kThreads];
  const int64_t element = blockIdx.x;
  const T* const logits = static_cast<const T*>(p.logits) + element * p.length;
  const int size = p.length, model = threadIdx.x;
  const bool has_model = model < p.models;

  // All loads start here, so that their latencies overlap.
  const T first_logit = model < size ? logits[model] : T{};
  const auto read = [&]<typename V>(const Shared& array, V absent) {
    return has_model && array.data ? array.At<V>(element, p.models)[model] : absent;
  };
  const int length = max(read(p.lengths, 0), 0);
  int begin = read(p.offsets, 0);
  const S given_weight = read(p.weights, S{0}), mean_grad = read({p.means_grad}, S{0});
  const S cotangent = p.cotangent.At<S>(element);

  T* const kept = reinterpret_cast<T*>(DynamicSharedMemory());
#pragma unroll 8
  for (int i = kThreads + threadIdx.x; i < size; i += kThreads) kept[i] = logits[i];
  if (model < size) kept[model] = first_logit;

  if (!p.offsets.data) begin = BlockScan<kWarps>(min(length, size + 1)).before;
  const bool in_range = begin >= 0 && length <= size - begin;
  begins[model] = in_range ? begin : 0;
  ends[model] = in_range ? begin + length : 0;
  __syncthreads();  // Every model's range is written, and every logit.

  S mean = 0;
  if (p.means || p.total || p.weights_grad) {
    for (int m = WarpIndex(); m < p.models; m += kWarps) {
      S sum = 0;
      for (int first = begins[m] + LaneIndex(); first < ends[m]; first += 8 * kWarpSize) {
        S part = 0;
#pragma unroll 1
        for (int i = first; i < min(first + 8 * kWarpSize, ends[m]); i += kWarpSize) {
          part += Sigmoid<S>::ValueOf(static_cast<S>(kept[i]));
        }
        sum += part;
      }
      sum = LaneSum(sum);
      if (LaneIndex() == 0) sums[m] = sum;
    }
    __syncthreads();  // Every model's sum is written.
    if (length > 0) mean = in_range ? sums[model] / length : kNaN<S>;
    if (p.means && has_model) static_cast<S*>(p.means)[element * p.models + model] = mean;
  }

  const S weight = length > 0 ? given_weight : 0;
  const S divisor = p.normalize ? BlockSum(weight) : 1;
  const S slope = divisor == 0 ? 0 : cotangent * (p.is_signed ? 2 : 1) / divisor;
  if (p.total || p.weights_grad) {
    const S sum = p.total || p.normalize ? BlockSum(weight * mean) : 0;
    const S average = divisor == 0 ? 0 * sum : sum / divisor;
    if (p.total && model == 0)
      static_cast<S*>(p.total)[element] = p.is_signed ? 2 * average - 1 : average;
    if (p.weights_grad && has_model) {
      static_cast<S*>(p.weights_grad)[element * p.models + model] =
          length > 0 ? slope * (mean - (p.normalize ? average : 0)) : 0;
    }
  }
  if (!p.logits_grad) return;

  scales[model] = (p.means_grad ? mean_grad : slope * weight) / max(length, 1);
  __syncthreads();  // Every model's scale is written.
  for (int first = WarpIndex() * kWarpSize; first < size; first += kThreads) {
    const int i = first + LaneIndex();
    const S logit = i < size ? static_cast<S>(kept[i]) : 0;
    S scale = 0;
    for (int m0 = 0; m0 < p.models; m0 += kWarpSize) {
      const int candidate = m0 + LaneIndex();
      unsigned near = __ballot_sync(
          kAllLanes, begins[candidate] < first + kWarpSize && first < ends[candidate]);
      for (; near; near &= near - 1) {
        const int m = m0 + __ffs(near) - 1;
        if (begins[m] <= i && i < ends[m]) scale += scales[m];
      }
    }
    if (i >= size) continue;
    static_cast<T*>(p.logits_grad)[element * size + i] =
        static_cast<T>(scale == 0 ? 0 : scale * Sigmoid<S>(logit).slope);
  }
}

}  // namespace

cudaError_t LaunchSmallEnsemble(const SmallEnsembleArgs& args, cudaStream_t stream) {
  return DispatchFloat(args.type, [&]<typename T>() {
    // With a warp to each, many tiny ensembles all run at once.
    const bool is_tiny = args.models <= kWarpSize && args.length <= 1024 && args.batch >= 1024;
    return Launch(is_tiny ? SmallKernel<T, kWarpSize> : SmallKernel<T, kMaxSmallModels>,
                  {args.batch, is_tiny ? kWarpSize : kMaxSmallModels, args.length * sizeof(T)},
                  stream, args);
  });
}

}  // namespace jax_ops
