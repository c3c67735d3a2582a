// The portable kernel of the losses: every pass (rows.cuh) reads the logits from global memory.
//
// A row belongs to a few lanes, to a block, or, where rows are few and long, to several blocks that
// meet between launches, and may lie on other devices. A KL loss or a cross-entropy alone reads
// each operand once. Further passes over a short row hit the caches; over a long one they mostly
// read DRAM again, which sm90/long_rows.cu avoids.

#include <bit>

#include "losses/rows.cuh"

namespace jax_ops::losses {
namespace {

// A row in several parts takes one launch for each phase; otherwise one launch does them all.
enum class Phase { kAll, kMoments, kMixture, kFinish };

struct Params {
  Problem problem;
  int lanes;  // To a part: a power of two up to 32, or the whole block.
  int part_size;
  int64_t tiles;
  Phase phase;
  // Where a phase leaves its results, and where later ones find those of all a row's parts.
  void* partials;
  const void *moments, *mixtures;
  int known_parts;
};

template <typename Row, bool = Row::kPlain>
struct Partial {
  typename Row::Moments moments;
};

template <typename Row>
struct Partial<Row, false> {
  typename Row::Moments moments;
  Mixture<typename Row::S> mixture;
};

// The usual gradient of distillation, for whole rows.
template <typename Row>
constexpr bool kIsUsualDense = Row::kPlain && Row::Part::kIsPair;

template <typename Row, bool kOnePass, typename A = typename Row::Part::First>
constexpr int kBlocksPerMultiprocessor =
    sizeof(A) == 8                                                ? 1
    : Row::kTarget == LossTarget::kLabel                          ? 3 + (kOnePass && sizeof(A) == 4)
    : kOnePass && sizeof(A) == sizeof(typename Row::Part::Second) ? 3
                                                                  : 2;

// kOnePass leaves out all but the first pass, and so has registers for more loads.
template <typename Row, bool kOnePass>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<Row, kOnePass>)
    AnyRowsKernel(const __grid_constant__ Params params) {
  using S = typename Row::S;
  constexpr int N = Row::N, kLoads = kOnePass || kIsUsualDense<Row> || !Row::Part::kIsPair ? 4 : 2;
  constexpr bool kHasList = Row::kTarget == LossTarget::kList;
  static_assert(sizeof(Partial<Row>) == kLossPartialSize * sizeof(S) || kIsUsualDense<Row>);
  const Problem& p = params.problem;
  if (p.cotangent.IsAllDone<S>(p.rows)) return;
  const Team team{params.lanes};
  const int lanes = team.lanes, lane = team.lane();
  const bool block_wide = team.IsBlock();

  for (int64_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    const int64_t wanted_row =
        block_wide ? tile / p.parts : (tile * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
    const int part_index = block_wide ? tile - wanted_row * p.parts : 0;
    // Lanes with nothing to do still take part in the merges, on nothing.
    const int64_t row_index = min(wanted_row, p.rows - 1);
    const bool exists = wanted_row < p.rows && !p.cotangent.IsDone<S>(row_index);
    const bool active = exists && HasWeight<S>(p, row_index);
    const typename Row::Part part(p, row_index, part_index, params.part_size,
                                  block_wide ? kLineElements : N);
    Row row(p, row_index, {p, row_index});
    if constexpr (kHasList) row.LoadList(ListedId(p, row_index, lane), team);

    // With kTakesPairs, `visit` gets two vectors where all of a lane's loads lie inside the row.
    constexpr bool kTakesPairs = kOnePass && !Row::Part::kIsPair && sizeof(S) == 4;
    // The last pass goes backwards, so as to start with what L2 still holds.
    const auto for_each_vector = [&](int begin, int end, auto visit, bool is_last = false) {
      const int stride = lanes * N, step = is_last ? -kLoads * stride : kLoads * stride;
      for (int first = (is_last ? (end - 1) & step : begin) + lane * N;
           active && (is_last ? first >= 0 : first < end); first += step) {
        typename Row::Logits logits[kLoads];
        if constexpr (kTakesPairs) {
          if (part.span.IsWhole(first) &&
              first + (kLoads - 1) * stride + N <= min(end, part.BulkEnd(p))) {
            const auto* const source =
                static_cast<const typename Row::Part::Second*>(p.b.logits) + part.base + first;
#pragma unroll
            for (int load = 0; load < kLoads; ++load)
              logits[load].b = logits[load].b.Load(source + load * stride);
            // Keeps DRAM busy through the arithmetic. Each lane asks for its share of the next
            // loads.
            const int ahead = kLoads * stride + (kLoads - 1) * lane * N;
            if (first + ahead < part.BulkEnd(p)) ptx::PrefetchToL2(source + ahead);
#pragma unroll 1
            for (int load = 0; load < kLoads;
                 load += 2, logits[0] = logits[2], logits[1] = logits[3])
              visit(first + load * stride, logits[0], logits[1]);
            continue;
          }
        }
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const int index = first + load * stride;
          logits[load] = kTakesPairs ? part.LoadAtEdge(p, index)
                         : is_last   ? part.LoadStreaming(p, index)
                                     : part.Load(p, index);
        }
        // One copy of the arithmetic, fed by rotating the registers, keeps the code small.
#pragma unroll 1
        for (int load = 0; load < kLoads && first + load * stride < end; ++load) {
          visit(first + load * stride, logits[0]);
#pragma unroll
          for (int i = 0; i + 1 < kLoads; ++i) logits[i] = logits[i + 1];
        }
      }
    };
    // Runs a pass, or gathers its parts from an earlier launch. False if this launch ends with it.
    const auto reduce = [&]<typename Result>(Phase phase, Result Partial<Row>::* field,
                                             Result& result, auto pass) {
      if (params.phase == Phase::kAll || params.phase == phase) {
        pass();
      } else if (lane < params.known_parts) {
        const void* const known = phase == Phase::kMoments ? params.moments : params.mixtures;
        result =
            static_cast<const Partial<Row>*>(known)[row_index * params.known_parts + lane].*field;
        if constexpr (Row::kTarget == LossTarget::kLabel) {
          if (p.shares.moments && result.top_class != INT_MAX)
            result.top_class += lane * (p.classes - p.padding);
        }
      }
      if constexpr (!Row::Part::kIsPair) row.TakeSingleLogits();
      result = team.Merge(result, row.rebase);
      if (params.phase == phase && lane == 0) {
        Partial<Row>& own = static_cast<Partial<Row>*>(params.partials)[tile];
        if (p.shares.partial) own = {};
        own.*field = result;
      }
      return params.phase != phase;
    };

    typename Row::Moments moments;
    const auto add_moments = [&](int begin, int end) {
      for_each_vector(begin, end, [&](int index, const auto&... logits) {
        row.AddMoments(moments, {logits...}, part.first_class + index, lanes * N);
      });
    };
    const auto first_pass = [&] {
      if constexpr (kHasList) {
        for (int begin = 0; begin < params.part_size; begin += lanes * kLaneMarks) {
          row.Mark(moments, team, part.first_class + begin);
          add_moments(begin, min(begin + lanes * kLaneMarks, part.span.end));
        }
      } else {
        add_moments(0, part.span.end);
      }
    };
    if (!reduce(Phase::kMoments, &Partial<Row>::moments, moments, first_pass)) continue;
    if (!kOnePass && Row::kPlain) row.PrepareGradients();
    row.SetMoments(moments, team);
    if constexpr (!kOnePass && !Row::kPlain) {
      Mixture<S> mixture;
      const auto second_pass = [&] {
        for_each_vector(0, part.span.end, [&](int, const auto& x) { row.AddMixture(mixture, x); });
      };
      if (p.has_second_pass) {
        if (!reduce(Phase::kMixture, &Partial<Row>::mixture, mixture, second_pass)) continue;
        row.SetMixture(mixture);
      }
    }
    if (exists && part.first_class <= 0 && lane == 0)
      active ? row.StoreLoss() : row.StoreNoLoss(p, row_index);
    if constexpr (!kOnePass) {
      if (!p.has_grads) continue;
      if (!Row::kPlain) row.PrepareGradients();  // Only now are there registers to spare.
      for_each_vector(
          0, part.span.end,
          [&](int index, const auto& logits) { row.StoreGradients(part, index, logits); },
          /*is_last=*/true);
      if constexpr (kHasList) row.StoreListedGradients(part, team, active);
      if (exists && !active) part.StoreZeros(p, lane, lanes);
    }
  }
}

template <typename Row>
cudaError_t LaunchTyped(const Problem& p, const Queue& queue) {
  Params params{p,          kThreads,   p.PartSize(p.parts), p.rows * p.parts, Phase::kAll,
                p.partials, p.partials, p.partials,          p.parts};
  const LossShares& shares = p.shares;
  const bool is_whole = p.parts == 1 && !shares.exist();
  // Each lane should have a few vectors, or merging would cost more than the row.
  const int vectors = CeilDiv(p.classes, Row::N), least_lanes = CeilDiv(p.listed, kLaneSlots);
  if (is_whole && vectors <= (p.rows < 2048 ? 128 : 1024) && least_lanes <= kWarpSize) {
    params.lanes = std::bit_ceil<unsigned>(std::clamp(CeilDiv(vectors, 8), least_lanes, kWarpSize));
    params.tiles = CeilDiv(p.rows * params.lanes, kThreads);
  }
  auto kernel =
      p.has_grads || p.has_second_pass ? AnyRowsKernel<Row, false> : AnyRowsKernel<Row, true>;
  using A = typename Row::Part::First;
  if constexpr (std::is_same_v<Row, DenseRow<A, A>> && sizeof(A) == 2) {
    if (is_whole && params.lanes == kThreads && p.is_plain && p.beta == 0 && !p.labels.data)
      kernel = AnyRowsKernel<DenseRow<A, A, Form::kPlain>, false>;
  }
  // A launch that will most likely find nothing to do is kept to one wave.
  const int64_t most =
      p.cotangent.holds_unit_grads ? ResidentBlocks(queue, kernel, kThreads) : INT_MAX;
  const auto launch = [&](Phase phase) {
    params.phase = phase;
    return Launch("sm80/any_rows", kernel, {std::min(params.tiles, most), kThreads}, queue, params);
  };
  if (is_whole) return launch(Phase::kAll);
  if (shares.exist()) {
    params.partials = shares.partial, params.known_parts = shares.count;
    params.moments = shares.moments, params.mixtures = shares.mixtures;
    return launch(!shares.moments  ? Phase::kMoments
                  : shares.partial ? Phase::kMixture
                                   : Phase::kFinish);
  }
  cudaError_t error = launch(Phase::kMoments);
  if (!error && p.has_second_pass) error = launch(Phase::kMixture);
  return error ? error : launch(Phase::kFinish);
}

}  // namespace

cudaError_t LaunchAnyRows(const LossArgs& args, const Queue& queue) {
  const Problem p(args);
  return DispatchRow(p, [&]<typename Row>() { return LaunchTyped<Row>(p, queue); });
}

}  // namespace jax_ops::losses
