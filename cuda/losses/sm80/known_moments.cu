// The gradient against labels, where an earlier call has kept each row's moments. Each logit then
// stands alone, so a block takes a short part of a row and reads it once.

#include "common/divmod.cuh"
#include "losses/label_row.cuh"

namespace jax_ops::losses {
namespace {

constexpr int kLoads = 4;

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
  const typename Row::Part part(p, row_index, part_index, params.part_size);
  if (!HasWeight<S>(p, row_index)) return part.StoreZeros(p, threadIdx.x, kThreads);

  const int first = threadIdx.x * Row::N;
  typename Row::Logits logits[kLoads];
#pragma unroll
  for (int load = 0; load < kLoads; ++load) logits[load] = part.Load(p, first + load * kStride);
  Row row(p, row_index, {p, row_index}, /*label_logit=*/S{0});
  row.PrepareGradients();
  row.SetMoments({static_cast<const S*>(p.known_peak)[row_index],
                  static_cast<const S*>(p.known_mass)[row_index]},
                 Team{kThreads});
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    if (const int index = first + load * kStride; index < part.span.end)
      row.StoreGradients(part, index, logits[load]);
  }
}

}  // namespace

cudaError_t LaunchKnownMoments(const LossArgs& args, const Queue& queue) {
  const Problem p(args);
  return DispatchFloat(p.b.type, [&]<typename T>() {
    const int parts = CeilDiv(p.PartSize(1), kLoads * kThreads * kVectorSize<T>);
    return Launch("sm80/known_moments", KnownMomentsKernel<T>, {p.rows * parts, kThreads}, queue,
                  Params{p, p.PartSize(parts), Divisor(parts)});
  });
}

}  // namespace jax_ops::losses
