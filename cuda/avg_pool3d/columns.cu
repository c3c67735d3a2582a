// Pooling for many channels, and for whatever the other kernels cannot take.
//
// A thread owns 16 bytes of channels (or one channel) at one (h, w) and marches along depth. It
// reads its box of each plane straight from global memory; neighbouring threads share those reads
// through L1, so each element leaves DRAM once.

#include "avg_pool3d/gather.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256;
constexpr int kDepth = 3;

struct Params {
  Gather gather;
  // A thread's index within a plane has these digits, fastest first, and then the patch's row.
  Divisor patch_channels, patch_width, patch_height, channel_patches, width_patches;
  int plane_threads, march, marches;
};

// Loads kTaps x kTaps vectors before it uses any.
template <typename T, int N, int kTaps, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2) ColumnsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  const Gather& g = p.gather;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t column = thread / p.plane_threads, volume = column / p.marches;
  int digits = thread - column * p.plane_threads;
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
  const T* const box = static_cast<const T*>(g.source) + volume * g.depth.sources * g.source_plane +
                       (rows.first * g.source_row + columns.first * g.channels + c);
  const auto add_plane = [&](int z, S plane_weight, S(&sums)[N]) {
    const T* const plane = box + int64_t{z} * g.source_plane;
    S stretch[N] = {};
#pragma unroll 1
    for (int y0 = 0; y0 < rows.count; y0 += kTaps) {
#pragma unroll 1
      for (int x0 = 0; x0 < columns.count; x0 += kTaps) {
        Vector<T, N> taps[kTaps][kTaps];
        S row_weights[kTaps], column_weights[kTaps];
#pragma unroll
        for (int y = 0; y < kTaps; ++y) {
#pragma unroll
          for (int x = 0; x < kTaps; ++x) {
            const T* const tap = plane + ((y0 + y) * g.source_row + (x0 + x) * g.channels);
            const bool inside = y0 + y < rows.count && x0 + x < columns.count;
            taps[y][x] = inside ? Vector<T, N>::Load(tap) : Vector<T, N>{};
          }
          row_weights[y] = plane_weight * g.Weight<kBackward, S>(
                                              g.height, rows.first + min(y0 + y, rows.count - 1));
          column_weights[y] =
              g.Weight<kBackward, S>(g.width, columns.first + min(x0 + y, columns.count - 1));
        }
#pragma unroll
        for (int y = 0; y < kTaps; ++y) {
#pragma unroll
          for (int x = 0; x < kTaps; ++x) {
#pragma unroll
            for (int i = 0; i < N; ++i)
              stretch[i] += row_weights[y] * column_weights[x] * taps[y][x][i];
          }
        }
        if (kTaps > 2 && (x0 + y0) % kStretch == kStretch - kTaps) MoveInto(sums, stretch);
      }
    }
    MoveInto(sums, stretch);
  };

  const int first = (column - volume * p.marches) * p.march;
  T* result = static_cast<T*>(g.result) + (volume * g.depth.results + first) * g.result_plane +
              (h * g.result_row + w * g.channels + c);
  const S plane_divisor = g.PlaneDivisor<kBackward, S>(h, w);
  DepthMarch<kBackward, S, N, kDepth> march;
  for (int d = first; d < min(first + p.march, g.depth.results); ++d, result += g.result_plane) {
    S sums[N];
    march.Sum(g, d, add_plane, sums);
    const S divisor = plane_divisor * g.DepthDivisor<kBackward, S>(d);
#pragma unroll
    for (S& sum : sums) sum = Divide<T>(sum, divisor);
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
  p.plane_threads = RoundUp(vectors, channels) * RoundUp(g.width.results, width) *
                    RoundUp(g.height.results, height);
  const auto kernel = std::max(g.height.most_taps, g.width.most_taps) <= 2
                          ? ColumnsKernel<T, N, 2, kBackward>
                          : ColumnsKernel<T, N, 3, kBackward>;
  const int64_t marchers = g.volumes * p.plane_threads;
  p.march = ChooseMarch(g, marchers, ResidentBlocks(kernel, kThreads) * kThreads);
  p.marches = CeilDiv(g.depth.results, p.march);
  return Launch(kernel, {CeilDiv(marchers * p.marches, kThreads), kThreads}, stream, p);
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
