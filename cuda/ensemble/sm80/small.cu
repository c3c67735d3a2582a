// The ensemble and its gradients in one launch, for calls so small that launches are the cost.
//
// A team owns one batch element, and one or a few of its threads each model. Where that
// leaves the GPU half empty, several blocks each write a part of an element's gradient.

#include <bit>

#include "common/dispatch.cuh"
#include "ensemble/sm80/small_model.cuh"
#include "ensemble/sm80/team.cuh"

namespace jax_ops {
namespace ensemble {
namespace {

constexpr int kLeastPart = 2048;

struct Params : SmallParams {
  TeamLayout layout;
  int model_lanes_log2;
  int parts_log2, part_size;
};

template <typename T, typename Owner>
__global__ void __launch_bounds__(Owner::kTeams == 1 ? MostSmallModels(sizeof(Sum<T>))
                                                     : kSharedBlockThreads)
    SmallKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  constexpr bool kIsBlock = Owner::kTeams == 1;
  const int parts_log2 = kIsBlock ? p.parts_log2 : 0, part = blockIdx.x & ((1 << parts_log2) - 1);
  const int own = (blockIdx.x >> parts_log2) * Owner::kTeams + Owner::local();
  // Teams after the last repeat its element, and store nothing.
  const bool exists = own < p.batch, has_means = part == 0 && p.HasMeans();
  const int element = exists ? own : p.batch - 1;
  const int size = p.length, lanes_log2 = kIsBlock ? 0 : p.model_lanes_log2;
  const Owner team(p.layout, static_cast<const T*>(p.logits) + int64_t{element} * size, size);
  if (kIsBlock) team.Prefetch();
  const int index = team.thread() >> lanes_log2;
  SmallModel<S> model(p, element, index, team.thread() == index << lanes_log2, exists && part == 0);
  if (has_means) team.KeepSigmoids();
  model.Place([&](int value) { return team.Scan(value); });
  team.Sync();  // Every sigmoid is kept.
  const S sum = has_means ? team.SumSigmoids(model.begin, model.end, 1 << lanes_log2) : 0;
  const S scale = model.Finish(sum, [&](S value) { return team.Total(value); });
  if (!p.logits_grad) return;
  team.PutModel(index, model.leads(), {model.begin, model.end, scale});
  const int from = part * p.part_size;
  team.StoreGradient(static_cast<T*>(p.logits_grad) + int64_t{element} * size, from,
                     min(from + p.part_size, size), exists);
}

template <typename T, typename Owner>
cudaError_t LaunchTeams(const SmallEnsembleArgs& args, int threads, const Queue& queue) {
  const int lanes = std::min(threads / args.models, Owner::kMostModelLanes);
  const int64_t parts =
      Owner::kTeams == 1 && args.logits_grad
          ? std::min(queue.device.multiprocessors / args.batch, args.length / kLeastPart)
          : 1;
  const int parts_log2 = std::bit_width<unsigned>(parts / 2);
  const Params p{SmallParams(args), Owner::LayOut(args.length, args.models),
                 static_cast<int>(std::bit_width<unsigned>(lanes)) - 1, parts_log2,
                 RoundUp<int>(CeilDiv(args.length, 1 << parts_log2), kStretch)};
  return Launch("sm80/small", SmallKernel<T, Owner>,
                {CeilDiv(p.batch, Owner::kTeams) << parts_log2, Owner::kTeams * threads,
                 size_t{Owner::kTeams} * p.layout.bytes},
                queue, p);
}

}  // namespace
}  // namespace ensemble

cudaError_t LaunchEnsembleTeams(const SmallEnsembleArgs& args, const Queue& queue) {
  using namespace ensemble;
  return DispatchFloat(args.type, [&]<typename T>() {
    const int threads =
        std::clamp<int>(CeilDiv(args.length, kRun), args.models, MostSmallModels(sizeof(Sum<T>)));
    if (threads <= 8) return LaunchTeams<T, Team<T, 8, false>>(args, 8, queue);
    // Once warps fill the GPU, fewer lanes repeat less of the work on the models.
    const bool is_crowded = args.batch >= 8192 && threads <= kWarpSize && args.models <= 16;
    if (is_crowded) return LaunchTeams<T, Team<T, 16, false>>(args, 16, queue);
    if (threads <= kWarpSize)
      return LaunchTeams<T, Team<T, kWarpSize, false>>(args, kWarpSize, queue);
    return LaunchTeams<T, BlockTeam<T>>(args, RoundUp(threads, kWarpSize), queue);
  });
}

}  // namespace jax_ops
