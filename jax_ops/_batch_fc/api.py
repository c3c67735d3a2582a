"""The public function."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._batch_fc import kernels, reference
from jax_ops._batch_fc.arguments import Activation, parse
from jax_ops._core.dispatch import Operator
from jax_ops._core.implementation import Implementation
from jax_ops._core.modes import standard_modes

_operator = Operator(kernels.compute, reference.compute, kernels.preview)


@standard_modes()
def batch_fc(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    slot_axis: int = 0,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`y[s] = activation(x[s] @ weight[s] + bias[s])` for each slot `s`.

    Args:
      x: `[S, N, I]`, or `[N, S, I]` with `slot_axis=1`. All slots share an `[N, I]`, which is
        not broadcast in memory, beyond a few megabytes.
      weight: `[S, I, O]`.
      bias: `[S, O]`, or None.
      activation: None, `"relu"`, `"gelu"`, `"silu"`, `"tanh"` or `"sigmoid"`, as in `jax.nn`.
      slot_axis: 0 or 1. Neither layout is transposed.
      dtype: The result's type, to which the operands are rounded; by default their common type.
        Each gradient has its operand's type. The kernels read float32 parameters with no cast copy.
      precision: float32 products use TF32 unless this, or `jax.default_matmul_precision`, is
        `"highest"`.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.
        None also leaves wide or short layers, and most plain forward products, to the faster XLA.

    Returns:
      `[S, N, O]`, or `[N, S, O]` with `slot_axis=1`.
    """
    options, operands = parse(
        x, weight, bias, activation, slot_axis, dtype, precision, implementation
    )
    return _operator("batch_fc", operands[:2], options, operands)
