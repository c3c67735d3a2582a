// The kernels before and after the one-pass backward. A block takes one tile of query rows.

#include "attention/head_rows.cuh"
#include "attention/kernels.h"
#include "attention/query_grad_sums.cuh"
#include "attention/ranges.cuh"
#include "attention/softmax_backward.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"

namespace jax_ops::attention {
namespace {

constexpr int kThreads = 256;

struct Params {
  Problem problem;
  RowTiles tiles;
  bool clears_sums;
};

struct Tile {
  int sequence, head, first, rows;
  TileSums* sums;

  // Heads vary fastest, so that blocks which run together touch neighbouring bytes.
  __device__ Tile(const Problem& p, const RowTiles& tiles) {
    const int index = blockIdx.x / p.kv_heads % tiles.count;
    sequence = blockIdx.x / p.kv_heads / tiles.count, head = blockIdx.x % p.kv_heads;
    first = index * tiles.rows, rows = min(tiles.rows, p.rows() - first);
    sums = tiles.Of(p, sequence, head) + index;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) OpenKernel(const __grid_constant__ Params params) {
  constexpr int kPieces = 2 * TileSums::kSquare / kVectorSize<T> / kThreads;
  const Problem& p = params.problem;
  const Tile tile(p, params.tiles);
  const int capacity = params.tiles.capacity, lanes = kPieces * kThreads / capacity;
  const HeadRows<Side::kQueries> out(p, p.out, tile.sequence, tile.head);
  const HeadRows<Side::kQueries> out_grad(p, p.out_grad, tile.sequence, tile.head);
  const int byte = threadIdx.x % lanes * 16;
  const auto row_of = [&](int i) -> int { return threadIdx.x / lanes + i * capacity / kPieces; };
  Vector<T> values[kPieces] = {}, grads[kPieces] = {};
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (row_of(i) >= tile.rows || byte >= p.out.row_bytes) continue;
    values[i] = Vector<T>::Load(out.Row(tile.first + row_of(i), byte));
    grads[i] = Vector<T>::Load(out_grad.Row(tile.first + row_of(i), byte));
  }
  for (int i = 4 * threadIdx.x; params.clears_sums && i < 2 * TileSums::kSquare; i += 4 * kThreads)
    Vector<float>{}.StoreGlobal(reinterpret_cast<float*>(tile.sums->query_grad) + i);
  float dot = 0;  // Lane i of a row's keeps the row of piece i.
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    float sum = 0;
#pragma unroll
    for (int e = 0; e < kVectorSize<T>; ++e) sum += values[i][e] * grads[i][e];
    sum = LaneSum(sum, lanes);
    if (threadIdx.x % lanes == i) dot = sum;
  }
  if (threadIdx.x % lanes >= kPieces) return;
  const int row = row_of(threadIdx.x % lanes);
  float shift = kInfinity<float>;  // An unused row gets the probability 0.
  if (row < tile.rows) {
    const int64_t index = p.FirstStatistic(tile.sequence, tile.head) + tile.first + row;
    shift = BackwardShift(p.lse[index]);
    if (p.may_have_unused && Ranges<Side::kQueries>(tile.sequence).IsUnused(p, tile.first + row))
      dot = 0;
    if (p.lse_grad) dot -= p.lse_grad[index];
    if (p.query_pass == QueryPass::kGradientOnly) dot = p.delta[index];
    p.delta[index] = dot;
  }
  tile.sums->statistics[row] = shift, tile.sums->statistics[capacity + row] = dot;
  if (threadIdx.x == 0)
    tile.sums->turn = params.clears_sums,
    tile.sums->blocks_started = tile.sums->blocks_finished = 0;
}

// Four lanes' sums are 8 columns of a row, and of the row 8 below it.
template <typename T>
__global__ void __launch_bounds__(kThreads) CloseKernel(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const Tile tile(p, params.tiles);
  const HeadRows<Side::kQueries> query_grad(p, p.query_grad, tile.sequence, tile.head);
  const int piece = threadIdx.x % 8, quad = threadIdx.x / 8;
  const bool was_visited = tile.sums->turn > 0;
  const float scale = p.Scale(tile.sequence);
  const bool is_tall = params.tiles.capacity == TileSums::kMostRows;
  const auto byte_of = [&](int square) { return 16 * piece + (is_tall ? 0 : 128 * square); };
  Vector<float, 16> sums[2] = {};
#pragma unroll
  for (int square = 0; square < 2; ++square) {
    if (was_visited && byte_of(square) < p.query_grad.row_bytes)
      sums[square] = sums[square].Load(tile.sums->query_grad[square] + 512 * piece + 16 * quad);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int square = i / 2, half = i % 2;
    const int row = quad / 8 * 16 + quad % 8 + 8 * half + (is_tall ? 64 * square : 0);
    const int byte = byte_of(square);
    float values[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = scale * sums[square][e / 2 * 4 + 2 * half + e % 2];
    if (row < tile.rows && byte < p.query_grad.row_bytes)
      Vector<T>::From(values).StoreGlobal(query_grad.Row(tile.first + row, byte));
  }
}

cudaError_t LaunchOnTiles(void (*on_half)(Params), void (*on_bfloat16)(Params), bool clears_sums,
                          const AttentionArgs& args, const Queue& queue) {
  const Params params{Problem(args), RowTiles(args), clears_sums};
  const int64_t blocks = int64_t{args.batch} * args.kv_heads * params.tiles.count;
  return Launch("sm80/query_grad_sums", args.type == DType::kFloat16 ? on_half : on_bfloat16,
                {blocks, kThreads}, queue, params);
}

}  // namespace

cudaError_t LaunchOpenSums(const AttentionArgs& args, const Queue& queue) {
  return LaunchOnTiles(OpenKernel<__half>, OpenKernel<__nv_bfloat16>, false, args, queue);
}

cudaError_t LaunchOpenClearSums(const AttentionArgs& args, const Queue& queue) {
  return LaunchOnTiles(OpenKernel<__half>, OpenKernel<__nv_bfloat16>, true, args, queue);
}

cudaError_t LaunchCloseSums(const AttentionArgs& args, const Queue& queue) {
  return LaunchOnTiles(CloseKernel<__half>, CloseKernel<__nv_bfloat16>, false, args, queue);
}

}  // namespace jax_ops::attention
