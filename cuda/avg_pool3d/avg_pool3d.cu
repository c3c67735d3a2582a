// Chooses the kernel.

#include "avg_pool3d/gather.cuh"

namespace jax_ops {

cudaError_t LaunchAvgPool3d(const AvgPool3dArgs& args, cudaStream_t stream) {
  using namespace pooling;
  const Gather g(args);
  double window = 1, reads_per_element = 1;
  for (const Axis* axis : {&g.depth, &g.height, &g.width}) {
    window *= axis->most_taps;
    reads_per_element *= 1.0 * axis->most_taps * axis->results / axis->sources;
  }
  if (args.splits > 1 || (!args.backward && window >= 64 && reads_per_element <= 2)) {
    return LaunchWindows(args, stream);
  }
  // With whole vectors of channels, a thread can sum a small box alone.
  const bool has_vectors = args.channels * SizeOf(args.type) % 16 == 0;
  const bool is_small_box = g.height.most_taps * g.width.most_taps <= 16 || g.width.results == 1;
  if ((has_vectors && is_small_box) || !FitsRows(args)) return LaunchColumns(args, stream);
  return LaunchRows(args, stream);
}

}  // namespace jax_ops
