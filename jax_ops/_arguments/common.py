"""Checks that several operators share. Each error names the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Implementation = Literal["cuda", "xla"] | None
Choice = TypeVar("Choice")

_FLOAT_TYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_INT32 = np.iinfo(np.int32)


def array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, got {type(value).__name__}"
        ) from error


def float_array(name: str, value: Any) -> jax.Array:
    """Python numbers and lists of them may be integers; arrays must hold floats."""
    x = array(name, value)
    if not hasattr(value, "dtype") and not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x * 1.0
    if x.dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}")
    return x


def index_array(name: str, value: Any) -> jax.Array:
    """As int32. A traced value beyond that range saturates, so that it stays out of range."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        try:
            host = np.asarray(value)
        except ValueError as error:
            raise TypeError(f"{name} must be an array of integers, got a ragged list") from error
        if host.size == 0:
            return jnp.zeros(host.shape, jnp.int32)
        if host.dtype.kind in "iu" and (host.min() < _INT32.min or host.max() > _INT32.max):
            raise ValueError(f"{name} must fit in int32, got {host.min()} to {host.max()}")
    x = array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    limits = np.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = jnp.clip(x, max(limits.min, _INT32.min), _INT32.max)
    return x.astype(jnp.int32)


def promote(*arrays: Any) -> list[Any]:
    """Casts to the common type, passing over None."""
    dtype = jnp.result_type(*(x for x in arrays if x is not None))
    return [None if x is None else x.astype(dtype) for x in arrays]


def promote_loss_pair(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Leaves float32 beside a 16-bit type, which the loss kernels read without a cast copy."""
    if first.dtype.itemsize + second.dtype.itemsize == 6:
        return [first, second]
    if first.dtype != second.dtype and first.dtype.itemsize == second.dtype.itemsize:
        return [first, second.astype(jnp.float32)]
    return promote(first, second)


def sum_type(x: Any) -> np.dtype:
    """The type that sums of `x` run in."""
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


def broadcast_shapes(**shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        got = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"These shapes must broadcast against each other: {got}") from None


def broadcast_to(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must have shape {shape}, or broadcast to it, got {x.shape}")
    return jnp.broadcast_to(x, shape) if x.shape != shape else x


def choice(name: str, value: Any, allowed: Sequence[Choice]) -> Choice:
    if (value is None or isinstance(value, str)) and value in allowed:
        return allowed[allowed.index(value)]
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def implementation(value: Any) -> Implementation:
    allowed: Sequence[Implementation] = (None, "cuda", "xla")
    return choice("implementation", value, allowed)


def _static(value: Any) -> Any:
    """The Python scalar in a concrete array of rank 0; anything else as it is."""
    is_concrete = isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(
        value, jax.core.Tracer
    )
    return value.item() if is_concrete and value.ndim == 0 else value


def flag(name: str, value: Any) -> bool:
    value = _static(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be a static True or False, got {value!r}")
    return bool(value)


def integer(name: str, value: Any, least: int | None = None) -> int:
    value = _static(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a static integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return value


def real(name: str, value: Any) -> float:
    value = _static(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a static number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def soft_cap(name: str, value: Any) -> float:
    """0 stands for no cap."""
    if value is None:
        return 0.0
    if real(name, value) <= 0:
        raise ValueError(f"{name} must be positive or None, got {value}")
    return real(name, value)


def wants_full_precision(precision: Any) -> bool:
    """Whether float32 products must keep float32's accuracy, where the default is TF32."""
    if precision is None:
        ambient = jax.config.values["jax_default_matmul_precision"]
        # Of the named algorithms, those that split or keep float32 operands are finer than TF32.
        return ambient in ("highest", "float32", "F32_F32_F32", "F64_F64_F64") or "_X" in str(
            ambient
        )
    try:
        sides = precision if isinstance(precision, tuple | list) else (precision,)
        if len(sides) in (1, 2) and all(isinstance(s, str | jax.lax.Precision) for s in sides):
            return jax.lax.Precision.HIGHEST in [jax.lax.Precision(side) for side in sides]
    except ValueError:
        pass
    raise ValueError(
        'precision must be None, "default", "high", "highest" or a jax.lax.Precision, '
        f"got {precision!r}"
    )
