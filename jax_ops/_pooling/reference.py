"""The definition in plain `jax.numpy`."""

import functools
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import sum_type
from jax_ops._core.sharding import (
    count_explicit_shards,
    gather_along,
    leave_to_compiler,
    whole_along,
)
from jax_ops._core.symbolic import is_static, known_below
from jax_ops._pooling.arguments import Options
from jax_ops._pooling.geometry import Axis

Entry = TypeVar("Entry")

_MOST_SMALL_WINDOW = 64


@functools.partial(jax.jit, static_argnums=0, static_argnames="forward_only")
def compute(options: Options, x: jax.Array, *, forward_only: bool = False) -> jax.Array:
    """`forward_only` allows a form whose gradient XLA takes slowly."""
    first, end = options.first_axis(x), x.ndim - options.channels_last
    if x.size == 0 or 0 in options.output_size:
        return jnp.zeros((*x.shape[:first], *options.output_size, *x.shape[end:]), x.dtype)
    axes = dict(enumerate(options.axes, first))
    # The partitioner fails on the gradients of some windows that cross devices.
    x = gather_along(x, [i for i, axis in axes.items() if 1 not in (axis.kernel, axis.output)])
    sums = x.astype(sum_type(x))
    divisor = jnp.ones((), sums.dtype)
    for index, axis in axes.items():
        counts = divisors(options, axis)
        divisor = divisor * jnp.asarray(counts, sums.dtype).reshape(-1, *[1] * (x.ndim - 1 - index))

    is_plain = not options.adaptive and is_static(*x.shape)
    if is_plain and _suits_tiles(options, x.shape[-1] if options.channels_last else 1):
        sums = _sum_tiles(sums, axes)
    elif is_plain and forward_only and _suits_one_window(options):
        sums = _sum_by_window(sums, axes)
    else:
        # One axis at a time: the cost is the sum of the kernel's sides, and long sums drift less.
        for index, axis in axes.items():
            sums = _sum_along(options, sums, index, axis)
    return (sums / (options.divisor_override or divisor)).astype(x.dtype)


def _is_adaptive(options: Options, axis: Axis) -> bool:
    return options.adaptive and axis.input != axis.output


def _suits_tiles(options: Options, channels: int) -> bool:
    """A plain sum is XLA's fastest form of large windows, unless they span rows of few channels."""
    pooled = [axis for axis in options.axes if axis.kernel > 1]
    is_large = all(axis.output == 1 for axis in pooled) or max(options.kernel) > _MOST_SMALL_WINDOW
    spans_short_rows = len(pooled) > 1 and 1 < channels < 8
    return all(map(_is_tiled, options.axes)) and is_large and not spans_short_rows


def _suits_one_window(options: Options) -> bool:
    return math.prod(options.kernel) <= _MOST_SMALL_WINDOW and all(
        axis.kernel <= axis.stride and axis.dilation == 1 and not _is_mostly_padding(axis)
        for axis in options.axes
    )


def _is_tiled(axis: Axis) -> bool:
    """Whether its windows hold each place once."""
    is_even = axis.output == 1 or axis.stride == axis.kernel
    is_bare = axis.dilation == 1 and axis.pad_low == 0
    return is_even and is_bare and axis.output * axis.kernel == axis.input


def _is_mostly_padding(axis: Axis) -> bool:
    return known_below(2 * axis.input, max(axis.span, axis.stride))


def _numpy_for(axis: Axis) -> ModuleType:
    return np if is_static(axis.input) else jnp


def _starts(axis: Axis) -> np.ndarray:
    return _numpy_for(axis).arange(axis.output) * axis.stride - axis.pad_low


def _taps_before(axis: Axis, place: int) -> np.ndarray:
    return (-((_starts(axis) - place) // axis.dilation)).clip(0, axis.kernel)


def _adaptive_bounds(axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    n, m, xp = axis.input, axis.output, _numpy_for(axis)
    wholes, parts = xp.asarray(n // m) * np.arange(m + 1), xp.asarray(n % m) * np.arange(m + 1)
    return (wholes + parts // m)[:-1], (wholes - (-parts // m))[1:]


def divisors(options: Options, axis: Axis) -> np.ndarray:
    """Each window's share of the divisor."""
    if _is_adaptive(options, axis):
        begins, ends = _adaptive_bounds(axis)
        return ends - begins
    low, high = (axis.pad_low, axis.pad_high) if options.count_include_pad else (0, 0)
    counts = _taps_before(axis, axis.input + high) - _taps_before(axis, -low)
    return _numpy_for(axis).maximum(counts, 1)


def _sum_along(options: Options, x: jax.Array, index: int, axis: Axis) -> jax.Array:
    if _is_adaptive(options, axis):
        return _sum_adaptive(x, index, axis)
    # Only the last: XLA would join two plain sums into one, which `_suits_tiles` has turned down.
    is_last = index == x.ndim - 1 - options.channels_last
    if is_last and is_static(*x.shape) and _is_tiled(axis) and axis.kernel > _MOST_SMALL_WINDOW:
        return _sum_tiles(x, {index: axis})
    if not _is_mostly_padding(axis):
        return _sum_by_window(x, {index: axis})
    n, step = axis.input, axis.dilation
    begins, ends = (np.clip(_starts(axis) + _taps_before(axis, at) * step, 0, n) for at in (0, n))
    return _sum_by_mask(x, index, begins, ends, min(step, n))


def _sum_tiles(x: jax.Array, axes: Mapping[int, Axis]) -> jax.Array:
    first, end = min(axes), max(axes) + 1
    sides = [side for axis in axes.values() for side in (axis.output, axis.kernel)]

    def add_up(x: jax.Array) -> jax.Array:
        tiles = x.reshape(*x.shape[:first], *sides, *x.shape[end:])
        return tiles.sum(range(first + 1, first + len(sides), 2))

    return leave_to_compiler(add_up, x, whole_along(x, axes))


def _sum_by_window(x: jax.Array, axes: Mapping[int, Axis]) -> jax.Array:
    def spread(entry: Callable[[Axis], Entry], elsewhere: Entry) -> list[Entry]:
        return [entry(axes[i]) if i in axes else elsewhere for i in range(x.ndim)]

    def pads_of(axis: Axis) -> tuple[int, int]:
        n, windows, kernel, stride, dilation, low, _ = axis
        return low, (windows - 1) * stride + (kernel - 1) * dilation + 1 - low - n

    def add_up(x: jax.Array) -> jax.Array:
        pads = spread(pads_of, (0, 0))
        if not is_static(*(high for _, high in pads)):
            x = jax.lax.pad(x, np.zeros((), x.dtype), [(*pad, 0) for pad in pads])
            pads = [(0, 0)] * x.ndim
        return jax.lax.reduce_window(
            x,
            0.0,
            jax.lax.add,
            spread(lambda axis: axis.kernel, 1),
            spread(lambda axis: axis.stride, 1),
            [(low, max(high, 0)) for low, high in pads],
            window_dilation=spread(lambda axis: axis.dilation, 1),
        )

    uneven = [i for i, axis in axes.items() if axis.output % count_explicit_shards(x, i) != 0]
    return leave_to_compiler(add_up, x, whole_along(x, uneven))


def _sum_by_mask(
    x: jax.Array, index: int, begins: np.ndarray, ends: np.ndarray, step: int
) -> jax.Array:
    """For a kernel or stride far longer than the axis, whose padding `reduce_window` visits."""
    position = jnp.arange(x.shape[index])
    distance = position - begins[:, None]
    inside = (distance >= 0) & (distance % step == 0) & (position < ends[:, None])
    inside = jnp.expand_dims(inside, range(2, x.ndim + 1 - index))
    return jnp.where(inside, jnp.expand_dims(x, index), 0).sum(index + 1)


def _sum_adaptive(x: jax.Array, index: int, axis: Axis) -> jax.Array:
    """Gathers each window's taps. A product with a matrix would spread NaN to every window."""
    n, m, xp = axis.input, axis.output, _numpy_for(axis)
    windows, (begins, ends) = np.arange(m), _adaptive_bounds(axis)
    # The gradient is a scatter, whose sums have a fixed value only up to two terms. So windows
    # that would share a place among more read different copies of the axis.
    copies = 1 if known_below(m, n) else -(-m // n) + 1
    places = begins[:, None] + xp.arange(-(-n // m) + 1)
    places = xp.where(
        places < ends[:, None], places + (windows % xp.asarray(copies) * n)[:, None], -1
    )

    def add_taps(x: jax.Array) -> jax.Array:
        tiled = jnp.tile(x, [copies if i == index else 1 for i in range(x.ndim)])
        taps = tiled.at[*[slice(None)] * index, places].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return taps.sum(index + 1)

    return leave_to_compiler(add_taps, x, whole_along(x, [index]))
