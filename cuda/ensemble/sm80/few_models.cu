// The means, or their weighted sum, and its gradient, for few models in any order.
//
// A block owns 16 KB of logits, and looks at every model itself, so no launch need come before it.
// It lists the models that begin or end in its tile. Those that pass through are summed as one.

#include "common/dispatch.cuh"
#include "ensemble/sm80/tile.cuh"
#include "ensemble/sm80/total.cuh"

namespace jax_ops {
namespace ensemble {
namespace {

// A listed model's elements in the tile.
template <typename S>
struct Piece {
  uint16_t from, to, model;
  bool begins, ends;
  S share;  // Its weight over its length.
};

template <typename T>
struct Memory {
  RangeSums<T> sums;
  Piece<Sum<T>> pieces[kMaxFewModels];  // Only as many as there are models.
};

// The whole block runs each function.
template <typename T, bool kGradient>
class TileWork {
 public:
  using S = Sum<T>;
  static constexpr int N = kVectorSize<T>, kSize = kTileSize<T>, kWarps = kThreads / kWarpSize;

  __device__ TileWork(const Params& p, int element, int tile)
      : p_(p),
        m_(*reinterpret_cast<Memory<T>*>(DynamicSharedMemory())),
        element_(element),
        index_(tile),
        tile_(p, element, tile) {}

  __device__ void Run() {
    ListModels();
    const S cotangent = kGradient ? p_.cotangent.At<S>(element_) : 0;
    // Its barriers also publish the list.
    const S level = kGradient ? BlockSum(through_) : 0;
    S sum = 0;
    if (listed_ == 0) {
      sum = tile_.template RunEvenly<kGradient>(p_, level == 0 ? 0 : cotangent * level);
      if (p_.HasSums()) sum = BlockSum(sum);
    } else {
      if (kGradient) StoreGradient(level, cotangent);
      if (p_.HasSums()) {
        tile_.PutSigmoids(m_.sums);
        __syncthreads();  // The sums and the list are written.
        sum = SumPieces();
      }
    }
    // A logit that no model owns may be NaN.
    if (p_.total) sum = BlockSum(terms_ + (has_through_ ? through_ * sum : 0));
    if (p_.HasSums() && threadIdx.x == 0)
      static_cast<S*>(p_.tile_heads)[element_ * p_.tiles + index_] = sum;
  }

 private:
  __device__ int64_t EntryOf(int model) const { return int64_t{element_} * p_.models + model; }

  // Calls `visit(model, offset, length)` for this thread's run of models.
  template <typename Visit>
  __device__ void ForEachModel(int64_t position, Visit visit) const {
    const int count = CeilDiv(p_.models, kThreads), first = threadIdx.x * count;
#pragma unroll 2
    for (int model = first; model < min(first + count, p_.models); ++model) {
      const int length = max(p_.LengthOf(element_, model), 0);
      visit(model, p_.offsets.data ? p_.OffsetOf(element_, model) : position, length);
      position += length;
    }
  }

  __device__ void ListModels() {
    int64_t position = 0;
    if (!p_.offsets.data) {
      ForEachModel(0, [&](int, int64_t, int length) { position += length; });
      position = BlockScan<kWarps>(position).before;
    }
    const int64_t origin = int64_t{index_} * kSize - p_.Skew<T>(element_);
    const auto is_valid = [&](int64_t offset, int length) {
      return length > 0 && offset >= 0 && offset + length <= p_.length;
    };
    const auto share_of = [&](int model, int length) {
      return kGradient || p_.total ? p_.weights.At<S>(element_, p_.models)[model] / length : 0;
    };
    const auto is_here = [&](int64_t logit) { return origin <= logit && logit < origin + kSize; };

    int count = 0;
    ForEachModel(position, [&](int model, int64_t offset, int length) {
      if (!is_valid(offset, length)) {
        if (index_ == 0) FinishVoid(model, length == 0 ? 0 : kNaN<S>);
      } else if (is_here(offset) || is_here(offset + length - 1)) {
        ++count;
      } else if (offset < origin && origin < offset + length) {
        through_ += share_of(model, length), has_through_ = true;
      }
    });
    // Its barriers also protect the last tile's list and sums.
    const Scan<int> scan = BlockScan<kWarps>(count);
    listed_ = scan.total;
    if (count == 0) return;
    Piece<S>* next = m_.pieces + scan.before;
    ForEachModel(position, [&](int model, int64_t offset, int length) {
      const int64_t end = offset + length;
      const bool begins = is_here(offset), ends = is_here(end - 1);
      if (!is_valid(offset, length) || !(begins || ends)) return;
      *next++ = {static_cast<uint16_t>(begins ? offset - origin : 0),
                 static_cast<uint16_t>(ends ? end - origin : kSize),
                 static_cast<uint16_t>(model),
                 begins,
                 ends,
                 share_of(model, length)};
      if (!begins || !p_.means) return;
      ModelSpan& span = p_.model_spans[EntryOf(model)];
      span.first_tile = index_, span.last_tile = index_ + (end - 1 - origin) / kSize;
    });
  }

  // For a model that is empty or out of range.
  __device__ void FinishVoid(int model, S mean) {
    terms_ += mean;
    if (!p_.means) return;
    static_cast<S*>(p_.means)[EntryOf(model)] = mean;
    p_.model_spans[EntryOf(model)] = {};
  }

  // Returns the whole tile's sum.
  __device__ S SumPieces() {
#pragma unroll 1
    for (int i = threadIdx.x; i < listed_; i += kThreads) {
      const Piece<S> piece = m_.pieces[i];
      const S sum = m_.sums.Of(piece.from, piece.to);
      if (p_.total) {
        terms_ += piece.share * sum;
      } else if (piece.begins) {
        static_cast<S*>(p_.means)[EntryOf(piece.model)] =
            piece.ends ? sum / (piece.to - piece.from) : sum;
      } else {
        p_.model_spans[EntryOf(piece.model)].tail = sum;
      }
    }
    return m_.sums.OfAll();
  }

  // Each logit adds the shares of the models that hold it, in order.
  __device__ void StoreGradient(S level, S cotangent) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int index = tile_.IndexOf(load), first = index - LaneIndex() * N;
      S scales[N];
#pragma unroll
      for (S& scale : scales) scale = level;
#pragma unroll 1
      for (int done = 0; done < listed_; done += kWarpSize) {
        const Piece<S>& candidate = m_.pieces[min(done + LaneIndex(), listed_ - 1)];
        unsigned near =
            __ballot_sync(kAllLanes, done + LaneIndex() < listed_ && first < candidate.to &&
                                         candidate.from < first + kWarpSize * N);
        for (; near; near &= near - 1) {
          const Piece<S> piece = m_.pieces[done + __ffs(near) - 1];
#pragma unroll
          for (int i = 0; i < N; ++i)
            scales[i] += piece.from <= index + i && index + i < piece.to ? piece.share : 0;
        }
      }
#pragma unroll
      for (S& scale : scales) scale = scale == 0 ? 0 : cotangent * scale;
      tile_.StoreGradient(p_, tile_.span, load, scales);
    }
  }

  const Params& p_;
  Memory<T>& m_;
  int element_, index_;
  const Tile<T> tile_;
  int listed_;
  // Of this thread's models: the shares of those that pass through, and the others' terms.
  S through_ = 0, terms_ = 0;
  bool has_through_ = false;
};

template <typename T, bool kGradient>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2
                                            : kGradient    ? 3
                                                           : 4)
    FewModelsKernel(const __grid_constant__ Params p) {
  if (p.cotangent.IsAllDone<Sum<T>>(p.batch)) return;
  for (unsigned index = blockIdx.x; index < p.batch * p.by_tiles.value(); index += gridDim.x) {
    const auto [element, tile] = p.by_tiles.DivMod(index);
    if (!p.cotangent.IsDone<Sum<T>>(element)) TileWork<T, kGradient>(p, element, tile).Run();
  }
}

// A warp finishes one model, if that spans tiles.
template <typename T>
__global__ void __launch_bounds__(kThreads) JoinTilesKernel(const __grid_constant__ Params p) {
  using S = Sum<T>;
  constexpr int kParts = 32;
  const int64_t entry = int64_t{blockIdx.x} * (kThreads / kWarpSize) + WarpIndex();
  const int64_t element = entry / p.models;
  if (element >= p.batch) return;
  S& mean = static_cast<S*>(p.means)[entry];
  const ModelSpan& span = p.model_spans[entry];
  const int length = p.LengthOf(element, entry - element * p.models);
  const int between = span.last_tile - span.first_tile - 1;
  if (between < 0) return;
  const S* const tiles =
      static_cast<const S*>(p.tile_heads) + element * p.tiles + span.first_tile + 1;
  double sum = LaneIndex() == 0 ? mean + span.tail : 0;
#pragma unroll 1
  for (int first = LaneIndex(); first < between; first += kParts * kWarpSize)
    sum += SumStrided<kParts>(tiles + first, between - first, kWarpSize);
  sum = LaneSum(sum);
  if (LaneIndex() == 0) mean = static_cast<S>(sum) / length;
}

}  // namespace
}  // namespace ensemble

cudaError_t LaunchFewModels(const StreamEnsembleArgs& args, const Queue& queue) {
  using namespace ensemble;
  Params p(args);
  p.tile_starts = nullptr;
  return DispatchFloat(p.type, [&]<typename T>() {
    const auto kernel = p.logits_grad ? FewModelsKernel<T, true> : FewModelsKernel<T, false>;
    Grid grid{p.batch * (p.tiles - 1), kThreads,
              offsetof(Memory<T>, pieces) + p.models * sizeof(Piece<Sum<T>>)};
    // A launch that will most likely find nothing to do is kept to one wave.
    if (p.cotangent.holds_unit_grads)
      grid.blocks =
          std::min<int64_t>(grid.blocks, queue.EstimateResidentBlocks(kThreads, grid.shared_bytes));
    const cudaError_t error = Launch("sm80/few_models", kernel, grid, queue, p);
    if (error || !p.HasSums()) return error;
    if (p.total) return LaunchTotal<T>(p, queue);
    return Launch("sm80/join_tiles", JoinTilesKernel<T>,
                  {CeilDiv(p.batch * p.models, kThreads / kWarpSize), kThreads}, queue, p);
  });
}

}  // namespace jax_ops
