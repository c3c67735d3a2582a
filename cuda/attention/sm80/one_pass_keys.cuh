// A warp's keys in the portable one-pass backward. In each step they add to their gradients, and
// stage the scores' gradients for the queries'.
#pragma once

#include "attention/slopes.cuh"
#include "attention/sm80/one_pass_memory.cuh"
#include "attention/sm80/wide_bias.cuh"

namespace jax_ops::attention::one_pass {

// Stages the scores' gradients of 16 keys from `key` on, and group `g` of rows.
template <typename Mma>
__device__ void StageScoreGrads(char* staged, int key, int g, const uint32_t (&fragments)[4]) {
  using Rows = typename Memory<Mma>::ScoreRows;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int offset = Rows::Offset(LaneIndex() / 4, 32 * g + i / 2 * 16) + LaneIndex() % 4 * 4;
    ptx::StoreShared(ptx::ToShared(staged) + (key + i % 2 * 8) * Rows::kPitch + offset,
                     fragments[i]);
  }
}

// Each of these takes the block's 16 keys from `key` on.
template <bool kGeneral, typename Mma, int kGroups>
__device__ void Hide(const Problem& p, const Memory<Mma>& m, int key, Scores (&s)[kGroups],
                     int first_row, const int32_t* row_ids) {
  HideAtEdges<Side::kKeys, kGeneral>(
      p, m.job.template Window<kGeneral>(), m.job.PlaceOf(key), p.query_ids,
      [&](int index) { return m.key_ids[index - m.job.FirstKey()]; }, s, first_row, row_ids);
}

template <int kGroups, typename Mma>
__device__ void ForEachDropped(const Memory<Mma>& m, int key, const uint32_t* row_seeds,
                               auto drop) {
  attention::ForEachDropped<kGroups>(m.key_seeds + key + ptx::Opaque(LaneIndex()) / 4, row_seeds,
                                     m.job.drop_limit, drop);
}

template <typename Mma>
__device__ void StoreGradient(const Problem& p, const Memory<Mma>& m, int key, bool is_of_keys,
                              const auto& sums) {
  const Place place = m.job.PlaceOf(key);
  const HeadArray& array = is_of_keys ? p.key_grad : p.value_grad;
  const float scale = is_of_keys ? p.Scale(place.sequence) : m.job.kept_scale;
  if (!array.data) return;
  HeadRows<Side::kKeys>(p, array, place.sequence, place.head)
      .Store<typename Mma::T>(sums, place.first, {scale, scale});
}

// Up to head size 64, a warp has 16 keys, their values, and both gradients.
template <typename Mma, bool kGeneral>
class WarpKeys {
 public:
  static constexpr int kCount = 16;

  __device__ static int First(int warp) { return kCount * warp; }

  __device__ WarpKeys(const Params& params, Memory<Mma>& memory, int warp)
      : params_(params), m_(memory), warp_(warp) {
    key_.Load(m_.key + warp * Mma::kGroupBytes), value_.Load(m_.value() + warp * Mma::kGroupBytes);
    key_grad_.Clear(), value_grad_.Clear();
  }

  __device__ void AddStep(int half, int first_row) {
    constexpr int kRows = Memory<Mma>::kRows, kGroups = kRows / 16;
    const Problem& p = params_.problem;
    const auto& stage = m_.stages[half];
    int groups[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) groups[g] = g * Mma::kGroupBytes;
    const bool has_bias = kGeneral && p.bias.whole.data;
    WideBias<Side::kKeys, kGroups> bias;
    if (has_bias) bias.Fetch(p, m_.job.PlaceOf(First(warp_)), first_row);
    Scores s[kGroups], grad[kGroups];
    Mma::template RowProducts<Side::kKeys>(s, key_, stage.query, groups);
    Mma::template RowProducts<Side::kKeys>(grad, value_, stage.out_grad, groups);
    const ScoredRows rows{m_.job.keys.sequence, m_.job.keys.head, first_row,
                          AnyIsLarge<kRows>(stage.shift)};
    using Steps = Pairs<Side::kKeys, kGroups>;
    const bool has_dropout = kGeneral && p.dropout_rate;
    typename Steps::Bits dropped = 0;
    if (has_dropout) {
      ForEachSum<kGroups>([&](int g, int j, int i) { grad[g][j][i] *= m_.job.kept_scale; });
      ForEachDropped<kGroups>(m_, First(warp_), stage.seeds, [&](int g, int j, int i) {
        grad[g][j][i] = 0, dropped |= Steps::BitOf(g, j, i);
      });
    }
    SoftmaxBackward<false, Side::kKeys, kGeneral>(
        p, params_.logits, rows, s, grad,
        [&] {
          if (!IsUnmasked(m_.unmasked[warp_], first_row, kRows))
            Hide<kGeneral>(p, m_, First(warp_), s, first_row, stage.ids);
        },
        [&](int g, int j, int i) { return ColumnScalar(stage.shift + 16 * g, j, i); },
        [&](int g, int j, int i) { return ColumnScalar(stage.delta + 16 * g, j, i); },
        [&] {
          if (has_bias) bias.AddTo(p, params_.logits, s);
        });
    if (has_dropout) Steps::Fill(s, dropped, 0);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      uint32_t fragments[4];
      PackSums<typename Mma::T>(grad[g], fragments);
      StageScoreGrads<Mma>(m_.score_grads[half], First(warp_), g, fragments);
      value_grad_.Add(s[g], stage.out_grad + groups[g]);
      key_grad_.Add(grad[g], stage.query + groups[g]);
    }
  }

  __device__ void Store() const {
    StoreGradient(params_.problem, m_, First(warp_), true, key_grad_);
    StoreGradient(params_.problem, m_, First(warp_), false, value_grad_);
  }

 private:
  const Params& params_;
  Memory<Mma>& m_;
  const int warp_;
  typename Mma::OwnRows key_, value_;
  typename Mma::template Sums<Mma::kWidth> key_grad_, value_grad_;
};

// At head size 128 that would be bound by reads of shared memory. So two warps share 32 keys, and
// each read feeds twice the products. The first keeps the keys, makes dV, and hands the second the
// slopes. The second keeps the values, and makes dK.
template <typename Mma, bool kGeneral>
class PairKeys {
 public:
  static constexpr int kCount = 32, kPairs = kWarps / 2;

  __device__ static int First(int warp) { return kCount * (warp % kPairs); }

  __device__ PairKeys(const Params& params, Memory<Mma>& memory, int warp)
      : params_(params), m_(memory), warp_(warp) {
    const char* const array = IsSecond() ? m_.value() : m_.key;
    const ptx::SharedAddress own = Mma::LaneOfRows(array + First(warp) * kPitch);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      sums_[k].Clear();
#pragma unroll
      for (int step = 0; step < Mma::kSteps; ++step)
        ptx::LoadMatrices(own_[step][k], Mma::SquareOf(own, k, step));
    }
  }

  __device__ void AddStep(int half, int first_row) {
    const auto& stage = m_.stages[half];
    const bool any_large = AnyIsLarge<Memory<Mma>::kRows>(stage.shift);
#pragma unroll 1  // Unrolled, it spills on sm_80.
    for (int g = 0; g < 2; ++g) {
      const char *query = stage.query + 16 * g * kPitch,
                 *out_grad = stage.out_grad + 16 * g * kPitch;
      Scores s[2] = {};  // Of each 16 keys.
      const ptx::SharedAddress columns = Mma::LaneOfColumns(IsSecond() ? out_grad : query);
#pragma unroll
      for (int step = 0; step < Mma::kSteps; ++step) {
        uint32_t b[4];
        ptx::LoadMatrices(b, Mma::SquareOf(columns, 0, step));
#pragma unroll
        for (int k = 0; k < 2; ++k) Mma::MultiplyPair(s[k][0], s[k][1], own_[step][k], b);
      }
      uint32_t weights[2][4];
      if (IsSecond()) {
        ToScoreGrads(s, half, g, weights);
      } else {
        ToProbabilities(s, half, g, first_row + 16 * g, any_large, weights);
      }
      const ptx::SharedAddress rows =
          Mma::LaneOfRows(IsSecond() ? query : out_grad, ptx::Opaque(LaneIndex()));
#pragma unroll
      for (int n = 0; n < Mma::kSteps; ++n) {
        uint32_t b[4];
        ptx::LoadMatricesTransposed(b, Mma::SquareOf(rows, 0, n));
#pragma unroll
        for (int k = 0; k < 2; ++k)
          Mma::MultiplyPair(sums_[k].tiles[2 * n], sums_[k].tiles[2 * n + 1], weights[k], b);
      }
    }
  }

  __device__ void Store() const {
#pragma unroll
    for (int k = 0; k < 2; ++k)
      StoreGradient(params_.problem, m_, First(warp_) + 16 * k, IsSecond(), sums_[k]);
  }

 private:
  static constexpr int kPitch = Mma::Streamed::kPitch;

  __device__ bool IsSecond() const { return warp_ >= kPairs; }
  // A pair has a place and a barrier for the slopes of each group of rows.
  __device__ int SlotOf(int g) const { return warp_ % kPairs * 2 + g; }
  __device__ ptx::SharedAddress SlopesOf(int g) const {
    return ptx::ToShared(&m_.slopes[SlotOf(g)][0][ptx::Opaque(LaneIndex())]);
  }

  __device__ bool HasDropout() const { return kGeneral && params_.problem.dropout_rate; }
  __device__ void Drop(Scores (&s)[2], int half, int g) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      ForEachDropped<1>(m_, First(warp_) + 16 * k, m_.stages[half].seeds + 16 * g,
                        [&](int, int j, int i) { s[k][j][i] = 0; });
    }
  }

  __device__ void AddBias(Scores (&s)[2], int first_row) const {
    WideBias<Side::kKeys, 1> biases[2];
#pragma unroll
    for (int k = 0; k < 2; ++k)
      biases[k].Fetch(params_.problem, m_.job.PlaceOf(First(warp_) + 16 * k), first_row);
#pragma unroll
    for (int k = 0; k < 2; ++k) biases[k].AddTo(params_.problem, params_.logits, s + k);
  }

  __device__ void ToProbabilities(Scores (&s)[2], int half, int g, int first_row, bool any_large,
                                  uint32_t (&weights)[2][4]) const {
    const Problem& p = params_.problem;
    const auto& stage = m_.stages[half];
    const ScoredRows rows{m_.job.keys.sequence, m_.job.keys.head, first_row, any_large,
                          /*is_one_group=*/true};
    const Range unmasked = m_.unmasked[warp_];
    const auto hide = [&] {
      if (IsUnmasked(unmasked, first_row, 16)) return;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        Hide<kGeneral>(p, m_, First(warp_) + 16 * k, reinterpret_cast<Scores(&)[1]>(s[k]),
                       first_row, stage.ids + 16 * g);
      }
    };
    const auto add_bias = [&] {
      if (kGeneral && p.bias.whole.data) AddBias(s, first_row);
    };
    StartSlopes<Side::kKeys, kGeneral>(
        p, params_.logits, rows, s, [&] { return SlopesOf(g); }, hide,
        [&](int, int j, int i) { return ColumnScalar(stage.shift + 16 * g, j, i); }, add_bias);
    StoreSlopes(params_.logits, SlopesOf(g), s);
    ptx::ArriveAt(1 + SlotOf(g), 2 * kWarpSize);
    if (HasDropout()) Drop(s, half, g);
#pragma unroll
    for (int k = 0; k < 2; ++k) PackSums<typename Mma::T>(s[k], weights[k]);
  }

  __device__ void ToScoreGrads(Scores (&grad)[2], int half, int g,
                               uint32_t (&weights)[2][4]) const {
    if (HasDropout()) {
      ForEachSum<2>([&](int k, int j, int i) { grad[k][j][i] *= m_.job.kept_scale; });
      Drop(grad, half, g);
    }
    ForEachSum<2>([&](int k, int j, int i) {
      grad[k][j][i] -= ColumnScalar(m_.stages[half].delta + 16 * g, j, i);
    });
    ptx::SyncThreads(1 + SlotOf(g), 2 * kWarpSize);  // The slopes are written.
    ApplySlopes(SlopesOf(g), grad);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      PackSums<typename Mma::T>(grad[k], weights[k]);
      StageScoreGrads<Mma>(m_.score_grads[half], First(warp_) + 16 * k, g, weights[k]);
    }
  }

  const Params& params_;
  Memory<Mma>& m_;
  const int warp_;
  uint32_t own_[Mma::kSteps][2][4];
  typename Mma::template Sums<Mma::kWidth> sums_[2];
};

}  // namespace jax_ops::attention::one_pass
