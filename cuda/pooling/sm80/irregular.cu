// Pooling by any windows, with nothing shared between results but addresses. It is for dilated and
// adaptive ones: the forward of small windows, and every backward.
//
// A thread owns one (h, w) of a few consecutive depths, and reads each result's box straight from
// global memory. It takes 16 bytes of channels, or else one channel of several volumes.

#include "pooling/irregular_axis.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256;
constexpr int kLongestMarch = 16;

struct Params {
  IrregularGather gather;
  Divisor vectors, width, places, marches;  // A place is a vector of results in a plane.
  int march;
  int64_t source_volume, result_volume;  // In elements.
};

template <typename T, int N, bool kBackward>
constexpr int kVolumes = N > 1                         ? 1
                         : sizeof(T) == 8              ? 2
                         : sizeof(T) == 2 && kBackward ? 16
                                                       : 8;

// A thread's elements at one place.
template <typename T, int N, bool kBackward>
struct Elements {
  static constexpr int kCount = N * kVolumes<T, N, kBackward>;
  Vector<T, N> vectors[kVolumes<T, N, kBackward>] = {};

  __device__ Sum<T> operator[](int i) const { return vectors[i / N][i % N]; }

  __device__ void Load(const T* first, int volumes, int64_t volume_size) {
#pragma unroll
    for (int v = 0; v < kVolumes<T, N, kBackward>; ++v, first += volume_size) {
      if (v == 0 || v < volumes) vectors[v] = Vector<T, N>::Load(first);
    }
  }

  __device__ static void Store(const Sum<T>* values, T* first, int volumes, int64_t volume_size) {
#pragma unroll
    for (int v = 0; v < kVolumes<T, N, kBackward>; ++v, first += volume_size) {
      if (v == 0 || v < volumes) Vector<T, N>::From(values + v * N).Store(first);
    }
  }
};

// Adds one plane's taps, from their corner. Backward, `weight` is the plane's.
template <typename T, int N, bool kBackward, int kCount = Elements<T, N, kBackward>::kCount>
__device__ void AddPlane(const Params& p, const T* corner, int volumes, Taps rows, Taps columns,
                         Sum<T> weight, Total<T> (&totals)[kCount]) {
  using S = Sum<T>;
  constexpr int kLoadsInFlight = kCount > 8 ? 1 : kBackward || N == 1 ? 2 : 4;
  const IrregularGather& g = p.gather;
#pragma unroll 1
  for (int y = 0; y < rows.count; ++y) {
    const int row = y * g.height.step;
    const S row_weight = kBackward ? weight * g.Weight<S>(g.height, rows.first + row) : 1;
#pragma unroll 1
    for (int x = 0; x < columns.count; x += kLoadsInFlight) {
      Elements<T, N, kBackward> taps[kLoadsInFlight];
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        if (load > 0 && x + load >= columns.count) break;
        taps[load].Load(corner + (row * g.source_row + (x + load) * g.width.step * g.channels),
                        volumes, p.source_volume);
      }
      S sums[kCount];
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        if (load > 0 && x + load >= columns.count) break;
        const int column = columns.first + (x + load) * g.width.step;
        const S tap_weight = kBackward ? row_weight * g.Weight<S>(g.width, column) : 1;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          sums[i] = (load > 0 ? sums[i] : -S{0}) + tap_weight * taps[load][i];
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
    }
  }
}

template <typename T, int N, bool kBackward>
__global__ void __launch_bounds__(
    kThreads, sizeof(T) == 8 || (N == 1 && sizeof(T) == 4) || (kBackward && sizeof(T) == 2) ? 3 : 4)
    IrregularKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  constexpr int kCount = Elements<T, N, kBackward>::kCount;
  const IrregularGather& g = p.gather;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t march = p.places.DivideWide(thread), group = p.marches.DivideWide(march);
  const int64_t volume = group * kVolumes<T, N, kBackward>;
  if (volume >= g.volumes) return;
  const int volumes = min(g.volumes - volume, int64_t{kVolumes<T, N, kBackward>});
  const int place = thread - march * p.places.value();
  const auto [pixel, vector] = p.vectors.DivMod(place);
  const auto [h, w] = p.width.DivMod(pixel);
  const Taps rows = g.height.TapsOf<kBackward>(h), columns = g.width.TapsOf<kBackward>(w);
  const T* const corner = static_cast<const T*>(g.source) + volume * p.source_volume +
                          (rows.first * g.source_row + columns.first * g.channels + vector * N);
  const S factor = kBackward ? g.UniformWeight<S>() : g.PlaneDivisor<S>(h, w);

  const int first = (march - group * p.marches.value()) * p.march;
  T* result = static_cast<T*>(g.result) + volume * p.result_volume +
              int64_t{first} * g.result_plane + place * N;
  Taps summed{0, 0};
  Total<T> totals[kCount] = {};
#pragma unroll 1
  for (int d = first; d < min(first + p.march, g.depth.results); ++d, result += g.result_plane) {
    // Backward, all the depths inside one adaptive window have the same box.
    if (const Taps planes = g.depth.TapsOf<kBackward>(d);
        planes.first != summed.first || planes.count != summed.count) {
      summed = planes;
#pragma unroll
      for (auto& total : totals) total = 0;
#pragma unroll 1
      for (int tap = 0; tap < planes.count; ++tap) {
        const int z = planes.first + tap * g.depth.step;
        AddPlane<T, N, kBackward>(p, corner + int64_t{z} * g.source_plane, volumes, rows, columns,
                                  kBackward ? factor * g.Weight<S>(g.depth, z) : 1, totals);
      }
    }
    const S divisor = kBackward ? 1 : factor * g.DepthDivisor<S>(d);
    S values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = kBackward ? totals[i] : Divide<T>(totals[i], divisor);
    Elements<T, N, kBackward>::Store(values, result, volumes, p.result_volume);
  }
}

template <typename T, int N, bool kBackward>
cudaError_t LaunchTyped(const IrregularGather& g, const Queue& queue) {
  const auto kernel = IrregularKernel<T, N, kBackward>;
  Params p{g, Divisor(g.channels / N), Divisor(g.width.results), Divisor(g.result_plane / N)};
  p.source_volume = int64_t{g.depth.sources} * g.source_plane;
  p.result_volume = int64_t{g.depth.results} * g.result_plane;
  const int64_t marchers = CeilDiv(g.volumes, kVolumes<T, N, kBackward>) * p.places.value();
  // As long as leaves several waves of blocks.
  const int64_t wave = int64_t{ResidentBlocks(queue, kernel, kThreads)} * kThreads;
  const int longest =
      std::clamp<int64_t>(marchers * g.depth.results / (4 * wave), 1, kLongestMarch);
  p.marches = Divisor(CeilDiv(g.depth.results, longest));
  p.march = CeilDiv(g.depth.results, p.marches.value());
  return Launch("sm80/irregular", kernel,
                {CeilDiv(marchers * p.marches.value(), kThreads), kThreads}, queue, p);
}

}  // namespace

cudaError_t LaunchIrregular(const AvgPool3dArgs& args, const Queue& queue) {
  const IrregularGather g(args);
  return DispatchFloat(args.type, [&]<typename T>() {
    constexpr int N = kVectorSize<T>;
    if (g.MovesVectors<T>())
      return args.backward ? LaunchTyped<T, N, true>(g, queue) : LaunchTyped<T, N, false>(g, queue);
    return args.backward ? LaunchTyped<T, 1, true>(g, queue) : LaunchTyped<T, 1, false>(g, queue);
  });
}

}  // namespace jax_ops::pooling
