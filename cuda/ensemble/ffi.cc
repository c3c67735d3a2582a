// Axes: l logits, m models, t tiles, g groups of models, w the four int32 words of an entry.

#include "ensemble/api.h"
#include "ffi/call.h"

namespace jax_ops {
namespace {

Segments ReadSegments(Call& call) {
  Segments args{.type = call.FloatTypeOf("logits")};
  args.logits = call.Input("logits", "l", args.type);
  args.lengths = call.SharedInput("lengths", "m", DType::kInt32);
  call.Require(args.lengths.data, "lengths is missing");
  args.offsets = call.SharedInput("offsets", "m", DType::kInt32);
  args.cotangent.values = call.SharedInput("cotangent", "", SumType(args.type));
  args.means = call.OptionalOutput("means", "m", SumType(args.type));
  args.total = call.OptionalOutput("total", "", SumType(args.type));
  args.logits_grad = call.OptionalOutput("logits_grad", "l", args.type);
  args.batch = call.batch();
  args.length = call.extent('l');
  args.models = call.SmallExtent('m');
  return args;
}

}  // namespace

Status EnsembleSmall(Call& call) {
  SmallEnsembleArgs args{ReadSegments(call)};
  const DType sum_type = SumType(args.type);
  args.weights = call.SharedInput("weights", "m", sum_type);
  args.means_grad = call.OptionalInput("means_grad", "m", sum_type);
  args.weights_grad = call.OptionalOutput("weights_grad", "m", sum_type);
  args.normalize = call.Flag("normalize");
  args.is_signed = call.Flag("signed");
  call.Require(args.models <= kMaxSmallModels && args.length <= kMaxSmallLength,
               "this target takes at most 256 models and 8192 logits");
  return call.Launch(LaunchSmallEnsemble, args);
}

Status EnsembleStream(Call& call) {
  StreamEnsembleArgs args{ReadSegments(call)};
  args.weights = call.SharedInput("weights", "m", SumType(args.type));
  call.Require(args.weights.data || !(args.logits_grad || args.total),
               "logits_grad and total need weights");
  call.Require(!args.means || !args.total, "means and total exclude each other");
  if (args.offsets.data)
    args.in_order = static_cast<int32_t*>(call.OptionalOutput("in_order", "", DType::kInt32));
  const void* unit_logits_grad = call.OptionalInput("unit_logits_grad", "l", args.type);
  args.cotangent.holds_unit_grads =
      !args.means && !args.total && args.logits_grad && args.logits_grad == unit_logits_grad;
  const Extent words{'w', 4}, groups = UpTo({'g', 0, "m", kEnsembleGroupModels});
  const Extent tiles = UpTo({'t', 2, "l", kEnsembleTileBytes / SizeOf(args.type)});
  args.group_lengths = static_cast<int64_t*>(
      call.Workspace("group_lengths", "gw", DType::kInt32, true, {groups, words}));
  args.tile_starts = static_cast<TileStart*>(
      call.Workspace("tile_starts", "tw", DType::kInt32, true, {tiles, words}));
  args.tile_heads = call.Workspace("tile_heads", "t", SumType(args.type), true, {tiles});
  args.model_spans = static_cast<ModelSpan*>(call.Workspace(
      "model_spans", "mw", DType::kInt32, !args.in_order && HasFewModels(args), {words}));
  call.Require(!args.offsets.data || args.in_order || args.model_spans,
               "so many models with offsets need in_order");
  args.groups = std::min(CountEnsembleGroups(args), call.SmallExtent('g'));
  args.tiles = CountEnsembleTiles(args);
  call.Require(
      args.group_lengths && args.tile_starts && args.tile_heads && call.extent('t') >= args.tiles,
      "group_lengths, tile_starts or tile_heads is missing or too small");
  return call.Launch(LaunchStreamEnsemble, args);
}

}  // namespace jax_ops
