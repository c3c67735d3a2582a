// Chooses pooling's kernel, and its workspace.

#include <utility>

#include "pooling/kernels.h"

namespace jax_ops {
namespace {

using namespace pooling;

constexpr int kMostElements = (1 << 30) - 1;

// The same work with the volumes stacked along an axis that is not pooled, so that pooling over
// one or two axes also has long marches and many rows.
AvgPool3dArgs Stacked(AvgPool3dArgs args) {
  auto& [depth, height, width] = args.axes;
  if (depth.IsUnpooled() && args.volumes * depth.input <= kMostElements)
    depth.input = depth.output = std::exchange(args.volumes, 1) * depth.input;
  const double slice = 1.0 * std::max(depth.input, depth.output) *
                       std::max(width.input, width.output) * args.channels;
  if (args.IsRegular() && height.IsUnpooled() && height.input == 1 && slice <= kMostElements)
    std::swap(depth, height);
  return args;
}

// The same work with global windows over adjacent axes as one.
AvgPool3dArgs Flattened(AvgPool3dArgs args) {
  PoolAxis& width = args.axes[2];
  for (int i = 1; i >= 0 && width.IsGlobal() && args.axes[i].IsGlobal(); --i) {
    if (1.0 * width.input * args.axes[i].input * args.channels > kMostElements) break;
    width.input = width.kernel = width.stride = width.input * args.axes[i].input,
    width.pad_high = 0;
    args.axes[i] = {1, 1, 1, 1, 0, 0, 1};
  }
  return args;
}

decltype(&LaunchManyChannels) ChooseKernel(const AvgPool3dArgs& args) {
  const bool backward = args.backward;
  const auto results = [&](const PoolAxis& axis) { return backward ? axis.input : axis.output; };
  double window = 1, reads_per_element = 1;
  for (const PoolAxis& axis : args.axes) {
    window *= axis.MostTaps(backward);
    reads_per_element *=
        1.0 * axis.MostTaps(backward) * results(axis) / (backward ? axis.output : axis.input);
  }
  const PoolAxis &height = args.axes[1], &width = args.axes[2];
  const int size = SizeOf(args.type), box = height.MostTaps(backward) * width.MostTaps(backward);
  const bool has_vectors = int64_t{args.channels} * size % 16 == 0;
  if (args.splits > 1) return LaunchLargeWindows;
  if (!args.IsRegular()) return !backward && window > 64 ? LaunchLargeWindows : LaunchIrregular;
  // Loads of one element are cheap enough if it is read about once, or a few times in float32.
  const bool reads_little = reads_per_element <= (size == 4 && !has_vectors ? 3.75 : 1.25);
  if (FitsSmallDisjoint(args) && (backward || (reads_little && (!has_vectors || box <= 4))))
    return LaunchSmallDisjoint;
  if (!backward && window > 64 && reads_per_element <= 2) return LaunchLargeWindows;
  // With whole vectors of channels, a thread can sum a small box alone.
  const bool is_small_box = box <= (size == 2 && height.stride > 1 ? 9 : 4) ||
                            !height.Overlaps(backward) || results(width) == 1;
  return (has_vectors && is_small_box) || results(height) < 3 ? LaunchManyChannels
                                                              : LaunchOverlapping;
}

}  // namespace

int CountPoolingSplits(const AvgPool3dArgs& args) {
  const int size = SizeOf(args.type), block_channels = std::min(args.channels, 512 / size);
  double blocks = 1.0 * args.volumes * CeilDiv(args.channels, block_channels);
  double window_bytes = block_channels * size;
  for (const PoolAxis& axis : args.axes)
    blocks *= axis.output, window_bytes *= axis.MostTaps(false);
  return std::max(std::min(1024 / blocks, window_bytes / 32768), 1.0);
}

const char* WhyXlaIsFaster(const AvgPool3dArgs& args) {
  double bytes = 1.0 * args.volumes * args.channels * SizeOf(args.type);
  for (const PoolAxis& axis : args.axes) bytes *= axis.input;
  // Their time is that of one thread's loops, which XLA unrolls.
  if (bytes < 4e6 &&
      std::ranges::any_of(args.axes, [](const PoolAxis& axis) { return axis.dilation > 1; }))
    return "XLA is faster on dilated windows over a small array";
  // They cost mostly addressing, which XLA works out as it compiles.
  const auto& [depth, height, width] = args.axes;
  const bool is_small_and_flat = depth.kernel == 1 && std::max(height.kernel, width.kernel) <= 3 &&
                                 std::ranges::none_of(args.axes, &PoolAxis::is_adaptive);
  // Unless the kernel saves most of nine reads of each vector.
  const bool smooths = height.kernel * width.kernel == 9 && height.stride * width.stride == 1 &&
                       args.channels % 8 == 0 && args.IsRegular();
  return !args.backward && SizeOf(args.type) == 2 && is_small_and_flat && !smooths
             ? "XLA is faster on small flat windows in 16 bits"
             : nullptr;
}

cudaError_t LaunchAvgPool3d(const AvgPool3dArgs& args, const Queue& queue) {
  const AvgPool3dArgs flat = Flattened(args), stacked = Stacked(args);
  // Where it can, the kernel for small disjoint windows writes whole vectors of one channel.
  const bool spreads = stacked.backward && stacked.IsRegular() && FitsSmallDisjoint(stacked);
  if (args.splits == 1 && FitsOneAxis(flat) && !spreads) return LaunchOneAxis(flat, queue);
  return ChooseKernel(stacked)(stacked, queue);
}

}  // namespace jax_ops
