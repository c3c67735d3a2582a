// What the rows against a label and against a list share: only the student's logits are read, in
// one pass for the moments and one for the gradient.
//
// The gradient may lie over the logits. So single logits are read before the moments are merged.
#pragma once

#include "losses/problem.cuh"
#include "losses/student_moments.cuh"

namespace jax_ops::losses {

template <typename T>
class StudentRow {
 public:
  using S = Sum<T>;
  using Part = losses::Part<T, T, /*kHasA=*/false>;
  using Logits = typename Part::Logits;
  using Moments = StudentMoments<S>;
  static constexpr int N = Part::N;
  static constexpr bool kPlain = true, kMayHaveSecondPass = false;

  __device__ static void StoreNoLoss(const Problem& p, int64_t row) {
    for (void* results : {p.soft, p.hard, p.logsumexp, p.entropy, p.peak, p.mass}) {
      if (results) static_cast<S*>(results)[row] = 0;
    }
    if (p.prediction) p.prediction[row] = 0;
  }

  // Converting it sooner would wait for its load, which is queued behind the row's own.
  __device__ void TakeSingleLogits() { label_logit_ = static_cast<S>(loaded_label_logit_); }

  __device__ void PrepareGradients() {
    PrepareGradients(p_.cotangent.At<S>(row_) * *p_.weights.At<S>(row_));
  }
  __device__ void PrepareGradients(S scale) { scale_ = HasValidLabel() ? scale : kNaN<S>; }

  StudentRebase<S> rebase;

 protected:
  __device__ StudentRow(const Problem& p, int64_t row, RowScalars<S> scalars)
      : StudentRow(p, row, scalars, 0) {
    const S* const given = static_cast<const S*>(p.shares.label_logit);
    loaded_label_logit_ = given ? static_cast<T>(given[row]) : LogitOf(label_);
  }
  __device__ StudentRow(const Problem& p, int64_t row, RowScalars<S> scalars, S label_logit)
      : rebase{static_cast<S>(kLog2E) / scalars.temperature},
        p_(p),
        row_(row),
        temperature_(scalars.temperature),
        label_(scalars.label),
        label_logit_(label_logit) {}

  __device__ bool HasValidLabel() const { return 0 <= label_ && label_ < p_.label_limit; }
  __device__ bool IsClass(int index) const { return 0 <= index && index < p_.classes; }
  __device__ bool HasCap() const { return p_.b.cap.size<S>() > 0; }
  __device__ S Capped(S logit) const { return HasCap() ? p_.b.cap.Of(logit) : logit; }

  // Before the cap.
  __device__ T LogitOf(int index) const {
    if (!IsClass(index)) return static_cast<T>(kNaN<S>);
    return p_.LogitAt<T>(p_.b, row_, index);
  }

  template <int kCount>
  __device__ void Cap(S (&x)[kCount]) const {
    if (HasCap()) p_.b.cap.Apply(x);
  }

  // The same, of `x` that came from `logits`.
  template <int kCount>
  __device__ void Cap(S (&x)[kCount * N], const Logits (&logits)[kCount]) const {
    if constexpr (sizeof(T) == 2) {
      if (HasCap()) p_.b.cap.Apply(x, LargestSize(logits));
    } else {
      Cap(x);
    }
  }

  // Of 16-bit logits, two at a time. It may be NaN.
  template <int kCount>
  __device__ static float LargestSize(const Logits (&logits)[kCount]) {
    uint32_t pair = logits[0].b.words[0];
#pragma unroll
    for (int i = 1; i < kCount * N / 2; ++i)
      pair = ptx::MaxOfPairSizes(pair, logits[i / (N / 2)].b.words[i % (N / 2)]);
    return Vector<T, 2>{{ptx::MaxOfPairSizes(pair, pair >> 16)}}[0];
  }

  // Adds capped logits to all the moments of exponentials, and leaves them less the maximum.
  // `keep(i, e)` gets each exponential.
  template <int kCount>
  __device__ void AddExponentials(Moments& m, S (&x)[kCount], auto... keep) {
    S max = m.max;
#pragma unroll
    for (const S value : x) max = fmax(max, value);
    if (max != m.max) lost_ = 0;
    rebase(m, max);
    // Next to a confident class, small terms round away. Where the gradient is fine enough to tell,
    // what one addition loses is carried into the next.
    S sum = sizeof(T) > 2 ? lost_ : 0;
#pragma unroll
    for (S& value : x) value -= max;
    if (rebase.has_depth) {
      m.depth += SumOf<kCount>([&](int i) {
        const S e = Exp2(x[i] * rebase.scale);
        return (keep(i, e), ..., (sum += e)), e * Finite(x[i]);
      });
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const S e = Exp2(x[i] * rebase.scale);
        (keep(i, e), ..., (sum += e));
      }
    }
    lost_ = sum - ((m.sum + sum) - m.sum);
    m.sum += sum;
    if (rebase.has_hard) m.sum_hard += SumOf<kCount>([&](int i) { return FastExp(x[i]); });
  }

  template <int kCount, typename Term>
  __device__ static S SumOf(Term term) {
    S sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += term(i);
    return sum;
  }

  // For a product with an exponential that may be 0.
  __device__ static S Finite(S x) { return fmax(x, std::numeric_limits<S>::lowest()); }

  // Among the logits from `index` on.
  __device__ unsigned PlaceOfLabel(const Part& part, int index) const {
    return static_cast<unsigned>(label_) - (part.first_class + index);
  }

  // A 16-bit gradient needs fewer digits than the loss, except at the label, where it cancels. With
  // these limits on the logits, StoreRough's probabilities are good to 2e-4.
  __device__ void AllowRough(bool has_its_form, S max) {
    const S limit = HasCap() ? fmin(S{p_.b.cap.rough_limit()}, 32 * temperature_) : kInfinity<S>;
    rough_limit_ = has_its_form && fabs(max * rebase.scale) < 1024 ? limit : 0;
  }

  // Stores the gradient that is `level * exp((x - max) / temperature) - floor` by each capped logit
  // x, or returns false.
  __device__ bool StoreRough(const Part& part, int index, const Logits& logits, S max, S level,
                             S floor) const {
    if constexpr (sizeof(T) == 2) {
      if (rough_limit_ == 0 || PlaceOfLabel(part, index) < N) return false;
      const auto of = [&](S x, S factor) {
        return fma(Exp2(fma(x, factor, -max * rebase.scale)), level, -floor);
      };
      S grad[N];
      if (!HasCap()) {
#pragma unroll
        for (int i = 0; i < N; ++i) grad[i] = of(logits.b[i], rebase.scale);
      } else if (LargestSize({logits}) < rough_limit_) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const S y = p_.b.cap.RoughTanh(logits.b[i]);
          grad[i] = of(y, p_.b.cap.size<S>() * rebase.scale) * fma(-y, y, S{1});
        }
      } else {
        return false;
      }
      part.template Store<T>(p_, p_.b, index, grad);
    }
    return sizeof(T) == 2;
  }

  // Stores the gradient by a vector of capped logits, less `label_share` at the label.
  __device__ void StoreVector(const Part& part, int index, const S (&x)[N], S (&grad)[N],
                              S label_share) const {
    if (const unsigned label = PlaceOfLabel(part, index); label < N) {
#pragma unroll
      for (int i = 0; i < N; ++i) grad[i] -= i + 0u == label ? label_share : 0;
    }
    if (HasCap()) {
#pragma unroll
      for (int i = 0; i < N; ++i) grad[i] *= p_.b.cap.Slope(x[i]);
    }
    part.template Store<T>(p_, p_.b, index, grad);
  }

  const Problem& p_;
  int64_t row_;
  S temperature_;
  int label_;
  T loaded_label_logit_;
  S label_logit_;
  S lost_ = 0, rough_limit_;
  S scale_;  // The cotangent times the weight.
};

}  // namespace jax_ops::losses
