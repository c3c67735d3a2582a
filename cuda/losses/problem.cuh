// A call as the kernels see it: the models in the roles of KL(a || b), and rows cut into parts.
// Without a dense teacher there is no a, and the student is b.
#pragma once

#include "common/dispatch.cuh"
#include "common/math.cuh"
#include "losses/kernels.h"

namespace jax_ops::losses {

struct Model : ModelLogits {
  Real cap, inverse_cap;
  Real share;  // Of the mixture.

  Model(const ModelLogits& model, double share)
      : ModelLogits(model), cap(soft_cap), inverse_cap(1 / soft_cap), share(share) {}

  // A logit gets the same bits whatever others it is with.
  template <typename S, int kCount>
  __device__ void Cap(S (&logits)[kCount]) const {
    const S inverse = inverse_cap.As<S>();
    if constexpr (sizeof(S) == 4) {
      // Most logits are well inside the cap, and need no exponential.
      S largest = 0;
#pragma unroll
      for (const S logit : logits) largest = fmaxf(largest, fabsf(logit));
      if (largest * inverse < kSmallTanh) {
#pragma unroll
        for (S& logit : logits) logit = fmaf(logit, TanhShortfall(logit * inverse), logit);
        return;
      }
    }
#pragma unroll
    for (S& logit : logits) {
      const S x = logit * inverse;
      S capped;
      if constexpr (sizeof(S) == 4) {
        capped = fabsf(x) < kSmallTanh ? fmaf(logit, TanhShortfall(x), logit)
                                       : cap.As<S>() * copysignf(FastTanh(fabsf(x) * kTanhUnit), x);
      } else {
        capped = cap.As<S>() * tanh(x);
      }
      if (logit != -kInfinity<S>) logit = capped;
    }
  }

  template <typename S>
  __device__ S Capped(S logit) const {
    S one[] = {logit};
    return Cap(one), one[0];
  }

  // Cap's derivative, from its value.
  template <typename S>
  __device__ S CapSlope(S capped) const {
    const S inverse = inverse_cap.As<S>();
    const S size = fabs(capped);
    return Saturate((cap.As<S>() - size) * fma(size, inverse * inverse, inverse));
  }
};

struct Problem : LossArgs {
  bool student_is_a;
  Model a, b;
  bool is_mixture, has_second_pass, has_grads, aligned;
  // The usual calls: no caps, and no gradient but the student's. That of forward KL; or in 16 bits
  // with no labels, that of reverse KL, or any call of a mixture.
  bool is_plain;
  int label_limit;  // Labels from here on are bad.

  explicit Problem(const LossArgs& args)
      : LossArgs(args),
        student_is_a(teacher.logits && beta == 1),
        a(student_is_a ? student : teacher, beta),
        b(student_is_a ? teacher : student, 1 - beta),
        is_mixture(IsDenseMixture()),
        has_second_pass(shares.exist() ? shares.mixtures || (shares.moments && shares.partial)
                                       : is_mixture || (a.grad && SizeOf(a.type) > 2)),
        has_grads(a.grad || b.grad),
        aligned(AreAligned(16, a.logits, b.logits, a.grad, b.grad)),
        is_plain((student.grad || is_mixture) && !teacher.grad && a.soft_cap == 0 &&
                 b.soft_cap == 0 && (beta == 0 || (SizeOf(a.type) == 2 && !labels.data))),
        label_limit(classes + shares.exist()) {}

  // The size of each of `count` equal parts, enough for a row however it is aligned.
  int PartSize(int count) const {
    return RoundUp(CeilDiv(classes + (classes % kLineElements ? kLineElements : 0), count),
                   kLineElements);
  }
};

// What a row needs before its first pass.
template <typename S>
struct RowScalars {
  S temperature;
  int label;

  __device__ RowScalars(const Problem& p, int64_t row)
      : temperature(*p.temperature.At<S>(row)),
        label(p.labels.data ? *p.labels.At<int32_t>(row) : 0) {}
};

template <typename S>
__device__ bool HasWeight(const Problem& p, int64_t row) {
  return *p.weights.At<S>(row) != 0;
}

// Some classes of one row. Indices count from an aligned element at or before the part's first.
template <typename A, typename B, bool kHasA = true>
struct Part {
  static constexpr int N = kCommonVectorSize<A, B>;
  static constexpr bool kIsPair = kHasA;
  using S = Sum<A>;
  using First = A;
  using Second = B;

  struct Logits {
    Vector<A, N> a;
    Vector<B, N> b;
  };

  int64_t base;     // The element of the whole array at index 0.
  int first_class;  // The class at index 0, which may be negative.
  Span<N> span;

  __device__ Part(const Problem& p, int64_t row, int part, int part_size,
                  int alignment = kLineElements) {
    const int skew = row * p.classes & (alignment - 1);
    first_class = part * part_size - skew;
    base = row * p.classes + first_class;
    span = {max(-first_class, 0), min(p.classes - first_class, part_size), p.aligned};
  }

  // Outside the row, classes are masked in both models, and so add nothing.
  __device__ Logits Load(const Problem& p, int index) const {
    return {kHasA ? span.Load(static_cast<const A*>(p.a.logits) + base, index, -kInfinity<S>)
                  : Vector<A, N>{},
            span.Load(static_cast<const B*>(p.b.logits) + base, index, -kInfinity<S>)};
  }

  __device__ void StoreZeros(const Problem& p, int lane, int lanes) const {
    const S zeros[N] = {};
    for (int index = lane * N; index < span.end; index += lanes * N) {
      if (kHasA && p.a.grad) span.Store(static_cast<A*>(p.a.grad) + base, index, zeros);
      if (p.b.grad) span.Store(static_cast<B*>(p.b.grad) + base, index, zeros);
    }
  }
};

}  // namespace jax_ops::losses
