// Chooses pooling's kernel, and its workspace.

#include "pooling/geometry.h"
#include "pooling/kernels.h"

namespace jax_ops {
namespace {

using namespace pooling;

constexpr int kMostSmallWindow = 64;

bool SuitsFewChannels(const AvgPool3dArgs& args) {
  const Work work(args);
  const bool is_one_run = work.is_global && args.channels == 1;
  return !args.HasVectors() && args.splits == 1 && FitsFewChannels(args) && !is_one_run &&
         work.window > kMostSmallWindow && work.reads_per_element <= 2.5 &&
         work.window >= 4.0 * args.axes[2].MostTaps(false);
}

// Of windows up to 3 by 3 that overlap, over vectors of channels.
bool SmoothsImages(const AvgPool3dArgs& args) {
  const auto& [depth, height, width] = args.axes;
  return args.IsRegular() && args.HasVectors() && args.type != DType::kFloat64 &&
         depth.IsUnpooled() && height.kernel == 3 && height.stride == 1 && width.kernel == 3 &&
         width.stride == 1;
}

// Whether windows over a volume overlap, and are too wide for the tiles that slide over it.
bool IsWideAndStrided(const AvgPool3dArgs& args) {
  const auto& [depth, height, width] = args.axes;
  return depth.Overlaps(false) && height.Overlaps(false) && height.stride > 1 && height.kernel > 4;
}

decltype(&LaunchManyChannels) ChooseKernel(const AvgPool3dArgs& args) {
  const bool backward = args.backward, has_vectors = args.HasVectors();
  const auto results = [&](const PoolAxis& axis) { return backward ? axis.input : axis.output; };
  const Work work(args);
  const PoolAxis &height = args.axes[1], &width = args.axes[2];
  const int size = SizeOf(args.type), box = height.MostTaps(backward) * width.MostTaps(backward);
  const bool has_large_windows = !backward && work.window > kMostSmallWindow;
  if (args.splits > 1) return LaunchLargeWindows;
  if (SuitsFewChannels(args)) return LaunchFewChannels;
  if (!args.IsRegular()) return has_large_windows ? LaunchLargeWindows : LaunchIrregular;
  // Loads of one element are cheap enough if it is read about once, or a few times in float32.
  const bool reads_little = work.reads_per_element <= (size == 4 && !has_vectors ? 3.75 : 1.25);
  if (FitsSmallDisjoint(args) && (backward || (reads_little && (!has_vectors || box <= 4))))
    return LaunchSmallDisjoint;
  if (has_large_windows &&
      work.reads_per_element <= (has_vectors && IsWideAndStrided(args) ? 16 : 2))
    return LaunchLargeWindows;
  // With whole vectors of channels, a thread can sum a small box alone.
  const bool is_small_box = box <= (size == 2 && height.stride > 1 ? 9 : 4) ||
                            !height.Overlaps(backward) || results(width) == 1;
  return (has_vectors && is_small_box) || results(height) < 3 ? LaunchManyChannels
                                                              : LaunchOverlapping;
}

const char* WhyXlaIsFasterForward(const AvgPool3dArgs& args, const Work& work) {
  const auto& [depth, height, width] = args.axes;
  const bool is_16_bit = SizeOf(args.type) == 2, has_vectors = args.HasVectors();
  if (work.is_global) {
    const bool wins = SuitsFewChannels(args) && args.channels < 8 && work.input_bytes > 16e6;
    return wins ? nullptr : "XLA is faster on global windows";
  }
  if (work.is_adaptive) {
    const bool is_of_planes = args.channels == 1 && depth.IsUnpooled();
    if (work.input_bytes < (args.channels < 32 && !is_of_planes ? 16e6 : 4e6))
      return "XLA is faster on a small array";
    const bool wins = has_vectors || work.window <= kMostSmallWindow || SuitsFewChannels(args);
    return wins ? nullptr : "XLA is faster on large windows over these channels";
  }
  if (work.is_dilated) {
    const bool wins =
        has_vectors && work.pooled_axes > 1 && work.reads_per_element > 4 && work.input_bytes > 4e6;
    return wins ? nullptr : "XLA is faster on these dilated windows";
  }
  const bool has_large_windows = has_vectors && work.window > kMostSmallWindow;
  if (work.input_bytes < 4e6 && !depth.Overlaps(false) && !has_large_windows)
    return "XLA is faster on a small array";
  // They cost mostly addressing, which XLA works out as it compiles.
  if (is_16_bit && depth.kernel == 1 && std::max(height.kernel, width.kernel) <= 3 &&
      !SmoothsImages(args))
    return "XLA is faster on small flat windows in 16 bits";
  const bool is_disjoint = work.reads_per_element <= 1.25 && work.window <= kMostSmallWindow;
  if (is_16_bit && is_disjoint && (has_vectors ? height.kernel > 4 : height.pad_low > 0))
    return "XLA is faster on these disjoint windows in 16 bits";
  return nullptr;
}

const char* WhyXlaIsFasterBackward(const AvgPool3dArgs& args, const Work& work) {
  const bool is_of_volumes = !args.axes[0].IsUnpooled();
  if (work.is_adaptive) return nullptr;
  if (work.input_bytes < 4e6 && (work.is_dilated || !is_of_volumes))
    return "XLA is faster on a small array";
  if (work.is_dilated && is_of_volumes && !args.HasVectors())
    return "XLA is faster on these dilated windows";
  return nullptr;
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
  const Work work(args);
  const bool has_vectors = args.HasVectors();
  if (!has_vectors && FitsGlobalGradient(Flattened(args)))
    return work.input_bytes < 2e6 ? "XLA is faster on a small array" : nullptr;
  const bool is_one_axis = Work(Flattened(args)).pooled_axes == 1 && !work.is_adaptive;
  if (is_one_axis && !has_vectors && (args.backward || !work.is_global))
    return "XLA is faster along one axis with these channels";
  if (args.IsRegular() && IsWideAndStrided(args) && (args.backward || !has_vectors))
    return "XLA is faster on wide windows with a stride";
  return (args.backward ? WhyXlaIsFasterBackward : WhyXlaIsFasterForward)(args, work);
}

cudaError_t LaunchAvgPool3d(const AvgPool3dArgs& args, const Queue& queue) {
  const AvgPool3dArgs flat = Flattened(args), stacked = Stacked(args);
  if (SmoothsImages(args)) return LaunchManyChannels(Upright(args), queue);
  if (args.splits == 1 && FitsOneAxis(flat)) return LaunchOneAxis(flat, queue);
  if (FitsGlobalGradient(flat)) return LaunchGlobalGradient(flat, queue);
  const auto launch = ChooseKernel(stacked);
  // Without vectors, its threads take several volumes.
  const bool wants_volumes = launch == LaunchIrregular && !args.HasVectors();
  return launch(wants_volumes ? Unstacked(args) : stacked, queue);
}

}  // namespace jax_ops
