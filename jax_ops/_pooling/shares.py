"""Pooling where devices divide the first pooled axis. Each takes the windows that start with it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._core.checks import sum_type
from jax_ops._core.sharding import leave_to_compiler, whole_along
from jax_ops._core.split import Split, on_shares
from jax_ops._pooling import reference
from jax_ops._pooling.arguments import Options
from jax_ops._pooling.geometry import Axis

Compute = Callable[[Options, jax.Array], jax.Array]


def divided(compute: Compute) -> Compute:
    return lambda options, x: _divide(compute, options, x) if options.split else compute(options, x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _divide(compute: Compute, options: Options, x: jax.Array) -> jax.Array:
    split, axis, index = options.split, options.axes[0], options.first_axis(x)
    windows, rest = divmod(axis.input, axis.stride)
    # The windows must lie alike in every share.
    is_even = not rest and windows % split.count == 0 and axis.output <= windows
    is_even &= axis.span <= 2 * axis.input
    pool = functools.partial(_pool_share, compute, options._replace(split=split.local()))
    spec = split.spec(x, index)
    if split.is_local:
        if is_even and axis.output == windows:
            return pool(x)
        raise ValueError(
            f"With axis_name inside shard_map, a share of the first pooled axis must be whole "
            f"strides, and give one result for each. Got {split.count} shares of "
            f"{x.shape[index]}, a stride of {axis.stride} and {axis.output} results"
        )
    if not is_even:  # Gathered here, since the compiler fails on some such `reduce_window`s.
        pool, spec = functools.partial(compute, options._replace(split=Split())), PartitionSpec()

    def pool_all(x: jax.Array) -> jax.Array:
        y = on_shares(pool, split.names, x, spec, spec)
        return jax.lax.slice_in_dim(y, 0, axis.output, axis=index)

    # A type cannot show uneven shares, so on an Explicit mesh each device gets those whole.
    whole = range(index + (is_even and split.divides(axis.output)), index + len(options.axes))
    return leave_to_compiler(pool_all, x, whole_along(x, whole))


def _pool_share(compute: Compute, options: Options, x: jax.Array) -> jax.Array:
    split, (axis, *others), index = options.split, options.axes, options.first_axis(x)
    windows = x.shape[index] // axis.stride
    after = max(axis.span - axis.stride - axis.pad_low, 0)
    x = split.with_halo(x, index, axis.pad_low, after)
    own = Axis(x.shape[index], windows, axis.kernel, axis.stride, axis.dilation)
    y = compute(options.over([own, *others])._replace(split=Split()), x)
    # The padding came as a halo of zeros, and so has counted in every divisor.
    ratios = axis.kernel / reference.divisors(options, axis)
    if options.divisor_override or (ratios == 1).all():
        return y
    ratios = np.pad(ratios, (0, split.whole(windows) - axis.output))
    factors = jnp.asarray(ratios, sum_type(y)).reshape(-1, *[1] * (y.ndim - 1 - index))
    factors = jax.lax.dynamic_slice_in_dim(factors, split.start(windows), windows)
    return (y * factors).astype(y.dtype)
