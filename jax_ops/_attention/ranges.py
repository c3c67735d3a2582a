"""Sums up the window, `key_ranges` and a mask as one range for each query, and one for each key.

A range is `(begin, end, has_holes)`. The kernels visit only what lies in the ranges, and look at
single pairs only where there are holes. A causal or padding mask has none, and is never read again.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._attention.arguments import Operands, Options
from jax_ops._attention.reference import key_bounds, window_bounds
from jax_ops._core.sharding import leading_spec, leave_to_compiler
from jax_ops._core.symbolic import resize


def summarise(options: Options, operands: Operands) -> Operands:
    query, keys = operands.heads[0], operands.heads[-1].shape[-3]
    mask = operands.with_heads("mask")
    if mask is None and operands.key_ranges is None:
        return operands
    *batch, queries = query.shape[:-3]

    def both_sides(given: tuple[jax.Array | None, ...]) -> list[jax.Array]:
        mask, ranges, offset, ids = given
        lower, upper = window_bounds(
            options, 0 if offset is None else offset[..., None], queries, keys
        )
        start, end = key_bounds(lower, upper, ranges, queries, keys)
        if ids is not None:  # So that a key which only padding would see counts as unused.
            end = jnp.where(ids < 0, 0, end)
        if mask is None:
            transpose = jnp.vectorize(_transposed, excluded={2}, signature="(t),(t)->(s,q)")
            sides = [_ranges(start, end, start > end), transpose(start, end, keys)]
        else:
            sides = _under_mask(mask, start, end, keys)
        return [jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in sides]

    given = mask, operands.key_ranges, operands.query_offset, operands.query_ids
    key_ranges, query_ranges = leave_to_compiler(
        both_sides, given, [leading_spec(query, len(batch))] * 2
    )
    return operands._replace(key_ranges=key_ranges, query_ranges=query_ranges)


def _ranges(begin: jax.Array, end: jax.Array, has_holes: jax.Array) -> jax.Array:
    words = jnp.stack(jnp.broadcast_arrays(begin, end, has_holes), -1, dtype=jnp.int32)
    return jnp.where((begin < end)[..., None], words, 0)


def _under_mask(mask: jax.Array, start: jax.Array, end: jax.Array, keys: int) -> list[jax.Array]:
    """A range spans what any head sees, and has holes unless every head sees all of it."""
    key, queries = jnp.arange(keys, dtype=jnp.int32), start.shape[-1]
    start, end = (x[..., None, None, :, None] for x in (start, end))
    visible = mask & (start <= key) & (key < end)
    # As words of bits, so that XLA reads the mask only here, and along its rows.
    sides = [visible.any((-4, -3))]
    sides += [visible.all((-4, -3))] * (mask.shape[-4:-2] != (1, 1))
    by_query = jax.lax.optimization_barrier([_pack(x) for x in sides])
    by_key = jax.lax.optimization_barrier([_transpose_words(x) for x in by_query])
    return [
        resize(_span(x[0], x[-1]), count, axis=-2)
        for x, count in ((by_query, queries), (by_key, keys))
    ]


def _in_words(x: jax.Array, axis: int) -> jax.Array:
    """Splits a negative axis into words and their 32 bits."""
    words = -(-x.shape[axis] // 32)
    x = resize(x, 32 * words, axis)
    return x.reshape(*x.shape[:axis], words, 32, *x.shape[x.ndim + axis + 1 :])


def _pack(flags: jax.Array) -> jax.Array:
    """From slices, since XLA gives a sum over 32 flags a thread for each."""
    bits = jnp.unstack(_in_words(flags, -1).astype(jnp.uint32), axis=-1)
    return functools.reduce(jax.lax.bitwise_or, (x << i for i, x in enumerate(bits)))


def _transpose_words(words: jax.Array) -> jax.Array:
    """From each query's words of keys to each key's words of queries.

    In each square of 32 by 32 bits, ever smaller blocks swap across the diagonal.
    """
    rows = list(jnp.unstack(_in_words(words, -2), axis=-2))
    for size in (16, 8, 4, 2, 1):
        firsts = [i for i in range(32) if not i & size]
        low = np.uint32(sum(1 << i for i in firsts))
        for i in firsts:
            change = (rows[i] >> size ^ rows[i + size]) & low
            rows[i], rows[i + size] = rows[i] ^ change << size, rows[i + size] ^ change
    # Or each of the 32 results would repeat the swaps.
    columns = jnp.stack(jax.lax.optimization_barrier(rows), -1)
    return jax.lax.collapse(columns, -2).swapaxes(-1, -2)


def _span(some: jax.Array, every: jax.Array) -> jax.Array:
    def count(words: jax.Array) -> jax.Array:
        return jax.lax.population_count(words).astype(jnp.int32)

    place = 32 * jnp.arange(some.shape[-1], dtype=jnp.int32)
    first = jnp.where(some != 0, place + count(~some & (some - 1)), 2**30).min(-1, initial=2**30)
    ends = place + 32 - jax.lax.clz(some).astype(jnp.int32)
    last = jnp.where(some != 0, ends, 0).max(-1, initial=0)
    return _ranges(first, last, count(every).sum(-1, jnp.int32) != last - first)


def _transposed(start: jax.Array, end: jax.Array, keys: int) -> jax.Array:
    """For each key, a range around the queries that see it. It is tight if theirs move forward."""
    is_used = start < end
    start, end = jnp.where(is_used, start, keys), jnp.where(is_used, end, 0)
    query, zeros = jnp.arange(start.shape[0], dtype=jnp.int32), jnp.zeros(keys + 1, jnp.int32)
    first = jax.lax.cummin((zeros + 2**30).at[end].min(query), reverse=True)[1:]
    last = jax.lax.cummax(zeros.at[start].max(query + 1))[:-1]
    ones = is_used.astype(jnp.int32)
    count = zeros.at[start].add(ones).at[end].add(-ones).cumsum()[:-1]
    return _ranges(first, jnp.where(count > 0, last, 0), count != last - first)
