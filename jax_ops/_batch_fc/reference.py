"""The definition in plain `jax.numpy`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._batch_fc.arguments import ACTIVATIONS, Operands, Options
from jax_ops._core.checks import sum_type
from jax_ops._core.precision import for_xla
from jax_ops._core.sharding import first_claims, leading_spec, leave_to_compiler, reshard
from jax_ops._core.sums import product, sigmoid
from jax_ops._core.symbolic import is_static

# A shared x may be repeated for each slot up to so many elements, which is a few megabytes.
_MOST_REPEATED_INPUTS = 2**21
_MOST_SMALL_ROWS = 2**15


def is_small(slots: int, instances: int, inputs: int) -> bool:
    """Whether a GPU's time for layers with a shared x is that of their launches."""
    return _can_repeat(slots, instances, inputs) and slots * instances <= _MOST_SMALL_ROWS


def _can_repeat(*shape: int) -> bool:
    return is_static(*shape) and math.prod(shape) <= _MOST_REPEATED_INPUTS


def multiply(options: Options, x: jax.Array, weight: jax.Array) -> jax.Array:
    whole = functools.partial(_multiply, options)
    # With the slots last, one wide product has no result to transpose.
    suits_slots = is_small if options.slot_axis else _can_repeat
    if not (options.shared_x and suits_slots(weight.shape[0], *x.shape)):
        return whole(x, weight)
    by_slot = functools.partial(multiply_by_slot, options)
    return jax.lax.platform_dependent(x, weight, cuda=by_slot, default=whole)


def multiply_by_slot(options: Options, x: jax.Array, weight: jax.Array) -> jax.Array:
    """For a shared x. XLA fuses the broadcast, and spares a wide product's transposes."""
    wide = jnp.expand_dims(x.astype(sum_type(x)), options.slot_axis)  # For its gradient's sum.
    shape = list(wide.shape)
    shape[options.slot_axis] = weight.shape[0]
    return _multiply(options, jnp.broadcast_to(wide, shape).astype(x.dtype), weight)


def _multiply(options: Options, x: jax.Array, weight: jax.Array) -> jax.Array:
    # The product sums in float32 but keeps the operands' type, as in any dense layer: a float32
    # result would double the traffic of a 16-bit layer, and make its backward products float32.
    rows = "ns" if options.slot_axis else "sn"
    return product(
        f"{'n' if x.ndim == 2 else rows}i,sio->{rows}o",
        x,
        weight.astype(x.dtype),
        for_xla(options.full_precision, options.algorithm),
    )


def finish(options: Options, products: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Adds the bias, and applies the activation."""
    activation, dtype = ACTIVATIONS[options.activation], products.dtype
    # These two lose digits in 16 bits. XLA fuses the others into the product if nothing widens.
    y = products.astype(sum_type(products)) if activation in ("gelu", "silu") else products
    if bias is not None:
        # Through the sum type, so that the bias's gradient is summed in it.
        wide = jnp.expand_dims(bias.astype(dtype).astype(sum_type(y)), 1 - options.slot_axis)
        y += (wide + jnp.zeros_like(y, wide.dtype)).astype(y.dtype)
        if activation and (y.dtype != dtype or _has_few_long_columns(y, bias)):
            y = _storing_gradient(dtype, y)
    if activation == "sigmoid" and dtype.itemsize == 2:
        return sigmoid(y)
    return (getattr(jax.nn, activation)(y) if activation else y).astype(dtype)


def _has_few_long_columns(y: jax.Array, bias: jax.Array) -> bool:
    return is_static(*y.shape) and bias.size <= 4096 and y.size >= 512 * bias.size


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _storing_gradient(dtype: np.dtype, y: jax.Array) -> jax.Array:
    """The identity, whose gradient is stored in `dtype` by a pass of its own.

    Left alone, XLA stores it wider, or from the few blocks that sum the bias's gradient.
    """
    return y


@_storing_gradient.defjvp
def _store_tangent(
    dtype: np.dtype, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (y,), (tangent,) = primals, tangents
    return y, jax.lax.optimization_barrier(tangent.astype(dtype)).astype(y.dtype)


def result_spec(options: Options, operands: Operands) -> PartitionSpec:
    """On an Explicit mesh."""
    x, weight, bias = operands
    of_x = leading_spec(x, 2)
    own_slots = None if options.shared_x else of_x[options.slot_axis]
    by_instances = of_x[0 if options.shared_x else 1 - options.slot_axis]
    by_slots, _, by_outputs = leading_spec(weight, 3)
    of_bias = (None, None) if bias is None else tuple(leading_spec(bias, 2))
    instances, slots, outputs = first_claims(
        [by_instances], [own_slots, by_slots, of_bias[0]], [by_outputs, of_bias[1]]
    )
    return PartitionSpec(
        *((instances, slots) if options.slot_axis else (slots, instances)), outputs
    )


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> jax.Array:
    def layers(operands: Operands) -> jax.Array:
        return finish(options, multiply(options, operands.x, operands.weight), operands.bias)

    # The partitioner can get a weight's gradient wrong if it must also move it between slots.
    spec, weight = result_spec(options, operands), operands.weight
    slots, outputs = spec[options.slot_axis], spec[2]
    *_, inputs = first_claims([slots], [outputs], [leading_spec(weight, 2)[1]])
    weight = reshard(weight, PartitionSpec(slots, inputs, outputs))
    return leave_to_compiler(layers, operands._replace(weight=weight), spec)
