"""The definition in plain `jax.numpy`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._attention import dropout
from jax_ops._attention.arguments import Operands, Options, Packed, Result, ungroup
from jax_ops._core.checks import sum_type
from jax_ops._core.precision import for_xla
from jax_ops._core.sharding import leading_spec, leave_to_compiler
from jax_ops._core.symbolic import is_static, known_below, resize

_LEAST_BLOCK = 64
# At a symbolic length, a wider window is as likely to cover the sequence as not.
_MOST_SYMBOLIC_REACH = 8192
# Where a block meets all the keys, longer sequences take their blocks one after another.
_MOST_QUERIES_AT_ONCE = 1024
_LEAST_LOOP_BLOCK = 256


class _Blocks(NamedTuple):
    """The first axis is the blocks', or has size 1."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    # These broadcast to the scores, `[blocks, K, queries, G, keys]`.
    start: jax.Array
    end: jax.Array
    key_position: jax.Array
    query_ids: jax.Array | None
    key_ids: jax.Array | None
    mask: jax.Array | None
    bias: jax.Array | None
    row_seeds: jax.Array | None
    key_seeds: jax.Array | None


@functools.partial(jax.jit, static_argnums=0)
def compute(options: Options, operands: Operands) -> Result:
    query = operands.heads[0]
    batch = query.shape[:-4]
    attend: Callable[..., tuple[jax.Array, jax.Array]] = functools.partial(attend_sequence, options)
    # A mask or a bias is not mapped along an axis that it shares, so that XLA does not copy it.
    for i in reversed(range(len(batch))):
        axes = jax.tree.map(lambda x, i=i: 0 if x.shape[i] == batch[i] else None, operands)
        attend = jax.vmap(attend, (axes,))

    def mappable(x: jax.Array) -> jax.Array:
        shared = [i for i, size in enumerate(batch) if x.shape[i] != size]
        return jax.lax.squeeze(x, shared)

    *outer, tokens, heads, group = leading_spec(query, query.ndim - 1)
    if isinstance(operands.heads, Packed):
        heads, group = group, None
    specs = PartitionSpec(*outer, tokens, heads, group), PartitionSpec(*outer, heads, tokens, group)
    results = leave_to_compiler(lambda x: attend(jax.tree.map(mappable, x)), operands, specs)
    return ungroup(options, *results)


def attend_sequence(options: Options, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """One sequence's `out [T, K, G, Hv]` and `lse [K, T, G]`.

    Each block of queries gets only the keys near it, so that memory is linear in the length.
    """
    if isinstance(operands.heads, Packed):
        (qkv,) = operands.heads
        query, key, value = qkv[:, 0, :, None], qkv[:, 1], qkv[:, 2]
    else:
        query, key, value = operands.heads
    queries, keys, offset = query.shape[0], key.shape[0], operands.query_offset
    lower, upper = window_bounds(options, 0 if offset is None else offset, queries, keys)
    reach = options.left + options.right
    block = max(_LEAST_BLOCK, -(-reach // 2))
    block = max(1, queries) if known_below(queries, block) else block
    is_dense = block + reach >= keys if is_static(keys) else reach > _MOST_SYMBOLIC_REACH
    is_long = known_below(_MOST_QUERIES_AT_ONCE, queries)
    if is_dense:
        # Each turn of the loop passes over all the keys, which costs more the wider they are.
        looped = jax.core.max_dim(_LEAST_LOOP_BLOCK, 2 * key.shape[-1])
        block = looped if is_long else jax.core.max_dim(1, queries)
    blocks = 1 if is_dense and not is_long else jax.core.max_dim(1, -(-queries // block))

    def query_blocks(x: jax.Array) -> jax.Array:
        return resize(x, blocks * block).reshape(blocks, block, *x.shape[1:])

    def key_blocks(x: jax.Array) -> jax.Array:
        if is_dense:
            return x[None]
        extra, width = (0, block + reach) if blocks == 1 else (-(-reach // block), block)
        positions = lower + jnp.arange((blocks + extra) * width)
        near = x.at[positions].get(
            mode="fill",
            fill_value=0,
            unique_indices=True,
            wrap_negative_indices=False,
        )
        near = near.reshape(blocks + extra, width, *x.shape[1:])
        return jnp.concatenate([near[i : i + blocks] for i in range(extra + 1)], axis=1)

    def by_query(x: jax.Array) -> jax.Array:
        return query_blocks(x)[:, None, :, None, None]

    def by_key(x: jax.Array) -> jax.Array:
        return key_blocks(x)[:, None, None, None, :]

    key_position = by_key(jnp.arange(1, keys + 1)) - 1  # -1 where there is no such key.

    def by_pair(x: jax.Array) -> jax.Array:
        """From `[K, G, T, S]`. No place is gathered twice, so the gradient is repeatable."""
        if x.shape[2] == 1:
            x = x if x.dtype == bool else x.astype(sum_type(query))  # Its gradient is a long sum.
            x = x.transpose(3, 0, 2, 1)
            return jnp.moveaxis(x[None] if x.shape[0] == 1 else key_blocks(x), 1, -1)
        x = query_blocks(x.transpose(2, 0, 1, 3)).swapaxes(1, 2)
        if is_dense or x.shape[-1] == 1:
            return x
        places = jnp.where(key_position < 0, keys, key_position)
        return jnp.take_along_axis(x, places, -1, mode="fill", fill_value=0)

    start, end = key_bounds(lower, upper, operands.key_ranges, queries, keys)
    arrays = _Blocks(
        query_blocks(query),
        key_blocks(key),
        key_blocks(value),
        by_query(start),
        by_query(end),
        key_position,
        jax.tree.map(by_query, operands.query_ids),
        jax.tree.map(by_key, operands.key_ids),
        jax.tree.map(by_pair, operands.with_heads("mask")),
        jax.tree.map(by_pair, operands.with_heads("bias")),
        jax.tree.map(
            lambda x: query_blocks(x.swapaxes(0, 1)).swapaxes(1, 2)[..., None], operands.row_seeds
        ),
        jax.tree.map(by_key, operands.key_seeds),
    )
    attend = functools.partial(_attend_blocks, options, operands)
    results = _one_by_one(attend, arrays) if is_dense and is_long else attend(arrays)
    out, lse = (resize(x.reshape(blocks * block, *x.shape[2:]), queries) for x in results)
    return out, lse.swapaxes(0, 1)


def _one_by_one(
    attend: Callable[[_Blocks], tuple[jax.Array, jax.Array]], blocks: _Blocks
) -> tuple[jax.Array, jax.Array]:
    dtype = blocks.key.dtype
    # Widened outside the loop, so that their gradients accumulate in the sum type.
    key, value = (x.astype(sum_type(x)) for x in (blocks.key, blocks.value))
    own = {name: x for name, x in blocks._asdict().items() if x is not None and x.shape[0] > 1}

    @jax.checkpoint
    def step(own: dict[str, jax.Array]) -> list[jax.Array]:
        block = blocks._replace(key=key.astype(dtype), value=value.astype(dtype))
        return [x[0] for x in attend(block._replace(**{n: x[None] for n, x in own.items()}))]

    out, lse = jax.lax.map(step, own)
    return out, lse


def _attend_blocks(options: Options, operands: Operands, x: _Blocks) -> tuple[jax.Array, jax.Array]:
    visible = (x.start <= x.key_position) & (x.key_position < x.end)
    if x.query_ids is not None:
        visible &= (x.query_ids >= 0) & (x.query_ids == x.key_ids)
    if x.mask is not None:
        visible &= x.mask
    if all(a is None for a in (x.query_ids, x.mask, operands.query_offset, operands.key_ranges)):
        return _attend(options, operands, x, visible)
    # Rows that meet nothing may hold NaN, as may their cotangents, and 0 * NaN is NaN.
    sees = visible.any(-1, keepdims=True).swapaxes(1, 2)
    is_seen = visible.any((2, 3)).swapaxes(1, 2)[..., None]
    x = x._replace(
        query=jnp.where(sees, x.query, 0),
        key=jnp.where(is_seen, x.key, 0),
        value=jnp.where(is_seen, x.value, 0),
    )
    out, lse = _attend(options, operands, x, visible)
    return jnp.where(sees, out, 0), lse


def window_bounds(
    options: Options, offset: jax.Array | int, queries: int, keys: int
) -> list[jax.Array | int]:
    """The least and the greatest key index less query index that the window lets through."""
    return [_shifted(offset, shift, queries, keys) for shift in (-options.left, options.right)]


def key_bounds(
    lower: jax.Array | int,
    upper: jax.Array | int,
    ranges: jax.Array | None,
    queries: int,
    keys: int,
) -> tuple[jax.Array, jax.Array]:
    """Each query's first key and the one after its last, from `window_bounds` and any ranges."""
    position = jnp.arange(queries, dtype=jnp.int32)
    start, end = jnp.maximum(position + lower, 0), jnp.minimum(position + upper + 1, keys)
    if ranges is None:
        return start, end
    return jnp.maximum(start, ranges[..., 0]), jnp.minimum(end, ranges[..., 1])


def _shifted(offset: jax.Array | int, shift: int, queries: int, keys: int) -> jax.Array | int:
    """`offset + shift`, clamped where no key is in reach so that int32 cannot overflow."""
    limits = np.iinfo(np.int32)
    least, most = (-queries - keys, keys) if is_static(queries, keys) else (-(2**30), 2**30)
    if least - shift > limits.max or most - shift < limits.min:
        return least if shift < 0 else most
    clamped = jnp.clip(offset, max(least - shift, limits.min), min(most - shift, limits.max))
    return clamped + np.int64(shift).astype(np.int32)  # The sum fits, even if a term wraps.


def _attend(
    options: Options, operands: Operands, x: _Blocks, visible: jax.Array
) -> tuple[jax.Array, jax.Array]:
    query, key, value, sinks = x.query, x.key, x.value, operands.sinks
    scale = options.scale if operands.scale_factor is None else operands.scale_factor
    product = functools.partial(
        jnp.einsum,
        precision=for_xla(options.full_precision, options.algorithm),
        preferred_element_type=sum_type(query),
    )
    scores = product("btkgh,bskh->bktgs", query, key) * scale
    if options.soft_cap:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    if x.bias is not None:
        scores += x.bias.astype(scores.dtype)
    scores = jnp.where(visible, scores, -jnp.inf)
    sink = -jnp.inf if sinks is None else sinks[:, None, :, None]
    top = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True, initial=-jnp.inf), sink))
    sees_nothing = top == -jnp.inf
    top = jnp.where(sees_nothing, 0, top)
    weights = jnp.exp(scores - top)
    is_endless = sink == jnp.inf  # Such a sink takes all the weight.
    sink_weight = jnp.exp(jnp.where(is_endless, 0, sink - jnp.where(is_endless, 0, top)))
    total = jnp.where(sees_nothing, 1, weights.sum(-1, keepdims=True) + sink_weight)
    if operands.dropout_rate is not None:
        assert x.row_seeds is not None and x.key_seeds is not None
        rate = operands.dropout_rate.astype(weights.dtype)
        weights *= dropout.factors(rate, x.row_seeds, x.key_seeds)
    out = product("bktgs,bskv->bktgv", (weights / total).astype(value.dtype), value)
    lse = jnp.where(sees_nothing, -jnp.inf, jnp.where(is_endless, sink, top) + jnp.log(total))[
        ..., 0
    ]
    return out.astype(value.dtype).swapaxes(1, 2), lse.swapaxes(1, 2)
