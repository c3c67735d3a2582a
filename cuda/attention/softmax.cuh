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

// The logit in base 2 is `factor` times the score, after Transform. The factor is positive, so
// that it can wait until the multiply-add before the exponential: most calls need no transform.
struct Logits {
  float factor, inverse_factor, inner;
  bool capped, transformed;

  explicit Logits(const AttentionArgs& args)
      : capped(args.soft_cap > 0), transformed(capped || args.scale < 1e-30f) {
    factor = kLog2E * (capped ? args.soft_cap : transformed ? 1 : args.scale);
    inverse_factor = 1 / factor;
    inner = capped ? args.scale / args.soft_cap : args.scale;
  }

  template <bool kExact, int kGroups>
  __device__ void Transform(Scores (&s)[kGroups]) const {
    if (!transformed) return;
    ForEachSum<kGroups>([&](int g, int j, int i) { s[g][j][i] *= inner; });
    if (!capped) return;
    ForEachSum<kGroups>([&](int g, int j, int i) {
      s[g][j][i] = kExact ? tanhf(s[g][j][i]) : FastTanh(s[g][j][i]);
    });
  }
};

// The running sums of a lane's two rows, and what their logits are shifted by.
//
// The shift follows a row's maximum only when that outgrows it by kSlack. Most tiles then need
// neither a maximum across lanes nor a rescaling of what came before.
struct OnlineSoftmax {
  static constexpr float kSlack = 8;  // Weights stay below 256, which float16 holds.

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
    }
    Weigh(s, logits);
    return moves && !is_first;
  }

  // The three parts of Update. `largest` is of this lane's scores only.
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

  template <int kGroups>
  __device__ void Weigh(Scores (&s)[kGroups], const Logits& logits) {
    const auto shift = [&](int half) {
      return fmaxf(maximum[half], std::numeric_limits<float>::lowest());
    };
    ForEachSum<kGroups>([&](int g, int j, int i) {
      s[g][j][i] = Exp2(fmaf(s[g][j][i], logits.factor, -shift(i / 2)));
      sum[i / 2] += s[g][j][i];
    });
  }

  // Against a limit that is not negative, floats compare as integers, three at a time.
  template <int kGroups>
  __device__ bool MayOutgrow(const Scores (&s)[kGroups], const Logits& logits) const {
    bool outgrows = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int limit = BitCast<int>((maximum[half] + (kSlack - 1)) * logits.inverse_factor);
      int largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float* pair = s[i / 2][i % 2] + 2 * half;
        largest = __vimax3_s32(largest, BitCast<int>(pair[0]), BitCast<int>(pair[1]));
      }
      outgrows |= largest > limit;
    }
    return outgrows;
  }

  struct Row {
    float normalizer, shift, total;

    __device__ float Lse() const { return fmaf(shift, static_cast<float>(kLn2), logf(total)); }
  };

  // `sink` joins the denominator; -inf stands for none.
  __device__ Row Finish(int half, float sink) const {
    sink *= static_cast<float>(kLog2E);
    const float top = fmaxf(maximum[half], sink), shift = top == -kInfinity<float> ? 0 : top;
    const float shrink = Exp2(maximum[half] - shift);
    const float total = LaneSum(sum[half], 4) * shrink + Exp2(sink - shift);
    return {total == 0 ? 0 : shrink * Reciprocal(total), shift, total};
  }
};

// The lse in base 2, as the backward subtracts it. A row that sees nothing has only hidden scores,
// and any finite value gives them the probability 0.
__device__ inline float BackwardShift(float lse) {
  return fmaxf(lse * static_cast<float>(kLog2E), std::numeric_limits<float>::lowest());
}

// Turns raw scores `s` into probabilities, and the probabilities' gradients `grad` into those of
// the scaled scores. `hide()` masks s with -inf; `shift` and `delta` take (g, j, i).
template <bool kExact, int kGroups, typename Hide, typename Shift, typename Delta>
__device__ __forceinline__ void SoftmaxBackward(const Logits& logits, Scores (&s)[kGroups],
                                                Scores (&grad)[kGroups], Hide hide, Shift shift,
                                                Delta delta) {
  logits.Transform<kExact>(s);
  ForEachSum<kGroups>([&](int g, int j, int i) { grad[g][j][i] -= delta(g, j, i); });
  if (logits.capped) {
    ForEachSum<kGroups>(
        [&](int g, int j, int i) { grad[g][j][i] *= fmaf(-s[g][j][i], s[g][j][i], 1); });
  }
  hide();
  ForEachSum<kGroups>([&](int g, int j, int i) {
    s[g][j][i] = Exp2(fmaf(s[g][j][i], logits.factor, -shift(g, j, i)));
    grad[g][j][i] *= s[g][j][i];
  });
}

}  // namespace jax_ops::attention
