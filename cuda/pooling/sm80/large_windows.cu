// The forward for large windows that hardly overlap, as in video heads and global pooling.
//
// There are too few outputs for a thread each, so a team of threads, and if need be several
// blocks, share one window. Each element is read about once.

#include "common/reduce.cuh"
#include "pooling/irregular_axis.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

template <typename G>
struct Params {
  G gather;
  int64_t windows;  // Over all volumes.
  int splits;
  void* split_sums;
  // A team is `lanes` vectors of channels by `sharers` threads that divide the window's taps.
  int lanes, sharers, channel_tiles;
  Divisor volume_windows, volume_teams;
  Divisor by_width, by_height;  // The most taps.
};

struct Window {
  int64_t first_source;  // In elements.
  Taps planes, rows, columns;
  double divisor;

  // `place` counts the results of one plane.
  template <typename G>
  __device__ Window(const G& g, int64_t volume, int d, int place) {
    const int h = place / g.width.results, w = place % g.width.results;
    planes = g.depth.template TapsOf<false>(d), rows = g.height.template TapsOf<false>(h);
    columns = g.width.template TapsOf<false>(w);
    first_source = (volume * g.depth.sources + planes.first) * g.source_plane +
                   (rows.first * g.source_row + columns.first * g.channels);
    divisor = g.uniform ? g.divisor.wide : g.template PlaneDivisor<double>(h, w) * g.depth.Count(d);
  }

  // `index` counts the windows of all volumes.
  template <typename G>
  __device__ static Window At(const G& g, int64_t index) {
    const int places = g.height.results * g.width.results;
    const int64_t plane = index / places, volume = plane / g.depth.results;
    return Window(g, volume, plane - volume * g.depth.results, index - plane * places);
  }
};

// Adds every `sharers`-th tap of the window, from `sharer` on, for N channels.
template <typename G, typename T, int N>
__device__ void AddTaps(const Params<G>& p, const Window& window, const T* source, int sharer,
                        int sharers, Total<T> (&sums)[N]) {
  constexpr int kLoads = 2 * kLoadsInFlight;
  const G& g = p.gather;
  const int plane_taps = p.by_width.value() * p.by_height.value();
  const int planes_at_once = max(1, (1 << 30) / plane_taps);  // So that a tap's index has 32 bits.
  for (int z0 = 0; z0 < window.planes.count; z0 += planes_at_once) {
    const int planes = min(planes_at_once, window.planes.count - z0), count = planes * plane_taps;
    // Windows that share a plane come to it at the same time, and so share its lines in L1.
    const int turn = window.planes.first % planes;
    for (int first = sharer; first < count; first += kLoads * sharers) {
      Vector<T, N> taps[kLoads] = {};
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int tap = first + load * sharers;
        const auto [row, x] = p.by_width.DivMod(tap);
        const auto [step, y] = p.by_height.DivMod(row);
        const int z = z0 + step - turn + (step < turn ? planes : 0);
        if (tap < count && x < window.columns.count && y < window.rows.count) {
          taps[load] = Vector<T, N>::Load(
              source + int64_t{z * g.depth.step} * g.source_plane +
              (y * g.height.step * g.source_row + x * g.width.step * g.channels));
        }
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
#pragma unroll
        for (int t = 0; t < kLoads; t += 4)
          sums[i] += (taps[t][i] + taps[t + 1][i]) + (taps[t + 2][i] + taps[t + 3][i]);
      }
    }
  }
}

// The same for one channel and whole planes, where the window is one contiguous run.
template <typename T>
__device__ Total<T> SumRun(const Gather& g, const Window& window, int sharer, int sharers) {
  constexpr int N = kVectorSize<T>;
  const T* const run = static_cast<const T*>(g.source) + window.first_source;
  const int skew = reinterpret_cast<uintptr_t>(run) / sizeof(T) % N;
  const Span<N> span{skew, skew + window.planes.count * g.source_plane, true};
  Total<T> sums[kLoadsInFlight] = {};
  for (int first = sharer * N; first < span.end; first += kLoadsInFlight * sharers * N) {
    Vector<T> taps[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      taps[load] = span.Load(run - skew, first + load * sharers * N);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      Sum<T> sum = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) sum += taps[load][i];
      sums[load] += sum;
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <typename G, typename T, int N, bool kContiguous>
__global__ void __launch_bounds__(kThreads, 2) WindowsKernel(const __grid_constant__ Params<G> p) {
  using S = Total<T>;
  __shared__ S partial[N][kThreads];
  const G& g = p.gather;
  const int team_size = p.lanes * p.sharers, split = blockIdx.x % p.splits;
  const int64_t team =
      int64_t{blockIdx.x / p.splits} * (kThreads / team_size) + threadIdx.x / team_size;
  // Windows vary faster than channels, so that a block has the ones that overlap.
  const int64_t volume = p.volume_teams.DivideWide(team);
  const auto [channel_tile, in_volume] =
      p.volume_windows.DivMod(team - volume * p.volume_teams.value());
  const int64_t index = volume * p.volume_windows.value() + in_volume;
  const int channel = (channel_tile * p.lanes + threadIdx.x % p.lanes) * N;
  const int sharer = threadIdx.x % team_size / p.lanes;
  const bool active = index < p.windows && channel < g.channels;

  const Window window = Window::At(g, active ? index : 0);
  S sums[N] = {};
  if (active) {
    const int rank = split * p.sharers + sharer, ranks = p.splits * p.sharers;
    if constexpr (kContiguous) {
      sums[0] = SumRun<T>(g, window, rank, ranks);
    } else {
      AddTaps(p, window, static_cast<const T*>(g.source) + window.first_source + channel, rank,
              ranks, sums);
    }
  }
  for (int half = p.sharers / 2; half > 0; half /= 2) {
    if (half <= sharer && sharer < 2 * half) {
#pragma unroll
      for (int i = 0; i < N; ++i) partial[i][threadIdx.x] = sums[i];
    }
    __syncthreads();  // The upper half's sums are written. Each slot is written only once.
    if (sharer < half) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += partial[i][threadIdx.x + half * p.lanes];
    }
  }
  if (!active || sharer != 0) return;
  const int64_t output = index * g.channels + channel;
  Sum<T> means[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (p.splits > 1) static_cast<Sum<T>*>(p.split_sums)[(output + i) * p.splits + split] = sums[i];
    means[i] = Divide<T>(sums[i], window.divisor);
  }
  if (p.splits == 1) Vector<T, N>::From(means).Store(static_cast<T*>(g.result) + output);
}

// For windows that overlap only along a short depth: a block takes every depth of one place, and
// sums each plane once. A team is one plane's `lanes` threads.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 4)
    PlanesKernel(const __grid_constant__ Params<Gather> p) {
  __shared__ Total<T> plane_sums[N][kThreads];
  const Gather& g = p.gather;
  const int places = g.height.results * g.width.results, z = threadIdx.x / p.lanes;
  const int channel = (blockIdx.x % p.channel_tiles * p.lanes + threadIdx.x % p.lanes) * N;
  const int place = blockIdx.x / p.channel_tiles % places;
  const int64_t volume = blockIdx.x / p.channel_tiles / places;
  Total<T> sums[N] = {};
  if (z < g.depth.sources && channel < g.channels) {
    Window plane(g, volume, 0, place);  // The first window starts in plane 0.
    plane.planes = {0, 1};
    AddTaps(p, plane,
            static_cast<const T*>(g.source) + plane.first_source + int64_t{z} * g.source_plane +
                channel,
            0, 1, sums);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) plane_sums[i][threadIdx.x] = sums[i];
  __syncthreads();  // Every plane's sums are written.
  for (int d = z; d < g.depth.results && channel < g.channels; d += blockDim.x / p.lanes) {
    const Window window(g, volume, d, place);
    Sum<T> means[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Total<T> sum = 0;
#pragma unroll 1
      for (int tap = 0; tap < window.planes.count; ++tap)
        sum += plane_sums[i][(window.planes.first + tap) * p.lanes + threadIdx.x % p.lanes];
      means[i] = Divide<T>(sum, window.divisor);
    }
    const int64_t index = (volume * g.depth.results + d) * places + place;
    Vector<T, N>::From(means).Store(static_cast<T*>(g.result) + index * g.channels + channel);
  }
}

// A warp adds the splits of one output.
template <typename G, typename T>
__global__ void __launch_bounds__(kThreads) MergeKernel(const __grid_constant__ Params<G> p) {
  using S = Sum<T>;
  const G& g = p.gather;
  const int64_t output = int64_t{blockIdx.x} * (kThreads / kWarpSize) + WarpIndex();
  const bool active = output < p.windows * g.channels;
  Total<T> sum = 0;
  for (int split = LaneIndex(); active && split < p.splits; split += kWarpSize) {
    sum += static_cast<const S*>(p.split_sums)[output * p.splits + split];
  }
  sum = LaneSum(sum);
  if (!active || LaneIndex() != 0) return;
  static_cast<T*>(g.result)[output] =
      static_cast<T>(Divide<T>(sum, Window::At(g, output / g.channels).divisor));
}

template <typename T, int N, bool kContiguous, typename G>
cudaError_t LaunchTyped(const G& g, const AvgPool3dArgs& args, const Queue& queue) {
  constexpr bool kIsRegular = std::is_same_v<G, Gather>;
  Params<G> p{g, g.volumes * g.depth.results * g.height.results * g.width.results, args.splits,
              args.split_sums};
  p.by_width = Divisor(g.width.most_taps);
  p.by_height = Divisor(g.height.most_taps);
  const int vectors = g.channels / N;
  for (p.lanes = 1; p.lanes < std::min(vectors, kWarpSize);) p.lanes *= 2;
  if constexpr (N > 1 && kIsRegular) {
    if (g.depth.overlaps && p.splits == 1 && g.depth.sources <= 32 && vectors >= 8 &&
        g.height.most_taps * g.width.most_taps <= 256) {
      while (p.lanes * g.depth.sources > kThreads) p.lanes /= 2;
      p.channel_tiles = CeilDiv(vectors, p.lanes);
      return Launch("sm80/large_windows", PlanesKernel<T, N>,
                    {p.windows / g.depth.results * p.channel_tiles,
                     RoundUp(p.lanes * g.depth.sources, kWarpSize)},
                    queue, p);
    }
  }
  p.channel_tiles = CeilDiv(vectors, p.lanes);
  const int64_t teams = p.windows * p.channel_tiles;
  if (teams / g.volumes > INT_MAX)
    return (kIsRegular ? LaunchManyChannels : LaunchIrregular)(args, queue);
  p.volume_windows = Divisor(p.windows / g.volumes), p.volume_teams = Divisor(teams / g.volumes);
  // More sharers while the GPU is not full, a warp's loads are not coalesced, or a thread's sum
  // is long enough to drift; but each needs enough loads to be worth starting.
  const auto kernel = WindowsKernel<G, T, N, kContiguous>;
  const int64_t resident = int64_t{ResidentBlocks(queue, kernel, kThreads)} * kThreads;
  double loads = 1.0 * g.depth.most_taps * g.height.most_taps * g.width.most_taps / p.splits;
  if (kContiguous) loads /= kVectorSize<T>;
  for (p.sharers = 1; p.lanes * p.sharers < kThreads && loads > kLoadsInFlight; loads /= 2) {
    const int team_size = p.lanes * p.sharers;
    if (teams * team_size * p.splits >= 2 * resident && team_size >= 16 && loads <= 128) break;
    p.sharers *= 2;
  }
  const int64_t blocks = CeilDiv(teams, kThreads / (p.lanes * p.sharers)) * p.splits;
  const cudaError_t error = Launch("sm80/large_windows", kernel, {blocks, kThreads}, queue, p);
  if (error || p.splits == 1) return error;
  return Launch("sm80/merge_splits", MergeKernel<G, T>,
                {CeilDiv(p.windows * g.channels, kThreads / kWarpSize), kThreads}, queue, p);
}

template <typename G>
cudaError_t LaunchByTaps(const G& g, const AvgPool3dArgs& args, const Queue& queue) {
  return DispatchFloat(args.type, [&]<typename T>() {
    return g.template MovesVectors<T>() ? LaunchTyped<T, kVectorSize<T>, false>(g, args, queue)
                                        : LaunchTyped<T, 1, false>(g, args, queue);
  });
}

}  // namespace

cudaError_t LaunchLargeWindows(const AvgPool3dArgs& args, const Queue& queue) {
  if (!args.IsRegular()) return LaunchByTaps(IrregularGather(args), args, queue);
  const Gather g(args);
  const auto spans = [](const Axis& axis) {
    return axis.results == 1 && axis.TapsOf<false>(0).count == axis.sources;
  };
  const bool contiguous = g.channels == 1 && spans(g.height) && spans(g.width) &&
                          int64_t{g.depth.most_taps} * g.source_plane < (1 << 30);
  if (!contiguous) return LaunchByTaps(g, args, queue);
  return DispatchFloat(args.type,
                       [&]<typename T>() { return LaunchTyped<T, 1, true>(g, args, queue); });
}

}  // namespace jax_ops::pooling
