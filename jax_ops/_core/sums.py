"""Sums, products and slopes that several operators need to keep their digits."""

import functools

import jax
import jax.numpy as jnp


def product(
    subscripts: str, a: jax.Array, b: jax.Array, precision: jax.lax.PrecisionLike = None
) -> jax.Array:
    """An `einsum` of two arrays of one type, which sums in float32 or wider, as do its gradients.

    Accelerators do that anyway, and faster without a cast. A CPU sums some layouts in 16 bits.
    """
    native = functools.partial(jnp.einsum, subscripts, precision=precision)
    if a.dtype.itemsize > 2:
        return native(a, b)

    def widened(a: jax.Array, b: jax.Array) -> jax.Array:
        return native(a.astype(jnp.float32), b.astype(jnp.float32)).astype(a.dtype)

    return jax.lax.platform_dependent(a, b, cpu=widened, default=native)


def sum_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of broadcasting from a shape of the same rank."""
    axes = [i for i, size in enumerate(shape) if size != x.shape[i]]
    return x.sum(axes, keepdims=True) if axes else x


def rescale(weights: jax.Array, axis: int | None = None) -> jax.Array:
    """Keeps the weights' ratios, and brings them to where their sum cannot overflow."""
    largest = jnp.abs(weights).max(axis, keepdims=True, initial=0)
    # A power of two, which rounds nothing.
    unit = jax.lax.reduce_precision(jnp.clip(largest, 2.0**-100, 2.0**100), 8, mantissa_bits=0)
    return weights * jax.lax.stop_gradient(1 / unit)


def divide_or_zero(x: jax.Array, total: jax.Array) -> jax.Array:
    """0 where `total` is 0, unless `x` is NaN."""
    return x * (total != 0) / jnp.where(total == 0, 1, total)


@jax.custom_jvp
def sigmoid(x: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(x)


# The usual s * (1 - s) rounds to 0 from a logit of 17 on, or of 6 in bfloat16.
sigmoid.defjvps(lambda tangent, value, x: tangent * value * sigmoid(-x))
