import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._arguments.avg_pool3d import Options, Padding, Sizes, parse
from jax_ops._arguments.common import sum_type


def avg_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: float | None = None,
    *,
    layout: str = "NCDHW",
) -> jax.Array:
    """`jax_ops.avg_pool3d` in plain `jax.numpy`."""
    return compute(*parse(**locals(), implementation="xla"))


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, x: jax.Array) -> jax.Array:
    first_axis = x.ndim - (3 if options.layout == "NCDHW" else 4)
    if x.size == 0:
        return jnp.zeros(
            (*x.shape[:first_axis], *options.output_size, *x.shape[first_axis + 3 :]), x.dtype
        )
    sums = x.astype(sum_type(x))
    divisor = jnp.ones((), sums.dtype)
    # One axis at a time: the cost is the sum of the kernel's sides, and long sums drift less.
    for i, axis in enumerate(range(first_axis, first_axis + 3)):
        n, k, s = options.input_size[i], options.kernel[i], options.stride[i]
        low, high = options.pad_low[i], options.pad_high[i]
        starts = np.arange(options.output_size[i]) * s - low
        window, strides, pads = [1] * x.ndim, [1] * x.ndim, [(0, 0)] * x.ndim
        window[axis], strides[axis], pads[axis] = k, s, (low, max(0, int(starts[-1]) + k - n))
        sums = jax.lax.reduce_window(sums, 0.0, jax.lax.add, window, strides, pads)
        begin, end = (-low, n + high) if options.count_include_pad else (0, n)
        counts = np.minimum(starts + k, end) - np.maximum(starts, begin)
        divisor = divisor * jnp.asarray(counts, sums.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (sums / (options.divisor_override or divisor)).astype(x.dtype)
