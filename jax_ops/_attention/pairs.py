"""Checks the arguments that speak of single queries and keys, and adds them to the operands.

What only hides whole tokens becomes padding in the ids or a window, which every kernel takes.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._attention import key_heads
from jax_ops._attention.arguments import UNBOUNDED, Operands, Options, Separate
from jax_ops._core import checks
from jax_ops._core.sharding import shard_alike
from jax_ops._core.split import Split


def with_mask(split: Split, operands: Operands, mask: ArrayLike | None) -> Operands:
    if mask is None:
        return operands
    x = checks.mask("mask", *_beside_scores(split, operands, checks.array("mask", mask)))
    if x.shape[-3] != 1:
        return operands._replace(head_mask=_grouped(operands, x))
    x = x[..., 0, :, :]
    if x.shape[-2] == 1 and x.shape[-1] in (1, _heads(operands).scores_shape[-1]):
        return _with_padding(operands, True, x[..., 0, :])
    if x.shape[-1] == 1:
        return _with_padding(operands, x[..., 0], True)
    return operands._replace(mask=x)


def with_bias(split: Split, operands: Operands, bias: ArrayLike | None) -> Operands:
    if bias is None:
        return operands
    x = checks.align("bias", *_beside_scores(split, operands, checks.float_array("bias", bias)))
    if x.dtype == jnp.float64:
        x = x.astype(checks.sum_type(_heads(operands).query))
    if x.shape[-3] != 1:
        return operands._replace(head_bias=_grouped(operands, x))
    return operands._replace(bias=x[..., 0, :, :])


def with_lengths(
    options: Options,
    operands: Operands,
    query_lengths: ArrayLike | None,
    key_lengths: ArrayLike | None,
) -> tuple[Options, Operands]:
    *batch, _, queries, keys = _heads(operands).scores_shape

    def parse(name: str, lengths: ArrayLike | None) -> jax.Array | None:
        if lengths is None:
            return None
        x = _without_spare_axis(checks.index_array(name, lengths), len(batch))
        return checks.align(name, x, tuple(batch))

    def is_real(lengths: jax.Array | None, count: int) -> jax.Array | bool:
        if lengths is None:
            return True
        return options.split.start(count) + jnp.arange(count) < lengths[..., None]

    query_ends = parse("query_seq_lengths", query_lengths)
    key_ends = parse("key_value_seq_lengths", key_lengths)
    has_no_window = options.left == options.right == UNBOUNDED
    if key_ends is not None and queries == 1 and has_no_window and not options.split:
        # A step of decoding. As a causal query at its last key, it has no ids to look through.
        last_keys = jnp.broadcast_to(jnp.maximum(key_ends, 0) - 1, batch)
        options, operands = options._replace(right=0), operands._replace(query_offset=last_keys)
        key_ends = None
    if query_ends is None and key_ends is None:
        return options, operands
    return options, _with_padding(operands, is_real(query_ends, queries), is_real(key_ends, keys))


def with_key_ranges(operands: Operands, ranges: tuple[ArrayLike, ArrayLike] | None) -> Operands:
    if ranges is None:
        return operands
    if not isinstance(ranges, tuple | list) or len(ranges) != 2:
        raise TypeError(f"key_ranges must be a pair (start, end), got {type(ranges).__name__}")
    *batch, _, queries, _ = _heads(operands).scores_shape
    given = [
        checks.broadcast_to("key_ranges", checks.index_array("key_ranges", x), (*batch, queries))
        for x in ranges
    ]
    start, end = shard_alike(given, len(batch) + 1)
    return operands._replace(
        key_ranges=jnp.where(jnp.arange(2) == 0, start[..., None], end[..., None])
    )


def _heads(operands: Operands) -> Separate:
    assert isinstance(operands.heads, Separate)
    return operands.heads


def _beside_scores(
    split: Split, operands: Operands, x: jax.Array
) -> tuple[jax.Array, tuple[int, ...]]:
    """Also the shape that it must broadcast to.

    Inside `shard_map` it has a column for every key, but a single row may be a share as they are.
    """
    *rows, keys = _heads(operands).scores_shape
    is_share = x.shape[-2:] in ((keys,), (1, keys))
    return _without_spare_axis(x, len(rows) + 1), (*rows, keys if is_share else split.whole(keys))


def _without_spare_axis(x: jax.Array, rank: int) -> jax.Array:
    """`jax.nn` gives a single sequence a batch axis of size 1."""
    return x[0] if x.ndim == rank + 1 and x.shape[0] == 1 else x


def _grouped(operands: Operands, x: jax.Array) -> jax.Array:
    kv_heads, group = _heads(operands).query.shape[-3:-1]
    x = key_heads.in_whole_groups(x, -3, kv_heads)
    return x.reshape(*x.shape[:-3], kv_heads, group, *x.shape[-2:])


def _with_padding(
    operands: Operands, query_is_real: jax.Array | bool, key_is_real: jax.Array | bool
) -> Operands:
    *batch, _, queries, keys = _heads(operands).scores_shape

    def ids(given: jax.Array | None, is_real: jax.Array | bool, count: int) -> jax.Array:
        given = jnp.zeros((*batch, count), jnp.int32) if given is None else given
        given, is_real = shard_alike((given, is_real), given.ndim)
        return jnp.where(is_real, given, -1)

    return operands._replace(
        query_ids=ids(operands.query_ids, query_is_real, queries),
        key_ids=ids(operands.key_ids, key_is_real, keys),
    )
