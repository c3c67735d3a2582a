// Pooling for small windows that hardly overlap: a thread loads all that its results need at once.
//
// With nothing to share between results, all that counts is to have many loads in flight, from
// blocks that walk the array in order.

#include "pooling/gather.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 128;

struct Params {
  Gather gather;
  Divisor vectors, width, places, depth;  // A place is a vector of results in a plane.
  int planes;                             // Of results, in all volumes.

  Params(const Gather& g, int channel_vectors, int columns)
      : gather(g),
        vectors(channel_vectors),
        width(columns),
        places(channel_vectors * columns * g.height.results),
        depth(g.depth.results),
        planes(g.volumes * g.depth.results) {}
};

// N adjacent channels of a window whose sides are at most kSide. With kWhole, every window lies
// inside the input and is kSide high and wide.
template <typename T, int N, int kSide, int kPlanesAtOnce, bool kWhole>
class Window {
 public:
  using S = Sum<T>;

  Window() = default;
  __device__ Window(const Params& p, int plane, int place) {
    const Gather& g = p.gather;
    const auto [pixel, vector] = p.vectors.DivMod(place);
    const auto [h, w] = p.width.DivMod(pixel);
    const auto [volume, d] = p.depth.DivMod(plane);
    const auto taps = [](const Axis& axis, int result, int whole) {
      return kWhole ? Taps{result * axis.stride, whole} : axis.TapsOf<false>(result);
    };
    const Taps planes = taps(g.depth, d, g.depth.kernel), rows = taps(g.height, h, kSide),
               columns = taps(g.width, w, kSide);
    const unsigned z = volume * g.depth.sources + planes.first;
    const unsigned offset = rows.first * g.source_row + columns.first * g.channels + vector * N;
    first_ = reinterpret_cast<const char*>(
        ptx::Opaque(static_cast<const T*>(g.source) +
                    (uint64_t{z} * static_cast<unsigned>(g.source_plane) + offset)));
    planes_ = planes.count, rows_ = rows.count, columns_ = columns.count;
    divisor_ = kWhole ? g.divisor.As<S>() : g.PlaneDivisor<S>(h, w) * g.DepthDivisor<S>(d);
  }

  // Starts to load the next planes.
  __device__ void Load(const Gather& g) {
    if constexpr (sizeof(T) == 2 && kSide == 4 && kWhole) {
      if (g.channels == 1) return LoadInPairs(g);
    }
#pragma unroll
    for (int z = 0; z < kPlanesAtOnce; ++z, first_ += g.plane_bytes, --planes_) {
      const char* row = first_;
#pragma unroll
      for (int y = 0; y < kSide; ++y, row += g.row_bytes) {
        const int columns = ((kWhole && z == 0) || planes_ > 0) && y < rows_ ? columns_ : 0;
        const char* tap = row;
#pragma unroll
        for (int x = 0; x < kSide; ++x, tap += g.column_bytes) {
          Vector<T, N>& value = taps_[z * kSide + y][x] = {};
          if (x < columns) value = LoadTap(tap);
        }
      }
    }
  }

  __device__ void Add() {
#pragma unroll
    for (const auto& row : taps_) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        S sum = row[0][i];
#pragma unroll
        for (int x = 1; x < kSide; ++x) sum += row[x][i];
        sums_[i] += sum;
      }
    }
  }

  __device__ void Store(T* result) {
#pragma unroll
    for (S& sum : sums_) sum = Divide<T>(sum, divisor_);
    Vector<T, N>::From(sums_).Store(result);
  }

 private:
  // The smallest loads gain from a hint that their lines may be the first to leave the caches.
  __device__ static Vector<T, N> LoadTap(const char* tap) {
    if constexpr (sizeof(Vector<T, N>) == 2)
      return BitCast<Vector<T, N>>(__ldcs(reinterpret_cast<const uint16_t*>(tap)));
    return Vector<T, N>::Load(tap);
  }

  // Rows of four adjacent 16-bit taps take two loads, or three if they start in mid-word.
  __device__ void LoadInPairs(const Gather& g) {
    const char* row = first_;
#pragma unroll
    for (int y = 0; y < kSide; ++y, row += g.row_bytes) {
      const auto taps = reinterpret_cast<const uint16_t*>(row);
      const auto pair = [&](int x) { return __ldcs(reinterpret_cast<const uint32_t*>(taps + x)); };
      const bool is_odd = reinterpret_cast<uintptr_t>(row) & 2;
      uint32_t words[] = {pair(is_odd), 0}, last = 0;
      if (is_odd) {
        words[1] = __ldcs(taps), last = __ldcs(taps + 3);
      } else {
        words[1] = pair(2);
      }
      words[1] |= last << 16;
#pragma unroll
      for (int x = 0; x < kSide; ++x)
        taps_[y][x] = BitCast<Vector<T, N>>(static_cast<uint16_t>(words[x / 2] >> x % 2 * 16));
    }
    first_ += g.plane_bytes;
  }

  const char* first_;
  int planes_, rows_, columns_;
  S divisor_, sums_[N] = {};
  Vector<T, N> taps_[kPlanesAtOnce * kSide][kSide];
};

// A thread takes as many windows as make about 16 loads.
template <int N, int kSide, int kPlanesAtOnce>
constexpr int kWindows = N > 1 ? 1 : std::max(18 / (kPlanesAtOnce * kSide * kSide), 1);

template <typename T, int N, int kSide, int kPlanesAtOnce, bool kWhole>
__global__ void __launch_bounds__(kThreads) DirectKernel(const __grid_constant__ Params p) {
  constexpr int kCount = kWindows<N, kSide, kPlanesAtOnce>;
  const Gather& g = p.gather;
  // Flat windows are so little work that a thread takes one place in several planes, and finds it
  // once.
  Divisor::Result results[kCount];
  Window<T, N, kSide, kPlanesAtOnce, kWhole> windows[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    auto& [plane, place] = results[i] = p.places.DivMod(
        (kPlanesAtOnce == 1 ? blockIdx.x : blockIdx.x * kCount + i) * kThreads + threadIdx.x);
    if (kPlanesAtOnce == 1) plane = plane * kCount + i;
    windows[i] = {p, min(plane, p.planes - 1), place};
  }
  int planes = g.depth.most_taps;
#pragma unroll 1
  do {
#pragma unroll
    for (auto& window : windows) window.Load(g);
#pragma unroll
    for (auto& window : windows) window.Add();
  } while (kSide == 4 && --planes > 0);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto [plane, place] = results[i];
    if (plane < p.planes)
      windows[i].Store(static_cast<T*>(g.result) + (plane * g.result_plane + place * N));
  }
}

// The backward where no windows overlap, and all have one divisor: each result is one source,
// scaled, or zero. A thread writes kSpreadVectors vectors of one channel.
constexpr int kSpreadVectors = 2;

template <typename T>
__global__ void __launch_bounds__(kThreads) SpreadKernel(const __grid_constant__ Params p) {
  constexpr int N = kVectorSize<T>;
  const Gather& g = p.gather;
  const auto locate = [](const Axis& axis, int result) {
    const auto [window, offset] = axis.by_stride.DivMod(result + axis.pad_low);
    return offset < axis.kernel && window < axis.sources ? window : -1;
  };
  const int first = blockIdx.x * kThreads * kSpreadVectors + threadIdx.x,
            count = p.planes * p.places.value();
  T sources[kSpreadVectors][N] = {};
#pragma unroll
  for (int v = 0; v < kSpreadVectors; ++v) {
    const auto [plane, place] = p.places.DivMod(min(first + v * kThreads, count - 1));
    const auto [h, w] = p.width.DivMod(place);
    const auto [volume, d] = p.depth.DivMod(plane);
    const int z = locate(g.depth, d), y = locate(g.height, h);
    const T* const source =
        ptx::Opaque(static_cast<const T*>(g.source) +
                    (int64_t{volume} * g.depth.sources + z) * g.source_plane + y * g.source_row);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (const int x = locate(g.width, w * N + i); (x | y | z) >= 0) sources[v][i] = source[x];
    }
  }
#pragma unroll
  for (int v = 0; v < kSpreadVectors; ++v) {
    Sum<T> values[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = static_cast<Sum<T>>(sources[v][i]) * g.UniformWeight<Sum<T>>();
    const int index = first + v * kThreads;
    if (index < count)
      Vector<T>::From(values).Store(static_cast<T*>(g.result) + int64_t{index} * N);
  }
}

int LongestSide(const Gather& g) {
  return std::max({g.depth.most_taps, g.height.most_taps, g.width.most_taps});
}

template <typename T, int N, int kSide, int kPlanesAtOnce>
cudaError_t LaunchForward(const Gather& g, const Queue& queue) {
  const auto is_inside = [](const Axis& axis) {
    return axis.pad_low == 0 && (axis.output - 1) * axis.stride + axis.kernel <= axis.input;
  };
  const bool whole = is_inside(g.depth) && is_inside(g.height) && is_inside(g.width) &&
                     g.height.kernel == kSide && g.width.kernel == kSide;
  constexpr int kCount = kWindows<N, kSide, kPlanesAtOnce>;
  const Params p(g, g.channels / N, g.width.results);
  const int planes = kPlanesAtOnce == 1 ? RoundUp(p.planes, kCount) : p.planes;
  return Launch("sm80/small_disjoint",
                whole ? DirectKernel<T, N, kSide, kPlanesAtOnce, true>
                      : DirectKernel<T, N, kSide, kPlanesAtOnce, false>,
                {CeilDiv(planes * p.places.value(), kThreads * kCount), kThreads}, queue, p);
}

template <typename T>
cudaError_t LaunchTyped(const Gather& g, bool backward, const Queue& queue) {
  constexpr int N = kVectorSize<T>;
  if (backward) {
    const Params p(g, 1, g.width.results / N);
    return Launch("sm80/small_disjoint", SpreadKernel<T>,
                  {CeilDiv(p.planes * p.places.value(), kThreads * kSpreadVectors), kThreads},
                  queue, p);
  }
  const int side = LongestSide(g);
  const bool is_flat = g.depth.most_taps == 1 && g.volumes * g.depth.results >= 16;
  if (side == 4) return LaunchForward<T, 1, 4, 1>(g, queue);
  if (side == 3)
    return is_flat ? LaunchForward<T, 1, 3, 1>(g, queue) : LaunchForward<T, 1, 3, 3>(g, queue);
  if (g.MovesVectors<T>()) return LaunchForward<T, N, 2, 2>(g, queue);
  return is_flat ? LaunchForward<T, 1, 2, 1>(g, queue) : LaunchForward<T, 1, 2, 2>(g, queue);
}

}  // namespace

bool FitsSmallDisjoint(const AvgPool3dArgs& args) {
  const Gather g(args);
  if (args.type == DType::kFloat64 || args.CountResults() > (1 << 30) ||
      g.volumes * g.depth.sources > (1 << 30))
    return false;
  if (!args.backward) return LongestSide(g) <= 4;
  return std::ranges::all_of(args.axes,
                             [](const PoolAxis& axis) { return axis.kernel <= axis.stride; }) &&
         g.uniform && g.channels == 1 && g.result_row * SizeOf(args.type) % 16 == 0 &&
         AreAligned(16, g.result);
}

cudaError_t LaunchSmallDisjoint(const AvgPool3dArgs& args, const Queue& queue) {
  return DispatchFloat(args.type, [&]<typename T>() {
    if constexpr (sizeof(T) < 8) {
      return LaunchTyped<T>(Gather(args), args.backward, queue);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_ops::pooling
