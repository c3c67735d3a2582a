"""The two kernels, each the other's transpose. They see three pooled axes and channels."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.buffers import Buffer, stand_in
from jax_ops._core.plan import Plan
from jax_ops._core.primitive import Extents, Kernel
from jax_ops._pooling import reference
from jax_ops._pooling.arguments import Options
from jax_ops._pooling.geometry import Axis


class _Input(NamedTuple):
    x: Annotated[jax.Array, Buffer("dhwc")]


class _Output(NamedTuple):
    y: Annotated[jax.Array, Buffer("xyzc")]


class _OutputGradient(NamedTuple):
    y_grad: Annotated[jax.Array, Buffer("xyzc")]


class _InputGradient(NamedTuple):
    x_grad: Annotated[jax.Array, Buffer("dhwc")]


def _forward_reference(options: Options, operands: _Input, _: Extents) -> _Output:
    return _Output(reference.compute(options, operands.x, forward_only=True))


def _backward_reference(options: Options, operands: _OutputGradient, _: Extents) -> _InputGradient:
    (y_grad,) = operands
    x = jnp.zeros((*options.input_size, y_grad.shape[-1]), y_grad.dtype)
    x = x + jnp.zeros_like(y_grad, shape=())  # Under shard_map, varies as the cotangent does.
    pullback = jax.vjp(functools.partial(reference.compute, options), x)[1]
    return _InputGradient(*pullback(y_grad))


def _pool(options: Options, x: jax.Array) -> jax.Array:
    extents = dict(zip("xyz", options.output_size, strict=True))
    return _forward_kernel(options, _Input(x), {"y": x.dtype}, **extents).y


def _spread(options: Options, y_grad: jax.Array) -> jax.Array:
    extents = dict(zip("dhw", options.input_size, strict=True))
    operands = _OutputGradient(y_grad)
    return _backward_kernel(options, operands, {"x_grad": y_grad.dtype}, **extents).x_grad


_forward_kernel = Kernel(
    "jax_ops_avg_pool3d_forward_v1",
    _Output,
    _forward_reference,
    shardable="c",
    transpose=lambda options, seeds: _Input(_spread(options, seeds.y)),
)
_backward_kernel = Kernel(
    "jax_ops_avg_pool3d_backward_v1",
    _InputGradient,
    _backward_reference,
    shardable="c",
    transpose=lambda options, seeds: _OutputGradient(_pool(options, seeds.x_grad)),
)


def _as_volumes(options: Options, x: jax.Array) -> tuple[Options, list[int]]:
    """The kernels' options, and the axes of size 1 that `x` must gain."""
    missing = 3 - len(options.axes)
    first = options.first_axis(x)
    added = [*range(first, first + missing), *[first + 3] * (not options.channels_last)]
    return options.over([Axis(1, 1)] * missing + options.axes)._replace(channels_last=True), added


def preview(options: Options, x: jax.Array) -> Plan:
    """Of the backward, which has the forward's limits. What is faster can depend on a `vmap`."""
    channels = x.shape[-1] if options.channels_last else 1
    batch = x.shape[: options.first_axis(x)]
    options = _as_volumes(options, x)[0]
    y_grad = stand_in((*batch, *options.output_size, channels), x.dtype)
    extents = dict(zip("dhw", options.input_size, strict=True))
    plan = _backward_kernel.plan(options, _OutputGradient(y_grad), {"x_grad": x.dtype}, **extents)
    return Plan(plan.obstacle) if plan.launches else plan


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, x: jax.Array) -> jax.Array:
    options, added = _as_volumes(options, x)
    return jax.lax.squeeze(_pool(options, jax.lax.expand_dims(x, added)), added)
