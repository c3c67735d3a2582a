// A call as the kernels see it: the models in the roles of KL(a || b), and rows cut into parts.
// Without a dense teacher there is no a, and the student is b.
#pragma once

#include "common/dispatch.cuh"
#include "common/divmod.cuh"
#include "losses/kernels.h"
#include "losses/soft_cap.cuh"

namespace jax_ops::losses {

struct Model : ModelLogits {
  SoftCap cap;
  Real share;  // Of the mixture.

  Model(const ModelLogits& model, double share) : ModelLogits(model), cap(soft_cap), share(share) {}
};

struct Problem : LossArgs {
  bool student_is_a;
  Model a, b;
  bool is_mixture, has_second_pass, has_grads, aligned;
  // The usual calls: no caps, and no gradient but the student's. That of forward KL; or in 16 bits
  // with no labels, that of reverse KL, or any call of a mixture.
  bool is_plain;
  int label_limit;        // Labels from here on are bad.
  Divisor by_bulk_lines;  // Of kTailClasses.

  explicit Problem(const LossArgs& args)
      : LossArgs(args),
        student_is_a(teacher.logits && beta == 1),
        a(student_is_a ? student : teacher, beta),
        b(student_is_a ? teacher : student, 1 - beta),
        is_mixture(IsDenseMixture()),
        has_second_pass(shares.exist() ? shares.mixtures || (shares.moments && shares.partial)
                                       : is_mixture || (a.grad && SizeOf(a.type) > 2)),
        has_grads(a.grad || b.grad),
        aligned(AreAligned(16, a.logits, b.logits, a.grad, b.grad, a.tail, b.tail, a.tail_grad,
                           b.tail_grad)),
        is_plain((student.grad || is_mixture) && !teacher.grad && a.soft_cap == 0 &&
                 b.soft_cap == 0 && (beta == 0 || (SizeOf(a.type) == 2 && !labels.data))),
        label_limit(classes + shares.exist()),
        by_bulk_lines(std::max(bulk / kTailClasses, 1)) {}

  // Where class `index` of a row is, in a pair of arrays such as the logits and their tail.
  template <typename T>
  __device__ T& At(T* array, T* tail, int64_t row, int index) const {
    return index < bulk ? array[row * bulk + index] : tail[row * kTailClasses + (index - bulk)];
  }
  template <typename T>
  __device__ T LogitAt(const Model& model, int64_t row, int index) const {
    return At(static_cast<const T*>(model.logits), static_cast<const T*>(model.tail), row, index);
  }
  template <typename T>
  __device__ T& GradientAt(const Model& model, int64_t row, int index) const {
    return At(static_cast<T*>(model.grad), static_cast<T*>(model.tail_grad), row, index);
  }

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

  int64_t base;     // The element of the bulk at index 0.
  int first_class;  // The class at index 0, which may be negative.
  Span<N> span;
  bool may_meet_tail = true;

  __device__ Part(const Problem& p, int64_t row, int part, int part_size,
                  int alignment = kLineElements) {
    const int skew = row * p.bulk & (alignment - 1);
    first_class = part * part_size - skew;
    base = row * p.bulk + first_class;
    span = {max(-first_class, 0), min(p.classes - first_class, part_size), p.aligned};
  }

  __device__ int BulkEnd(const Problem& p) const {
    return may_meet_tail ? min(span.end, p.bulk - first_class) : span.end;
  }
  __device__ bool IsWholeBulk(const Problem& p, int index) const {
    return Span<N>{span.begin, BulkEnd(p), span.aligned}.IsWhole(index);
  }

  // What to add `index` to.
  template <typename T>
  __device__ const T* LogitsFor(const Problem& p, const Model& model, int index) const {
    return Origin(p, static_cast<const T*>(model.logits), static_cast<const T*>(model.tail), index);
  }

  template <typename T>
  __device__ T* GradientFor(const Problem& p, const Model& model, int index) const {
    return Origin(p, static_cast<T*>(model.grad), static_cast<T*>(model.tail_grad), index);
  }

  __device__ Logits Load(const Problem& p, int index) const {
    if (IsWholeBulk(p, index)) [[likely]] {
      return {kHasA ? Vector<A, N>::Load(static_cast<const A*>(p.a.logits) + base + index)
                    : Vector<A, N>{},
              Vector<B, N>::Load(static_cast<const B*>(p.b.logits) + base + index)};
    }
    return LoadAtEdge(p, index);
  }

  // Load, for the last time.
  __device__ Logits LoadStreaming(const Problem& p, int index) const {
    if (!kHasA || !IsWholeBulk(p, index)) return Load(p, index);
    return {Vector<A, N>::LoadStreaming(static_cast<const A*>(p.a.logits) + base + index),
            Vector<B, N>::LoadStreaming(static_cast<const B*>(p.b.logits) + base + index)};
  }

  // Outside the row, classes are masked in both models, and so add nothing.
  __device__ Logits LoadAtEdge(const Problem& p, int index) const {
    return {kHasA ? span.Load(LogitsFor<A>(p, p.a, index), index, -kInfinity<S>) : Vector<A, N>{},
            span.Load(LogitsFor<B>(p, p.b, index), index, -kInfinity<S>)};
  }

  template <typename T>
  __device__ void Store(const Problem& p, const Model& model, int index, const S (&grad)[N]) const {
    // With a list, this shortcut would spill a register.
    if (kHasA && IsWholeBulk(p, index)) [[likely]]
      return Vector<T, N>::From(grad).template StoreGlobal<true>(static_cast<T*>(model.grad) +
                                                                 base + index);
    span.Store(GradientFor<T>(p, model, index), index, grad);
  }

  __device__ void StoreZeros(const Problem& p, int lane, int lanes) const {
    for (int index = lane * N; index < span.end; index += lanes * N) {
      if (kHasA && p.a.grad) Store<A>(p, p.a, index, {});
      if (p.b.grad) Store<B>(p, p.b, index, {});
    }
  }

 private:
  template <typename T>
  __device__ T* Origin(const Problem& p, T* array, T* tail, int index) const {
    if (!may_meet_tail || !tail || first_class + index < p.bulk) [[likely]]
      return array + base;
    // Worked out here, since no register is free to keep it.
    const int first = ptx::Opaque(first_class);
    const int64_t row = p.by_bulk_lines.Divide(static_cast<uint64_t>(base - first) / kTailClasses);
    return tail + (row * kTailClasses + (first - p.bulk));
  }
};

}  // namespace jax_ops::losses
