"""The kernels, and the gradient rules over them."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.buffers import Buffer
from jax_ops._core.checks import sum_type
from jax_ops._core.gradient import Wanted, differentiable, gradient_types, scale_gradients
from jax_ops._core.primitive import Extents, Kernel
from jax_ops._ensemble import reference
from jax_ops._ensemble.arguments import Operands, Options


class _Inputs(NamedTuple):
    segments: Operands
    cotangent: Annotated[jax.Array | None, Buffer("", shared=True)] = None
    means_grad: Annotated[jax.Array | None, Buffer("m")] = None
    unit_logits_grad: Annotated[jax.Array | None, Buffer("l", optional=True)] = None


class _Results(NamedTuple):
    means: Annotated[jax.Array | None, Buffer("m", optional=True)] = None
    total: Annotated[jax.Array | None, Buffer("", optional=True)] = None
    logits_grad: Annotated[jax.Array | None, Buffer("l", optional=True)] = None
    weights_grad: Annotated[jax.Array | None, Buffer("m", optional=True)] = None


_Saved = tuple[Operands, _Results]


def _small_reference(options: Options, inputs: _Inputs, _: Extents) -> _Results:
    segments = inputs.segments

    def reduce(logits: jax.Array, weights: jax.Array | None) -> jax.Array:
        return reference.compute(options, segments._replace(logits=logits, weights=weights))

    value, pullback = jax.vjp(reduce, segments.logits, segments.weights)
    seed = inputs.cotangent if inputs.means_grad is None else inputs.means_grad
    return _Results(value, value, *pullback(jnp.ones_like(value) if seed is None else seed))


def _large_reference(options: Options, inputs: _Inputs, _: Extents) -> _Results:
    logits, lengths, offsets, weights = inputs.segments
    means, pullback = jax.vjp(
        lambda x: reference.compute(options, Operands(x, lengths, offsets)), logits
    )
    weights = jnp.zeros_like(means) + (0.0 if weights is None else weights)
    seed = weights if inputs.cotangent is None else weights * inputs.cotangent
    total = reference.weighted_sum(means, lengths, weights)
    return _Results(means, total, pullback(seed)[0])


_small_kernel = Kernel("jax_ops_ensemble_small_v1", _Results, _small_reference)
_large_kernel = Kernel(
    "jax_ops_ensemble_stream_v1",
    _Results,
    _large_reference,
    aliases={"logits_grad": "unit_logits_grad"},
)


def _scales_unit_gradients(operands: Operands) -> bool:
    """Whether the forward takes the gradients too, and the backward only scales them.

    For the usual cotangent of 1 that costs no launch at all. In 16 bits it would round twice.
    """
    logits = operands.logits
    return operands.weights is not None and logits.ndim == 1 and logits.dtype == sum_type(logits)


def _small_forward(
    options: Options, operands: Operands, wanted: Wanted
) -> tuple[jax.Array, _Saved]:
    name = "means" if operands.weights is None else "total"
    gradients = gradient_types(wanted) if _scales_unit_gradients(operands) else {}
    results = _small_kernel(
        options, _Inputs(operands), {name: sum_type(operands.logits)} | gradients
    )
    return getattr(results, name), (operands, results._replace(means=None, total=None))


def _small_backward(
    options: Options, saved: _Saved, cotangent: jax.Array, wanted: Wanted
) -> _Results:
    operands, unit_gradients = saved
    if _scales_unit_gradients(operands):
        return scale_gradients(unit_gradients, cotangent)
    inputs = (
        _Inputs(operands, means_grad=cotangent)
        if operands.weights is None
        else _Inputs(operands, cotangent)
    )
    return _small_kernel(options, inputs, gradient_types(wanted))


def _large_forward(
    options: Options, operands: Operands, wanted: Wanted
) -> tuple[jax.Array, _Saved]:
    logits, lengths, _, weights = operands
    name = "means" if weights is None or "weights" in wanted else "total"
    # A scalar nearly always has the cotangent 1, so write its gradient now, while the logits are
    # on chip. In 16 bits the backward kernels then find nothing to do.
    is_scalar = weights is not None and logits.ndim == 1
    types = {name: sum_type(logits), "logits_grad": wanted.get("logits") if is_scalar else None}
    results = _large_kernel(options, _Inputs(operands), types)
    value = getattr(results, name)
    if weights is None or name == "total":
        return value, (operands, results._replace(means=None, total=None))
    return reference.weighted_sum(value, lengths, weights), (
        operands,
        results._replace(means=value),
    )


def _large_backward(
    options: Options, saved: _Saved, cotangent: jax.Array, wanted: Wanted
) -> _Results:
    operands, forward = saved
    results = _Results(
        weights_grad=None if forward.means is None else cotangent[..., None] * forward.means
    )
    if "logits" not in wanted:
        return results
    if _scales_unit_gradients(operands):
        return results._replace(logits_grad=scale_gradients(forward.logits_grad, cotangent))
    if operands.weights is None:
        inputs = _Inputs(operands._replace(weights=cotangent))
    else:
        inputs = _Inputs(operands, cotangent, unit_logits_grad=forward.logits_grad)
    streamed = _large_kernel(options, inputs, {"logits_grad": wanted["logits"]})
    return results._replace(logits_grad=streamed.logits_grad)


_small = differentiable(_small_forward, _small_backward)
_large = differentiable(_large_forward, _large_backward)


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    _, lengths, _, weights = operands
    if lengths.shape[-1] == 0 or not (
        options.symbolic or _small_kernel.plan(options, _Inputs(operands), {}).obstacle
    ):
        return _small(options, operands)
    if weights is None:
        return _large(options, operands)
    weights = reference.effective_weights(options, lengths, weights)
    return reference.finish(options, _large(options, operands._replace(weights=weights)), weights)
