// Axes: dhw the input's, xyz the output's, c channels, p splits.

#include <string>

#include "ffi/call.h"
#include "pooling/api.h"

namespace jax_ops {
namespace {

constexpr int64_t kMaxExtent = (1 << 30) - 1;

AvgPool3dArgs Read(Call& call, const char* source, const char* result, bool backward) {
  AvgPool3dArgs args{.type = call.FloatTypeOf(source), .backward = backward};
  args.source = call.Input(source, backward ? "xyzc" : "dhwc", args.type);
  args.result = call.Output(result, backward ? "dhwc" : "xyzc", args.type);
  args.volumes = call.batch();
  const auto limit = [&](double size, const char* what) -> int {
    if (size <= kMaxExtent) return size;
    call.Require(false, std::string(what) + " must be below 2^30");
    return 1;
  };
  for (const char* plane : {"hw", "yz"}) {
    limit(1.0 * call.extent(plane[0]) * call.extent(plane[1]) * call.extent('c'),
          "the elements in one depth slice of x, and of the result,");
  }
  args.channels = call.SmallExtent('c');
  for (int i = 0; i < 3; ++i) {
    const std::string index = std::to_string(i);
    PoolAxis& axis = args.axes[i];
    axis.input = limit(call.extent("dhw"[i]), "the depth of x");
    axis.output = call.SmallExtent("xyz"[i]);
    axis.kernel = limit(call.Integer("kernel_" + index, 1, INT64_MAX), "kernel_size");
    axis.stride = limit(call.Integer("stride_" + index, 1, INT64_MAX), "stride");
    axis.dilation = limit(call.Integer("dilation_" + index, 1, INT64_MAX, 1), "dilation");
    const int span = limit((axis.kernel - 1.0) * axis.dilation + 1, "the dilated kernel_size");
    axis.pad_low = call.Integer("pad_low_" + index, 0, span - 1);
    axis.pad_high = call.Integer("pad_high_" + index, 0, span - 1);
    axis.is_adaptive = call.Flag("adaptive", false) && axis.input != axis.output;
    call.Require(
        axis.is_adaptive || int64_t{axis.output - 1} * axis.stride - axis.pad_low < axis.input,
        "the last window must start inside the input");
  }
  args.count_include_pad = call.Flag("count_include_pad");
  args.divisor_override = call.Real("divisor_override");
  return args;
}

}  // namespace

Status AvgPool3dForward(Call& call) {
  AvgPool3dArgs args = Read(call, "x", "y", /*backward=*/false);
  const int splits = CountPoolingSplits(args);
  args.split_sums =
      call.Workspace("split_sums", "xyzcp", SumType(args.type), splits > 1, {UpTo({'p', splits})});
  if (args.split_sums) args.splits = std::min(splits, call.SmallExtent('p'));
  call.PreferXla(WhyXlaIsFaster(args));
  return call.Launch(LaunchAvgPool3d, args);
}

Status AvgPool3dBackward(Call& call) {
  const AvgPool3dArgs args = Read(call, "y_grad", "x_grad", /*backward=*/true);
  call.PreferXla(WhyXlaIsFaster(args));
  return call.Launch(LaunchAvgPool3d, args);
}

}  // namespace jax_ops
