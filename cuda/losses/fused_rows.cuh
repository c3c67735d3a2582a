// The moments of rows against labels, from tiles of logits in the tensor cores' accumulators.
//
// A block owns some rows and one part of the classes. It never stores a logit but the label's. For
// the gradient it stores their exponentials (fused_gradient.cu).
#pragma once

#include "losses/label_row.cuh"

namespace jax_ops::losses {

struct FusedProblem {
  FusedLossArgs args;
  Problem problem;
  int classes;  // Less the padding.

  explicit FusedProblem(const FusedLossArgs& args)
      : args(args), problem(args), classes(args.classes - args.padding) {}

  // Where a part's tiles of `size` classes begin. A part may have none.
  __device__ int FirstTile(int part, int size) const {
    return int64_t{CeilDiv(args.classes, size)} * part / args.parts;
  }

  __device__ bool IsWanted(int row) const {
    if (args.is_repair) return args.shifts[row] != args.guesses[row];
    return args.student.grad || HasWeight<float>(problem, row);
  }

  __device__ StudentMoments<float>* PartialsOf(int64_t row) const {
    return static_cast<StudentMoments<float>*>(args.partials) + row * args.parts;
  }
};

// One of a lane's two rows.
template <typename T, bool kHasGrad>
class FusedRow {
 public:
  // Rows from `end` on are computed as the last, and not stored.
  __device__ FusedRow(const FusedProblem& f, int row, int end)
      : f_(f),
        index_(min(row, end - 1)),
        exists_(row < end),
        scalars_(f.problem, index_),
        row_(f.problem, index_, scalars_, 0.f) {
    if (!kHasGrad) return;
    const float* const shifts = f.args.is_repair ? f.args.shifts : f.args.guesses;
    // A row with no weight stores zeros.
    shift_ = HasWeight<float>(f.problem, index_) ? shifts[index_] : kInfinity<float>;
  }

  // Takes row `half` of kCount groups of 16 classes, from `first_group` of a tile on. With
  // kHasGrad, leaves in their place what the gradient stores.
  template <int kCount, int kGroups>
  __device__ __forceinline__ void Add(float (&sums)[kGroups][2][4], int half, int first_group,
                                      int tile_class) {
    const int classes = f_.classes, first = tile_class + 16 * first_group;
    const int own = first + LaneIndex() % 4 * 2;
    const auto class_of = [&](int i) { return own + i / 2 * 8 + i % 2; };
    const auto sum_of = [&](int i) -> float& {
      return sums[first_group + i / 4][i / 2 % 2][2 * half + i % 2];
    };
    float x[4 * kCount];
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) x[i] = sum_of(i);
    Round(x);
    if (f_.args.bias.data) {
      const float* const bias = f_.args.bias.template At<float>(index_, f_.args.classes);
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i)
        x[i] += static_cast<float>(static_cast<T>(bias[min(class_of(i), classes - 1)]));
      Round(x);
    }
    if (first + 16 * kCount > classes) {
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) x[i] = class_of(i) < classes ? x[i] : -kInfinity<float>;
    }
    if (const unsigned place = scalars_.label - own;
        place < 16 * kCount && place % 8 < 2 && exists_) {
      float logit = 0;
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) logit = class_of(i) == scalars_.label ? x[i] : logit;
      f_.args.label_logits[index_] = logit;
    }
    if constexpr (kHasGrad) {
      row_.AddLogits(moments_, x, class_of, [&](int i, float e) { sum_of(i) = e; });
      const float lift = Exp2((moments_.max - shift_) * row_.rebase.scale);
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) sum_of(i) *= lift;
      if (f_.problem.b.cap.template size<float>() > 0) {
#pragma unroll
        for (int i = 0; i < 4 * kCount; ++i)
          sum_of(i) *= f_.problem.b.cap.Slope(x[i] + moments_.max);
      }
    } else {
      row_.AddLogits(moments_, x, class_of);
    }
  }

  // The whole warp calls this.
  __device__ void Store(int part) const {
    const auto merged = MergeLanes(moments_, row_.rebase, 4);
    if (exists_ && LaneIndex() % 4 == 0) f_.PartialsOf(index_)[part] = merged;
  }

 private:
  // As a dense layer's logits are.
  template <int kCount>
  __device__ static void Round(float (&x)[kCount]) {
    const auto rounded = Vector<T, kCount>::From(x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = rounded[i];
  }

  const FusedProblem& f_;
  int index_;
  bool exists_;
  RowScalars<float> scalars_;
  LabelRow<T> row_;
  StudentMoments<float> moments_;
  float shift_;
};

// Calls `launch.template operator()<T, kHasGrad>()`.
template <typename Launcher>
cudaError_t DispatchFusedProduct(const FusedLossArgs& args, Launcher launch) {
  if (args.student.grad) return launch.template operator()<__nv_bfloat16, true>();
  return args.student.type == DType::kFloat16 ? launch.template operator()<__half, false>()
                                              : launch.template operator()<__nv_bfloat16, false>();
}

}  // namespace jax_ops::losses
