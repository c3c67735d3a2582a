// batch_fc for weights of any size, as plain tiled matrix products.
//
// A block owns 64x64 results. These kernels exist so that implementation="cuda" is right for every
// shape; XLA's own matrix product is faster here, and implementation=None goes to it.

#include "batch_fc/activation.cuh"
#include "batch_fc/warp_product.cuh"
#include "common/launch.cuh"

namespace jax_ops {
namespace batch_fc {
namespace {

constexpr int kThreads = 256, kTile = 64, kDepth = 32;
constexpr int kBlocksPerWarp = 2;

enum class Goal { kOutput, kInnerGrad, kInputGrad, kWeightGrad };

struct Params : BatchFcArgs {
  Goal goal;
  int64_t rows, columns, depth;
};

// A matrix of one layer, with any strides.
template <typename T>
struct View {
  T* data;
  int64_t row_stride, column_stride;

  __device__ T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  __device__ View Transposed() const { return {data, column_stride, row_stride}; }
};

template <typename T>
__device__ View<T> InstanceView(const BatchFcArgs& p, const void* array, int64_t layer, int width) {
  return {static_cast<T*>(const_cast<void*>(array)) + p.FirstRow(layer) * width,
          p.RowStep() * width, 1};
}

template <typename Product, typename T>
__device__ void LoadTile(Tile<T> tile, View<T> matrix, int64_t row0, int64_t rows, int64_t k0,
                         int64_t depth) {
  for (int index = threadIdx.x; index < kTile * kDepth; index += kThreads) {
    const bool along_k = matrix.column_stride == 1;  // Neighbouring threads follow memory.
    const int row = along_k ? index / kDepth : index % kTile,
              k = along_k ? index % kDepth : index / kTile;
    const bool exists = row0 + row < rows && k0 + k < depth;
    ptx::StoreShared(tile.At(row, k),
                     exists ? Product::Round(matrix(row0 + row, k0 + k)) : static_cast<T>(0.f));
  }
}

template <typename Product>
__global__ void __launch_bounds__(kThreads, 1) ProductKernel(const __grid_constant__ Params p) {
  using T = typename Product::T;
  using S = Sum<T>;
  constexpr int kPitch = Product::Pitch(kDepth);
  const Tile<T> left_tile{ptx::ToShared(DynamicSharedMemory()), kPitch};
  const Tile<T> right_tile = left_tile.From(kTile, 0);
  const int64_t row_tiles = CeilDiv(p.rows, kTile), column_tiles = CeilDiv(p.columns, kTile);
  const int64_t column0 = blockIdx.x % column_tiles * kTile,
                row0 = blockIdx.x / column_tiles % row_tiles * kTile;
  const int64_t layer = blockIdx.x / column_tiles / row_tiles,
                weights = int64_t{p.inputs} * p.outputs;

  // result = left * transpose(right)
  const View<T> x = InstanceView<T>(p, p.x, layer, p.inputs);
  const View<T> weight{const_cast<T*>(p.Parameter<T>(p.weight, layer, weights)), p.outputs, 1};
  const View<T> grad = InstanceView<T>(p, p.inner_grad ? p.inner_grad : p.y_grad, layer, p.outputs);
  View<T> left = x, right = weight.Transposed(), result = grad;
  if (p.goal == Goal::kOutput) result = InstanceView<T>(p, p.y, layer, p.outputs);
  if (p.goal == Goal::kInputGrad)
    left = grad, right = weight, result = InstanceView<T>(p, p.x_grad, layer, p.inputs);
  if (p.goal == Goal::kWeightGrad) {
    left = x.Transposed(), right = grad.Transposed();
    result = {static_cast<T*>(p.weight_grad) + layer * weights, p.outputs, 1};
  }

  const int warp_row = WarpIndex() / 2 * 16, warp_column = WarpIndex() % 2 * 16 * kBlocksPerWarp;
  typename Product::Sums totals[kBlocksPerWarp] = {};
  for (int64_t k0 = 0; k0 < p.depth; k0 += kDepth) {
    LoadTile<Product>(left_tile, left, row0, p.rows, k0, p.depth);
    LoadTile<Product>(right_tile, right, column0, p.columns, k0, p.depth);
    __syncthreads();  // The tiles are written.
#pragma unroll
    for (int b = 0; b < kBlocksPerWarp; ++b) {
      typename Product::Sums sums[1] = {};  // Summing each tile apart keeps a long sum accurate.
      Product::AddRowsByRows(sums, left_tile.From(warp_row, 0), 0,
                             right_tile.From(warp_column + 16 * b, 0), kDepth);
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[b][i / 4][i % 4] += sums[0][i / 4][i % 4];
    }
    __syncthreads();  // The tiles have been read.
  }

  const auto finish = [&](int64_t row, int64_t column, S value) {
    if (row >= p.rows || column >= p.columns) return;
    if (p.goal == Goal::kOutput || p.goal == Goal::kInnerGrad) {
      if (p.bias.data) value += static_cast<S>(p.Parameter<T>(p.bias, layer, p.outputs)[column]);
      const Activated<S> activated = Activate(p.activation, value);
      value = p.goal == Goal::kOutput ? activated.value
              : activated.slope == 0
                  ? 0
                  : activated.slope *
                        static_cast<S>(InstanceView<T>(p, p.y_grad, layer, p.outputs)(row, column));
    }
    result(row, column) = static_cast<T>(value);
  };
#pragma unroll
  for (int b = 0; b < kBlocksPerWarp; ++b) {
    Product::ForEachPair(totals[b], [&](int row, int column, S first, S second) {
      finish(row0 + warp_row + row, column0 + warp_column + 16 * b + column, first);
      finish(row0 + warp_row + row, column0 + warp_column + 16 * b + column + 1, second);
    });
  }
}

// A block sums 32 columns of one layer's gradient.
template <typename T>
__global__ void __launch_bounds__(kThreads) BiasGradKernel(const __grid_constant__ BatchFcArgs p) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ double warp_sums[kWarps][kWarpSize];
  const int column_tiles = CeilDiv(p.outputs, kWarpSize),
            column = blockIdx.x % column_tiles * kWarpSize + LaneIndex();
  const int64_t layer = blockIdx.x / column_tiles;
  const View<T> grad = InstanceView<T>(p, p.inner_grad ? p.inner_grad : p.y_grad, layer, p.outputs);
  double sum = 0;
  for (int64_t row = WarpIndex(); column < p.outputs && row < p.instances; row += kWarps) {
    sum += static_cast<Sum<T>>(grad(row, column));
  }
  warp_sums[WarpIndex()][LaneIndex()] = sum;
  __syncthreads();  // Every warp's sums are written.
  if (WarpIndex() > 0 || column >= p.outputs) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += warp_sums[warp][LaneIndex()];
  static_cast<T*>(p.bias_grad)[layer * p.outputs + column] =
      static_cast<T>(static_cast<Sum<T>>(sum));
}

cudaError_t LaunchProduct(const BatchFcArgs& args, Goal goal, cudaStream_t stream) {
  Params p{args, goal, args.instances, args.outputs, args.inputs};
  if (goal == Goal::kInputGrad) std::swap(p.columns, p.depth);
  if (goal == Goal::kWeightGrad) std::swap(p.rows, p.depth);
  return DispatchProduct(args, [&]<typename Product>() {
    const Grid grid{p.layers() * CeilDiv(p.rows, kTile) * CeilDiv(p.columns, kTile), kThreads,
                    2 * kTile * Product::Pitch(kDepth)};
    return Launch(ProductKernel<Product>, grid, stream, p);
  });
}

}  // namespace
}  // namespace batch_fc

cudaError_t LaunchWideForward(const BatchFcArgs& args, cudaStream_t stream) {
  return batch_fc::LaunchProduct(args, batch_fc::Goal::kOutput, stream);
}

cudaError_t LaunchWideBackward(const BatchFcArgs& args, cudaStream_t stream) {
  using namespace batch_fc;
  cudaError_t error = cudaSuccess;
  if (args.inner_grad) error = LaunchProduct(args, Goal::kInnerGrad, stream);
  if (!error && args.x_grad) error = LaunchProduct(args, Goal::kInputGrad, stream);
  if (!error && args.weight_grad) error = LaunchProduct(args, Goal::kWeightGrad, stream);
  if (error || !args.bias_grad) return error;
  return DispatchFloat(args.type, [&]<typename T>() {
    return Launch(BiasGradKernel<T>, {args.layers() * CeilDiv(args.outputs, kWarpSize), kThreads},
                  stream, args);
  });
}

}  // namespace jax_ops
