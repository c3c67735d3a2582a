// The moments of rows against labels, from tiles of logits in the tensor cores' accumulators.
//
// A block owns some rows and one part of the classes. It never stores a logit but the label's.
#pragma once

#include "losses/label_row.cuh"

namespace jax_ops::losses {

struct FusedProblem {
  FusedLossArgs args;
  Problem problem;

  explicit FusedProblem(const FusedLossArgs& args) : args(args), problem(args) {}

  // Where a part's tiles of `size` classes begin. A part may have none.
  __device__ int FirstTile(int part, int size) const {
    return int64_t{CeilDiv(args.classes, size)} * part / args.parts;
  }

  __device__ StudentMoments<float>* PartialsOf(int64_t row) const {
    return static_cast<StudentMoments<float>*>(args.partials) + row * args.parts;
  }
};

// One of a lane's two rows.
template <typename T>
class FusedRow {
 public:
  // Rows from `end` on are computed as the last, and not stored.
  __device__ FusedRow(const FusedProblem& f, int row, int end)
      : f_(f),
        index_(min(row, end - 1)),
        exists_(row < end),
        scalars_(f.problem, index_),
        row_(f.problem, index_, scalars_, 0.f) {}

  // Takes row `half` of kCount groups of 16 classes, from `first_group` of a tile on.
  template <int kCount, int kGroups>
  __device__ __forceinline__ void Add(const float (&sums)[kGroups][2][4], int half, int first_group,
                                      int tile_class) {
    const int classes = f_.args.classes, first = tile_class + 16 * first_group;
    const int own = first + LaneIndex() % 4 * 2;
    const auto class_of = [&](int i) { return own + i / 2 * 8 + i % 2; };
    float x[4 * kCount];
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      x[i] = sums[first_group + i / 4][i / 2 % 2][2 * half + i % 2];
    Round(x);
    if (f_.args.bias.data) {
      const float* const bias = f_.args.bias.template At<float>(index_, classes);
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
    row_.AddLogits(moments_, x, class_of);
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
};

}  // namespace jax_ops::losses
