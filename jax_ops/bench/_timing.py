"""Device time from CUPTI, and the rates that floors are made of."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops.bench._case import Function, normal

RUNS = 7


def kernel_times(function: Function, *arguments: Any) -> Iterator[list[tuple[str, float]]]:
    """For each run after a warm-up, the name and microseconds of every kernel in it."""
    from jax.experimental.mosaic.gpu import profiler

    # One run at a time, so that only one set of results is alive.
    measure = profiler.Cupti(finalize=False).measure(function, aggregate=False)
    for _ in range(RUNS):
        yield [(name, 1000 * ms) for name, ms in measure(*arguments)[1] or []]


def microseconds(function: Function, *arguments: Any) -> float:
    """The median over runs of the sum of all kernels."""
    totals = [sum(duration for _, duration in run) for run in kernel_times(function, *arguments)]
    # A GPU at its power limit slows down, so whatever is timed next would otherwise start behind.
    time.sleep(2 * sum(totals) / 1e6)
    return statistics.median(totals)


@functools.cache
def bytes_per_microsecond() -> float:
    x = normal(0, (2**28,), "float32")
    return 2 * x.nbytes / microseconds(jax.jit(jnp.negative), x)


@functools.cache
def flops_per_microsecond(arithmetic: str) -> float:
    size = 4096 if arithmetic in ("float32", "float64") else 8192
    x = normal(0, (size, size), "float32" if arithmetic == "tf32" else arithmetic)
    precision = "highest" if arithmetic == "float32" else "default"
    product = jax.jit(lambda a, b: jnp.matmul(a, b.T, precision=precision))
    return 2 * size**3 / microseconds(product, x, x)
