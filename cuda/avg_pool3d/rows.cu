// Pooling for few channels, and for large overlapping windows.
//
// A block owns a tile of result rows and marches along depth. A row is its W * C contiguous
// elements, so sums along depth and height are elementwise on rows: each thread does them for a few
// source columns, in registers. Those sums go through shared memory for the sum along the width.
// An element costs kD + kH + kW additions, not kD * kH * kW, and leaves DRAM once.

#include "avg_pool3d/march.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kShallow = 3, kDeep = 12;
constexpr int kThreads = 256, kBatch = 4;  // A thread's results come in batches.

// Large boxes take loops, and more registers for a longer memory.
bool IsLarge(const Gather& g) {
  return g.height.most_taps > kShallow || g.width_taps > kShallow ||
         (Remembers(g, kDeep) && !Remembers(g, kShallow));
}

struct Tiling {
  int rows, width;  // In results.
  int lanes;        // Threads to a row of sources.
  int threads, batches;
  // Zeros lie between the rows in shared memory, so that every result can take the same taps.
  int taps, margin, pitch;

  __host__ __device__ int Elements() const { return rows * pitch + margin; }
};

struct Params {
  Gather gather;
  Tiling tile;
  Divisor by_lanes, by_tile_row, by_channels;
  Divisor row_tiles, width_tiles, marches;
  int march;
  int64_t lookahead;  // In bytes.
};

// The first of a result's Tiling::taps sources, which may lie outside the row.
template <bool kBackward>
__device__ int FirstTap(const Params& p, int w) {
  const Axis& axis = p.gather.width;
  return kBackward ? axis.by_stride.Divide(w + axis.pad_low) - (p.tile.taps - 1)
                   : w * axis.stride - axis.pad_low;
}

// A thread's results in each plane, and their sums along the width.
template <typename T, bool kBackward, int kBatches, bool kLarge>
class Results {
 public:
  using S = Sum<T>;

  __device__ Results(const Params& p, int h0, int w0, int column0) : p_(p) {
    const Gather& g = p.gather;
#pragma unroll
    for (int i = 0; i < kBatches * kBatch; ++i) {
      if (i >= p.tile.batches * kBatch) break;
      const auto [y, column] = p.by_tile_row.DivMod(threadIdx.x + i * blockDim.x);
      const auto [x, channel] = p.by_channels.DivMod(column);
      const int h = h0 + y, w = w0 + x;
      const bool inside = y < p.tile.rows && h < g.height.results && w < g.width.results;
      const int first = FirstTap<kBackward>(p, w);
      sources_[i] = inside ? sizeof(S) * (p.tile.margin + y * p.tile.pitch + first * g.channels +
                                          channel - column0)
                           : 0;
      destinations_[i] = inside ? h * g.result_row + w0 * g.channels + column : -1;
      if (!kBackward) divisors_[i] = g.PlaneDivisor<S>(h, w);
      // With a stride, the first of the windows may end before this element.
      if (kBackward && w + g.width.pad_low - first * g.width.stride < g.width.kernel)
        has_first_ |= 1 << i;
    }
  }

  __device__ void Write(const S* tile, int d, T* plane) const {
    const int step = p_.gather.channels * sizeof(S), taps = p_.tile.taps;
    const S depth_divisor = p_.gather.DepthDivisor<S>(d);
#pragma unroll
    for (int first = 0; first < kBatches * kBatch; first += kBatch) {
      if (first > 0 && first >= p_.tile.batches * kBatch) break;
      const char* shifted = reinterpret_cast<const char*>(tile);
      const auto tap = [&](int i) {
        return *reinterpret_cast<const S*>(shifted + sources_[first + i]);
      };
      S sums[kBatch], totals[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        sums[i] = !kBackward || has_first_ >> (first + i) & 1 ? tap(i) : 0;
      const auto add_next_tap = [&] {
        shifted += step;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sums[i] += tap(i);
      };
      if constexpr (kLarge) {
        for (int x = 1; x < taps;) {
#pragma unroll 2
          for (const int stop = min(x + kStretch, taps); x < stop; ++x) add_next_tap();
#pragma unroll
          for (int i = 0; i < kBatch; ++i) totals[i] += sums[i], sums[i] = 0;
        }
      } else {
#pragma unroll
        for (int x = 1; x < kShallow; ++x) {
          if (x < taps) add_next_tap();
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        S sum = kLarge ? totals[i] + sums[i] : sums[i];
        if (!kBackward) sum = Divide<T>(sum, divisors_[first + i] * depth_divisor);
        if (destinations_[first + i] >= 0) plane[destinations_[first + i]] = static_cast<T>(sum);
      }
    }
  }

 private:
  const Params& p_;
  int sources_[kBatches * kBatch];       // In bytes.
  int destinations_[kBatches * kBatch];  // Negative for a result outside the tile.
  S divisors_[kBatches * kBatch];
  unsigned has_first_ = 0;
};

// A thread sums N source columns, which with kAligned move as one vector.
template <typename T, bool kBackward, int N, bool kAligned, bool kLarge>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8     ? 1
                                            : kLarge || N == 8 ? 2
                                                               : 3)
    RowsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  const Gather& g = p.gather;
  int block = blockIdx.x;
  const auto take = [&](const Divisor& base) {
    const auto [rest, digit] = base.DivMod(block);
    block = rest;
    return digit;
  };
  const int w0 = take(p.width_tiles) * p.tile.width, h0 = take(p.row_tiles) * p.tile.rows;
  const int d0 = take(p.marches) * p.march, d_end = min(d0 + p.march, g.depth.results);
  const int64_t volume = block;
  const int column0 = max(FirstTap<kBackward>(p, w0), 0) * g.channels / N * N;

  const auto [row, lane] = p.by_lanes.DivMod(threadIdx.x);
  const int column = column0 + lane * N;
  const bool has_row = row < p.tile.rows && h0 + row < g.height.results && column < g.source_row;
  const Taps rows = has_row ? g.height.TapsOf<kBackward>(h0 + row) : Taps{0, 0};
  const T* const corner = static_cast<const T*>(g.source) +
                          volume * g.depth.sources * g.source_plane +
                          (rows.first * g.source_row + column);
  using Box =
      PlaneBox<T, N, kBackward, kLarge ? (kAligned ? 6 : 4) : kShallow, 1, kLarge, kAligned>;
  DepthMarch<kBackward, Box, kLarge ? kDeep : kShallow> march(
      g, Box(g, corner, rows, {0, 1}, g.source_row - column), d0, d_end, p.lookahead);
  S column_weights[N];
#pragma unroll
  for (int i = 0; i < N; ++i)
    column_weights[i] =
        g.UniformWeight<S>() * g.Weight<S>(g.width, p.by_channels.Divide(column + i));

  // Two buffers, so that one barrier a step is enough.
  S* const tiles = reinterpret_cast<S*>(DynamicSharedMemory());
  for (int i = 4 * threadIdx.x; i < 2 * p.tile.Elements(); i += 4 * blockDim.x)
    Vector<S, 4>{}.Store(tiles + i);
  __syncthreads();  // The zeros are written before anything else is.

  const Results<T, kBackward, kLarge ? 1 : 2, kLarge> results(p, h0, w0, column0);
  T* plane = static_cast<T*>(g.result) + (volume * g.depth.results + d0) * g.result_plane;
  const int place = ptx::Opaque(has_row ? p.tile.margin + row * p.tile.pitch + lane * N : -1);
  for (int d = d0; d < d_end; ++d, plane += g.result_plane) {
    S sums[N];
    march.Sum(d, sums);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= kBackward ? column_weights[i] : 1;
    S* const tile = tiles + (d & 1) * p.tile.Elements();
    if (place >= 0) Vector<S, N>::From(sums).Store(tile + place);
    __syncthreads();  // This plane's row sums are written, and the last plane's have been read.
    results.Write(tile, d, plane);
  }
}

// The cheapest tiling for threads that take `vector` columns. It has no rows if none fits.
Tiling ChooseTiling(const Gather& g, bool backward, int vector, int sum_bytes) {
  const int taps = g.width_taps;
  const int64_t margin = RoundUp((taps + int64_t{1}) * g.channels, 4);
  Tiling best{};
  double best_cost = kInfinity<double>;
  for (int pieces = 1; pieces <= g.width.results; pieces += CeilDiv(pieces, 4)) {
    const int width = CeilDiv(g.width.results, pieces);
    // Unless a tile spans the row, its first column is rounded down to a whole vector.
    const int64_t columns =
        pieces == 1 ? g.source_row
                    : (g.width.Reach(width, backward) + backward) * g.channels + vector - 1;
    const int64_t lanes = CeilDiv(columns, vector), pitch = lanes * vector + margin;
    for (int batches = 1; batches <= (IsLarge(g) ? 1 : 2); ++batches) {
      const int64_t items = int64_t{width} * g.channels, most_items = kThreads * batches * kBatch;
      const int64_t room = (int64_t{24} * 1024 / sum_bytes - margin) / pitch;
      const int most_rows =
          std::min({kThreads / lanes, most_items / items, std::max<int64_t>(room, 0)});
      if (most_rows == 0) continue;
      const int row_tiles = CeilDiv(g.height.results, most_rows),
                rows = CeilDiv(g.height.results, row_tiles);
      const int threads =
          RoundUp(std::max(rows * lanes, CeilDiv(rows * items, batches * kBatch)), 32);
      const double cost = 1.0 * CeilDiv(g.width.results, width) * row_tiles *
                          (threads * (1 + 0.4 * batches) +
                           0.25 * lanes * g.height.Reach(rows, backward) + 4 * rows);
      if (cost >= best_cost) continue;
      best_cost = cost;
      best = {rows,    width, static_cast<int>(lanes),  threads,
              batches, taps,  static_cast<int>(margin), static_cast<int>(pitch)};
    }
  }
  return best;
}

template <typename T, bool kBackward>
cudaError_t LaunchTyped(const Gather& g, cudaStream_t stream) {
  const auto fits = [&](int vector) {
    return g.source_row % vector == 0 &&
           AreAligned(std::min<int>(16, vector * sizeof(T)), g.source);
  };
  int vector = 4;
  auto kernel = fits(4) ? RowsKernel<T, kBackward, 4, true, false>
                        : RowsKernel<T, kBackward, 4, false, false>;
  if (IsLarge(g)) {
    kernel = fits(4) ? RowsKernel<T, kBackward, 4, true, true>
                     : RowsKernel<T, kBackward, 4, false, true>;
  } else if constexpr (sizeof(T) == 2) {
    if (fits(8) && 1 && ChooseTiling(g, kBackward, 8, 4).rows > 0)
      vector = 8, kernel = RowsKernel<T, kBackward, 8, true, false>;
  }
  const Tiling tile = ChooseTiling(g, kBackward, vector, sizeof(Sum<T>));
  Params p{g,
           tile,
           Divisor(tile.lanes),
           Divisor(tile.width * g.channels),
           Divisor(g.channels),
           Divisor(CeilDiv(g.height.results, tile.rows)),
           Divisor(CeilDiv(g.width.results, tile.width))};
  const size_t shared_bytes = 2 * tile.Elements() * sizeof(Sum<T>);
  const int64_t marchers = g.volumes * p.row_tiles.value() * p.width_tiles.value();
  p.march = ChooseMarch(g, marchers, ResidentBlocks(kernel, tile.threads, shared_bytes));
  p.marches = Divisor(CeilDiv(g.depth.results, p.march));
  p.lookahead = kLookahead * g.plane_bytes;
  return Launch(kernel, {marchers * p.marches.value(), tile.threads, shared_bytes}, stream, p);
}

}  // namespace

bool FitsRows(const AvgPool3dArgs& args) {
  const Gather g(args);
  // A block needs a plane large enough to keep a warp busy.
  return ChooseTiling(g, args.backward, 4, SizeOf(SumType(args.type))).rows > 0 &&
         std::max(g.source_plane, g.result_plane) >= 96;
}

cudaError_t LaunchRows(const AvgPool3dArgs& args, cudaStream_t stream) {
  const Gather g(args);
  return DispatchFloat(args.type, [&]<typename T>() {
    return args.backward ? LaunchTyped<T, true>(g, stream) : LaunchTyped<T, false>(g, stream);
  });
}

}  // namespace jax_ops::pooling
