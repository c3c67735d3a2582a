#pragma once

#include <numeric>

#include "common/queue.h"

namespace jax_ops {

struct PoolAxis {
  int input, output, kernel, stride, pad_low, pad_high;
  int dilation;
  bool is_adaptive;  // The windows then follow from the two sizes alone.

  // Whether the windows are equal runs of the input, evenly spaced.
  bool IsRegular() const { return dilation == 1 && !is_adaptive; }

  bool IsUnpooled() const { return kernel == 1 && stride == 1 && output == input && !is_adaptive; }
  // Whether its one window is the whole input.
  bool IsGlobal() const { return IsRegular() && output == 1 && kernel == input && pad_low == 0; }

  // Backward, the sources are outputs and the results are inputs.
  int MostTaps(bool backward) const {
    if (is_adaptive)
      return (input + output - std::gcd(input, output) - 1) / (backward ? input : output) + 1;
    return backward ? std::min(CeilDiv(kernel, stride / std::gcd(stride, dilation)), output)
                    : std::min(kernel, CeilDiv(input, dilation));
  }
  // Whether neighbouring results share sources.
  bool Overlaps(bool backward) const {
    return backward ? input > 1 && kernel > 1 : output > 1 && kernel > stride;
  }
};

// Both layouts are [volumes, D, H, W, channels]: NCDHW has one channel and many volumes.
struct AvgPool3dArgs {
  DType type;
  bool backward;       // From the output's cotangent to the input's gradient.
  const void* source;  // The input, or the cotangent.
  void* result;
  int64_t volumes;
  int channels;
  PoolAxis axes[3];
  bool count_include_pad;
  double divisor_override;  // 0 for none.
  // Forward only: where there are few outputs, `splits` blocks share each window.
  int splits = 1;
  void* split_sums;  // [outputs, splits], in the sum type.

  bool IsRegular() const { return std::ranges::all_of(axes, &PoolAxis::IsRegular); }
  // Whether the channels are whole 16-byte vectors.
  bool HasVectors() const { return int64_t{channels} * SizeOf(type) % 16 == 0; }
  int64_t CountResults() const {
    int64_t count = volumes * channels;
    for (const PoolAxis& axis : axes) count *= backward ? axis.input : axis.output;
    return count;
  }
};

// How many blocks should share each window, so that a few huge windows still fill the GPU.
int CountPoolingSplits(const AvgPool3dArgs& args);
// Null where the kernels are faster.
const char* WhyXlaIsFaster(const AvgPool3dArgs& args);
cudaError_t LaunchAvgPool3d(const AvgPool3dArgs& args, const Queue& queue);

}  // namespace jax_ops
