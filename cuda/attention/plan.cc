// Chooses attention's kernels, and their workspace.

#include "attention/kernels.h"
#include "attention/sm80/decode_tiling.h"

namespace jax_ops {
namespace {

using namespace attention;

constexpr int kLeastSkippingWindow = 256;
// Below so many keys a row, the float32 sums' traffic outweighs the two products saved.
constexpr int kLeastPortableOnePassKeys = 384;
// Hopper's two passes are quicker, and last longer still where a row sees only part of the window:
// half of a causal sequence, or one of the documents that are packed into it.
constexpr int kLeastOnePassWindow = 1024, kLeastOnePassTriangle = 1536, kLongestShortPacking = 8192;
constexpr int kLeastLongTileWindow = 1000;
constexpr int kLeastWideWindow = 128;
constexpr int kMostDecodeQueries = 16, kLeastDecodeKeys = 128;

// The most keys that a query sees.
int64_t WindowSize(const AttentionArgs& args) {
  return std::min<int64_t>(args.left + args.right + 1, args.keys);
}

// What Hopper's kernels need, and the portable ones for wide windows.
bool FitsTiles(const AttentionArgs& args) {
  // A tile of rows must hold a whole token, and tiles are counted in 32 bits.
  const int64_t tiles =
      int64_t{args.batch} * args.kv_heads * CeilDiv(std::max(args.rows(), args.keys), 32);
  return SizeOf(args.type) == 2 && args.group <= 64 && tiles < (1 << 30) && args.IsAligned();
}

// Beside larger heads, those kernels have no room for a bias. Only the general form of
// sm80/mainloop.cuh computes the dropout of older saved programs.
bool CanChangeWeightsOfTiles(const AttentionArgs& args) {
  return args.head_size() <= 128 && args.bias.size <= INT_MAX &&
         (!args.dropout_rate || args.odd_seeds);
}

bool IsWide(const AttentionArgs& args) {
  const bool has_form = !args.IsGeneral() || CanChangeWeightsOfTiles(args);
  // Of small heads, mainloop.cuh keeps more of a sliding window in its ring.
  const bool is_kept = args.head_size() <= 64 && WindowSize(args) < args.keys;
  return FitsTiles(args) && has_form && args.rows() > 64 &&
         WindowSize(args) >= kLeastWideWindow * (is_kept ? 2 : 1);
}

bool RunsOnHopper(const AttentionArgs& args, const Device& device) {
  const bool has_form = !args.ChangesWeights() || CanChangeWeightsOfTiles(args);
  // A few rows, as in decoding, would leave most of a tile empty.
  const bool is_self_attention = args.queries == args.keys && !args.IsGeneral();
  const bool fills_tiles = args.rows() > (is_self_attention ? 32 : 64);
  return kHasHopperKernels && device.is_hopper() && FitsTiles(args) && has_form && fills_tiles;
}

// Many rows are bound by their products, which the forwards on tiles do faster than the decode
// kernel if they fill enough of the GPU.
bool FillsGpu(const AttentionArgs& args, const Device& device) {
  const int64_t heads = int64_t{args.batch} * args.kv_heads;
  if (RunsOnHopper(args, device))
    return 2 * heads * CeilDiv(args.rows(), 128) > device.multiprocessors;
  // The portable one needs more: two thirds of the rows that the multiprocessors hold.
  const int held_rows = WideForwardRows(args.head_size());
  return IsWide(args) && args.queries > kMostDecodeQueries && 2 * args.rows() > held_rows &&
         3 * heads * args.rows() > 2 * held_rows * device.multiprocessors;
}

bool SuitsPrefill(const DecodeArgs& args, const Device& device) {
  // Only a causal window hides the keys past a sequence's length.
  return args.right == 0 && FillsGpu(args, device);
}

// How many blocks should share each window, so that a few queries still fill the GPU.
int CountSplits(const AttentionArgs& args) {
  const int64_t span = std::min<int64_t>(args.keys, args.queries + args.left + args.right);
  if (args.rows() > 64 || span < 512 || args.head_size() > kMaxUsualHeadSize) return 1;
  return std::max<int64_t>(std::min(256 / (int64_t{args.batch} * args.kv_heads), span / 96), 1);
}

bool HasKeyOrValueGrad(const AttentionArgs& args) {
  return args.key_grad.data || args.value_grad.data;
}

// Whether a gradient is wanted with more digits than a delta from the rounded `out` would leave it.
bool RefinesDelta(const AttentionArgs& args) {
  const bool has_fine_bias = args.bias_grad && SizeOf(args.bias.type) == 4;
  return SizeOf(args.type) == 2 &&
         (has_fine_bias || (args.full_precision && (args.query_grad.data || args.bias_grad)));
}

bool AllowsOnePass(const AttentionArgs& args) {
  return args.query_grad.data && HasKeyOrValueGrad(args) && !args.full_precision &&
         args.head_size() <= 128;
}

bool SuitsPortableOnePass(const AttentionArgs& args) {
  if (!AllowsOnePass(args) || !IsWide(args)) return false;
  // The two passes are slow in the general form, and multiply padding and other documents too.
  if (args.IsGeneral() || (args.query_ids && WindowSize(args) == args.keys)) return true;
  return WindowSize(args) / (args.IsTriangle() ? 2 : 1) >= kLeastPortableOnePassKeys;
}

bool SuitsHopperOnePass(const AttentionArgs& args, const Device& device) {
  const int least = args.IsTriangle() ? kLeastOnePassTriangle : kLeastOnePassWindow;
  if (!AllowsOnePass(args) || args.ChangesWeights() || WindowSize(args) < least) return false;
  const bool is_packed = args.query_ids && args.queries == args.keys && !args.IsGeneral();
  // The two passes draw their work ahead of time, and so cannot even out a few unequal documents.
  const int64_t blocks = int64_t{args.batch} * args.kv_heads * CeilDiv(args.keys, kSummedBlockKeys);
  const bool is_uneven = args.group > 1 && blocks < 4 * device.multiprocessors;
  return !is_packed || is_uneven || WindowSize(args) > kLongestShortPacking;
}

bool SuitsPairs(const AttentionArgs& args) {
  return IsWide(args) && args.head_size() > 128 && !args.full_precision;
}

using Launcher = decltype(&LaunchForward);

// If it does sum delta, it changes `args` so that the next pass reads that.
cudaError_t RefineDelta(Launcher query_grad, AttentionArgs& args, const Queue& queue) {
  if (!RefinesDelta(args)) return cudaSuccess;
  AttentionArgs first = args;
  first.query_pass = QueryPass::kDeltaOnly, first.query_grad.data = nullptr;
  args.query_pass = QueryPass::kGradientOnly;
  return query_grad(first, queue);
}

cudaError_t LaunchTwoPasses(Launcher query_grad, Launcher key_value_grad, AttentionArgs args,
                            const Queue& queue) {
  if (const cudaError_t error = RefineDelta(query_grad, args, queue)) return error;
  if (args.query_grad.data || args.query_pass == QueryPass::kWhole) {
    if (const cudaError_t error = query_grad(args, queue)) return error;
  }
  args.query_pass = QueryPass::kWhole;
  return HasKeyOrValueGrad(args) ? key_value_grad(args, queue) : cudaSuccess;
}

cudaError_t LaunchInTurn(std::initializer_list<Launcher> launchers, const AttentionArgs& args,
                         const Queue& queue) {
  for (const Launcher launcher : launchers) {
    if (const cudaError_t error = launcher ? launcher(args, queue) : cudaSuccess) return error;
  }
  return cudaSuccess;
}

// What tells the passes which tiles they can skip.
cudaError_t LaunchSummaries(const AttentionArgs& args, const Queue& queue) {
  return LaunchInTurn(
      {args.id_bounds ? LaunchIdBounds : nullptr, args.mask_tiles ? LaunchMaskTiles : nullptr},
      args, queue);
}

cudaError_t LaunchOnePass(Launcher open, Launcher pass, const AttentionArgs& args,
                          const Queue& queue) {
  return LaunchInTurn(
      {LaunchSummaries, args.visits ? LaunchVisits : nullptr, open, pass, LaunchCloseSums}, args,
      queue);
}

// These two take every gradient but the bias's.
inline cudaError_t LaunchHopperPasses(const AttentionArgs& args, const Queue& queue) {
  if (HasKeyOrValueGrad(args) && !RefinesDelta(args) && !args.IsGeneral() &&
      FitsHopperNarrowBackward(args, queue.device))
    return LaunchHopperNarrowBackward(args, queue);
  if (args.tile_sums)
    return LaunchOnePass(LaunchOpenSums, LaunchHopperOnePassBackward, args, queue);
  if (const cudaError_t error = LaunchSummaries(args, queue)) return error;
  return LaunchTwoPasses(LaunchHopperQueryGrad, LaunchHopperKeyValueGrad, args, queue);
}

cudaError_t LaunchPortablePasses(const AttentionArgs& args, const Queue& queue) {
  if (args.tile_sums) {
    AttentionArgs rest = args;
    const cudaError_t error = RefineDelta(LaunchQueryGrad, rest, queue);
    return error ? error : LaunchOnePass(LaunchOpenClearSums, LaunchOnePassBackward, rest, queue);
  }
  if (const cudaError_t error = LaunchSummaries(args, queue)) return error;
  if (!SuitsPairs(args)) return LaunchTwoPasses(LaunchQueryGrad, LaunchKeyValueGrad, args, queue);
  return LaunchInTurn(
      {LaunchQueryGradInPairs, HasKeyOrValueGrad(args) ? LaunchKeyValueGradInPairs : nullptr}, args,
      queue);
}

}  // namespace

// They run faster, but waste more at a window's edges, and packed documents may be short.
bool attention::SuitsLongTiles(const AttentionArgs& args) {
  if (args.ChangesWeights()) return false;
  if (args.query_ids && args.right == 0)
    return args.head_size() > 64 && WindowSize(args) > kLongestShortPacking;
  const int diagonal_cost = args.head_size() > 64 ? 2 : 4;
  return WindowSize(args) / (args.IsTriangle() ? diagonal_cost : 1) >= kLeastLongTileWindow;
}

// Long documents' sums would overflow L2, and their blocks seldom queue.
int attention::LeastSectionHeads(const AttentionArgs& args) {
  return args.visits && args.keys > kLongestShortPacking ? 4 : 8;
}

// For about four of the usual blocks to a multiprocessor, each with enough sequences to repay it.
int CountBiasSplits(const AttentionArgs& args, int sequences, const Device& device) {
  constexpr int kLeastSequences = 4;
  const int64_t rows = args.bias.token_stride ? args.queries : 1;
  const int64_t matrices = args.bias.size / (rows * args.keys) * (args.batch / sequences);
  const int64_t blocks =
      matrices * CeilDiv(rows, kBiasTileTokens) * CeilDiv(args.keys, kBiasTileKeys);
  return std::max(std::min<int>(4 * device.multiprocessors / blocks, sequences / kLeastSequences),
                  1);
}

AttentionWorkspace PlanAttentionWorkspace(const AttentionArgs& args, const Device& device) {
  if (!RunsOnHopper(args, device)) {
    const bool is_backward = args.out_grad.data, is_one_pass = SuitsPortableOnePass(args);
    const bool skips_tiles = is_backward ? is_one_pass || SuitsPairs(args) : IsWide(args);
    return {.splits = is_backward ? 1 : CountSplits(args),
            .has_id_bounds = args.query_ids && skips_tiles,
            .has_tile_sums = is_one_pass,
            .has_mask_tiles = args.mask.whole.data && skips_tiles};
  }
  return {.splits = 1,
          .has_id_bounds = args.query_ids && args.left + args.right >= kLeastSkippingWindow,
          .has_tile_sums = SuitsHopperOnePass(args, device),
          .has_mask_tiles = args.mask.whole.data != nullptr,
          // The two blocks that share a larger head would draw different ones.
          .draws_runs = args.head_size() <= kMaxUsualHeadSize};
}

const char* WhyXlaIsFaster(const AttentionArgs& args, const Device& device) {
  if (RunsOnHopper(args, device)) return nullptr;
  // Their sums do not fit in a warp's registers, so up to four blocks repeat each score.
  return args.head_size() > kMaxUsualHeadSize ? "XLA does fewer products on heads over 256"
                                              : nullptr;
}

bool SuitsDecode(const AttentionArgs& args, const Device& device) {
  if (args.queries > kMostDecodeQueries || args.keys < kLeastDecodeKeys || args.IsGeneral() ||
      args.head_size() * SizeOf(args.type) > kMaxDecodeHeadBytes)
    return false;
  // Its float32 scores are exact, and a backward pass would not get the same ones in TF32.
  if (SizeOf(args.type) == 4 && !args.full_precision && args.denominators) return false;
  return !FillsGpu(args, device);
}

DecodeWorkspace PlanDecodeWorkspace(const DecodeArgs& args, const Device& device) {
  const DecodeTiling tiling(args, device);
  return {tiling.CountTeams(args, device), tiling.piece_words};
}

cudaError_t LaunchDecode(const DecodeArgs& args, const Queue& queue) {
  if constexpr (kHasHopperKernels) {
    if (args.teams == 1 &&
        DecodeTiling(args, queue.device).CutTiles(args, queue.device).blocks_log2)
      return LaunchHopperDecode(args, queue);
  }
  const cudaError_t error = args.key_spans ? LaunchKeySpans(args, queue) : cudaSuccess;
  return error ? error : LaunchDecodePieces(args, queue);
}

cudaError_t LaunchPagedAttention(const DecodeArgs& args, const Queue& queue) {
  if (!SuitsPrefill(args, queue.device)) return LaunchDecode(args, queue);
  auto pass = LaunchWidePagedForward;
  if constexpr (kHasHopperKernels) {
    if (RunsOnHopper(args, queue.device)) pass = LaunchHopperPagedForward;
  }
  const cudaError_t error = pass(args, queue);
  return error ? error : LaunchBadPages(args, queue);
}

cudaError_t LaunchAttentionForward(const AttentionArgs& args, const Queue& queue) {
  Launcher pass = IsWide(args) ? LaunchWideForward : LaunchForward;
  if constexpr (kHasHopperKernels) {
    if (RunsOnHopper(args, queue.device)) pass = LaunchHopperForward;
  }
  return LaunchInTurn({LaunchSummaries, pass}, args, queue);
}

cudaError_t LaunchAttentionBackward(const AttentionArgs& args, const Queue& queue) {
  Launcher passes = LaunchPortablePasses, bias_grad = LaunchBiasGrad;
  if constexpr (kHasHopperKernels) {
    if (RunsOnHopper(args, queue.device)) {
      passes = LaunchHopperPasses;
      if (args.bias.token_stride) bias_grad = LaunchHopperBiasGrad;
    }
  }
  return LaunchInTurn({passes, args.bias_grad ? bias_grad : nullptr,
                       args.bias_splits > 1 ? LaunchSumBiasSplits : nullptr},
                      args, queue);
}

}  // namespace jax_ops
