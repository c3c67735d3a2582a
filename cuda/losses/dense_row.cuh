// The arithmetic of a row against a dense teacher.
//
// The loss is KL(a || b): a is the teacher, or for reverse KL the student. The passes are
//   1. Moments, which give the KL losses and the cross-entropy;
//   2. for Jensen-Shannon, the divergences from the mixture, or for a's gradient in 32 bits or
//      more, the rounding error in the mean gap, from which that gradient is a small difference;
//   3. the gradients.
// The student's gradient may lie over the teacher's logits: a thread writes only what it has read.
#pragma once

#include "losses/dense_moments.cuh"
#include "losses/problem.cuh"

namespace jax_ops::losses {

// All but the first are for a Problem that is_plain, and leave out the code for all others.
enum class Form { kGeneral, kPlain, kPlainWithLabels, kPlainReverse, kPlainMixture };

template <typename A, typename B, Form kForm = Form::kGeneral>
class DenseRow {
 public:
  using S = Sum<A>;
  using Part = losses::Part<A, B>;
  using Logits = typename Part::Logits;
  using Moments = DenseMoments<S>;
  static constexpr int N = kCommonVectorSize<A, B>;
  static constexpr bool kPlain = kForm != Form::kGeneral;
  static constexpr bool kMayHaveSecondPass = !kPlain || kForm == Form::kPlainMixture;
  static constexpr LossTarget kTarget = LossTarget::kDense;

  // A vector of classes in both models, after the caps.
  struct Values {
    S a[N], b[N];
  };

  __device__ DenseRow(const Problem& p, int64_t row, RowScalars<S> scalars)
      : p_(p),
        row_(row),
        temperature_(scalars.temperature),
        coldness_(1 / temperature_),
        label_(scalars.label) {
    rebase = {static_cast<S>(kLog2E) * coldness_, HasLabels(), StudentIsA()};
    is_power_ = temperature_ == 1 || temperature_ == 2 || temperature_ == 4;
  }

  __device__ Values Unpack(const Logits& logits) const {
    Values x;
    Unpack(logits.a, p_.a, x.a);
    Unpack(logits.b, p_.b, x.b);
    return x;
  }

  // Several vectors at once share the cost of moving to new maxima.
  template <int kCount>
  __device__ void AddMoments(Moments& m, const Logits (&logits)[kCount], int, int) {
    Values vectors[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = Unpack(logits[i]);
    S max_a = m.max_a, max_b = m.max_b;
    if constexpr (kPlain && !kIsFine) {
      max_a = fmax(max_a, PairedMax(logits, &Logits::a)),
      max_b = fmax(max_b, PairedMax(logits, &Logits::b));
    } else {
#pragma unroll
      for (const Values& x : vectors) {
#pragma unroll
        for (int i = 0; i < N; ++i) max_a = fmax(max_a, x.a[i]), max_b = fmax(max_b, x.b[i]);
      }
    }
    if (max_a != m.max_a) lost_a_ = 0;
    if (max_b != m.max_b) lost_b_ = 0;
    rebase(m, max_a, max_b);
#pragma unroll
    for (Values& x : vectors) {
#pragma unroll
      for (int i = 0; i < N; ++i) x.a[i] -= max_a, x.b[i] -= max_b;
    }
    const auto add_hard = [&](S(Values::* student)[N]) {
#pragma unroll
      for (const Values& x : vectors) {
        S sum = 0;
#pragma unroll
        for (const S logit : x.*student) sum += FastExp(logit);
        m.sum_hard += sum;
      }
    };
    if (rebase.has_labels && !RaisesSoft())
      StudentIsA() ? add_hard(&Values::a) : add_hard(&Values::b);
    S gap = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) gap += AddExponentials(m, vectors[i]);
    if (kForm == Form::kPlainMixture) return;
    // A class of probability 0 adds nothing, not 0 * inf. That is too rare to guard each term for.
    if (gap != gap) {
      gap = 0;
#pragma unroll
      for (const Values& x : vectors) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const S e = Exp2(x.a[i] * rebase.scale);
          if (e != 0) gap += e * (x.a[i] - x.b[i]);
        }
      }
    }
    m.gap += gap;
  }

  // Takes the whole row's moments.
  __device__ void SetMoments(const Moments& m, const Team&) {
    moments_ = m;
    norm_a_ = 1 / m.sum_a, norm_b_ = 1 / m.sum_b;
    norm_hard_ = Reciprocal(m.sum_hard);
    mean_gap_ = m.gap / m.sum_a;
    if (IsMixture()) log_ratio_ = LogRatio();
  }

  __device__ void AddMixture(Mixture<S>& mixture, const Logits& logits) const {
    const auto [a, b] = Unpack(logits);
    S from_a = 0, from_b = 0;
    if (!IsMixture()) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Class c = Describe(a[i], b[i]);
        if (c.a != 0) mixture.from_a += c.a * (c.gap - mean_gap_);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Class c = Describe(a[i], b[i]);
      const Mixture<S> logs = LogsOverMixture(c);
      if (c.a != 0) from_a += c.a * logs.from_a;
      if (c.b != 0) from_b += c.b * logs.from_b;
    }
    mixture.from_a += from_a, mixture.from_b += from_b;
  }

  __device__ void SetMixture(const Mixture<S>& mixture) { mixture_ = mixture; }

  __device__ static void StoreNoLoss(const Problem& p, int64_t row) {
    if (p.soft) static_cast<S*>(p.soft)[row] = 0;
    if (p.hard) static_cast<S*>(p.hard)[row] = 0;
  }

  // One thread of the row calls this.
  __device__ void StoreLoss() const {
    const S divergence =
        IsMixture() ? p_.a.share.As<S>() * mixture_.from_a + p_.b.share.As<S>() * mixture_.from_b
                    : mean_gap_ * coldness_ + LogRatio();
    if (p_.soft)
      static_cast<S*>(p_.soft)[row_] =
          divergence < 0 ? 0 : temperature_ * temperature_ * divergence;
    if (!p_.hard) return;
    S cross_entropy = kNaN<S>;
    if (HasValidLabel()) {
      const S logit = LabelLogit();
      const Model& student = StudentIsA() ? p_.a : p_.b;
      cross_entropy = log(moments_.sum_hard) +
                      (StudentMax() - (student.cap.size<S>() > 0 ? student.cap.Of(logit) : logit));
    }
    static_cast<S*>(p_.hard)[row_] = cross_entropy;
  }

  __device__ void PrepareGradients() {
    const S scale = HasValidLabel() ? p_.cotangent.At<S>(row_) * *p_.weights.At<S>(row_) : kNaN<S>;
    const S hard_weight = *p_.hard_weight.At<S>(row_);
    soft_scale_ = scale * (1 - hard_weight) * temperature_;
    hard_scale_ = scale * hard_weight;
  }

  __device__ void StoreGradients(const Part& part, int index, const Logits& logits) const {
    const Values x = Unpack(logits);
    if (kPlain ? StudentIsA() : !!p_.a.grad) StoreGradient<true, A>(part, index, x);
    if (kPlain ? !StudentIsA() : !!p_.b.grad) StoreGradient<false, B>(part, index, x);
  }

  DenseRebase<S> rebase;

 private:
  static constexpr bool kIsFine = sizeof(A) > 2 || sizeof(B) > 2;

  struct Class {
    S a, b;  // Probabilities.
    S gap;   // u_a - u_b
  };

  template <typename T>
  __device__ static void Unpack(const Vector<T, N>& logits, const Model& model, S (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = logits[i];
    if (!kPlain && model.cap.size<S>() > 0) model.cap.Apply(values);
  }

  // The maximum of 16-bit logits, two at a time.
  template <int kCount, typename T>
  __device__ static S PairedMax(const Logits (&logits)[kCount], Vector<T, N> Logits::* model) {
    Vector<T, 2> pair{{(logits[0].*model).words[0]}};
#pragma unroll
    for (int i = 1; i < kCount * N / 2; ++i)
      pair.words[0] =
          ptx::MaxOfPairs<T>(pair.words[0], (logits[i / (N / 2)].*model).words[i % (N / 2)]);
    return fmax(pair[0], pair[1]);
  }

  // Takes logits less their maxima, and returns their share of the gap.
  __device__ S AddExponentials(Moments& m, const Values& x) {
    // Next to a confident class, small terms round away. Where the gradient is fine enough to tell,
    // what one addition loses is carried into the next.
    S sum_a = kIsFine ? lost_a_ : 0, sum_b = kIsFine ? lost_b_ : 0, gap = 0, soft[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const S e = Exp2(x.a[i] * rebase.scale);
      sum_a += e;
      sum_b += soft[i] = Exp2(x.b[i] * rebase.scale);
      gap += e * (x.a[i] - x.b[i]);
    }
    lost_a_ = sum_a - ((m.sum_a + sum_a) - m.sum_a);
    lost_b_ = sum_b - ((m.sum_b + sum_b) - m.sum_b);
    m.sum_a += sum_a, m.sum_b += sum_b;
    if (RaisesSoft()) {
      S sum = 0;
      AddRaised(soft, [&](int, S first, S second) { sum = fma(first, second, sum); });
      m.sum_hard += sum;
    }
    return gap;
  }

  // At the usual temperatures, 1, 2 and 4, the student's exponential at temperature 1 is a power of
  // the soft one. That spares the special-function unit, which is the limit where there are labels.
  __device__ bool RaisesSoft() const {
    return kForm == Form::kPlainWithLabels && !kIsFine && is_power_;
  }

  // Calls `add(i, first, second)` with two factors of each power.
  template <typename Add>
  __device__ void AddRaised(S (&soft)[N], Add add) const {
    if (temperature_ == 1) {
#pragma unroll
      for (int i = 0; i < N; ++i) add(i, soft[i], 1);
      return;
    }
    if (temperature_ == 4) {
#pragma unroll
      for (S& e : soft) e *= e;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) add(i, soft[i], soft[i]);
  }

  __device__ bool HasLabels() const {
    return kPlain ? kForm == Form::kPlainWithLabels : p_.labels.data != nullptr;
  }
  __device__ bool StudentIsA() const {
    return kPlain ? kForm == Form::kPlainReverse : p_.student_is_a;
  }
  __device__ bool IsMixture() const {
    return kPlain ? kForm == Form::kPlainMixture : p_.is_mixture;
  }
  __device__ bool HasValidLabel() const { return 0 <= label_ && label_ < p_.label_limit; }
  __device__ S StudentMax() const { return StudentIsA() ? moments_.max_a : moments_.max_b; }

  __device__ S LabelLogit() const {
    if (p_.shares.label_logit) return static_cast<const S*>(p_.shares.label_logit)[row_];
    return StudentIsA() ? static_cast<S>(p_.LogitAt<A>(p_.a, row_, label_))
                        : static_cast<S>(p_.LogitAt<B>(p_.b, row_, label_));
  }

  // ln(sum_b / sum_a)
  __device__ S LogRatio() const {
    const S ratio = moments_.sum_b * norm_a_;
    return ratio < S{0.5} ? log(ratio) : log1p((moments_.sum_b - moments_.sum_a) * norm_a_);
  }

  __device__ Class Describe(S a, S b, S factor = 1) const {
    a -= moments_.max_a, b -= moments_.max_b;
    return {Exp2(a * rebase.scale) * (norm_a_ * factor),
            Exp2(b * rebase.scale) * (norm_b_ * factor), a - b};
  }

  // ln(a / m) and ln(b / m), from the ratio alone: no probability can underflow, and nothing
  // cancels where the models agree.
  __device__ Mixture<S> LogsOverMixture(const Class& c) const {
    const S log_ratio = c.gap * coldness_ + log_ratio_;
    const S lesser_share = log_ratio < 0 ? p_.a.share.As<S>() : p_.b.share.As<S>();
    S greater;
    if constexpr (kIsFine) {
      greater = -log1p(lesser_share * expm1(-fabs(log_ratio)));
    } else {
      // The library's functions would take four times as long as the memory.
      const float greater_share = log_ratio < 0 ? p_.b.share.narrow : p_.a.share.narrow;
      const float size = fabsf(log_ratio), x = lesser_share * size;
      // Near agreement the logarithm's absolute error would swamp it, so a series takes over.
      const float series =
          x - x * size * greater_share * fmaf(size * (lesser_share - greater_share), 1 / 6.f, 0.5f);
      const float direct = ptx::Log2(fmaf(lesser_share, FastExp(-size), greater_share));
      greater = size < 1 / 32.f ? series : direct * static_cast<float>(-kLn2);
    }
    return {greater + fmin(log_ratio, S{0}), greater - fmax(log_ratio, S{0})};
  }

  template <bool kIsA, typename T>
  __device__ void StoreGradient(const Part& part, int index, const Values& x) const {
    const S(&own)[N] = kIsA ? x.a : x.b;
    const Model& model = kIsA ? p_.a : p_.b;
    S grad[N];
    const S hard_norm = hard_scale_ * norm_hard_;
    // A term with no share adds nothing, whatever the teacher holds.
    const bool is_all_hard = HasLabels() && soft_scale_ == 0;
    if (is_all_hard) {
#pragma unroll
      for (S& value : grad) value = 0;
    } else if (RaisesSoft()) {
      S soft[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        soft[i] = Exp2((x.b[i] - moments_.max_b) * rebase.scale);
        grad[i] = soft[i] * (norm_b_ * soft_scale_) - Describe(x.a[i], x.b[i], soft_scale_).a;
      }
      AddRaised(soft, [&](int i, S first, S second) { grad[i] += hard_norm * (first * second); });
    } else if (IsMixture()) {
      const S scale = soft_scale_ * model.share.As<S>();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Class c = Describe(x.a[i], x.b[i]);
        const Mixture<S> logs = LogsOverMixture(c);
        const S probability = kIsA ? c.a : c.b;
        const S excess = kIsA ? logs.from_a - mixture_.from_a : logs.from_b - mixture_.from_b;
        grad[i] = scale * (probability == 0 ? 0 : probability * excess);
      }
    } else if (kIsA) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Class c = Describe(x.a[i], x.b[i]);
        grad[i] =
            soft_scale_ * coldness_ * (c.a == 0 ? 0 : c.a * (c.gap - mean_gap_ - mixture_.from_a));
      }
    } else {
      // In 16 bits, nothing is lost by scaling the probabilities instead of their difference.
      const S early = kIsFine ? 1 : soft_scale_, late = kIsFine ? soft_scale_ : 1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Class c = Describe(x.a[i], x.b[i], early);
        grad[i] = late * (c.b - c.a);
      }
    }
    if (rebase.has_labels && kIsA == StudentIsA()) {
      const int label = label_ - part.first_class - index;
      if (is_all_hard || !RaisesSoft()) {
#pragma unroll
        for (int i = 0; i < N; ++i) grad[i] += hard_norm * FastExp(own[i] - StudentMax());
      }
      if (0 <= label && label < N) {
#pragma unroll
        for (int i = 0; i < N; ++i) grad[i] -= i == label ? hard_scale_ : 0;
      }
    }
    if (!kPlain && model.cap.size<S>() > 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) grad[i] *= model.cap.Slope(own[i]);
    }
    part.template Store<T>(p_, model, index, grad);
  }

  const Problem& p_;
  int64_t row_;
  S temperature_, coldness_;  // The second is 1 over the first.
  int label_;
  bool is_power_;
  S lost_a_ = 0, lost_b_ = 0;
  Moments moments_;
  S norm_a_, norm_b_, norm_hard_, mean_gap_;
  S log_ratio_;  // For a mixture only.
  Mixture<S> mixture_;
  S soft_scale_, hard_scale_;
};

}  // namespace jax_ops::losses
