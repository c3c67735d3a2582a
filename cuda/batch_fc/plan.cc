// Chooses batch_fc's kernel, and its workspace.

#include "batch_fc/kernels.h"

namespace jax_ops {
namespace {

using namespace batch_fc;

constexpr double kPartialsBytes = 4e6;
constexpr int kLeastInstancesPerSplit = 256;

// Plain multiply-adds win where the tensor cores are of no use, or would mostly multiply padding.
bool IsTiny(const BatchFcArgs& args) {
  // Odd widths in 16 bits would otherwise be copied two bytes at a time.
  const bool is_odd = SizeOf(args.type) == 2 && (args.inputs | args.outputs) % 2;
  return FitsTiny(args) && (args.IsExact() || is_odd || args.inputs * args.outputs <= 200);
}

// A product on the tensor cores with nothing after it is XLA's best case.
bool IsBareProduct(const BatchFcArgs& args) {
  return !args.IsExact() && args.activation == Activation::kNone;
}

// Whether a wide layer is so little work that one backward launch beats XLA's three.
bool IsBoundByLaunches(const BatchFcArgs& args) {
  return IsBareProduct(args) && args.type == DType::kFloat32 &&
         (args.inputs | args.outputs) % 4 == 0 &&
         std::max<int64_t>({args.instances, args.inputs, args.outputs}) <= 256 &&
         1.0 * args.layers() * args.instances * args.inputs * args.outputs <= 2e8;
}

const char* WhyXlaIsFasterForward(const BatchFcArgs& args, double rows) {
  if (args.IsExact()) return nullptr;
  const bool is_large = rows >= 400000;
  if (args.activation == Activation::kNone) {
    // It adds a bias that it has to round in a pass of its own.
    if (args.float_parameters && args.bias.data && args.narrow && is_large) return nullptr;
    const bool wins = args.slots_first && !args.x_sharers && args.inputs * args.outputs <= 48;
    return wins ? nullptr : "XLA is faster on a forward product with no activation";
  }
  const bool fuses = args.activation == Activation::kRelu || args.activation == Activation::kTanh;
  return fuses || !is_large ? "XLA is faster on this forward product and activation" : nullptr;
}

}  // namespace

bool FitsNarrow(const BatchFcArgs& args) {
  const int64_t i = RoundUp(args.inputs, 16), o = RoundUp(args.outputs, 16),
                size = SizeOf(args.type);
  return i <= 256 && o <= 256 && i * o <= 8192 && i * o * size <= 24576 && (i + o) * size <= 640;
}

int64_t CountBatchFcSplits(const BatchFcArgs& args) {
  const double split_bytes =
      1.0 * args.layers() * (args.inputs + 1) * args.outputs * SizeOf(SumType(args.type));
  const int64_t splits =
      std::min<int64_t>(kPartialsBytes / split_bytes, args.instances / kLeastInstancesPerSplit);
  return std::max(splits, args.instances / kMostSplitInstances + 1);
}

const char* WhyXlaIsFaster(const BatchFcArgs& args) {
  if (!args.narrow && !IsBoundByLaunches(args)) return "XLA is faster on wide layers";
  // Too few rows do not repay starting a block, and a second launch.
  if (args.narrow && args.instances < 1024) return "XLA is faster on under 1,024 instances";
  const double rows = 1.0 * args.layers() * args.instances;
  if (args.narrow && rows < 32768) return "XLA is faster on under 32,768 instances over all slots";
  // The gradient of x then takes further launches.
  if (args.narrow && args.x_sharers && !args.IsExact() && rows < 131072)
    return "XLA is faster on a shared x with under 131,072 instances over all slots";
  // The backward kernel would spend too long repeating the product, or loading the weight twice.
  if (args.activation != Activation::kNone && !args.IsExact() &&
      args.inputs * args.outputs > (IsTiny(args) ? 200 : 4096) && args.instances < 8192)
    return "XLA is faster on under 8,192 instances of a large layer with an activation";
  return args.y_grad ? nullptr : WhyXlaIsFasterForward(args, rows);
}

cudaError_t LaunchBatchFcForward(const BatchFcArgs& args, const Queue& queue) {
  if (!args.narrow) return LaunchWideForward(args, queue);
  return IsTiny(args) ? LaunchTinyForward(args, queue) : LaunchNarrowForward(args, queue);
}

cudaError_t LaunchBatchFcBackward(const BatchFcArgs& args, const Queue& queue) {
  if (!args.narrow) return LaunchWideBackward(args, queue);
  if constexpr (kHasHopperKernels) {
    if (queue.device.is_hopper() && FitsPanelBackward(args))
      return LaunchPanelBackward(args, queue);
  }
  return IsTiny(args) ? LaunchTinyBackward(args, queue) : LaunchNarrowBackward(args, queue);
}

}  // namespace jax_ops
