// Chooses the losses' kernel, and its workspace.

#include "losses/kernels.h"

namespace jax_ops {

int CountLossParts(const LossArgs& args) {
  if (args.rows >= 256) return 1;
  const int parts = std::min<int>(1024 / std::max<int64_t>(args.rows, 1), args.classes / 8192);
  return std::clamp(parts, 1, kMaxLossParts);
}

cudaError_t LaunchLoss(const LossArgs& args, const Queue& queue) {
  using namespace losses;
  if (args.shares.exist()) return LaunchAnyRows(args, queue);
  const bool has_moments =
      args.known_peak && args.known_mass && !args.entropy_grad && !args.student.tail;
  // A block would be wasted on a short row, which the caches keep for a second pass.
  if (has_moments && args.classes * int64_t{SizeOf(args.student.type)} >= 8192)
    return LaunchKnownMoments(args, queue);
  if constexpr (kHasHopperKernels) {
    // Keeping a row on chip pays only when there is a second pass over it.
    const bool rereads = args.student.grad || args.teacher.grad || args.IsDenseMixture();
    if (queue.device.is_hopper() && rereads && args.parts == 1 && FitsLongRows(args))
      return LaunchLongRows(args, queue);
  }
  return LaunchAnyRows(args, queue);
}

const char* WhyXlaIsFaster(const FusedLossArgs& args, const Device& device) {
  if (!kHasHopperKernels || !device.is_hopper()) return "XLA's products are faster on this GPU";
  // The gradient takes five launches, and each cluster 256 rows.
  if (args.student.grad && (args.rows < 1024 || args.rows * args.classes < (1 << 26)))
    return "XLA's products are faster on a small chunk";
  return args.width > 2048 ? "XLA's products are faster on wide models" : nullptr;
}

cudaError_t LaunchFusedLoss(const FusedLossArgs& given, const Queue& queue) {
  using namespace losses;
  FusedLossArgs args = given;
  auto product = LaunchFusedProduct;
  if constexpr (kHasHopperKernels) {
    if (queue.device.is_hopper() && AreAligned(16, args.hidden, args.embedding.data))
      product = LaunchHopperFusedProduct, args.parts = CountHopperFusedParts(args, queue.device);
  }
  cudaError_t error = product(args, queue);
  if (!error) error = LaunchMergeParts(args, queue);
  if (error || !args.student.grad) return error;
  error = LaunchFusedGradient(args, queue);
  args.is_repair = true;
  if (!error) error = product(args, queue);
  return error ? error : LaunchFusedGradient(args, queue);
}

}  // namespace jax_ops
