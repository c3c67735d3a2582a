// y = activation(x W + b), for a weight that fits in shared memory.
//
// A block owns a run of one layer's instances (narrow.cuh). It reads x once and writes y once.

#include "batch_fc/narrow.cuh"

namespace jax_ops {
namespace batch_fc {
namespace {

template <typename Product>
struct Layout {
  using T = typename Product::T;
  Tile<T> weight_transposed, x_even, x_odd, y;
  Sum<T>* bias;

  __host__ __device__ Layout(const NarrowParams& p, Arena<Product>& arena)
      : weight_transposed(arena.TakeTile(RoundUp(p.outputs, 16), p.inputs)),
        x_even(arena.TakeTile(p.tile_rows, p.inputs)),
        x_odd(arena.TakeTile(p.tile_rows, p.inputs)),
        y(arena.TakeTile(p.tile_rows, p.outputs)),
        bias(arena.template Take<Sum<T>>(RoundUp(p.outputs, 16))) {}
};

template <typename Product>
__global__ void __launch_bounds__(kThreads, 3) ForwardKernel(const __grid_constant__ NarrowParams p) {
  using T = typename Product::T;
  using S = Sum<T>;
  Arena<Product> arena(DynamicSharedMemory());
  const Layout<Product> shared(p, arena);
  const Run run(p);
  const auto x_tile = [&](bool odd) { return odd ? shared.x_odd : shared.x_even; };
  const auto prefetch = [&](int64_t done, bool odd) {
    const T* const x = run.Rows(p, static_cast<const T*>(p.x), p.inputs, done);
    if (done < run.rows) p.input_rows.Load(x_tile(odd), x, run.TileRows(p, done));
    ptx::CommitCopies();
  };
  ClearSharedMemory(p.shared_bytes);
  prefetch(0, false);
  prefetch(p.tile_rows, true);
  LoadParameters<T>(p, run.layer, {}, shared.weight_transposed, shared.bias);

  bool odd = false;
  for (int64_t done = 0; done < run.rows; done += p.tile_rows, odd = !odd) {
    const int rows = run.TileRows(p, done);
    ptx::WaitForCopies<1>();
    __syncthreads();  // This tile of x has landed, and the last tile of y has been read.
    MultiplyTile<Product>(x_tile(odd), rows, p.inputs, shared.weight_transposed, p.outputs, p.output_blocks,
                          [&](int row, int column, S first, S second) {
                            const auto bias = Vector<S, 2>::Load(shared.bias + column);
                            StorePair(shared.y.At(row, column), Activate(p.activation, first + bias[0]).value,
                                      Activate(p.activation, second + bias[1]).value);
                          });
    __syncthreads();  // y is written, and this tile of x has been read.
    prefetch(done + 2 * p.tile_rows, odd);
    p.output_rows.Store(shared.y, run.Rows(p, static_cast<T*>(p.y), p.outputs, done), rows);
  }
}

}  // namespace
}  // namespace batch_fc

cudaError_t LaunchNarrowForward(const BatchFcArgs& args, cudaStream_t stream) {
  using namespace batch_fc;
  return DispatchProduct(args, [&]<typename Product>() {
    const auto kernel = ForwardKernel<Product>;
    const NarrowParams p = PlanNarrow<Product, Layout<Product>>(args, kernel, 3, INT_MAX);
    return Launch(kernel, {p.layers() * p.runs, kThreads, static_cast<size_t>(p.shared_bytes)}, stream, p);
  });
}

}  // namespace jax_ops
