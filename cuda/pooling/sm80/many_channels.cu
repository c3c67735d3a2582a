// Pooling for many channels, and for whatever the other kernels cannot take.
//
// A thread owns 16 bytes of channels (or one channel) at one (h, w) and marches along depth. It
// reads its box of each plane straight from global memory; neighbouring threads share those reads
// through L1, so each element leaves DRAM once.

#include "pooling/sm80/depth_sums.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kThreads = 256;
constexpr int kLookahead = 2;  // Planes.

struct Params {
  Gather gather;
  // A thread's index within a plane has these digits, fastest first, and then the patch's row.
  Divisor patch_channels, patch_width, patch_height, channel_patches, width_patches;
  Divisor plane_threads, marches;
  int march;
  int lookahead;
};

// Sums N adjacent elements over a box of each plane, kRows by kTaps taps at a time. Without
// kLoops that is the whole box, and all but the loads and the additions is worked out once.
template <typename T, int N, bool kBackward, int kTaps, bool kLoops, int kRows>
class PlaneBox {
 public:
  using S = Sum<T>;
  static constexpr int kSize = N;

  // `first` is the box's corner in plane 0. Planes up to `planes_end` will be summed.
  __device__ PlaneBox(const Gather& g, const T* first, Taps rows, Taps columns, int planes_end,
                      int lookahead)
      : g_(g),
        first_(reinterpret_cast<const char*>(first)),
        rows_(rows),
        columns_(columns),
        lookahead_(lookahead),
        prefetch_end_(
            ptx::Opaque(lookahead && rows.count && columns.count ? planes_end - lookahead : 0)),
        last_tap_(ptx::Opaque((rows.count - 1) * g.source_row + (columns.count - 1) * g.channels)) {
    if (kBackward) Weigh(0, 0);
  }

  __device__ static bool IsIdle() { return false; }

  __device__ void SumPlane(int z, S (&sums)[N]) {
    const char* const plane = first_ + static_cast<unsigned>(z) * g_.plane_bytes;
    if (z < prefetch_end_) Prefetch(plane + lookahead_ * g_.plane_bytes);
    if constexpr (kLoops) {
      SumChunks(plane, sums);
    } else {
      SumTaps(plane, rows_.count, columns_.count, sums);
    }
  }

 private:
  // Most taps are a neighbour's too, so few of a thread's loads in flight are new ones from DRAM.
  // Asking for a later plane makes up for that.
  __device__ void Prefetch(const char* plane) const {
    const char* const tap = plane + uint64_t{last_tap_} * sizeof(T);
    ptx::PrefetchToL2(tap);
    if (!kBackward && g_.height.stride > 1 && rows_.count > 1)
      ptx::PrefetchToL2(tap - g_.row_bytes);
  }

  __device__ void Weigh(int y0, int x0) {
#pragma unroll
    for (int y = 0; y < kRows; ++y) row_weights_[y] = g_.Weight<S>(g_.height, rows_.first + y0 + y);
#pragma unroll
    for (int x = 0; x < kTaps; ++x)
      column_weights_[x] = g_.Weight<S>(g_.width, columns_.first + x0 + x);
  }

  __device__ void SumChunks(const char* row, S (&sums)[N]) {
#pragma unroll
    for (S& sum : sums) sum = 0;
    S stretch[N] = {};
    int chunks = 0;
#pragma unroll 1
    for (int y = 0; y < rows_.count; y += kRows, row += kRows * g_.row_bytes) {
#pragma unroll 1
      for (int x = 0; x < columns_.count; x += kTaps) {
        if (kBackward && !g_.uniform) Weigh(y, x);
        S chunk[N];
        SumTaps(row + x * g_.column_bytes, rows_.count - y, columns_.count - x, chunk);
#pragma unroll
        for (int i = 0; i < N; ++i) stretch[i] += chunk[i];
        if (++chunks < kStretch) continue;
        chunks = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += stretch[i], stretch[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += stretch[i];
  }

  __device__ void SumTaps(const char* row, int rows, int columns, S (&sums)[N]) const {
    Vector<T, N> taps[kRows][kTaps] = {};
#pragma unroll
    for (int y = 0; y < kRows; ++y, row += g_.row_bytes) {
      const char* tap = row;
#pragma unroll
      for (int x = 0; x < kTaps; ++x, tap += g_.column_bytes) {
        if (y < rows && x < columns) taps[y][x] = Vector<T, N>::Load(tap);
      }
    }
#pragma unroll
    for (int tap = 0; tap < kRows * kTaps; ++tap) {
      const int y = tap / kTaps, x = tap % kTaps;
      const S weight = kBackward ? row_weights_[y] * column_weights_[x] : 1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const S term = weight * taps[y][x][i];
        sums[i] = tap == 0 ? term : sums[i] + term;
      }
    }
  }

  const Gather& g_;
  const char* first_;
  Taps rows_, columns_;
  int lookahead_, prefetch_end_;
  unsigned last_tap_;
  S row_weights_[kRows], column_weights_[kTaps];
};

template <typename T, int N, bool kBackward, int kTaps, bool kLoops, int kRows = kTaps>
__global__ void __launch_bounds__(kThreads, kLoops || kRows == 3 ? 2
                                            : kTaps > 1          ? 3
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
  using Box = PlaneBox<T, N, kBackward, kTaps, kLoops, kRows>;
  const int first = (column - volume * p.marches.value()) * p.march,
            end = min(first + p.march, g.depth.results);
  const Taps planes = g.depth.TapsOf<kBackward>(Taps{first, end - first});
  Box box(g, corner, rows, columns, planes.first + planes.count, p.lookahead);

  T* result = static_cast<T*>(g.result) + (volume * g.depth.results + first) * g.result_plane +
              (h * g.result_row + w * g.channels + c);
  const S factor = !kBackward ? g.PlaneDivisor<S>(h, w) : g.UniformWeight<S>();
  March<kBackward>(g, box, {first, end - first}, [&](int d, S(&sums)[N]) {
    const S divisor = factor * g.DepthDivisor<S>(d);
#pragma unroll
    for (S& sum : sums) sum = kBackward ? sum * factor : Divide<T>(sum, divisor);
    Vector<T, N>::From(sums).Store(result);
    result += g.result_plane;
  });
}

// The largest piece, of at most `most`, that cuts `total` nearly evenly.
int EvenPiece(int total, int most) { return CeilDiv(total, CeilDiv(total, most)); }

template <typename T, int N, bool kBackward>
cudaError_t LaunchTyped(const Gather& g, const Queue& queue) {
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
    if (taps == 3 && g.height.most_taps == 1) kernel = ColumnsKernel<T, N, kBackward, 3, false, 1>;
    if (taps == 1 && kBackward) kernel = ColumnsKernel<T, N, true, 1, false>;
  }
  // Along an upright image, the next plane is only a row away.
  p.lookahead = g.height.sources == 1 && g.depth.overlaps ? 1
                : overlaps || kBackward                   ? kLookahead
                                                          : 0;
  const int64_t marchers = g.volumes * p.plane_threads.value();
  p.march =
      ChooseMarch(g, marchers, ResidentBlocks(queue, kernel, kThreads) * kThreads, /*startup=*/0.5);
  p.marches = Divisor(CeilDiv(g.depth.results, p.march));
  return Launch("sm80/many_channels", kernel,
                {CeilDiv(marchers * p.marches.value(), kThreads), kThreads}, queue, p);
}

}  // namespace

cudaError_t LaunchManyChannels(const AvgPool3dArgs& args, const Queue& queue) {
  const Gather g(args);
  return DispatchFloat(args.type, [&]<typename T>() {
    constexpr int N = kVectorSize<T>;
    if (g.MovesVectors<T>()) {
      return args.backward ? LaunchTyped<T, N, true>(g, queue) : LaunchTyped<T, N, false>(g, queue);
    }
    return args.backward ? LaunchTyped<T, 1, true>(g, queue) : LaunchTyped<T, 1, false>(g, queue);
  });
}

}  // namespace jax_ops::pooling
