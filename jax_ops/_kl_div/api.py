"""The public function."""

import jax
from jax.typing import ArrayLike

from jax_ops._core.dispatch import Operator
from jax_ops._core.implementation import Implementation
from jax_ops._core.modes import standard_modes
from jax_ops._kl_div import kernels, reference
from jax_ops._kl_div.arguments import Reduction, parse

_operator = Operator(kernels.compute, reference.compute, kernels.preview)


@standard_modes()
def kl_div(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    *,
    reduction: Reduction = "batchmean",
    log_target: bool = False,
    eps: float = 1e-10,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The Kullback-Leibler divergence, with terms `t * (log(max(t, eps)) - x)`.

    A term whose target probability is zero is 0, even where `x` is `-inf`. A negative target
    gives NaN.

    Args:
      log_predictions: `x`, the model's log-probabilities.
      targets: `t`, probabilities. The two shapes broadcast.
      reduction: `"none"`, `"row"` (the sum over the last axis), `"sum"`, `"mean"` (over all
        elements) or `"batchmean"` (the sum over the size of the first axis).
      log_target: `targets` holds log-probabilities, and each term is `exp(t) * (t - x)`.
      eps: The least target that the logarithm sees.
      where: Booleans that broadcast to the terms. An excluded term is 0, whatever its operands
        hold, and still counts in the divisor of a mean.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.

    Returns:
      The loss, in float32 (float64 for float64 operands).
    """
    options, operands = parse(
        log_predictions, targets, reduction, log_target, eps, where, implementation
    )
    return _operator("kl_div", operands[:2], options, operands)
