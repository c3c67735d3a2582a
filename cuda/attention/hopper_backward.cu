// query_grad.cu's and key_value_grad.cu's passes on Hopper: a warpgroup owns 64 query rows, or 64
// keys (hopper_pipeline.cuh).

#include "attention/hopper_pipeline.cuh"
#include "attention/kernels.h"

namespace jax_ops::attention {
namespace {

// The scores, from the first own and streamed arrays, and their weights' gradients, from the
// second.
template <typename Mma, Side kOwn>
__device__ void MultiplyBothPairs(Scores (&s)[4], Scores (&grad)[4], const char* own,
                                  const Streamed<kOwn>& streamed) {
  ptx::BeginProducts();
  Mma::StartRowProducts(s, own, streamed.first_array);
  Mma::StartRowProducts(grad, own + Mma::kTileBytes, streamed.second_array);
  ptx::EndProducts();
  ptx::Pin(s);
  ptx::Pin(grad);
}

template <typename WarpgroupMma>
struct QueryGradPass {
  using Mma = WarpgroupMma;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr int kOwnArrays = 3, kResults = 1;
  static constexpr bool kIsBackward = true;

  typename Mma::Sums query_grad;
  float shift[2], delta[2];

  __device__ QueryGradPass(const Problem& p, const Place& place, const char* own,
                           const TileScalars& scalars) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place.Index(half), local = row % kTileRows;
      const float dot = Mma::PartialDot(own + Mma::kTileBytes, own + 2 * Mma::kTileBytes, local);
      delta[half] = LaneSum(dot, 4) - scalars.delta[local];
      shift[half] = BackwardShift(scalars.lse[local]);
      if (row < p.rows() && LaneIndex() % 4 == 0) {
        p.delta[p.FirstStatistic(place.sequence, place.head) + row] = delta[half];
      }
    }
  }

  __device__ void Visit(const PipelineParams& params, const char* own, const Streamed<kOwn>& keys,
                        const Mask<kOwn>& mask) {
    if (!params.stores[0]) return;
    Scores s[4], grad[4];
    MultiplyBothPairs<Mma>(s, grad, own, keys);
    SoftmaxBackward<false>(
        params.logits, s, grad, [&] { keys.Hide(mask, s); },
        [&](int, int, int i) { return shift[i / 2]; },
        [&](int, int, int i) { return delta[i / 2]; });
    const typename Mma::Weights weights(grad);

    query_grad.Pin();
    ptx::BeginProducts();
    query_grad.StartAdd(weights, keys.first_array);
    ptx::EndProducts();
    query_grad.Pin();
  }

  __device__ void End(const Problem& p, const Place&, char* own) {
    query_grad.Scale({p.scale, p.scale});
    query_grad.Stage(own);
  }
};

template <typename WarpgroupMma>
struct KeyValueGradPass {
  using Mma = WarpgroupMma;
  static constexpr Side kOwn = Side::kKeys;
  static constexpr int kOwnArrays = 2, kResults = 2;
  static constexpr bool kIsBackward = true;

  typename Mma::Sums key_grad, value_grad;

  __device__ KeyValueGradPass(const Problem&, const Place&, const char*, const TileScalars&) {}

  __device__ void Visit(const PipelineParams& params, const char* own, const Streamed<kOwn>& rows,
                        const Mask<kOwn>& mask) {
    Scores s[4], grad[4];
    MultiplyBothPairs<Mma>(s, grad, own, rows);
    SoftmaxBackward<false>(
        params.logits, s, grad, [&] { rows.Hide(mask, s); },
        [&](int g, int j, int i) {
          return BackwardShift(ColumnScalar(rows.scalars.lse + 16 * g, j, i));
        },
        [&](int g, int j, int i) { return ColumnScalar(rows.scalars.delta + 16 * g, j, i); });
    const typename Mma::Weights probabilities(s), score_grads(grad);

    key_grad.Pin(), value_grad.Pin();
    ptx::BeginProducts();
    value_grad.StartAdd(probabilities, rows.second_array);
    key_grad.StartAdd(score_grads, rows.first_array);
    ptx::EndProducts();
    key_grad.Pin(), value_grad.Pin();
  }

  __device__ void End(const Problem& p, const Place&, char* own) {
    key_grad.Scale({p.scale, p.scale});
    key_grad.Stage(own);
    value_grad.Stage(own + Mma::kTileBytes);
  }
};

}  // namespace

cudaError_t LaunchHopperQueryGrad(const AttentionArgs& args, cudaStream_t stream) {
  return DispatchWarpgroupMma(args, [&]<typename Mma>() {
    return LaunchPipeline<QueryGradPass<Mma>>(args, {args.query, args.out_grad, args.out},
                                              {args.key, args.value}, {args.query_grad}, stream);
  });
}

cudaError_t LaunchHopperKeyValueGrad(const AttentionArgs& args, cudaStream_t stream) {
  return DispatchWarpgroupMma(args, [&]<typename Mma>() {
    return LaunchPipeline<KeyValueGradPass<Mma>>(args, {args.key, args.value},
                                                 {args.query, args.out_grad},
                                                 {args.key_grad, args.value_grad}, stream);
  });
}

}  // namespace jax_ops::attention
