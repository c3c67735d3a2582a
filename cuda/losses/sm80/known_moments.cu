// The gradient against labels, where an earlier call has kept each row's moments. Each logit then
// stands alone, so a block takes a short part of a row and reads it once.

#include "common/divmod.cuh"
#include "losses/label_row.cuh"

namespace jax_ops::losses {
namespace {

constexpr int kLoads = 4, kRounds = 2;

struct Params {
  Problem problem;
  int part_size;
  Divisor by_parts;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    KnownMomentsKernel(const __grid_constant__ Params params) {
  using Row = LabelRow<T>;
  using S = Sum<T>;
  constexpr int kStride = kThreads * Row::N;
  const Problem& p = params.problem;
  const auto [row_index, part_index] = params.by_parts.DivMod(blockIdx.x);
  typename Row::Part part(p, row_index, part_index, params.part_size);
  part.may_meet_tail = false;
  // All the row's numbers at once: each further wait would leave DRAM idle.
  const S weight = *p.weights.At<S>(row_index), cotangent = p.cotangent.At<S>(row_index);
  const RowScalars<S> scalars(p, row_index);
  const typename Row::Moments moments{static_cast<const S*>(p.known_peak)[row_index],
                                      static_cast<const S*>(p.known_mass)[row_index]};
  if (weight == 0) return part.StoreZeros(p, threadIdx.x, kThreads);

  const int first = threadIdx.x * Row::N;
  typename Row::Logits logits[kLoads];
#pragma unroll
  for (int load = 0; load < kLoads; ++load) logits[load] = part.Load(p, first + load * kStride);
  Row row(p, row_index, scalars, /*label_logit=*/S{0});
  row.PrepareGradients(cotangent * weight);
  row.SetMoments(moments, Team{kThreads});
#pragma unroll 1
  for (int begin = first; begin < part.span.end; begin += kLoads * kStride) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int index = begin + load * kStride, next = index + kLoads * kStride;
      // Memory is the limit here, and the rough form would only lengthen the code.
      if (index < part.span.end) row.StoreFineGradients(part, index, logits[load]);
      if (next < part.span.end) logits[load] = part.Load(p, next);
    }
  }
}

}  // namespace

cudaError_t LaunchKnownMoments(const LossArgs& args, const Queue& queue) {
  const Problem p(args);
  return DispatchFloat(p.b.type, [&]<typename T>() {
    const int parts = CeilDiv(p.PartSize(1), kRounds * kLoads * kThreads * kVectorSize<T>);
    return Launch("sm80/known_moments", KnownMomentsKernel<T>, {p.rows * parts, kThreads}, queue,
                  Params{p, p.PartSize(parts), Divisor(parts)});
  });
}

}  // namespace jax_ops::losses
