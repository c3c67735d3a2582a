// The gradient of global pooling where the channels are not whole vectors, as with channels first.
//
// A volume's gradient repeats its channels' cotangents. A thread fills vectors of the flat result,
// wherever the volumes end.

#include "pooling/gather.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256, kStores = 4;

struct Params {
  Gather gather;
  Divisor volume_size, channels;
  int count;
  bool aligned;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) GlobalGradientKernel(const __grid_constant__ Params p) {
  constexpr int N = kVectorSize<T>;
  const Gather& g = p.gather;
  const Span<N> span{0, p.count, p.aligned};
  const Sum<T> weight = g.UniformWeight<Sum<T>>();
#pragma unroll 1
  for (int store = 0; store < kStores; ++store) {
    const int first = ((blockIdx.x * kStores + store) * kThreads + threadIdx.x) * N;
    if (first >= p.count) return;
    Sum<T> values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int index = min(first + i, p.count - 1);
      const int source =
          p.volume_size.Divide(index) * g.channels + p.channels.DivMod(index).remainder;
      values[i] = weight * static_cast<Sum<T>>(static_cast<const T*>(g.source)[source]);
    }
    span.Store(static_cast<T*>(g.result), first, values);
  }
}

}  // namespace

bool FitsGlobalGradient(const AvgPool3dArgs& args) {
  return args.backward && args.axes[0].IsUnpooled() && args.axes[1].IsUnpooled() &&
         args.axes[2].IsGlobal() && args.CountResults() <= (1 << 30);
}

cudaError_t LaunchGlobalGradient(const AvgPool3dArgs& args, const Queue& queue) {
  const Gather g(args);
  const Params p{g, Divisor(g.result_row), Divisor(g.channels),
                 static_cast<int>(args.CountResults()), AreAligned(16, g.result)};
  return DispatchFloat(args.type, [&]<typename T>() {
    return Launch("sm80/global_gradient", GlobalGradientKernel<T>,
                  {CeilDiv(p.count, kStores * kThreads * kVectorSize<T>), kThreads}, queue, p);
  });
}

}  // namespace jax_ops::pooling
