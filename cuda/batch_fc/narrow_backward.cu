// g = dy * activation'(x W + b),  dx = g W^T,  dW = x^T g,  db = the sum of g's rows.
//
// A block owns a run of one layer's instances (narrow.cuh). It reads x and dy once, writes dx
// once, and keeps its share of dW and db in registers. A second kernel adds the shares in order.

#include "batch_fc/narrow.cuh"

namespace jax_ops {
namespace batch_fc {
namespace {

template <typename Product>
Layout LayOut(const BatchFcArgs& args, int rows) {
  const bool activated = args.activation != Activation::kNone;
  Layout layout;
  layout.y = layout.Take<Product>(rows, args.outputs, 2);
  if (args.weight_grad || activated) layout.x = layout.Take<Product>(rows, args.inputs, 2);
  if (args.x_grad) {
    layout.weight = layout.Take<Product>(RoundUp(args.inputs, 16), args.outputs);
    layout.x_grad = layout.Take<Product>(rows, args.inputs);
  }
  if (activated) layout.TakeForwardParameters<Product>(args);
  // At the end, the warps exchange their sums over the tiles.
  layout.bytes = std::max<int>(layout.bytes, (kWarps + 1) * 256 * sizeof(typename Product::S));
  return layout;
}

// The warps' 16x16 blocks of dW. With fewer blocks than warps, several warps share one by rows.
template <typename Product>
class WeightGrad {
 public:
  using T = typename Product::T;
  using S = Sum<T>;

  __device__ explicit WeightGrad(const NarrowParams& p)
      : blocks_(p.input_blocks.value() * p.output_blocks.value()),
        sharers_(max(kWarps / blocks_, 1)),
        sharer_(WarpIndex() / blocks_),
        first_block_(WarpIndex() % blocks_) {}

  __device__ void Add(const NarrowParams& p, Tile<T> x, Tile<T> grad, int rows) {
    ForEachBlock(p, [&](auto& total, int input0, int output0) {
      typename Product::Sums sums = {};  // Summing each tile apart keeps a long run accurate.
#pragma unroll 1
      for (int row = 16 * sharer_; row < rows; row += 16 * sharers_) {
        Product::AddColumnsByColumns(sums, {x.At(row, input0), x.pitch},
                                     {grad.At(row, output0), grad.pitch});
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) total[i / 4][i % 4] += sums[i / 4][i % 4];
    });
  }

  __device__ void Store(const NarrowParams& p, S* exchange, S* partial) {
    if (sharers_ > 1) {
      for (int i = 0; i < 8; ++i) exchange[i * kThreads + threadIdx.x] = totals_[0][i / 4][i % 4];
      __syncthreads();  // Every sharer's sums are written.
      if (sharer_ > 0) return;
      for (int other = 1; other < sharers_; ++other) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          totals_[0][i / 4][i % 4] +=
              exchange[i * kThreads + threadIdx.x + other * blocks_ * kWarpSize];
        }
      }
    }
    ForEachBlock(p, [&](auto& total, int input0, int output0) {
      Product::ForEachPair(total, [&](int row, int column, S first, S second) {
        const int i = input0 + row, o = output0 + column;
        if (i < p.inputs && o < p.outputs) partial[i * p.outputs + o] = first;
        if (i < p.inputs && o + 1 < p.outputs) partial[i * p.outputs + o + 1] = second;
      });
    });
  }

 private:
  static constexpr int kMostBlocks = sizeof(T) == 2   ? 4
                                     : sizeof(T) == 4 ? 3
                                                      : 2;  // See FitsNarrow.

  template <typename Visit>
  __device__ __forceinline__ void ForEachBlock(const NarrowParams& p, Visit visit) {
#pragma unroll
    for (int b = 0; b < kMostBlocks; ++b) {
      const auto [input_block, output_block] = p.output_blocks.DivMod(first_block_ + b * kWarps);
      if (first_block_ + b * kWarps < blocks_ && sharer_ < sharers_) {
        visit(totals_[b], 16 * input_block, 16 * output_block);
      }
    }
  }

  int blocks_, sharers_, sharer_, first_block_;
  typename Product::Sums totals_[kMostBlocks] = {};
};

template <typename Product>
__global__ void __launch_bounds__(kThreads, sizeof(typename Product::T) < 8 ? 2 : 1)
    BackwardKernel(const __grid_constant__ NarrowParams p) {
  using T = typename Product::T;
  using S = Sum<T>;
  const Layout& layout = p.layout;
  const Tile<T> x_grad = layout.x_grad.Get<T>();
  const Run run(p);
  const auto prefetch = [&](int64_t done, bool odd) {
    if (done < run.rows) {
      const int rows = run.TileRows(p, done);
      p.output_rows.Load(layout.y.Get<T>(odd).data,
                         run.Rows(p, static_cast<const T*>(p.y_grad), p.outputs, done), rows);
      if (layout.x.pitch) {
        p.input_rows.Load(layout.x.Get<T>(odd).data,
                          run.Rows(p, static_cast<const T*>(p.x), p.inputs, done), rows);
      }
    }
    ptx::CommitCopies();
  };
  ClearSharedMemory(layout.bytes);
  prefetch(0, false);
  prefetch(p.tile_rows, true);
  LoadParameters<T>(p, run.layer);

  WeightGrad<Product> weight_grad(p);
  // For db, a thread sums one column of every `bias_sharers`-th row.
  const auto [bias_sharer, bias_column] = p.by_outputs.DivMod(threadIdx.x);
  const int bias_sharers = p.by_outputs.Divide(kThreads);
  S bias_grad = 0;

  bool odd = false;
  for (int64_t done = 0; done < run.rows; done += p.tile_rows, odd = !odd) {
    const int rows = run.TileRows(p, done);
    const Tile<T> x = layout.x.Get<T>(odd), grad = layout.y.Get<T>(odd);
    ptx::WaitForCopies<1>();
    __syncthreads();  // These tiles have landed, and the last tile of dx has been read.
    if (p.activation != Activation::kNone) {
      MultiplyTile<Product>(
          x, rows, p.inputs, layout.weight_transposed.Get<T>(), p.outputs, p.output_blocks,
          [&](int row, int column, S first, S second) {
            if (row >= rows) return;
            const auto outer = Vector<T, 2>::Load(grad.At(row, column));
            const auto inner = [&](int i, S product) {
              const S slope =
                  Activate(p.activation, product + layout.bias.Get<S>().data[column + i]).slope;
              return column + i < p.outputs && slope != 0 ? outer[i] * slope : 0;
            };
            StorePair(grad.At(row, column), inner(0, first), inner(1, second));
          });
      __syncthreads();  // The tile holds g instead of dy.
    }
    if (p.x_grad) {
      MultiplyTile<Product>(grad, rows, p.outputs, layout.weight.Get<T>(), p.inputs, p.input_blocks,
                            [&](int row, int column, S first, S second) {
                              StorePair(x_grad.At(row, column), first, second);
                            });
    }
    if (p.weight_grad) weight_grad.Add(p, x, grad, rows);
    if (p.bias_grad && bias_sharer < bias_sharers) {
      S sum = 0;
#pragma unroll 4
      for (int row = bias_sharer; row < rows; row += bias_sharers)
        sum += static_cast<S>(*grad.At(row, bias_column));
      bias_grad += sum;
    }
    __syncthreads();  // dx is written, and these tiles have been read.
    prefetch(done + 2 * p.tile_rows, odd);
    if (p.x_grad) {
      p.input_rows.Store(x_grad.data, run.Rows(p, static_cast<T*>(p.x_grad), p.inputs, done), rows);
    }
  }

  if (!p.partials) return;
  S* const partial =
      static_cast<S*>(p.partials) + (run.layer * p.runs + run.index) * (p.inputs + 1) * p.outputs;
  S* const exchange = reinterpret_cast<S*>(DynamicSharedMemory());
  S* const bias_exchange = exchange + kWarps * 256;
  __syncthreads();  // The tiles, which the exchange lies over, have been read.
  bias_exchange[threadIdx.x] = bias_grad;
  __syncthreads();  // Every thread's share of db is written.
  if (bias_sharer == 0) {
    for (int other = 1; other < bias_sharers; ++other)
      bias_grad += bias_exchange[other * p.outputs + bias_column];
    partial[p.inputs * p.outputs + bias_column] = bias_grad;
  }
  if (p.weight_grad) weight_grad.Store(p, exchange, partial);
}

// Four lanes add the runs' shares of one element of dW or db.
template <typename T>
__global__ void __launch_bounds__(kThreads) AddRunsKernel(const __grid_constant__ NarrowParams p) {
  using S = Sum<T>;
  const int weights = p.inputs * p.outputs, size = weights + p.outputs;
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 4, layer = index / size;
  const int element = index - layer * size;
  const bool wanted = layer < p.layers() && (element < weights ? p.weight_grad : p.bias_grad);
  S sum = 0;
#pragma unroll 4
  for (int run = threadIdx.x % 4; wanted && run < p.runs; run += 4) {
    sum += static_cast<const S*>(p.partials)[(layer * p.runs + run) * size + element];
  }
  sum = LaneSum(sum, 4);
  if (!wanted || threadIdx.x % 4 != 0) return;
  T* const destination = element < weights
                             ? static_cast<T*>(p.weight_grad) + layer * weights + element
                             : static_cast<T*>(p.bias_grad) + layer * p.outputs + element - weights;
  *destination = static_cast<T>(sum);
}

}  // namespace
}  // namespace batch_fc

cudaError_t LaunchNarrowBackward(const BatchFcArgs& args, cudaStream_t stream) {
  using namespace batch_fc;
  return DispatchProduct(args, [&]<typename Product>() {
    const auto kernel = BackwardKernel<Product>;
    const NarrowParams p = PlanNarrow<Product>(
        args, kernel, /*blocks_per_multiprocessor=*/2, args.partials ? args.splits : INT_MAX,
        [&](int rows) { return LayOut<Product>(args, rows); });
    const cudaError_t error = Launch(kernel, p.grid(), stream, p);
    if (error || !p.partials) return error;
    const int64_t elements = p.layers() * (p.inputs + 1) * p.outputs;
    return Launch(AddRunsKernel<typename Product::T>, {CeilDiv(4 * elements, kThreads), kThreads},
                  stream, p);
  });
}

}  // namespace jax_ops
