// From raw scores and the saved log-sum-exp to probabilities, and the gradient of the scores.
#pragma once

#include "attention/softmax.cuh"

namespace jax_ops::attention {

// The lse in base 2, as the backward subtracts it. A row that sees nothing has only hidden scores,
// and any finite value gives them the probability 0.
__device__ inline float BackwardShift(float lse) {
  return fmaxf(lse * static_cast<float>(kLog2E), std::numeric_limits<float>::lowest());
}

// The query rows of a warp's scores. Only rare paths need the sequence and the head, so those may
// stay in shared memory.
struct ScoredRows {
  const int &sequence, &head;
  int first;
  bool any_large;             // See IsLarge.
  bool is_one_group = false;  // All groups of scores have the same 16 rows, and other keys.
};

// Whether IsLarge holds for any of kCount streamed rows, whose lse or shift is in shared memory.
template <int kCount>
__device__ bool AnyIsLarge(const void* statistics) {
  using Share = Vector<float, kCount / kWarpSize>;
  const Share share = Share::Load(static_cast<const Share*>(statistics) + LaneIndex());
  bool any = false;
#pragma unroll
  for (const float statistic : share.words) any |= IsLarge(statistic);
  return __any_sync(kAllLanes, any);
}

// The same for a warp's own rows.
__device__ inline bool AnyIsLarge(const float (&shift)[2]) {
  return __any_sync(kAllLanes, IsLarge(shift[0]) | IsLarge(shift[1]));
}

// In base 2, for a row that IsLarge. It never exceeds 0, even if another kernel rounded this score
// in the forward.
__device__ inline float LogProbability(float score, const Logits& logits, Denominator row) {
  return fminf(LogitBelow(score, logits.factor, row.shift) - ptx::Log2(row.total), 0);
}

// Rebases the scores of the rows that IsLarge, so that their shift of -0 is right.
template <Side kOwn, int kGroups>
__device__ __forceinline__ void RebaseLargeRows(const Problem& p, const Logits& logits,
                                                const ScoredRows& rows, Scores (&s)[kGroups]) {
  if (!rows.any_large || !p.denominators) return;
  const int lane = ptx::Opaque(LaneIndex());
  const int first = rows.first + (kOwn == Side::kQueries ? lane / 4 : lane % 4 * 2);
  const int64_t statistics = p.FirstStatistic(rows.sequence, rows.head) + first;
  // One copy of the arithmetic, fed by rotating the registers, keeps the jump over it short.
#pragma unroll 1
  for (int element = 0; element < 8 * kGroups; ++element) {
    int local = kOwn == Side::kQueries ? element / 2 % 2 * 8 : element / 4 * 8 + element % 2;
    if (rows.is_one_group) local %= 16;
    float score = s[0][0][0];
    // Read again, because holding every shift through this would cost the usual path registers.
    if (first + local < p.rows() && IsLarge(p.lse[statistics + local])) {
      score =
          LogProbability(score, logits, p.denominators[statistics + local]) * logits.inverse_factor;
    }
    ForEachSum<kGroups>([&](int g, int j, int i) {
      const int next = (8 * g + 4 * j + i + 1) % (8 * kGroups);
      s[g][j][i] = next ? s[next / 8][next / 4 % 2][next % 4] : score;
    });
  }
}

// For kernels that take no bias.
struct NoBias {
  __device__ void operator()() const {}
};

// Turns raw scores `s` into probabilities. `add_bias()` adds to s, and `hide()` masks it with -inf.
// `capped()` comes between the cap and the bias. `shift` takes (g, j, i).
template <bool kExact, Side kOwn, bool kMayHaveBias, int kGroups>
__device__ __forceinline__ void ToProbabilities(const Problem& p, const Logits& logits,
                                                const ScoredRows& rows, Scores (&s)[kGroups],
                                                auto capped, auto add_bias, auto hide, auto shift) {
  // Each jump costs a narrow window about 1% of its time, so the usual path has only this one.
  if (logits.transformed | rows.any_large | (kMayHaveBias && p.bias.whole.data)) {
    logits.Transform<kExact>(s, rows.sequence);
    if (logits.capped) capped();
    add_bias();
    RebaseLargeRows<kOwn>(p, logits, rows, s);
  }
  hide();
  ForEachSum<kGroups>([&](int g, int j, int i) {
    s[g][j][i] = Exp2(fmaf(s[g][j][i], logits.factor, -shift(g, j, i)));
  });
}

// The same, and turns the probabilities' gradients `grad` into those of the scaled scores.
template <bool kExact, Side kOwn, bool kMayHaveBias = false, int kGroups, typename AddBias = NoBias>
__device__ __forceinline__ void SoftmaxBackward(const Problem& p, const Logits& logits,
                                                const ScoredRows& rows, Scores (&s)[kGroups],
                                                Scores (&grad)[kGroups], auto hide, auto shift,
                                                auto delta, AddBias add_bias = {}) {
  ForEachSum<kGroups>([&](int g, int j, int i) { grad[g][j][i] -= delta(g, j, i); });
  const auto capped = [&] {
    ForEachSum<kGroups>(
        [&](int g, int j, int i) { grad[g][j][i] *= fmaf(-s[g][j][i], s[g][j][i], 1); });
  };
  ToProbabilities<kExact, kOwn, kMayHaveBias>(p, logits, rows, s, capped, add_bias, hide, shift);
  ForEachSum<kGroups>([&](int g, int j, int i) { grad[g][j][i] *= s[g][j][i]; });
}

// SoftmaxBackward for a warp whose `grad` is not ready until `await_grad()`. That may be called
// twice. Delta is subtracted last, which shortens the step, and `between()` comes before that.
template <Side kOwn, int kGroups>
__device__ __forceinline__ void LateSoftmaxBackward(const Problem& p, const Logits& logits,
                                                    const ScoredRows& rows, Scores (&s)[kGroups],
                                                    Scores (&grad)[kGroups], auto hide, auto shift,
                                                    auto delta, auto between, auto await_grad) {
  const auto capped = [&] {
    await_grad();
    ForEachSum<kGroups>([&](int g, int j, int i) {
      grad[g][j][i] = (grad[g][j][i] - delta(g, j, i)) * fmaf(-s[g][j][i], s[g][j][i], 1);
    });
  };
  ToProbabilities<false, kOwn, false>(p, logits, rows, s, capped, NoBias(), hide, shift);
  between();
  await_grad();
  const float sign = logits.capped ? 0 : -1;  // A cap has subtracted delta already.
  ForEachSum<kGroups>([&](int g, int j, int i) {
    grad[g][j][i] = fmaf(delta(g, j, i), sign, grad[g][j][i]) * s[g][j][i];
  });
}

// Adds a lane's share of its rows' delta, as the sum of each probability times its gradient.
template <bool kMayHaveBias, int kGroups>
__device__ __forceinline__ void AddToDelta(const Problem& p, const Logits& logits,
                                           const ScoredRows& rows, Scores (&s)[kGroups],
                                           const Scores (&grad)[kGroups], auto add_bias, auto hide,
                                           const float (&shift)[2], float (&delta)[2]) {
  ToProbabilities<false, Side::kQueries, kMayHaveBias>(
      p, logits, rows, s, [] {}, add_bias, hide, [&](int, int, int i) { return shift[i / 2]; });
  ForEachSum<kGroups>([&](int g, int j, int i) { delta[i / 2] += grad[g][j][i] * s[g][j][i]; });
}

// Leaves what rounding to T drops. A row's score gradients sum to 0 and their rounded values do
// not, so whatever the keys have in common would multiply the difference into dQ.
template <typename T, int kGroups>
__device__ void KeepRoundingError(Scores (&grad)[kGroups]) {
  ForEachSum<kGroups>([&](int g, int j, int i) {
    grad[g][j][i] -= static_cast<float>(static_cast<T>(grad[g][j][i]));
  });
}

}  // namespace jax_ops::attention
