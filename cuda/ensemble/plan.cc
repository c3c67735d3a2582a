// Chooses the ensemble's kernel, and its workspace.

#include "ensemble/api.h"

namespace jax_ops {

// Tiles start at the 16-byte boundary before the first logit, and one more marks the end.
int64_t CountEnsembleTiles(const Segments& args) {
  return CeilDiv(args.length * SizeOf(args.type) + 16, kEnsembleTileBytes) + 1;
}

int CountEnsembleGroups(const Segments& args) {
  return std::min(CeilDiv(args.models, kEnsembleGroupModels), 512);  // One wave of blocks.
}

int64_t CountEnsembleSlices(const Segments& args) {
  // One wave of blocks. For the means each stores a sum for every model, and should read more.
  const int64_t stored = args.means ? args.models : 0;
  const int64_t useful = CeilDiv(args.length, std::max<int64_t>(2048, 2 * stored));
  return std::max(CeilDiv(args.length, MostSliceLogits(SizeOf(SumType(args.type)))),
                  std::min(128 / std::max<int64_t>(args.batch, 1), useful));
}

bool HasFewModels(const Segments& args) {
  return args.models <= MostFewModels(SizeOf(SumType(args.type))) &&
         args.batch * CountEnsembleSlices(args) <= 384;
}

cudaError_t LaunchSmallEnsemble(const SmallEnsembleArgs& args, const Queue& queue) {
  // A thread to each logit does more work in all, which shows once the GPU fills.
  const bool is_tiny =
      args.models <= kMostTinyModels && args.length <= kMostTinyLogits && args.batch <= 512;
  return (is_tiny ? LaunchTinyEnsembles : LaunchEnsembleTeams)(args, queue);
}

cudaError_t LaunchStreamEnsemble(const StreamEnsembleArgs& args, const Queue& queue) {
  if (args.batch * (args.tiles - 1) > INT_MAX) return cudaErrorInvalidConfiguration;
  return (args.slice_sums ? LaunchFewModels : LaunchManyModels)(args, queue);
}

}  // namespace jax_ops
