// Pooling for few channels, and for large overlapping windows.
//
// A block owns a tile of result rows and marches along depth. A row is its W * C contiguous
// elements, so sums along depth and height are elementwise on rows: each thread does them for four
// source columns, in registers. Those sums go through shared memory for the sum along the width.
// An element costs kH + kW additions, not kD * kH * kW, and leaves DRAM once.

#include "avg_pool3d/gather.cuh"

namespace jax_ops::pooling {
namespace {

constexpr int kColumns = 4;    // Source columns that a thread sums.
constexpr int kLookahead = 2;  // Planes.
constexpr int kShallow = 3, kDeep = 12;

// Results that a thread writes for each plane. A strided backward has more of them than sources.
constexpr int ItemsPerThread(bool backward, bool deep) { return backward && !deep ? 8 : 4; }

// Deep windows have tall halos too, so they get the largest tiles that their registers allow.
constexpr int MaxThreads(bool deep, int element_bytes) {
  return deep && element_bytes < 8 ? 512 : 256;
}

struct Tiling {
  int rows, width;  // In results.
  int lanes;        // Threads to a row of sources.
  int threads;
};

struct Params {
  Gather gather;
  Tiling tile;
  Divisor by_lanes, by_tile_row, by_channels;
  int row_tiles, width_tiles, march, marches;
};

// With kAligned a thread's columns are adjacent and move as one vector; otherwise they are `lanes`
// apart, so that single elements still coalesce.
template <typename T, bool kBackward, bool kAligned, int kDepth>
__global__ void __launch_bounds__(MaxThreads(kDepth == kDeep, sizeof(T)),
                                  kDepth == kDeep || sizeof(T) == 8 ? 1
                                  : kBackward && !kAligned          ? 2
                                                                    : 3)
    RowsKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  constexpr int kItems = ItemsPerThread(kBackward, kDepth == kDeep);
  constexpr bool kLong = kDepth == kDeep;
  constexpr int kRowsInFlight = kLong ? 4 : 3;
  const Gather& g = p.gather;
  unsigned block = blockIdx.x;
  const auto take = [&](unsigned base) {
    const int digit = block % base;
    block /= base;
    return digit;
  };
  const int w0 = take(p.width_tiles) * p.tile.width, h0 = take(p.row_tiles) * p.tile.rows;
  const int d0 = take(p.marches) * p.march, d_end = min(d0 + p.march, g.depth.results);
  const int64_t volume = block;
  const int column0 = g.width.TapsOf<kBackward>(w0).first * g.channels / kColumns * kColumns;
  const int pitch = p.tile.lanes * kColumns;

  // First stage: this thread's row and columns.
  const auto [row, lane] = p.by_lanes.DivMod(threadIdx.x);
  const int offset = kAligned ? lane * kColumns : lane, spacing = kAligned ? 1 : p.tile.lanes;
  const int columns_left = g.source_row - column0 - offset;
  const bool has_row = row < p.tile.rows && h0 + row < g.height.results;
  const Taps rows = has_row && columns_left > 0 ? g.height.TapsOf<kBackward>(h0 + row) : Taps{0, 0};
  const T* const box = static_cast<const T*>(g.source) + volume * g.depth.sources * g.source_plane +
                       (rows.first * g.source_row + column0 + offset);
  const Taps last_planes = g.depth.TapsOf<kBackward>(d_end - 1);
  const auto add_plane = [&](int z, S plane_weight, S(&sums)[kColumns]) {
    const T* source = box + int64_t{z} * g.source_plane;
    if (z + kLookahead < last_planes.first + last_planes.count) {
      // The barrier in each step leaves too few loads in flight, so ask for a later plane now.
      const T* const later = source + int64_t{kLookahead} * g.source_plane;
      if (rows.count > 0) ptx::PrefetchToL2(later + (rows.count - 1) * g.source_row);
      if (rows.count > 1) ptx::PrefetchToL2(later + (rows.count / 2 - 1) * g.source_row);
    }
    S stretch[kColumns] = {};
#pragma unroll 1
    for (int y0 = 0; y0 < rows.count; y0 += kRowsInFlight) {
      Vector<T, kAligned ? kColumns : 1> taps[kRowsInFlight][kAligned ? 1 : kColumns] = {};
#pragma unroll
      for (int y = 0; y < kRowsInFlight; ++y, source += g.source_row) {
#pragma unroll
        for (int i = 0; i < (kAligned ? 1 : kColumns); ++i) {
          if (y0 + y < rows.count && i * spacing < columns_left) {
            taps[y][i] = taps[y][i].Load(source + i * spacing);
          }
        }
      }
#pragma unroll
      for (int y = 0; y < kRowsInFlight; ++y) {
        const S weight = plane_weight *
                         g.Weight<kBackward, S>(g.height, rows.first + min(y0 + y, rows.count - 1));
#pragma unroll
        for (int i = 0; i < kColumns; ++i)
          stretch[i] += weight * (kAligned ? taps[y][0][i] : taps[y][i][0]);
      }
      if (kLong && y0 % kStretch == 0) MoveInto(sums, stretch);
    }
    MoveInto(sums, stretch);
  };
  // Backward, dividing here costs less than it would for each result.
  S column_weights[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    const int w = p.by_channels.Divide(column0 + offset + i * spacing);
    column_weights[i] =
        g.uniform ? 1 / static_cast<S>(g.divisor) : g.Weight<kBackward, S>(g.width, w);
  }

  // Second stage: this thread's results. One that is outside the tile has no destination.
  Taps items[kItems];
  int destinations[kItems];
  S divisors[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const auto [y, column] = p.by_tile_row.DivMod(threadIdx.x + i * blockDim.x);
    const auto [x, channel] = p.by_channels.DivMod(column);
    const bool inside = y < p.tile.rows && h0 + y < g.height.results && w0 + x < g.width.results;
    const Taps taps = g.width.TapsOf<kBackward>(inside ? w0 + x : w0);
    items[i] = {y * pitch + taps.first * g.channels + channel - column0, inside ? taps.count : 0};
    destinations[i] = inside ? (h0 + y) * g.result_row + w0 * g.channels + column : -1;
    divisors[i] = g.PlaneDivisor<kBackward, S>(h0 + y, w0 + x);
  }

  T* result = static_cast<T*>(g.result) + (volume * g.depth.results + d0) * g.result_plane;
  DepthMarch<kBackward, S, kColumns, kDepth> march;
  for (int d = d0; d < d_end; ++d, result += g.result_plane) {
    S sums[kColumns];
    march.Sum(g, d, add_plane, sums);
    // Two buffers, so that one barrier a step is enough.
    S* const tile = reinterpret_cast<S*>(DynamicSharedMemory()) + (d & 1) * p.tile.rows * pitch;
    if (has_row) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (kBackward) sums[i] *= column_weights[i];
        if (!kAligned) tile[row * pitch + offset + i * spacing] = sums[i];
      }
      if (kAligned) Vector<S, kColumns>::From(sums).Store(tile + row * pitch + offset);
    }
    __syncthreads();  // This plane's row sums are written, and the last plane's have been read.

    S totals[kItems] = {}, stretch[kItems] = {};
    const S* shifted = tile;
#pragma unroll 1
    for (int x = 0; x < g.width.most_taps; ++x, shifted += g.channels) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (x < items[i].count) stretch[i] += shifted[items[i].first];
      }
      if (kLong && x % kStretch == kStretch - 1) MoveInto(totals, stretch);
    }
    MoveInto(totals, stretch);
    const S depth_divisor = g.DepthDivisor<kBackward, S>(d);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (destinations[i] < 0) continue;
      result[destinations[i]] =
          static_cast<T>(kBackward ? totals[i] : Divide<T>(totals[i], divisors[i] * depth_divisor));
    }
  }
}

// Whether the box needs the variant with more registers: for a longer memory, or longer sums.
bool IsDeep(const Gather& g) {
  return (g.depth.overlaps && kShallow < g.depth.most_taps && g.depth.most_taps <= kDeep) ||
         std::max(g.height.most_taps, g.width.most_taps) > kStretch;
}

// The tiling that wastes the fewest threads and reads the least halo. No rows if none fits.
Tiling ChooseTiling(const Gather& g, bool backward, int element_bytes) {
  const int items = ItemsPerThread(backward, IsDeep(g));
  const int most_threads = MaxThreads(IsDeep(g), element_bytes);
  Tiling best{};
  double best_cost = kInfinity<double>;
  for (int pieces = 1; pieces <= g.width.results; pieces += CeilDiv(pieces, 4)) {
    const int width = CeilDiv(g.width.results, pieces);
    // Unless a tile spans the row, its first column is rounded down to a whole vector.
    const int64_t columns =
        pieces == 1 ? g.source_row : g.width.Reach(width, backward) * g.channels + kColumns - 1;
    const int64_t lanes = CeilDiv(columns, kColumns);
    const int64_t row_threads = std::max<int64_t>(lanes, CeilDiv(width * g.channels, items));
    if (row_threads > most_threads) continue;
    const int row_tiles = CeilDiv(g.height.results, most_threads / row_threads);
    const int rows = CeilDiv(g.height.results, row_tiles);
    const int threads = RoundUp(rows * row_threads, 32);
    const double cost = 1.0 * CeilDiv(g.width.results, width) * row_tiles *
                        (threads + 0.25 * lanes * g.height.Reach(rows, backward) + 4 * rows);
    if (cost < best_cost) best = {rows, width, static_cast<int>(lanes), threads}, best_cost = cost;
  }
  return best;
}

template <typename T, bool kBackward>
cudaError_t LaunchTyped(const Gather& g, cudaStream_t stream) {
  const Tiling tile = ChooseTiling(g, kBackward, sizeof(T));
  Params p{g,
           tile,
           Divisor(tile.lanes),
           Divisor(tile.width * g.channels),
           Divisor(g.channels),
           CeilDiv(g.height.results, tile.rows),
           CeilDiv(g.width.results, tile.width)};
  const bool aligned =
      g.source_row % kColumns == 0 && AreAligned(alignof(Vector<T, kColumns>), g.source);
  void (*kernel)(Params) = aligned ? RowsKernel<T, kBackward, true, kShallow>
                                   : RowsKernel<T, kBackward, false, kShallow>;
  if (IsDeep(g)) {
    kernel =
        aligned ? RowsKernel<T, kBackward, true, kDeep> : RowsKernel<T, kBackward, false, kDeep>;
  }
  const size_t shared_bytes = 2 * tile.rows * tile.lanes * kColumns * sizeof(Sum<T>);
  const int64_t marchers = g.volumes * p.row_tiles * p.width_tiles;
  p.march = ChooseMarch(g, marchers, ResidentBlocks(kernel, tile.threads, shared_bytes));
  p.marches = CeilDiv(g.depth.results, p.march);
  return Launch(kernel, {marchers * p.marches, tile.threads, shared_bytes}, stream, p);
}

}  // namespace

bool FitsRows(const AvgPool3dArgs& args) {
  const Gather g(args);
  // A block needs a plane large enough to keep a warp busy.
  return ChooseTiling(g, args.backward, SizeOf(args.type)).rows > 0 &&
         std::max(g.source_plane, g.result_plane) >= 96;
}

cudaError_t LaunchRows(const AvgPool3dArgs& args, cudaStream_t stream) {
  const Gather g(args);
  return DispatchFloat(args.type, [&]<typename T>() {
    return args.backward ? LaunchTyped<T, true>(g, stream) : LaunchTyped<T, false>(g, stream);
  });
}

}  // namespace jax_ops::pooling
