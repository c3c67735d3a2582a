"""A fully connected layer for each slot."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._arguments.batch_fc import Activation, Options, parse
from jax_ops._arguments.common import Implementation, sum_type
from jax_ops._binding import Arrays, Kernel, Signature, Wanted, differentiable
from jax_ops.reference import _batch_fc as reference

_PARTIALS_BYTES = 4_000_000
_LEAST_INSTANCES_PER_SPLIT = 256


def batch_fc(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    slot_axis: int = 0,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`y[s] = activation(x[s] @ weight[s] + bias[s])` for each slot `s`.

    Args:
      x: `[S, N, I]`, or `[N, S, I]` with `slot_axis=1`.
      weight: `[S, I, O]`.
      bias: `[S, O]`, or None.
      activation: None, `"relu"`, `"gelu"` or `"silu"`, as `jax.nn` defines them.
      slot_axis: 0 or 1. Neither layout is transposed.
      precision: float32 products use TF32 unless this, or `jax.default_matmul_precision`, is
        `"highest"`.
      implementation: `"cuda"`, `"xla"`, or None for the kernel on an NVIDIA GPU and XLA elsewhere.
        None also leaves wide layers to XLA, whose matrix product is faster there.

    Returns:
      `[S, N, O]`, or `[N, S, O]` with `slot_axis=1`.
    """
    options, x, weight, bias = parse(**locals())
    narrow = _fits_narrow(weight)
    if implementation == "xla" or (implementation is None and not narrow):
        return reference.compute(options, x, weight, bias)
    return _compute(options._replace(narrow=narrow), {"x": x, "weight": weight, "bias": bias})


def _fits_narrow(weight: jax.Array) -> bool:
    """`FitsNarrow` of cuda/batch_fc/api.h."""
    i, o = (-(-n // 16) * 16 for n in weight.shape[1:])
    size = weight.dtype.itemsize
    return i * o <= 8192 and i * o * size <= 24576 and (i + o) * size <= 640 and max(i, o) <= 256


def _backward_reference(
    options: Options, _: Any, y_grad: jax.Array, **operands: jax.Array
) -> Arrays:
    _, pullback = jax.vjp(lambda arrays: reference.compute(options, **arrays), operands)
    return {f"{name}_grad": gradient for name, gradient in pullback(y_grad)[0].items()}


def _kernels(rows: str) -> tuple[Kernel, Kernel]:
    axes = {"x": rows + "i", "weight": "sio", "bias": "so", "y": rows + "o"}
    forward = Signature(
        "jax_ops_batch_fc_forward_v1", axes, shared=["weight", "bias"], shardable="s"
    )
    backward = Signature(
        "jax_ops_batch_fc_backward_v1",
        axes
        | {f"{name}_grad": a for name, a in axes.items()}
        | {"partials": "spjo", "inner_grad": axes["y"]},
        optional=["x_grad", "weight_grad", "bias_grad"],
        scratch=["partials", "inner_grad"],
        shared=forward.shared,
        shardable="s",
    )
    return (
        Kernel(
            forward, lambda options, _, **operands: {"y": reference.compute(options, **operands)}
        ),
        Kernel(backward, _backward_reference),
    )


_forward_kernels, _backward_kernels = zip(_kernels("sn"), _kernels("ns"), strict=True)


def _forward(options: Options, operands: Arrays, _: Wanted) -> tuple[jax.Array, Arrays]:
    kernel = _forward_kernels[options.slot_axis]
    return kernel(options, operands, {"y": operands["x"].dtype})["y"], operands


def _backward(options: Options, saved: Arrays, y_grad: jax.Array, wanted: Wanted) -> Arrays:
    slots, inputs, outputs = saved["weight"].shape
    split_bytes = max(1, slots * (inputs + 1) * outputs * sum_type(y_grad).itemsize)
    instances = y_grad.shape[1 - options.slot_axis]
    splits = min(_PARTIALS_BYTES // split_bytes, instances // _LEAST_INSTANCES_PER_SPLIT)
    results = _backward_kernels[options.slot_axis](
        options,
        {**saved, "y_grad": y_grad},
        {
            **{f"{name}_grad": y_grad.dtype for name in wanted},
            "partials": sum_type(y_grad) if options.narrow and set(wanted) - {"x"} else None,
            "inner_grad": y_grad.dtype if options.activation and not options.narrow else None,
        },
        p=max(splits, instances // 2**30 + 1),
        j=inputs + 1,
    )
    return {name: results[f"{name}_grad"] for name in wanted}


_compute = jax.jit(differentiable(_forward, _backward), static_argnums=0)
