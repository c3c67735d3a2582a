// The arithmetic of a row against a label. With x the capped logits over the temperature, q their
// softmax, lse their log-sum-exp and s the smoothing:
//   loss = lse - (1 - s) x[label] - s mean(x) + z_loss lse^2,    entropy = -sum(q ln q).
// The gradient of any sum of the three is q (a + b ln q), less the smoothed label's share.
#pragma once

#include "losses/student_row.cuh"

namespace jax_ops::losses {

template <typename T>
class LabelRow : public StudentRow<T> {
  using Base = StudentRow<T>;
  using Base::p_, Base::row_, Base::temperature_;

 public:
  using Base::N, Base::rebase;
  using typename Base::Logits, typename Base::Moments, typename Base::Part, typename Base::S;
  static constexpr LossTarget kTarget = LossTarget::kLabel;

  // Where the logits are not in memory, the caller gives the label's.
  __device__ LabelRow(const Problem& p, int64_t row, RowScalars<S> scalars, auto... label_logit)
      : Base(p, row, scalars, label_logit...) {
    const bool is_for_later = p.shares.partial, keeps_aux = is_for_later && p.shares.has_aux;
    rebase.has_depth = p.entropy || p.entropy_grad || keeps_aux;
    rebase.has_total = p.label_smoothing.data && (p.hard || is_for_later);
    rebase.has_top = p.prediction || keeps_aux;
  }

  // The vectors start at class `first`, and `stride` classes apart.
  template <int kCount>
  __device__ void AddMoments(Moments& m, const Logits (&logits)[kCount], int first, int stride) {
    S x[kCount * N];
#pragma unroll
    for (int i = 0; i < kCount * N; ++i) x[i] = logits[i / N].b[i % N];
    const auto class_of = [&](int i) { return first + i / N * stride + i % N; };
    FindTop(m, x, class_of), this->Cap(x, logits), AddCapped(m, x, class_of);
  }

  // `class_of(i)` must rise with i. `keep` is AddExponentials's.
  template <int kCount>
  __device__ void AddLogits(Moments& m, S (&x)[kCount], auto class_of, auto... keep) {
    FindTop(m, x, class_of), this->Cap(x), AddCapped(m, x, class_of, keep...);
  }

  // Takes the whole row's moments. The gradients must have been prepared.
  __device__ void SetMoments(const Moments& m, const Team& team) {
    if (!team.IsBlock()) team.Sync();  // Every lane has read the label's logit.
    moments_ = m;
    if (!p_.b.grad) return;
    const S coldness = 1 / temperature_, scale = this->scale_ * coldness;
    const S smoothing = Read(p_.label_smoothing), z_loss = Read(p_.z_loss);
    const S entropy_scale = Read({p_.entropy_grad}) * coldness, norm = 1 / m.sum;
    // -(ln q + entropy) is the mean of u less this class's, over the temperature.
    level_ = scale + Read({p_.logsumexp_grad}) * coldness;
    if (z_loss != 0) level_ += 2 * scale * z_loss * LogSumExp();
    slope_ = -entropy_scale * coldness * norm;
    level_ *= norm, mean_u_ = m.depth * norm;
    label_share_ = scale * (1 - smoothing), floor_ = scale * smoothing / CountClasses();
    this->AllowRough(!p_.entropy_grad, m.max);
  }

  // One thread of the row calls this.
  __device__ void StoreLoss() const {
    const Moments& m = moments_;
    const auto store = [&](void* results, S value) {
      if (results) static_cast<S*>(results)[row_] = value;
    };
    const S smoothing = Read(p_.label_smoothing), z_loss = Read(p_.z_loss), lse = LogSumExp();
    // A term with no share adds nothing, even where it is not finite.
    S drop = smoothing == 1 ? 0 : (1 - smoothing) * (m.max - this->Capped(this->label_logit_));
    if (smoothing != 0) drop -= smoothing * m.total / CountClasses();
    const S loss = log(m.sum) + drop / temperature_ + (z_loss == 0 ? 0 : z_loss * lse * lse);
    store(p_.hard, this->HasValidLabel() ? loss : kNaN<S>);
    store(p_.logsumexp, lse), store(p_.peak, m.max), store(p_.mass, m.sum);
    store(p_.entropy, log(m.sum) - m.depth / m.sum / temperature_);
    if (p_.prediction) p_.prediction[row_] = m.top_class == INT_MAX ? 0 : m.top_class;
  }

  __device__ void StoreGradients(const Part& part, int index, const Logits& logits) const {
    if (!this->StoreRough(part, index, logits, moments_.max, level_, floor_))
      StoreFineGradients(part, index, logits);
  }

  __device__ void StoreFineGradients(const Part& part, int index, const Logits& logits) const {
    S x[N], grad[N];
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = logits.b[i];
    this->Cap(x);
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] = Exp2((x[i] - moments_.max) * rebase.scale);
    if (p_.entropy_grad) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const S excess = grad[i] * Base::Finite(x[i] - moments_.max - mean_u_);
        grad[i] = grad[i] * level_ + excess * slope_ - floor_;
      }
    } else {
#pragma unroll
      for (S& value : grad) value = value * level_ - floor_;
    }
    this->StoreVector(part, index, x, grad, label_share_);
  }

  // With no smoothing and no entropy, the gradient by the capped logits is `scale` times
  // exp((logit - shift) / temperature), but for the label, where it is `scale` times `at_label`.
  struct Factored {
    S scale, at_label;
  };
  __device__ Factored FactorGradient(S shift) const {
    // A z-loss or the log-sum-exp's cotangent can cancel the level, of which the label needs some.
    const S least = fabs(label_share_) / moments_.sum * S{0x1p-20};
    const S level = fabs(level_) < least ? least : level_;
    const S lift = Exp2((moments_.max - shift) * rebase.scale);
    const S x = this->Capped(this->label_logit_);
    const S own = Exp2((x - moments_.max) * rebase.scale) - (level == 0 ? 0 : label_share_ / level);
    return {level / lift, own * lift * (this->HasCap() ? p_.b.cap.Slope(x) : 1)};
  }

 private:
  template <int kCount>
  __device__ void FindTop(Moments& m, const S (&x)[kCount], auto class_of) const {
    if (rebase.has_top) {
      const S before = m.top;
#pragma unroll
      for (const S value : x) m.top = fmax(m.top, value);
      if (m.top > before) {
#pragma unroll
        for (int i = kCount - 1; i >= 0; --i)
          m.top_class = x[i] == m.top ? class_of(i) : m.top_class;
      }
    }
  }

  template <int kCount>
  __device__ void AddCapped(Moments& m, S (&x)[kCount], auto class_of, auto... keep) {
    this->AddExponentials(m, x, keep...);
    if (!rebase.has_total) return;
    const auto exists = [&](int i) { return 0 <= class_of(i) && class_of(i) < CountOwnClasses(); };
    if (exists(0) && exists(kCount - 1)) {
      m.total += Base::template SumOf<kCount>([&](int i) { return x[i]; });
      m.count += kCount;
    } else {
      m.total += Base::template SumOf<kCount>([&](int i) { return exists(i) ? x[i] : 0; });
      m.count += Base::template SumOf<kCount>(exists);
    }
  }

  __device__ int CountOwnClasses() const { return p_.classes - p_.padding; }
  __device__ int CountClasses() const { return CountOwnClasses() * p_.shares.count; }
  __device__ S Read(const Shared& array) const { return array.data ? *array.At<S>(row_) : 0; }
  __device__ S LogSumExp() const { return moments_.max / temperature_ + log(moments_.sum); }

  Moments moments_;
  S level_, slope_, mean_u_, floor_, label_share_;
};

}  // namespace jax_ops::losses
