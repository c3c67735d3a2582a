// Completes the gradient of a fused product (fused_rows.cuh), with no pass over it.
//
// The product cannot normalise a row whose sum it has not finished. It stores exp(logit - shift)
// for a guessed shift instead, which costs bfloat16 no digits, and the caller scales each row as it
// multiplies. Here a thread finds a row's scale, and corrects the label's entry.
//
// Where a guess was too far off, the product runs again with the largest logit, and then this does.

#include "losses/fused_rows.cuh"

namespace jax_ops::losses {
namespace {

// How far a row's largest logit may lie from its shift, in base 2 and over the temperature.
constexpr float kMostGap = 56;

__global__ void __launch_bounds__(kThreads)
    FusedGradientKernel(const __grid_constant__ FusedProblem f) {
  const Problem& p = f.problem;
  const FusedLossArgs& a = f.args;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.rows) return;
  const float guess = a.guesses[index];
  if (!HasWeight<float>(p, index)) {
    a.shifts[index] = guess, a.grad_scale[index] = 0;
    return;
  }
  const RowScalars<float> scalars(p, index);
  const bool has_label = 0 <= scalars.label && scalars.label < p.classes;
  LabelRow<float> row(p, index, scalars, has_label ? a.label_logits[index] : 0);
  const float peak = static_cast<const float*>(p.peak)[index];
  row.PrepareGradients();
  row.SetMoments({peak, static_cast<const float*>(p.mass)[index]}, Team{kThreads});

  // The scale must also leave room for the hidden states that it multiplies.
  const float size = fabsf(row.FactorGradient(guess).scale);
  const bool has_room = (0x1p-96f < size && size < 0x1p96f) || row.FactorGradient(peak).scale == 0;
  const bool is_near = fabsf(peak - guess) * row.rebase.scale <= kMostGap;
  const float shift = is_near && has_room ? guess : peak;
  const auto [scale, at_label] = row.FactorGradient(shift);
  a.shifts[index] = shift, a.grad_scale[index] = scale;
  if (has_label) p.GradientAt<__nv_bfloat16>(p.b, index, scalars.label) = __nv_bfloat16(at_label);
}

}  // namespace

cudaError_t LaunchFusedGradient(const FusedLossArgs& args, const Queue& queue) {
  return Launch("sm80/fused_gradient", FusedGradientKernel,
                {CeilDiv(args.rows, kThreads), kThreads}, queue, FusedProblem(args));
}

}  // namespace jax_ops::losses
