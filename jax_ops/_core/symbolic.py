"""Sizes that `jax.export` leaves symbolic. Most comparisons with one raise."""

import jax
import numpy as np


def is_static(*sizes: int) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def known_below(size: int, limit: int) -> bool:
    """`size < limit`, or False where that is not known yet."""
    return is_static(size - limit) and size - limit < 0


def resize(x: jax.Array, length: int, axis: int = 0) -> jax.Array:
    """Cuts an axis to `length`, or pads it with zeros, with no need to know which."""
    changes = [(0, 0, 0)] * x.ndim
    changes[axis] = 0, length - x.shape[axis], 0
    return x if length == x.shape[axis] else jax.lax.pad(x, np.zeros((), x.dtype), changes)
