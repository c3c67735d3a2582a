// Axes: l logits, m models, t tiles, g groups of models, w the four int32 words of an entry, p
// those of a model's sums over the slices. The others are of AnyOrderWorkspace.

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

AnyOrderWorkspace TakeAnyOrderWorkspace(Call& call, const Segments& args, bool wanted,
                                        bool needed) {
  const DType sum_type = SumType(args.type);
  const bool sums = wanted && (args.means || args.total), gradient = wanted && args.logits_grad;
  const Extent tiles{'u', 1, "l", kEdgeTileSize};
  const auto words = [&](const char* name, const char* axes, std::initializer_list<Extent> sizes) {
    return call.Workspace(name, axes, DType::kInt32, gradient, sizes);
  };
  const AnyOrderWorkspace taken{
      static_cast<uint32_t*>(call.Workspace("has_long", "g", DType::kInt32, sums)),
      call.Workspace("chunk_sums", "sc", sum_type, sums,
                     {{'s', 1, "l", kLargestChunk}, {'c', kChunkSums}}),
      call.Workspace("terms", "b", sum_type, sums, {{'b', kMostTerms}}),
      words("edges", "me", {{'e', 2 * kEdgeBytes / 4}}),
      static_cast<uint32_t*>(words("heads", "uh", {tiles, {'h', kTileLists}})),
      static_cast<int64_t*>(
          words("trees", "ud", {tiles, {'d', 2 * CountShareDigits(SizeOf(sum_type))}})),
      static_cast<DigitRange*>(words("ranges", "r", {{'r', 2}}))};
  const bool can_sum = taken.long_regions && taken.chunk_sums && taken.terms;
  if (!needed) return can_sum ? taken : AnyOrderWorkspace{};
  call.Require((!sums || can_sum) &&
                   (!gradient || (taken.edges && taken.heads && taken.trees && taken.ranges)),
               "the workspace for segments in any order is missing or too small");
  return taken;
}

// What the plan chose stands wherever it fits: the other kernels may have been given no workspace.
void TakeSliceWorkspace(Call& call, StreamEnsembleArgs& args) {
  const DType sum_type = SumType(args.type);
  const int64_t slices = CountEnsembleSlices(args), words = SizeOf(sum_type) / 4;
  // Saved programs know the buffer by this name, and as int32.
  void* const sums =
      call.Workspace("model_spans", "mp", DType::kInt32, HasFewModels(args) || !call.is_plan(),
                     {UpTo({'p', slices * words})});
  args.slices = std::min(slices, call.SmallExtent('p') / words);
  const bool fits = args.slices > 0 && args.models <= MostFewModels(SizeOf(sum_type)) &&
                    CeilDiv(args.length, args.slices) <= MostSliceLogits(SizeOf(sum_type)) &&
                    args.batch <= INT_MAX / args.models && args.length <= kMostFewLogits;
  args.slice_sums = fits ? sums : nullptr;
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
  call.Require(
      args.models <= MostSmallModels(SizeOf(sum_type)) &&
          args.length <= MostSmallLogits(SizeOf(sum_type)),
      "this target takes at most 1024 models and 16384 logits, or in float64 half as many");
  call.Require(args.batch <= INT_MAX, "the batch must have fewer than 2^31 elements");
  return call.Launch(LaunchSmallEnsemble, args);
}

Status EnsembleStream(Call& call) {
  StreamEnsembleArgs args{ReadSegments(call)};
  args.weights = call.SharedInput("weights", "m", SumType(args.type));
  call.Require(args.weights.data || !(args.logits_grad || args.total),
               "logits_grad and total need weights");
  call.Require(!args.means || !args.total, "means and total exclude each other");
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
  TakeSliceWorkspace(call, args);
  // Symbolic sizes are planned as small ones, but can come to be any.
  const bool has_many = !args.slice_sums || (call.is_plan() && call.Flag("symbolic", false));
  const bool checks_order = args.offsets.data && has_many;
  args.in_order =
      static_cast<int32_t*>(call.Workspace("in_order", "", DType::kInt32, checks_order));
  call.Require(args.in_order || !checks_order, "so many models with offsets need in_order");
  const bool needs_any_order = checks_order && !call.Flag("ordered", true);
  args.any_order = TakeAnyOrderWorkspace(
      call, args, needs_any_order || (has_many && args.SuitAnyOrder()), needs_any_order);
  args.groups = std::min(CountEnsembleGroups(args), call.SmallExtent('g'));
  args.tiles = CountEnsembleTiles(args);
  call.Require(
      args.group_lengths && args.tile_starts && args.tile_heads && call.extent('t') >= args.tiles,
      "group_lengths, tile_starts or tile_heads is missing or too small");
  return call.Launch(LaunchStreamEnsemble, args);
}

}  // namespace jax_ops
