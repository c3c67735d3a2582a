"""Attention on a sequence that devices divide. Each attends with its own queries.

It fetches the keys within their reach, and the positions are then counted from the first of those.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._attention.arguments import Operands, Options, Packed, Result, Separate
from jax_ops._core.sharding import count_explicit_shards, leading_spec, leave_to_compiler
from jax_ops._core.split import Split, on_shares

Compute = Callable[[Options, Operands], Result]

_PAIRS = ("mask", "head_mask", "bias", "head_bias")
# The axis of the queries, in the other operands that have one.
_QUERY_AXES = {"query_ids": -1, "key_ranges": -2, "row_seeds": -2}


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


def _attend_share(
    compute: Compute, options: Options, key_split: Split, operands: Operands
) -> Result:
    assert isinstance(operands.heads, Separate)
    query, key, value = operands.heads
    *batch, queries, _, _, _ = query.shape
    own = key.shape[-3]
    keys = key_split.whole(own)
    halo = _halo(options, queries, own) if key_split and own else None
    before, after = halo or (0, keys - own)
    width, wanted = before + own + after, key_split.start(own) - before
    first = jnp.clip(wanted, 0, keys - width) if halo else 0

    def fetch(x: jax.Array, axis: int = -1) -> jax.Array:
        if not halo:
            return key_split.gather(x, axis)
        # What lies beyond one end of the sequence moves to the other side, out of the window's
        # reach. To mask it would take segment ids, and so slower kernels.
        pads = [(0, 0)] * x.ndim
        pads[axis] = after, before
        padded = jnp.pad(key_split.with_halo(x, axis, before, after), pads)
        return jax.lax.dynamic_slice_in_dim(padded, after + first - wanted, width, axis)

    def fetched_columns(x: jax.Array) -> jax.Array:
        if x.shape[-1] == keys:
            return jax.lax.dynamic_slice_in_dim(x, first, width, -1)
        return x if x.shape[-1] == 1 else fetch(x)

    # The sum must not wrap around.
    limits, given = np.iinfo(np.int32), operands.query_offset
    offset = jnp.zeros(batch, jnp.int32) if given is None else given
    offset = jnp.clip(offset, limits.min + keys, limits.max - options.split.whole(queries))
    by_pair = {name: getattr(operands, name) for name in (*_PAIRS, "key_seeds")}
    operands = operands._replace(
        heads=Separate(query, fetch(key, -3), fetch(value, -3)),
        key_ids=jax.tree.map(fetch, operands.key_ids),
        query_offset=offset + (options.split.start(queries) - first),
        key_ranges=jax.tree.map(lambda x: jnp.maximum(x, 0) - first, operands.key_ranges),
        **jax.tree.map(fetched_columns, by_pair),
    )
    return compute(options._replace(split=Split(), offsets=None), operands)
