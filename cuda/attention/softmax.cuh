// From raw scores to probabilities, and back to the gradient of the scores.
#pragma once

#include "attention/window.cuh"
#include "common/math.cuh"

namespace jax_ops::attention {

// -inf where there are no sinks.
__device__ inline float SinkOf(const Problem& p, const Place& place, int row) {
  if (!p.sinks) return -kInfinity<float>;
  return p.sinks[(int64_t{place.sequence} * p.kv_heads + place.head) * p.group +
                 p.by_group.DivMod(row).remainder];
}

// See OnlineSoftmax. Weights stay below 256, which float16 holds.
inline constexpr float kSlack = 8;
// What a lane may add to a row's sum in one tile, and be sure that no weight was that large.
inline constexpr float kMostAdded = 240;

// The logit in base 2 is `factor` times the score, after Transform. The factor is positive, so
// that it can wait until the multiply-add before the exponential: most calls need no transform.
struct Logits {
  float factor, inverse_factor;
  float inner, fast_inner;  // What Transform multiplies by. The second is for FastTanh.
  float headroom;           // A little less than kSlack, as a score.
  // From this size on, the rounding of a row's shift would show in its probabilities. Its scores
  // are then rebased: the shift is subtracted from them first, with no multiply-add.
  float large;
  float bias_unit;  // A bias of 1, as a score.
  float least_bias;
  const float* scale_factor;
  bool capped, transformed;
  bool stores_every_denominator;

  explicit Logits(const AttentionArgs& args)
      : large(args.full_precision && SizeOf(args.type) == 4 ? 32 : 1024),
        scale_factor(args.scale_factor),
        capped(args.soft_cap > 0),
        transformed(capped || scale_factor || args.scale < 1e-30f || args.scale > 1e30f),
        stores_every_denominator(!args.only_large_denominators) {
    factor = kLog2E * (capped ? args.soft_cap : transformed ? 1 : args.scale);
    inverse_factor = 1 / factor, bias_unit = kLog2E / factor;
    least_bias = std::max(-2.3e38, -3.3e38 / bias_unit);
    headroom = (kSlack - 1) * inverse_factor;
    inner = capped ? args.scale / args.soft_cap : args.scale;
    fast_inner = capped ? inner * kTanhUnit : inner;
  }

  // A type's minimum must stay finite, as a score and as a logit in base 2. The tiny multiple
  // brings back -inf and NaN.
  __device__ float Clamp(float bias) const {
    return fmaf(bias, 0x1p-126f, fmaxf(bias, least_bias));
  }
  __device__ void AddClamped(float& score, float bias) const {
    score = fmaf(bias, bias_unit, score);
  }

  template <bool kExact, int kGroups>
  __device__ void Transform(Scores (&s)[kGroups], const int& sequence) const {
    if (!transformed) return;
    float multiplier = kExact ? inner : fast_inner;
    if (scale_factor) multiplier *= scale_factor[sequence];
    ForEachSum<kGroups>([&](int g, int j, int i) { s[g][j][i] *= multiplier; });
    if (!capped) return;
    ForEachSum<kGroups>([&](int g, int j, int i) {
      s[g][j][i] = kExact ? tanhf(s[g][j][i]) : FastTanh(s[g][j][i]);
    });
  }
};

// The logit less the shift, which is exactly 0 for the score that gave the shift.
__device__ inline float LogitBelow(float score, float factor, float shift) {
  return __fmul_rn(score, factor) - shift;
}

// Where there are denominators, the lse of a row with large logits is stored as -0. The backward
// then rebases that row's scores on its denominator, and the -0 subtracts nothing more.
__device__ inline bool IsLarge(float lse) { return BitCast<uint32_t>(lse) == 0x80000000u; }

// Writes the entry at `index` of each array that is there.
__device__ inline void StoreLse(const Logits& logits, Denominator denominator, float* lse,
                                Denominator* denominators, int64_t index) {
  const float value = fmaf(denominator.shift, static_cast<float>(kLn2), logf(denominator.total));
  const bool is_large = fabsf(denominator.shift) >= logits.large && fabsf(value) < kInfinity<float>;
  const float stored = denominators && is_large ? -0.f : value;
  if (lse) lse[index] = stored;
  if (denominators && (logits.stores_every_denominator || !lse || IsLarge(stored)))
    denominators[index] = denominator;
}

// 2^(x - top), also where both are infinite.
__device__ inline float WeightBelow(float x, float top) { return Exp2(x == top ? 0 : x - top); }

// The running sums of a lane's two rows, and what their logits are shifted by.
//
// The shift follows a row's maximum only when that outgrows it by kSlack. Most tiles then need
// neither a maximum across lanes nor a rescaling of what came before.
struct OnlineSoftmax {
  float maximum[2];  // In base 2.
  float sum[2];      // Of this lane's columns only, until Finish.

  __device__ void Reset() {
    maximum[0] = maximum[1] = -kInfinity<float>;
    sum[0] = sum[1] = 0;
  }

  // Turns masked scores into weights. Returns whether each row's earlier weights must `shrink`.
  // kExact allows no slack, which would cost the log-sum-exp a rounding step.
  template <bool kExact, int kGroups>
  __device__ bool Update(Scores (&s)[kGroups], const Logits& logits, float (&shrink)[2],
                         bool is_first = false) {
    const bool moves = kExact || is_first || __any_sync(kAllLanes, MayOutgrow(s, logits));
    if (moves) {
      float largest[2] = {-kInfinity<float>, -kInfinity<float>};
      Widen(largest, s);
      Move(largest, logits, kExact ? 0 : kSlack, shrink);
      if (HasLargeRows(logits)) Rebase(s, logits);
    }
    Weigh(s, logits);
    return moves && !is_first;
  }

  // Whether every row of the warp has a shift that TryWeigh can use.
  __device__ bool IsSettled(const Logits& logits) const {
    return !__any_sync(kAllLanes, !IsSmall(0, logits) | !IsSmall(1, logits));
  }

  // Update for the usual tile of a settled warp, in which no shift moves. It tells that from the
  // weights' sums, and so need not look for the largest score. If it returns false, Update must
  // take the tile: the scores and the sums are as they were.
  template <typename T, int kGroups>
  __device__ bool TryWeigh(const Scores (&s)[kGroups], const Logits& logits,
                           uint32_t (&fragments)[kGroups][4]) {
    float next[2] = {sum[0], sum[1]};
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      Scores weights;
      ForEachSum<1>([&](int, int j, int i) {
        weights[j][i] = Exp2(fmaf(s[g][j][i], logits.factor, -maximum[i / 2]));
        next[i / 2] += weights[j][i];
      });
      PackSums<T>(weights, fragments[g]);
    }
    const auto is_bounded = [&](int half) { return next[half] < sum[half] + kMostAdded; };
    if (__any_sync(kAllLanes, !is_bounded(0) | !is_bounded(1))) return false;
    sum[0] = next[0], sum[1] = next[1];
    return true;
  }

  // The parts of Update. `largest` is of this lane's scores only.
  template <int kGroups>
  __device__ static void Widen(float (&largest)[2], const Scores (&s)[kGroups]) {
    ForEachSum<kGroups>(
        [&](int g, int j, int i) { largest[i / 2] = fmaxf(largest[i / 2], s[g][j][i]); });
  }

  __device__ void Move(const float (&largest)[2], const Logits& logits, float slack,
                       float (&shrink)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Each row decides alone, so that its bits do not depend on keys that only others see.
      const float top = LaneMax(largest[half], 4) * logits.factor;
      const bool outgrows = top > maximum[half] + slack;
      shrink[half] = outgrows ? Exp2(maximum[half] - top) : 1;
      maximum[half] = outgrows ? top : maximum[half];
      sum[half] *= shrink[half];
    }
  }

  // Move, for the first scores.
  __device__ void Start(const float (&largest)[2], const Logits& logits) {
#pragma unroll
    for (int half = 0; half < 2; ++half) maximum[half] = LaneMax(largest[half], 4) * logits.factor;
  }

  __device__ bool IsSmall(int half, const Logits& logits) const {
    return fabsf(maximum[half]) < logits.large;
  }
  __device__ bool HasLarge(int half, const Logits& logits) const {
    return !IsSmall(half, logits) && maximum[half] != -kInfinity<float>;
  }
  __device__ bool HasLargeRows(const Logits& logits) const {
    return __any_sync(kAllLanes, HasLarge(0, logits) | HasLarge(1, logits));
  }

  // Leaves the other rows as they are.
  template <int kGroups>
  __device__ void Rebase(Scores (&s)[kGroups], const Logits& logits) const {
    ForEachSum<kGroups>([&](int g, int j, int i) {
      const bool is_large = HasLarge(i / 2, logits);
      s[g][j][i] =
          LogitBelow(s[g][j][i], is_large ? logits.factor : 1, is_large ? maximum[i / 2] : 0) *
          (is_large ? logits.inverse_factor : 1);
    });
  }

  template <int kGroups>
  __device__ void Weigh(Scores (&s)[kGroups], const Logits& logits) {
    const auto shift = [&](int half) { return IsSmall(half, logits) ? maximum[half] : 0; };
    ForEachSum<kGroups>([&](int g, int j, int i) {
      s[g][j][i] = Exp2(fmaf(s[g][j][i], logits.factor, -shift(i / 2)));
      sum[i / 2] += s[g][j][i];
    });
  }

  // Against a limit that is not negative, floats compare as integers, three at a time. A row with
  // large logits always says yes, so that it is rebased.
  template <int kGroups>
  __device__ bool MayOutgrow(const Scores (&s)[kGroups], const Logits& logits) const {
    bool outgrows = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int limit = BitCast<int>(fmaf(maximum[half], logits.inverse_factor, logits.headroom));
      int largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float* pair = s[i / 2][i % 2] + 2 * half;
        largest = __vimax3_s32(largest, BitCast<int>(pair[0]), BitCast<int>(pair[1]));
      }
      outgrows |= (largest > limit) | !IsSmall(half, logits);
    }
    return outgrows;
  }

  struct Row {
    float normalizer;
    Denominator denominator;
  };

  // Each row has four lanes, so two of them can take one row's logarithm each.
  __device__ static int StoredHalf() { return LaneIndex() % 2; }
  __device__ static Denominator StoredOf(const Row (&rows)[2]) {
    const Denominator &first = rows[0].denominator, &second = rows[1].denominator;
    return {StoredHalf() ? second.shift : first.shift, StoredHalf() ? second.total : first.total};
  }

  // With `has_sinks`, each row's sink joins its denominator.
  __device__ void Finish(Row (&rows)[2], bool has_sinks, const float (&sinks)[2]) const {
    float shrink[2] = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[half].denominator = {maximum[half], LaneSum(sum[half], 4)};
    if (has_sinks) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto& [top, total] = rows[half].denominator;
        const float sink = sinks[half] * static_cast<float>(kLog2E);
        top = fmaxf(top, sink), shrink[half] = WeightBelow(maximum[half], top);
        total = total * shrink[half] +
                WeightBelow(sink, fmaxf(top, std::numeric_limits<float>::lowest()));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = rows[half].denominator.total;
      rows[half].normalizer = total == 0 ? 0 : shrink[half] * Reciprocal(total);
    }
  }
};

}  // namespace jax_ops::attention
