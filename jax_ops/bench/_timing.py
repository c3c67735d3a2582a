"""Device time from CUPTI, time by the wall clock, and the rates that floors are made of."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops.bench._case import Function, normal

RUNS = 7
FLUSH_BYTES = 2**28  # Several times any GPU's L2.

Kernels = list[tuple[str, float]]


def kernel_times(function: Function, *arguments: Any) -> Iterator[Kernels]:
    """For each run after a warm-up, the name and microseconds of every kernel in it."""
    from jax.experimental.mosaic.gpu import profiler

    # One run at a time, so that only one set of results is alive.
    measure = profiler.Cupti(finalize=False).measure(function, aggregate=False)
    for _ in range(RUNS):
        yield [(name, 1000 * ms) for name, ms in measure(*arguments)[1] or []]


class _AfterFlush:
    """Fills L2 with other data before each call, and is shaped like a jitted function."""

    def __init__(self, function: Function) -> None:
        # Only read, since what is written would have to leave L2 during the call.
        flush, other = jax.jit(jnp.max), normal(0, (FLUSH_BYTES // 4,), "float32")
        self.flush_kernels = [name for name, _ in next(kernel_times(flush, other))]
        self._flush, self._function = functools.partial(flush, other), function

    def __call__(self, *arguments: Any) -> Any:
        self._flush().block_until_ready()
        return self._function(*arguments)

    trace = lower = __call__


def _kernel_times_after_flush(function: Function, *arguments: Any) -> Iterator[Kernels]:
    flushed = _AfterFlush(function)
    count = len(flushed.flush_kernels)
    for run in kernel_times(flushed, *arguments):
        if [name for name, _ in run[:count]] != flushed.flush_kernels:
            raise RuntimeError("CUPTI did not list the flush's kernels first")
        yield run[count:]


def microseconds(function: Function, *arguments: Any, flush: bool = False) -> float:
    """The median over runs of the sum of all kernels. With `flush`, each starts from DRAM."""
    runs = (_kernel_times_after_flush if flush else kernel_times)(function, *arguments)
    totals = [sum(duration for _, duration in run) for run in runs]
    # A GPU at its power limit slows down, so whatever is timed next would otherwise start behind.
    time.sleep(2 * sum(totals) / 1e6)
    return statistics.median(totals)


def wall_microseconds(function: Function, *arguments: Any) -> float:
    """The median over runs of five calls in a row, which overlap their launches as a loop does."""

    def run() -> float:
        start = time.perf_counter()
        jax.block_until_ready([function(*arguments) for _ in range(5)])
        return (time.perf_counter() - start) / 5 * 1e6

    return statistics.median(run() for _ in range(RUNS))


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
