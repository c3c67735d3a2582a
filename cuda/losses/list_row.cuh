// The arithmetic of a row against a teacher's list: a divergence over the listed classes, and all
// the rest as one more outcome.
//
// The pass over the row leaves out the listed classes, which a bitmap marks. So the rest's mass is
// a sum, never a difference, and keeps its digits however small it is. A lane holds up to four
// slots of the list, and writes their gradients over what the second pass put there.
#pragma once

#include "losses/student_row.cuh"

namespace jax_ops::losses {

inline constexpr int kLaneSlots = kMaxListedClasses / kThreads;
inline constexpr int kLaneMarks = 256;  // A team's bitmap has so many classes for each lane.

// Negative for an empty slot.
__device__ inline int ListedId(const Problem& p, int64_t row, int slot) {
  return slot < p.listed ? p.teacher_ids[row * p.listed + slot] : -1;
}

// Over outcomes: the divergence's terms, its slopes by the student's log-probabilities, and the
// student's probabilities.
template <typename S>
struct Divergence {
  S value = 0, slope = 0, mass = 0;
};

template <typename S>
__device__ Divergence<S> MergeLanes(Divergence<S> d, const StudentRebase<S>&, int lanes) {
  return {LaneSum(d.value, lanes), LaneSum(d.slope, lanes), LaneSum(d.mass, lanes)};
}

template <typename T>
class ListRow : public StudentRow<T> {
  using Base = StudentRow<T>;
  using Base::p_, Base::row_, Base::temperature_;

 public:
  using Base::N, Base::rebase;
  using typename Base::Logits, typename Base::Moments, typename Base::Part, typename Base::S;
  static constexpr LossTarget kTarget = LossTarget::kList;

  __device__ ListRow(const Problem& p, int64_t row, RowScalars<S> scalars) : Base(p, row, scalars) {
    rebase.has_hard = p.labels.data;
  }

  // `first_id` is that of the lane's first slot, which a caller can load early.
  __device__ void LoadList(int first_id, const Team& team) {
    if (const int outcome = team.lane() * kLaneSlots; outcome < p_.listed + kLaneSlots)
      ptx::PrefetchToL2(LogProbs() + min(outcome, p_.listed));
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i)
      ids_[i] = i == 0 ? first_id : ListedId(p_, row_, team.lane() + i * team.lanes);
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i)
      loaded_[i] = ids_[i] < 0 ? static_cast<T>(-kInfinity<S>) : this->LogitOf(ids_[i]);
    const S* const given = static_cast<const S*>(p_.shares.listed_logits);
    if (!given) return;
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) {
      if (ids_[i] >= 0)
        loaded_[i] = static_cast<T>(given[row_ * p_.listed + team.lane() + i * team.lanes]);
    }
  }

  __device__ void TakeSingleLogits() {
    Base::TakeSingleLogits();
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) slots_[i] = static_cast<S>(loaded_[i]);
  }

  // Marks the listed classes from `first` on, for the next calls of AddMoments.
  __device__ void Mark(Moments& m, const Team& team, int first) {
    constexpr int kWords = kLaneMarks / 32;
    const unsigned origin = (threadIdx.x - team.lane()) * kLaneMarks;
    mark_shift_ = origin - first;
    team.Sync();  // The last marks have been read.
    Vector<uint32_t, kWords>{}.Store(Marks() + threadIdx.x * kWords);
    team.Sync();  // They are cleared.
#pragma unroll
    for (const int id : ids_) {
      const unsigned place = id + mark_shift_, bit = 1u << place % 32;
      if (id < 0 || place - origin >= static_cast<unsigned>(team.lanes * kLaneMarks)) continue;
      // A class that is listed twice spoils the row.
      if (atomicOr(Marks() + place / 32, bit) & bit) m.sum = m.sum_hard = kNaN<S>;
    }
    team.Sync();  // Every mark is set.
  }

  // The vectors start at class `first`, and `stride` classes apart.
  template <int kCount>
  __device__ void AddMoments(Moments& m, const Logits (&logits)[kCount], int first, int stride) {
    S x[kCount * N];
    unsigned marks = 0;
#pragma unroll
    for (int vector = 0; vector < kCount; ++vector) {
      const unsigned place = first + vector * stride + mark_shift_;
      const unsigned byte = reinterpret_cast<const uint8_t*>(Marks())[place / 8];
      marks |= (N == 8 ? byte : byte >> place % 8 & ((1u << N) - 1)) << vector * N;
#pragma unroll
      for (int i = 0; i < N; ++i) x[vector * N + i] = logits[vector].b[i];
    }
    if (marks) [[unlikely]] {
      marks = ptx::Opaque(marks);  // Or every vector would pay for the selects.
#pragma unroll
      for (int i = 0; i < kCount * N; ++i) x[i] = marks >> i & 1 ? -kInfinity<S> : x[i];
    }
    this->Cap(x);
    this->AddExponentials(m, x);
  }

  // Takes the moments of all the classes that are not listed. The gradients must have been
  // prepared.
  __device__ void SetMoments(const Moments& rest, const Team& team) {
    if (!team.IsBlock()) team.Sync();  // Every lane has read its single logits.
    // These loads overlap the merge.
    const S log_p_rest = LogProbs()[p_.listed];
    S log_p[kLaneSlots];
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i)
      log_p[i] = ids_[i] < 0 ? 0 : LogProbs()[team.lane() + i * team.lanes];
    this->Cap(slots_);
    const Moments all = AddList(rest, team);
    const S coldness = 1 / temperature_, log_sum = log(all.sum), norm = 1 / all.sum;
    // Of `count` times the probability of a logit.
    const auto term_of = [&](S log_p, S logit, S count) {
      const S u = logit - all.max;
      return Term(log_p, u * coldness - log_sum + log(count),
                  count * Exp2(u * rebase.scale) * norm);
    };

    const Divergence<S> outside = term_of(log_p_rest, rest.max, rest.sum);
    Divergence<S> list;
    S slopes[kLaneSlots];
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) {
      if (ids_[i] < 0) continue;
      const Divergence<S> term = term_of(log_p[i], slots_[i], 1);
      list.value += term.value, list.slope += slopes[i] = term.slope, list.mass += term.mass;
    }
    const S hard_weight = *p_.hard_weight.template At<S>(row_);
    list = team.Merge(list, rebase);
    divergence_ = list.value + outside.value;
    cross_entropy_ = log(all.sum_hard) + (all.max - this->Capped(this->label_logit_));
    if (!p_.b.grad) return;

    const S soft_scale = this->scale_ * (1 - hard_weight) * temperature_;
    // A term with no share adds nothing, whatever the teacher holds.
    const auto soft_grad = [&](S grad) {
      return rebase.has_hard && soft_scale == 0 ? 0 : soft_scale * grad;
    };
    label_share_ = rebase.has_hard ? this->scale_ * hard_weight : 0;
    const S hard_norm = label_share_ / all.sum_hard;
    rest_max_ = rest.max;
    // An outcome's gradient is its slope less q times all the slopes. This form does not cancel.
    soft_level_ = soft_grad(outside.slope * list.mass - list.slope * outside.mass) /
                  (rest.sum == 0 ? 1 : rest.sum);
    hard_level_ = hard_norm * FastExp(rest.max - all.max);
    this->AllowRough(!rebase.has_hard, rest_max_);
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) {
      if (ids_[i] < 0) continue;
      const S u = slots_[i] - all.max;
      S grad = soft_grad(slopes[i] - Exp2(u * rebase.scale) * norm * (list.slope + outside.slope));
      if (rebase.has_hard)
        grad += hard_norm * FastExp(u) - (ids_[i] == this->label_ ? label_share_ : 0);
      slots_[i] = this->HasCap() ? grad * p_.b.cap.Slope(slots_[i]) : grad;
    }
  }

  // One thread of the row calls this.
  __device__ void StoreLoss() const {
    if (p_.soft)
      static_cast<S*>(p_.soft)[row_] =
          divergence_ < 0 ? 0 : temperature_ * temperature_ * divergence_;
    if (p_.hard) static_cast<S*>(p_.hard)[row_] = cross_entropy_;
  }

  __device__ void StoreGradients(const Part& part, int index, const Logits& logits) const {
    if (this->StoreRough(part, index, logits, rest_max_, soft_level_, 0)) return;
    S x[N], grad[N];
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = logits.b[i];
    this->Cap(x);
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] = soft_level_ * Exp2((x[i] - rest_max_) * rebase.scale);
    if (rebase.has_hard) {
#pragma unroll
      for (int i = 0; i < N; ++i) grad[i] += hard_level_ * FastExp(x[i] - rest_max_);
    }
    this->StoreVector(part, index, x, grad, label_share_);
  }

  __device__ void StoreListedGradients(const Part& part, const Team& team, bool is_active) const {
    team.Sync();  // The second pass has written these places.
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) {
      if (!is_active || !this->IsClass(ids_[i])) continue;
      if (const int index = ids_[i] - part.first_class; part.span.Holds(index))
        part.template GradientFor<T>(p_, p_.b, index)[index] = static_cast<T>(slots_[i]);
    }
  }

 private:
  __device__ const S* LogProbs() const {
    return static_cast<const S*>(p_.teacher_log_probs) + row_ * (p_.listed + 1);
  }

  __device__ static uint32_t* Marks() {
    alignas(16) __shared__ uint32_t marks[kThreads * kLaneMarks / 32];
    return marks;
  }

  __device__ Moments AddList(const Moments& rest, const Team& team) {
    Moments m = team.lane() == 0 ? rest : Moments{};
    S x[kLaneSlots];
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) x[i] = slots_[i];
    this->lost_ = 0;
    this->AddExponentials(m, x);
    return team.Merge(m, rebase);
  }

  // Of one outcome, from the teacher's and the student's log-probability. The slopes leave out a
  // multiple of q, which the softmax cancels.
  __device__ Divergence<S> Term(S log_p, S log_q, S q) const {
    const auto times = [](S probability, S x) { return probability == 0 ? 0 : probability * x; };
    const S p = exp(log_p), gap = log_p - log_q;
    const S p_share = p_.a.share.template As<S>(), q_share = p_.b.share.template As<S>();
    if (p_share == 0) return {times(p, gap), -p, q};
    if (q_share == 0) return {times(q, -gap), times(q, -gap), q};
    // The greater one's logarithm over the mixture, from the ratio alone.
    const S greater = -log1p((gap < 0 ? p_share : q_share) * expm1(-fabs(gap)));
    const S from_q = q_share * times(q, greater - fmax(gap, S{0}));
    return {p_share * times(p, greater + fmin(gap, S{0})) + from_q, from_q, q};
  }

  int ids_[kLaneSlots];
  T loaded_[kLaneSlots];
  S slots_[kLaneSlots];  // The listed logits, and in the end their gradients.
  unsigned mark_shift_;  // From a class to its bit.
  S divergence_, cross_entropy_;
  S rest_max_, soft_level_, hard_level_, label_share_;
};

}  // namespace jax_ops::losses
