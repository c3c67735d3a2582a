"""Attention on a sequence that devices divide. Each attends with its own queries.

It fetches the keys within their reach, and the positions are then counted from the first of those.
The kernels need a call's keys in one array. So either the share is copied to join it to its halo,
or the queries that reach the halo get calls of their own.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._attention import ends, kernels
from jax_ops._attention.arguments import Operands, Options, Packed, Result, Separate
from jax_ops._core.sharding import count_explicit_shards, leading_spec, leave_to_compiler
from jax_ops._core.split import Split, on_shares
from jax_ops._core.symbolic import is_static

Compute = Callable[[Options, Operands], Result]

_PAIRS = ("mask", "head_mask", "bias", "head_bias")
# The axis of the queries, in the other operands that have one.
_QUERY_AXES = {"query_ids": -1, "key_ranges": -2, "row_seeds": -2}
# An H100 moves so many bytes in the time of a few launches. For each byte it does twice so many
# FLOPs, but training repeats the products more often than the copies.
_LAUNCH_BYTES, _FLOPS_PER_BYTE = 100e6, 100


def divided(compute: Compute) -> Compute:
    return lambda options, operands: (
        _divide(compute, options, operands) if options.split else compute(options, operands)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _divide(compute: Compute, options: Options, operands: Operands) -> Result:
    heads, split = operands.heads, options.split
    if isinstance(heads, Packed):
        query, key, value = jnp.unstack(heads.qkv, axis=-3)
        heads = Separate(query[..., None, :], key, value)
        operands = operands._replace(heads=heads)
    if split.is_local:
        return _attend_share(compute, options, split, operands)
    queries, keys = (size // split.count for size in heads.scores_shape[-2:])
    # Without a halo the compiler gathers the keys, unless they are whole already.
    has_halo = split.divides(heads.key.shape[-3]) and _halo(options, queries, keys)
    is_whole = count_explicit_shards(heads.query, -4) > count_explicit_shards(heads.key, -3) == 1
    key_split = split if has_halo and not is_whole else Split()

    def pair_spec(x: jax.Array) -> PartitionSpec:
        if x.shape[-2] != 1:
            return split.spec(x, -2)
        # A share of size 1 would look like a value for all keys.
        return key_split.spec(x, -1) if x.shape[-1] > key_split.count else PartitionSpec()

    def specs_of(name: str, spec: Callable[[jax.Array], PartitionSpec]) -> dict:
        return {name: jax.tree.map(spec, getattr(operands, name))}

    specs = specs_of("key_ids", lambda x: key_split.spec(x, -1))
    for name in _PAIRS:
        specs |= specs_of(name, pair_spec)
    for name, axis in _QUERY_AXES.items():
        specs |= specs_of(name, functools.partial(split.spec, axis=axis))
    by_query, by_key = split.spec(heads.query, -4), key_split.spec(heads.key, -3)
    specs["heads"] = Separate._make((by_query, by_key, by_key))
    attend = functools.partial(
        _attend_share, compute, options._replace(split=split.local()), key_split.local()
    )
    in_specs = jax.tree.map(lambda _: PartitionSpec(), operands)._replace(**specs)
    return leave_to_compiler(
        lambda x: on_shares(attend, split.names, x, in_specs, by_query),
        operands,
        leading_spec(heads.query, heads.query.ndim - 2),
    )


def _halo(options: Options, queries: int, keys: int) -> tuple[int, int] | None:
    """How many keys a share needs before and after its own, if that is known and is not all."""
    if options.offsets is None or queries != keys:
        return None
    before = max(options.left - options.offsets[0], 0)
    after = max(options.right + options.offsets[-1], 0)
    return (before, after) if before + after <= keys * (options.split.count - 1) else None


class _Keys(NamedTuple):
    """Consecutive keys of a sequence that has `total`."""

    first: jax.Array | int
    size: int
    total: int
    fetch: Callable[[jax.Array, int], jax.Array]
    """Gives their part of an operand, along an axis."""

    def inside(self, before: int, after: int) -> "_Keys":
        """Moves a halo beyond one end of the sequence to the other side, out of the window's reach.

        To mask it would take segment ids, and so slower kernels.
        """
        first = jnp.clip(self.first, 0, self.total - self.size)

        def fetch(x: jax.Array, axis: int) -> jax.Array:
            pads = [(0, 0)] * x.ndim
            pads[axis] = after, before
            padded = jnp.pad(self.fetch(x, axis), pads)
            return jax.lax.dynamic_slice_in_dim(padded, after + first - self.first, self.size, axis)

        return self._replace(first=first, fetch=fetch)


def _attend_share(
    compute: Compute, options: Options, key_split: Split, operands: Operands
) -> Result:
    assert isinstance(operands.heads, Separate)
    queries, own = operands.heads.scores_shape[-2:]
    split, total = options.split, key_split.whole(own)
    halo = _halo(options, queries, own) if key_split and own else None
    options = options._replace(split=Split(), offsets=None)
    if not halo:
        keys = _Keys(0, total, total, key_split.gather)
    elif compute is kernels.compute and _is_faster_apart(operands, *halo):
        return kernels.compute_with_ends(options, *_take_ends_apart(split, operands, *halo))
    else:
        fetch = functools.partial(key_split.with_halo, before=halo[0], after=halo[1])
        keys = _Keys(key_split.start(own) - halo[0], own + sum(halo), total, fetch).inside(*halo)
    return compute(options, _on_keys(operands, keys, split.start(queries), split.whole(queries)))


def _on_keys(
    operands: Operands, keys: _Keys, first_query: jax.Array | int, total_queries: int
) -> Operands:
    assert isinstance(operands.heads, Separate)
    query, key, value = operands.heads

    def columns(x: jax.Array) -> jax.Array:
        if x.shape[-1] == keys.total:
            return jax.lax.dynamic_slice_in_dim(x, keys.first, keys.size, -1)
        return x if x.shape[-1] == 1 else keys.fetch(x, -1)

    # The sum must not wrap around.
    limits, given = np.iinfo(np.int32), operands.query_offset
    offset = jnp.zeros(query.shape[:-4], jnp.int32) if given is None else given
    offset = jnp.clip(offset, limits.min + keys.total, limits.max - total_queries)
    by_pair = {name: getattr(operands, name) for name in (*_PAIRS, "key_seeds")}
    return operands._replace(
        heads=Separate(query, keys.fetch(key, -3), keys.fetch(value, -3)),
        key_ids=jax.tree.map(lambda x: keys.fetch(x, -1), operands.key_ids),
        query_offset=offset + (first_query - keys.first),
        key_ranges=jax.tree.map(lambda x: jnp.maximum(x, 0) - keys.first, operands.key_ranges),
        **jax.tree.map(columns, by_pair),
    )


def _is_faster_apart(operands: Operands, before: int, after: int) -> bool:
    """Whether to do the queries that reach a halo twice, rather than copy the share to join it."""
    assert isinstance(operands.heads, Separate)
    query, key, value = operands.heads
    reach, (own, _, group, _) = before + after, query.shape[-4:]
    has_pairs = any(getattr(operands, name) is not None for name in _PAIRS)
    if has_pairs or not is_static(*key.shape) or not 0 < 2 * reach <= own:
        return False
    # In bytes: the copy of a token's keys and values, and the products of a pair of tokens.
    elements = (key.size + value.size) // own
    copy, pair = 2 * elements * key.dtype.itemsize, 2 * elements * group / _FLOPS_PER_BYTE
    return _LAUNCH_BYTES + reach * ((group + 2) * copy + reach / 2 * pair) < own * copy


def _take_ends_apart(
    split: Split, operands: Operands, before: int, after: int
) -> tuple[Operands, Operands | None, Operands | None]:
    """A call on the share alone, and calls for its first and last queries with their halos."""
    assert isinstance(operands.heads, Separate)
    query, key, value = operands.heads
    own, reach = key.shape[-3], before + after
    start, total = split.start(own), split.whole(own)
    query, end_queries = ends.beside(query, -4, before, after)
    (key, end_keys), (value, end_values) = (ends.beside(x, -3, reach, reach) for x in (key, value))
    # The halos lie round both ends, so the first queries' keys are followed by the last's.
    near = [split.with_halo(x, -3, before, after) for x in (end_keys, end_values)]
    near_ids = jax.tree.map(
        lambda x: split.with_halo(ends.of(x, -1, reach, reach), -1, before, after), operands.key_ids
    )

    def at_end(queries: jax.Array, first: int, place: int) -> Operands | None:
        count = queries.shape[-4]
        by_query = {
            name: jax.lax.slice_in_dim(x, first, first + count, axis=axis)
            for name, axis in _QUERY_AXES.items()
            if (x := getattr(operands, name)) is not None
        }
        part = operands._replace(heads=Separate(queries, *near), key_ids=near_ids, **by_query)

        def fetch(x: jax.Array, axis: int) -> jax.Array:
            return jax.lax.slice_in_dim(x, place, place + count + reach, axis=axis)

        keys = _Keys(start + first - before, count + reach, total, fetch).inside(before, after)
        return _on_keys(part, keys, start + first, total) if count else None

    inner = operands._replace(heads=Separate(query, key, value))
    inner = _on_keys(inner, _Keys(start, own, total, lambda x, _: x), start, total)
    first_queries, last_queries = jnp.split(end_queries, [before], -4)
    return (
        inner._replace(query_offset=operands.query_offset),
        at_end(first_queries, 0, 0),
        at_end(last_queries, own - after, before + reach),
    )
