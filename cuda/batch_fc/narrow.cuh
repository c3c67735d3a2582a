// What the narrow forward and backward share: a block owns a run of one layer's instances, keeps
// the weight in shared memory, and streams tiles of rows through two buffers.
#pragma once

#include "batch_fc/activation.cuh"
#include "batch_fc/row_copy.cuh"
#include "common/launch.cuh"

namespace jax_ops::batch_fc {

inline constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

// A tile's place in shared memory. One that the launch does not need has no pitch.
struct TilePlace {
  int offset = 0, pitch = 0;
  int bytes = 0;  // A second buffer follows the first.

  template <typename T>
  __device__ Tile<T> Get(int buffer = 0) const {
    return {reinterpret_cast<T*>(DynamicSharedMemory() + offset + buffer * bytes), pitch};
  }
};

struct Layout {
  TilePlace x, y;  // Backward, y is its gradient.
  TilePlace x_grad, weight, weight_transposed, bias;
  int bytes = 0;

  template <typename Product>
  TilePlace Take(int rows, int width, int buffers = 1) {
    // Products read whole blocks of 16 columns, which on the last row may pass the pitch.
    const int pitch = Product::Pitch(width),
              size = (rows * pitch + 16) * sizeof(typename Product::T);
    bytes += buffers * size;
    return {bytes - buffers * size, pitch, size};
  }

  template <typename Product>
  void TakeForwardParameters(const BatchFcArgs& args) {
    weight_transposed = Take<Product>(RoundUp(args.outputs, 16), args.inputs);
    bias = Take<Product>(2, RoundUp(args.outputs, 16));  // Two rows hold one in the sum type.
  }
};

struct NarrowParams : BatchFcArgs {
  RowCopy input_rows, output_rows;
  Divisor input_blocks, output_blocks, by_outputs;  // Blocks of 16 columns.
  int tile_rows;
  int runs;  // Blocks to a layer.
  int64_t run_rows;
  Layout layout;

  Grid grid() const { return {layers() * runs, kThreads, static_cast<size_t>(layout.bytes)}; }
};

// The block's instances.
struct Run {
  int64_t layer, first_row, rows;
  int index;

  __device__ explicit Run(const NarrowParams& p) {
    // With slots inside instances, blocks that run together share cache lines.
    layer = blockIdx.x % p.layers();
    index = blockIdx.x / p.layers();
    first_row = p.FirstRow(layer) + index * p.run_rows * p.RowStep();
    rows = min(p.run_rows, p.instances - index * p.run_rows);
  }

  __device__ int TileRows(const NarrowParams& p, int64_t done) const {
    return min(int64_t{p.tile_rows}, rows - done);
  }

  template <typename T>
  __device__ T* Rows(const NarrowParams& p, T* array, int width, int64_t done) const {
    return array + (first_row + done * p.RowStep()) * width;
  }
};

// All padding must be zero, and nothing writes to it later.
__device__ inline void ClearSharedMemory(int bytes) {
  for (int i = threadIdx.x * 16; i < bytes; i += kThreads * 16) {
    Vector<float>{}.Store(DynamicSharedMemory() + i);
  }
  __syncthreads();  // The zeros are written before anything else is.
}

// Loads those that the layout has room for.
template <typename T>
__device__ void LoadParameters(const NarrowParams& p, int64_t layer) {
  const Tile<T> plain = p.layout.weight.Get<T>(), transposed = p.layout.weight_transposed.Get<T>();
  const T* const weight = p.Parameter<T>(p.weight, layer, p.inputs * p.outputs);
#pragma unroll 8
  for (int index = threadIdx.x; index < p.inputs * p.outputs; index += kThreads) {
    const auto [i, o] = p.by_outputs.DivMod(index);
    const T value = weight[index];
    if (plain.pitch) *plain.At(i, o) = value;
    if (transposed.pitch) *transposed.At(o, i) = value;
  }
  if (p.layout.bias.pitch && p.bias.data && static_cast<int>(threadIdx.x) < p.outputs) {
    p.layout.bias.Get<Sum<T>>().data[threadIdx.x] =
        static_cast<Sum<T>>(p.Parameter<T>(p.bias, layer, p.outputs)[threadIdx.x]);
  }
}

// Shares rows * transpose(matrix) out among the warps, and calls `take(row, column, first, second)`
// for each pair of results that starts inside `width`.
template <typename Product, typename T, typename Take>
__device__ __forceinline__ void MultiplyTile(Tile<T> tile, int rows, int depth, Tile<T> matrix,
                                             int width, const Divisor& blocks, Take take) {
  const int items = (rows + 15) / 16u * blocks.value();
#pragma unroll 1
  for (int item = WarpIndex(); item < items; item += kWarps) {
    const auto [row_block, column_block] = blocks.DivMod(item);
    const int row0 = 16 * row_block, column0 = 16 * column_block;
    typename Product::Sums sums = {};
    Product::AddRowsByRows(sums, {tile.At(row0, 0), tile.pitch},
                           {matrix.At(column0, 0), matrix.pitch}, depth);
    Product::ForEachPair(sums, [&](int row, int column, Sum<T> first, Sum<T> second) {
      if (column0 + column < width) take(row0 + row, column0 + column, first, second);
    });
  }
}

template <typename T>
__device__ void StorePair(T* destination, Sum<T> first, Sum<T> second) {
  const Sum<T> pair[2] = {first, second};
  Vector<T, 2>::From(pair).Store(destination);
}

// Sizes the tiles and the runs. `lay_out(tile_rows)` gives the kernel's Layout.
template <typename Product, typename LayOut>
NarrowParams PlanNarrow(const BatchFcArgs& args, void (*kernel)(NarrowParams),
                        int blocks_per_multiprocessor, int64_t most_runs, LayOut lay_out) {
  constexpr int kSize = sizeof(typename Product::T);
  NarrowParams p{args,
                 RowCopy(kThreads, args.inputs * kSize, Product::Pitch(args.inputs) * kSize,
                         args.RowStep(), args.x, args.x_grad),
                 RowCopy(kThreads, args.outputs * kSize, Product::Pitch(args.outputs) * kSize,
                         args.RowStep(), args.y, args.y_grad),
                 Divisor(CeilDiv(args.inputs, 16)),
                 Divisor(CeilDiv(args.outputs, 16)),
                 Divisor(args.outputs)};
  const size_t budget = CurrentDevice().shared_bytes_per_block / blocks_per_multiprocessor - 1024;
  for (p.tile_rows = 512;; p.tile_rows /= 2) {
    p.layout = lay_out(p.tile_rows);
    const bool fits =
        p.layout.bytes <=
        static_cast<int>(p.tile_rows > 64 ? budget : CurrentDevice().shared_bytes_per_block);
    if (p.tile_rows == 16 || (fits && p.tile_rows / 2 < p.instances)) break;
  }
  // Loading the weight and filling the pipeline cost about two tiles.
  const int64_t resident = ResidentBlocks(kernel, kThreads, p.layout.bytes);
  const int64_t runs =
      CountRuns(CeilDiv(p.instances, p.tile_rows), p.layers(), resident, 2, most_runs);
  p.run_rows = RoundUp(CeilDiv(p.instances, runs), 32);
  p.runs = CeilDiv(p.instances, p.run_rows);
  return p;
}

}  // namespace jax_ops::batch_fc
