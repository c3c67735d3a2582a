"""Reads and writes the two ends of a long axis, in ways that XLA does without copying the rest."""

import functools

import jax
import jax.numpy as jnp


def of(x: jax.Array, axis: int, first: int, last: int) -> jax.Array:
    """So many elements from the start, followed by so many from the end."""
    spans = (0, first), (x.shape[axis] - last, x.shape[axis])
    return jnp.concatenate([jax.lax.slice_in_dim(x, *span, axis=axis) for span in spans], axis)


def replace(x: jax.Array, axis: int, first: int, ends: jax.Array) -> jax.Array:
    head, tail = jnp.split(ends, [first], axis)
    for part, start in ((head, 0), (tail, x.shape[axis] - tail.shape[axis])):
        x = jax.lax.dynamic_update_slice_in_dim(x, part, start, axis % x.ndim)
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def beside(x: jax.Array, axis: int, first: int, last: int) -> tuple[jax.Array, jax.Array]:
    """`x` and its ends, which must not overlap. Autodiff would pad their gradient to its size."""
    return x, of(x, axis, first, last)


def _add_gradients(
    axis: int, first: int, last: int, _: None, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array]:
    whole, ends = cotangents
    # In one fusion with the update, a read of other places would make XLA copy the array.
    sums = jax.lax.optimization_barrier(of(whole, axis, first, last) + ends)
    return (replace(whole, axis, first, sums),)


beside.defvjp(lambda *arguments: (beside.fun(*arguments), None), _add_gradients)
