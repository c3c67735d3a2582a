// Pooling along one axis with a few taps, as of signals, and the gradient of global pooling.
//
// A thread owns a few vectors of results, and starts all their loads at once.
// Neighbouring threads share taps through L1.

#include "pooling/irregular_axis.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256;

template <typename G>
struct Params {
  G gather;
  Divisor vectors, width;
  int count;  // Of all the results' vectors.
};

template <int kTaps>
constexpr int kResults = kTaps > 3 ? 1 : 4 - kTaps / 3 * 2;

template <typename G, typename T, bool kBackward, int kTaps>
__global__ void __launch_bounds__(kThreads) OneAxisKernel(const __grid_constant__ Params<G> p) {
  using S = Sum<T>;
  constexpr int N = kVectorSize<T>, kCount = kResults<kTaps>;
  const G& g = p.gather;
  const int first = blockIdx.x * kCount * kThreads + threadIdx.x;
  Vector<T, N> values[kCount][kTaps] = {};
  Taps taps[kCount];
  int places[kCount];
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
    const auto [pixel, vector] = p.vectors.DivMod(min(first + r * kThreads, p.count - 1));
    const auto [line, w] = p.width.DivMod(pixel);
    places[r] = w, taps[r] = g.width.template TapsOf<kBackward>(w);
    const T* tap = static_cast<const T*>(g.source) + int64_t{line} * g.source_row +
                   (taps[r].first * g.channels + vector * N);
#pragma unroll
    for (int t = 0; t < kTaps; ++t, tap += int64_t{g.width.step} * g.channels) {
      if (t < taps[r].count) values[r][t] = Vector<T, N>::Load(tap);
    }
  }
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
    S sums[N] = {};
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      if (kTaps > 3 && t >= g.width.most_taps) break;
      // Such weights are dear, and most places lie in one adaptive window.
      if (std::is_same_v<G, IrregularGather> && kBackward && t >= taps[r].count) break;
      const S weight =
          kBackward ? g.template Weight<S>(g.width, taps[r].first + t * g.width.step) : 1;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * values[r][t][i];
    }
    const S factor =
        kBackward ? g.template UniformWeight<S>() : g.template PlaneDivisor<S>(0, places[r]);
#pragma unroll
    for (S& sum : sums) sum = kBackward ? sum * factor : Divide<T>(sum, factor);
    if (const int index = first + r * kThreads; index < p.count)
      Vector<T, N>::From(sums).Store(static_cast<T*>(g.result) + int64_t{index} * N);
  }
}

template <typename G, typename T>
cudaError_t LaunchTyped(const AvgPool3dArgs& args, const Queue& queue) {
  constexpr int N = kVectorSize<T>;
  const G g(args);
  const Params<G> p{g, Divisor(g.channels / N), Divisor(g.width.results),
                    static_cast<int>(args.CountResults() / N)};
  const auto launch = [&]<bool kBackward, int kTaps>() {
    return Launch("sm80/one_axis", OneAxisKernel<G, T, kBackward, kTaps>,
                  {CeilDiv(p.count, kResults<kTaps> * kThreads), kThreads}, queue, p);
  };
  if (!args.backward) return launch.template operator()<false, kMostOneAxisTaps>();
  if (g.width.most_taps == 1) return launch.template operator()<true, 1>();
  if (g.width.most_taps <= 3) return launch.template operator()<true, 3>();
  return launch.template operator()<true, kMostOneAxisTaps>();
}

template <typename G>
cudaError_t LaunchOver(const AvgPool3dArgs& args, const Queue& queue) {
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) == 8) {
      return cudaErrorInvalidValue;
    } else {
      return LaunchTyped<G, T>(args, queue);
    }
  });
}

}  // namespace

bool FitsOneAxis(const AvgPool3dArgs& args) {
  return args.axes[0].IsUnpooled() && args.axes[1].IsUnpooled() && args.type != DType::kFloat64 &&
         args.axes[2].MostTaps(args.backward) <= kMostOneAxisTaps && args.HasVectors() &&
         AreAligned(16, args.source, args.result) && args.CountResults() <= (1 << 30);
}

cudaError_t LaunchOneAxis(const AvgPool3dArgs& args, const Queue& queue) {
  return args.IsRegular() ? LaunchOver<Gather>(args, queue)
                          : LaunchOver<IrregularGather>(args, queue);
}

}  // namespace jax_ops::pooling
