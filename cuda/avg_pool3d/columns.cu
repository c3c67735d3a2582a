// Pooling for many channels, and for whatever the other kernels cannot take.
//
// A thread owns 16 bytes of channels (or one channel) at one (h, w) and marches along depth. It
// reads its box of each plane straight from global memory; neighbouring threads share those reads
// through L1, so each element leaves DRAM once.

#include "avg_pool3d/march.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256;
constexpr int kDepth = 3;

struct Params {
  Gather gather;
  // A thread's index within a plane has these digits, fastest first, and then the patch's row.
  Divisor patch_channels, patch_width, patch_height, channel_patches, width_patches;
  Divisor plane_threads, marches;
  int march;
  int64_t lookahead;  // In bytes.
};

template <typename T, int N, bool kBackward, int kTaps, bool kLoops>
__global__ void __launch_bounds__(kThreads, kLoops || kTaps == 3 ? 2
                                            : kTaps == 2         ? 3
                                                                 : 4)
    ColumnsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  const Gather& g = p.gather;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t column = p.plane_threads.DivideWide(thread), volume = p.marches.DivideWide(column);
  int digits = thread - column * p.plane_threads.value();
  const auto take = [&](const Divisor& base) {
    const auto [rest, digit] = base.DivMod(digits);
    digits = rest;
    return digit;
  };
  int c = take(p.patch_channels), w = take(p.patch_width), h = take(p.patch_height);
  c = (c + take(p.channel_patches) * p.patch_channels.value()) * N;
  w += take(p.width_patches) * p.patch_width.value();
  h += digits * p.patch_height.value();
  if (volume >= g.volumes || c >= g.channels || w >= g.width.results || h >= g.height.results)
    return;

  const Taps rows = g.height.TapsOf<kBackward>(h), columns = g.width.TapsOf<kBackward>(w);
  const T* const corner = static_cast<const T*>(g.source) +
                          volume * g.depth.sources * g.source_plane +
                          (rows.first * g.source_row + columns.first * g.channels + c);
  using Box = PlaneBox<T, N, kBackward, kTaps, kTaps, kLoops>;
  const int first = (column - volume * p.marches.value()) * p.march,
            end = min(first + p.march, g.depth.results);
  DepthMarch<kBackward, Box, kDepth> march(g, Box(g, corner, rows, columns), first, end,
                                           p.lookahead);

  T* result = static_cast<T*>(g.result) + (volume * g.depth.results + first) * g.result_plane +
              (h * g.result_row + w * g.channels + c);
  const S factor =
      !kBackward ? g.PlaneDivisor<S>(h, w)
                 : g.UniformWeight<S>() * (kTaps == 1 ? g.Weight<S>(g.width, columns.first) : 1);
  for (int d = first; d < end; ++d, result += g.result_plane) {
    S sums[N];
    march.Sum(d, sums);
    const S divisor = factor * g.DepthDivisor<S>(d);
#pragma unroll
    for (S& sum : sums) sum = kBackward ? sum * factor : Divide<T>(sum, divisor);
    Vector<T, N>::From(sums).Store(result);
  }
}

// The largest piece, of at most `most`, that cuts `total` nearly evenly.
int EvenPiece(int total, int most) { return CeilDiv(total, CeilDiv(total, most)); }

template <typename T, int N, bool kBackward>
cudaError_t LaunchTyped(const Gather& g, cudaStream_t stream) {
  // Where boxes overlap, a block covers a compact patch of the plane, so that L1 sees the reuse.
  const bool overlaps = g.height.most_taps > 1 && g.height.overlaps;
  const int vectors = g.channels / N;
  const int channels = overlaps ? EvenPiece(vectors, 128 / sizeof(Vector<T, N>)) : vectors;
  const int width =
      overlaps ? EvenPiece(g.width.results, std::max(8, 64 / channels)) : g.width.results;
  const int height = overlaps ? EvenPiece(g.height.results, 4) : 1;
  Params p{g,
           Divisor(channels),
           Divisor(width),
           Divisor(height),
           Divisor(CeilDiv(vectors, channels)),
           Divisor(CeilDiv(g.width.results, width))};
  p.plane_threads = Divisor(RoundUp(vectors, channels) * RoundUp(g.width.results, width) *
                            RoundUp(g.height.results, height));
  const int taps = std::max(g.height.most_taps, g.width.most_taps);
  auto kernel = ColumnsKernel < T, N, kBackward, N == 8 ? 2 : 3, true > ;
  if constexpr (N > 2) {
    if (taps <= 3) kernel = ColumnsKernel<T, N, kBackward, 3, false>;
    if (taps <= 2) kernel = ColumnsKernel<T, N, kBackward, 2, false>;
    if (taps == 1 && kBackward) kernel = ColumnsKernel<T, N, true, 1, false>;
  }
  p.lookahead = overlaps || kBackward ? kLookahead : 0 * g.plane_bytes;
  const int64_t marchers = g.volumes * p.plane_threads.value();
  p.march = ChooseMarch(g, marchers, ResidentBlocks(kernel, kThreads) * kThreads);
  p.marches = Divisor(CeilDiv(g.depth.results, p.march));
  return Launch(kernel, {CeilDiv(marchers * p.marches.value(), kThreads), kThreads}, stream, p);
}

}  // namespace

cudaError_t LaunchColumns(const AvgPool3dArgs& args, cudaStream_t stream) {
  const Gather g(args);
  return DispatchFloat(args.type, [&]<typename T>() {
    constexpr int N = kVectorSize<T>;
    if (g.channels % N == 0 && AreAligned(16, g.source, g.result)) {
      return args.backward ? LaunchTyped<T, N, true>(g, stream)
                           : LaunchTyped<T, N, false>(g, stream);
    }
    return args.backward ? LaunchTyped<T, 1, true>(g, stream) : LaunchTyped<T, 1, false>(g, stream);
  });
}

}  // namespace jax_ops::pooling
