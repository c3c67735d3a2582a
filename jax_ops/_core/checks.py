"""Checks that several operators share. Each error names the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core.sharding import broadcast_over_batch

Choice = TypeVar("Choice")

_FLOAT_TYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_INT32 = np.iinfo(np.int32)


def array(name: str, value: object) -> jax.Array:
    try:
        return jnp.asarray(jax.tree.map(_in_native_order, value))
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, got {type(value).__name__}"
        ) from error


def _in_native_order(x: object) -> object:
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return np.asarray(x, dtype.newbyteorder("="))
    return x


def host_array(name: str, value: object) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must be an array of numbers, got a ragged list") from error


def is_concrete(value: object) -> bool:
    """Whether NumPy can read the caller's value. Its conversion to JAX may still be a tracer."""
    return not any(
        isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True)
        for x in jax.tree.leaves(value)
    )


def fits_int32(x: np.ndarray) -> bool:
    return bool(x.min(initial=0) >= _INT32.min and x.max(initial=0) <= _INT32.max)


def float_array(name: str, value: object, or_else: DTypeLike | None = None) -> jax.Array:
    """Python numbers and lists of them may be integers; arrays must hold floats."""
    x = array(name, value)
    if not hasattr(value, "dtype") and not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x * 1.0
    others = [] if or_else is None else [np.dtype(or_else)]
    if x.dtype not in (*_FLOAT_TYPES, *others):
        listed = "".join(f"{dtype}, " for dtype in others)
        raise TypeError(
            f"{name} must be {listed}float32, bfloat16, float16 or float64, got {x.dtype}"
        )
    return x


def float_type(name: str, value: DTypeLike) -> np.dtype:
    """As JAX holds it: float64 is float32 unless `jax_enable_x64` is set."""
    try:
        dtype = np.dtype(value).newbyteorder("=")
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value!r}")
    return jax.dtypes.canonicalize_dtype(dtype)


def index_array(name: str, value: object) -> jax.Array:
    """As int32. A traced value beyond that range saturates, so that it stays out of range."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        host = host_array(name, value)
        if host.size == 0:
            return jnp.zeros(host.shape, jnp.int32)
        if host.dtype.kind in "iu" and not fits_int32(host):
            raise ValueError(f"{name} must fit in int32, got {host.min()} to {host.max()}")
    x = array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    limits = np.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = jnp.clip(x, max(limits.min, _INT32.min), _INT32.max)
    return x.astype(jnp.int32)


def promote(*arrays: jax.Array) -> list[jax.Array]:
    """Casts to the common type."""
    dtype = jnp.result_type(*arrays)
    return [x.astype(dtype) for x in arrays]


def promote_loss_pair(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Leaves float32 beside a 16-bit type, which the loss kernels read without a cast copy."""
    if first.dtype.itemsize + second.dtype.itemsize == 6:
        return [first, second]
    if first.dtype != second.dtype and first.dtype.itemsize == second.dtype.itemsize:
        return [first, second.astype(jnp.float32)]
    return promote(first, second)


def sum_type(x: jax.Array) -> np.dtype:
    """The type that sums of `x` run in."""
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


def broadcast_shapes(**shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        got = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"These shapes must broadcast against each other: {got}") from None


def broadcast_to(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    _check_broadcast(name, x, shape)
    return jnp.broadcast_to(x, shape) if x.shape != shape else x


def mask(name: str, value: object, shape: tuple[int, ...]) -> jax.Array:
    """Booleans that broadcast to `shape`. They get its rank, and are not copied."""
    x = array(name, value)
    if x.dtype != bool and x.size:
        raise TypeError(f"{name} must hold booleans, got {x.dtype}")
    return align(name, x.astype(bool), shape)


def align(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Gives `x` the rank of a shape that it broadcasts to."""
    _check_broadcast(name, x, shape)
    return jax.lax.broadcast_to_rank(x, len(shape))


def _check_broadcast(name: str, x: jax.Array, shape: tuple[int, ...]) -> None:
    if x.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must have shape {shape}, or broadcast to it, got {x.shape}")


def broadcast_widely(
    x: jax.Array, batch: tuple[int, ...], core_rank: int, like: jax.Array
) -> jax.Array:
    """`broadcast_over_batch` in the sum type, because the gradient is a sum in that type."""
    if x.shape[: x.ndim - core_rank] == batch:
        return x
    return broadcast_over_batch(x.astype(sum_type(x)), batch, core_rank, like).astype(x.dtype)


def choice(name: str, value: object, allowed: Sequence[Choice]) -> Choice:
    if (value is None or isinstance(value, str)) and value in allowed:
        return allowed[allowed.index(value)]
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def _static(value: object) -> object:
    """The Python scalar in a concrete array of rank 0; anything else as it is."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(
        value, jax.core.Tracer
    ):
        return value.item() if value.ndim == 0 else value
    return value


def flag(name: str, value: object) -> bool:
    value = _static(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be a static True or False, got {value!r}")
    return bool(value)


def integer(name: str, value: object, least: int | None = None) -> int:
    value = _static(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a static integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return value


def real(name: str, value: object, dtype: DTypeLike = np.float64) -> float:
    """A number that `dtype` holds."""
    value = _static(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a static number, got {value!r}")
    size: Any = abs(value)
    if not size <= float(np.finfo(dtype).max):
        raise ValueError(f"{name} must be finite in {np.dtype(dtype)}, got {value}")
    return float(value)


def divisor_range(dtype: DTypeLike) -> tuple[float, float]:
    """The sizes by which ordinary values can be divided, and whose square is finite."""
    info = np.finfo(dtype)
    return float(info.tiny / info.eps), math.sqrt(info.max) / 2


def soft_cap(name: str, value: object, dtype: DTypeLike) -> float:
    """0 stands for no cap, and for one so large that it changes nothing."""
    if value is None:
        return 0.0
    cap, (least, most) = real(name, value, dtype), divisor_range(dtype)
    if cap < least:
        raise ValueError(f"{name} must be positive (at least {least:.0e}) or None, got {value}")
    return cap if cap <= most else 0.0
