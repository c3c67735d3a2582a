"""The definition in plain `jax.numpy`. It gathers a few pages of each row at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._attention.arguments import Options, Result, ungroup
from jax_ops._attention.paged.arguments import Operands, Results, without_gradient
from jax_ops._attention.reference import key_bounds, window_bounds
from jax_ops._core.checks import sum_type
from jax_ops._core.precision import for_xla
from jax_ops._core.sharding import leading_spec, leave_to_compiler, vary_together
from jax_ops._core.symbolic import known_below, resize

_STEP_KEYS = 512


class _Sums(NamedTuple):
    """Of a running softmax. Each is `[B, K, T, G, 1]`, but for the values' axis of `out`."""

    top: jax.Array
    total: jax.Array
    out: jax.Array
    is_bad: jax.Array


@functools.partial(jax.jit, static_argnums=0)
@without_gradient
def compute(options: Options, operands: Operands) -> Result:
    rows, tokens, heads, group = spec = leading_spec(operands.query, 4)
    specs = [spec, spec.update(partitions=(rows, heads, tokens, group))]
    results = leave_to_compiler(lambda x: jax.tree.leaves(attend(options, x)), operands, specs)
    return ungroup(options, *results)


def attend(options: Options, operands: Operands) -> Results:
    query, key_pages, value_pages, table, lengths, sinks, *_ = operands = vary_together(operands)
    (rows, queries, heads, group, _), (pages, page_size) = query.shape, key_pages.shape[:2]
    columns, dtype = table.shape[1], sum_type(query)
    capacity = jax.core.min_dim(columns * page_size, 2**30)
    is_bad = (lengths < 0) | (lengths > capacity)
    lengths = jnp.where(is_bad, 0, lengths)[:, None]
    lower, upper = window_bounds(options, lengths - queries, queries, capacity)
    start, end = key_bounds(lower, upper, None, queries, capacity)
    start, end = jnp.broadcast_arrays(start, jnp.minimum(end, lengths))
    first_column = start.min(1, keepdims=True, initial=2**30) // page_size

    step = max(1, _STEP_KEYS // page_size)
    step = max(columns, 1) if known_below(columns, step) else step
    steps = -((first_column * page_size - lengths) // (step * page_size))
    product = functools.partial(
        jnp.einsum,
        precision=for_xla(options.full_precision, options.algorithm),
        preferred_element_type=dtype,
    )
    scale = jnp.asarray(options.scale, dtype)
    if operands.scale_factor is not None:
        scale *= operands.scale_factor[:, None, None, None, None]
    if operands.key_scale is not None:
        scale *= operands.key_scale[:, None, None, None]

    def add_step(index: jax.Array, sums: _Sums) -> _Sums:
        column = first_column + index * step
        entries = jnp.take_along_axis(_not_empty(table, 1), column + jnp.arange(step), 1, "clip")
        position = (column * page_size + jnp.arange(step * page_size))[:, None]
        visible = (start[..., None] <= position) & (position < end[..., None])
        exists = jnp.repeat((entries >= 0) & (entries < pages), page_size, 1)
        is_read = (visible.any(1) & exists)[..., None, None]

        def gather(pool: jax.Array) -> jax.Array:
            x = jax.lax.collapse(jnp.take(_not_empty(pool, 0), entries, 0, mode="clip"), 1, 3)
            return jnp.where(is_read, x, jnp.zeros((), x.dtype)).astype(query.dtype)

        scores = product("btkgh,bskh->bktgs", query, gather(key_pages)) * scale
        if options.soft_cap:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        visible = visible[:, None, :, None]
        scores = jnp.where(visible, scores, -jnp.inf)
        top = jnp.maximum(sums.top, scores.max(-1, keepdims=True))
        weights, shrink = _weight(scores, top), _weight(sums.top, top)
        out = product("bktgs,bskv->bktgv", weights.astype(query.dtype), gather(value_pages))
        return _Sums(
            top,
            sums.total * shrink + weights.sum(-1, keepdims=True),
            sums.out * shrink + out,
            sums.is_bad | (visible & ~exists[:, None, None, None]).any(-1, keepdims=True),
        )

    shape = (rows, heads, queries, group, 1)
    top = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[:, :, None, :, None], shape)
    sums = _Sums(
        top.astype(dtype),
        (top != -jnp.inf).astype(dtype),
        jnp.zeros((*shape[:-1], value_pages.shape[-1]), dtype),
        jnp.broadcast_to(is_bad[:, None, None, None, None], shape),
    )
    sums = jax.lax.fori_loop(0, steps.max(initial=0), add_step, vary_together((sums, query))[0])
    total = jnp.where(sums.is_bad, jnp.nan, jnp.where(sums.total == 0, 1, sums.total))
    out = sums.out / total
    if operands.value_scale is not None:
        out *= operands.value_scale[:, None, None, None]
    return Results(out.astype(query.dtype).swapaxes(1, 2), (sums.top + jnp.log(total))[..., 0])


def _weight(x: jax.Array, top: jax.Array) -> jax.Array:
    """`exp(x - top)`, which is 0 for an `x` of `-inf`, and 1 where both are `inf`."""
    is_top = (x == top) & (x != -jnp.inf)
    return jnp.exp(jnp.where(is_top, 0, x) - jnp.where(is_top | (top == -jnp.inf), 0, top))


def _not_empty(x: jax.Array, axis: int) -> jax.Array:
    """JAX refuses to gather from an empty axis."""
    return resize(x, 1, axis) if known_below(x.shape[axis], 1) else x
