// y = activation(x W + b), for a weight that fits in shared memory.
//
// A block owns a run of one layer's instances (narrow.cuh). It reads x once and writes y once.

#include "batch_fc/narrow.cuh"

namespace jax_ops {
namespace batch_fc {
namespace {

template <typename Product>
__global__ void __launch_bounds__(kThreads, sizeof(typename Product::T) < 8 ? 3 : 2)
    ForwardKernel(const __grid_constant__ NarrowParams p) {
  using T = typename Product::T;
  using S = Sum<T>;
  const Tile<T> y = p.layout.y.Get<T>();
  const S* const biases = p.layout.bias.Get<S>().data;
  const Run run(p);
  const auto prefetch = [&](int64_t done, bool odd) {
    const T* const x = run.Rows(p, static_cast<const T*>(p.x), p.inputs, done);
    if (done < run.rows) p.input_rows.Load(p.layout.x.Get<T>(odd).data, x, run.TileRows(p, done));
    ptx::CommitCopies();
  };
  ClearSharedMemory(p.layout.bytes);
  prefetch(0, false);
  prefetch(p.tile_rows, true);
  LoadParameters<T>(p, run.layer);

  bool odd = false;
  for (int64_t done = 0; done < run.rows; done += p.tile_rows, odd = !odd) {
    const int rows = run.TileRows(p, done);
    ptx::WaitForCopies<1>();
    __syncthreads();  // This tile of x has landed, and the last tile of y has been read.
    const auto multiply = [&](auto activate) {
      MultiplyTile<Product>(
          p.layout.x.Get<T>(odd), rows, p.inputs, p.layout.weight_transposed.Get<T>(), p.outputs,
          p.output_blocks, [&](int row, int column, S first, S second) {
            const auto bias = Vector<S, 2>::Load(biases + column);
            StorePair(y.At(row, column), activate(first + bias[0]), activate(second + bias[1]));
          });
    };
    if (p.activation == Activation::kNone) {
      multiply([](S z) { return z; });
    } else {
      multiply([&](S z) { return Activate(p.activation, z).value; });
    }
    __syncthreads();  // y is written, and this tile of x has been read.
    prefetch(done + 2 * p.tile_rows, odd);
    p.output_rows.Store(y.data, run.Rows(p, static_cast<T*>(p.y), p.outputs, done), rows);
  }
}

}  // namespace
}  // namespace batch_fc

cudaError_t LaunchNarrowForward(const BatchFcArgs& args, cudaStream_t stream) {
  using namespace batch_fc;
  return DispatchProduct(args, [&]<typename Product>() {
    const auto kernel = ForwardKernel<Product>;
    const NarrowParams p =
        PlanNarrow<Product>(args, kernel, /*blocks_per_multiprocessor=*/3, INT_MAX, [&](int rows) {
          Layout layout;
          layout.x = layout.Take<Product>(rows, args.inputs, 2);
          layout.y = layout.Take<Product>(rows, args.outputs);
          layout.TakeForwardParameters<Product>(args);
          return layout;
        });
    return Launch(kernel, p.grid(), stream, p);
  });
}

}  // namespace jax_ops
