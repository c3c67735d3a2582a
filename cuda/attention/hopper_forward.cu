// forward.cu's pass on Hopper: a warpgroup owns 64 query rows (hopper_pipeline.cuh).

#include "attention/hopper_pipeline.cuh"
#include "attention/kernels.h"

namespace jax_ops::attention {
namespace {

template <typename WarpgroupMma>
struct ForwardPass {
  using Mma = WarpgroupMma;
  static constexpr Side kOwn = Side::kQueries;
  static constexpr int kOwnArrays = 1, kResults = 1;
  static constexpr bool kIsBackward = false;

  typename Mma::Sums out;
  OnlineSoftmax softmax;
  float sinks[2];

  __device__ ForwardPass(const Problem& p, const Place& place, const char*, const TileScalars&) {
    softmax.Reset();
#pragma unroll
    for (int half = 0; half < 2; ++half) sinks[half] = SinkOf(p, place, place.Index(half));
  }

  __device__ void Visit(const PipelineParams& params, const char* query, const Streamed<kOwn>& keys,
                        const Mask<kOwn>& mask) {
    Scores s[4];
    ptx::BeginProducts();
    Mma::StartRowProducts(s, query, keys.first_array);
    ptx::EndProducts();
    ptx::Pin(s);

    params.logits.Transform<false>(s);
    keys.Hide(mask, s);
    float shrink[2];
    softmax.Update(s, params.logits.factor, shrink);
    out.Scale(shrink);
    const typename Mma::Weights weights(s);

    out.Pin();
    ptx::BeginProducts();
    out.StartAdd(weights, keys.second_array);
    ptx::EndProducts();
    out.Pin();
  }

  __device__ void End(const Problem& p, const Place& place, char* own) {
    float normalizers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto row = softmax.Finish(half, sinks[half]);
      normalizers[half] = row.normalizer;
      if (p.lse && place.Index(half) < p.rows() && LaneIndex() % 4 == 0) {
        p.lse[p.FirstStatistic(place.sequence, place.head) + place.Index(half)] = row.lse;
      }
    }
    out.Scale(normalizers);
    out.Stage(own);
  }
};

}  // namespace

cudaError_t LaunchHopperForward(const AttentionArgs& args, cudaStream_t stream) {
  return DispatchWarpgroupMma(args, [&]<typename Mma>() {
    return LaunchPipeline<ForwardPass<Mma>>(args, {args.query}, {args.key, args.value}, {args.out},
                                            stream);
  });
}

}  // namespace jax_ops::attention
