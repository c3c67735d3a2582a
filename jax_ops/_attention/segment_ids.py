"""Attention's segment ids, as int32. Only their signs, and which of them are equal, matter."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import checks
from jax_ops._core.sharding import leading_spec, leave_to_compiler, shard_alike
from jax_ops._core.split import Split

_NAME = "segment_ids"


def parse(
    split: Split, ids: Any, batch: tuple[int, ...], queries: int, keys: int
) -> tuple[jax.Array, jax.Array]:
    # A list of two rows of numbers is a batch of two, unless there is no batch for it to be.
    is_pair = (
        isinstance(ids, tuple | list)
        and len(ids) == 2
        and (isinstance(ids[0], tuple | list | range) or getattr(ids[0], "ndim", 0) > 0)
        and (isinstance(ids, tuple) or hasattr(ids[0], "dtype") or batch[-1:] != (2,))
    )
    if not is_pair and queries != keys:
        raise ValueError(
            f"{_NAME} must be (query_ids, key_ids) with {queries} queries and {keys} keys"
        )
    sides = []
    given = _arrays(ids if is_pair else [ids])
    for x, name, length in zip(given, ("query_ids", "key_ids"), (queries, keys), strict=False):
        if x.shape[-1:] != (length,):
            raise ValueError(f"{_NAME} must be [..., {length}] for its {name}, got {x.shape}")
        sides.append(checks.broadcast_to(_NAME, x, (*batch, length)))
    if any(x.dtype != jnp.int32 for x in sides):
        whole = [split.gather(x, -1) for x in sides]
        ranks = leave_to_compiler(_rank, whole, [leading_spec(x, len(batch)) for x in whole])
        sides = [
            jax.lax.dynamic_slice_in_dim(x, split.start(n), n, -1) if split.is_local else x
            for x, n in zip(ranks, (queries, keys), strict=False)
        ]
    if is_pair:
        sides = [_unmatched_as_padding(split, *pair) for pair in (sides, sides[::-1])]
    return sides[0], sides[-1]


def _arrays(sides: Sequence[object]) -> list[jax.Array]:
    """As int32, but for JAX arrays of a type that reaches further, as hashes have."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sides)):
        host = [checks.host_array(_NAME, x) for x in sides]
        if all(x.dtype.kind in "iu" for x in host) and not all(map(checks.fits_int32, host)):
            known = np.unique(np.concatenate([x[x >= 0].astype(np.uint64) for x in host]))
            sides = [np.where(x < 0, -1, known.searchsorted(x.astype(np.uint64))) for x in host]
        return [checks.index_array(_NAME, x) for x in sides]
    return [checks.array(_NAME, x) if _is_wide(x) else checks.index_array(_NAME, x) for x in sides]


def _is_wide(x: object) -> bool:
    # JAX would narrow a 64-bit NumPy array without a word, so that must fit.
    dtype = getattr(x, "dtype", None)
    return dtype in ("uint32", "int64", "uint64") and dtype == jax.dtypes.canonicalize_dtype(dtype)


@jax.jit
def _rank(sides: list[jax.Array]) -> list[jax.Array]:
    """Replaces each id by its rank among the distinct ones of its sequence."""
    unsigned = f"uint{8 * max(x.dtype.itemsize for x in sides)}"
    joined = jnp.concatenate([x.astype(unsigned) for x in sides], -1)
    places = jax.lax.broadcasted_iota(jnp.int32, joined.shape, joined.ndim - 1)
    in_order, places = jax.lax.sort((joined, places))
    ranks = jnp.cumsum(in_order != jnp.roll(in_order, 1, -1), -1, jnp.int32)
    ranks = jax.lax.sort((places, ranks))[1]
    parts = jax.lax.split(ranks, [x.shape[-1] for x in sides], ranks.ndim - 1)
    return [jnp.where(x < 0, -1, part) for x, part in zip(sides, parts, strict=True)]


def _unmatched_as_padding(split: Split, ids: jax.Array, others: jax.Array) -> jax.Array:
    """An id beyond all of the other side's is padding too, as in `(ones, key_is_real)`."""
    least = others.min(-1, keepdims=True, where=others >= 0, initial=np.iinfo(np.int32).max)
    most = others.max(-1, keepdims=True, initial=-1)
    ids, least, most = shard_alike((ids, least, most), ids.ndim)
    return jnp.where((-split.max(-least) <= ids) & (ids <= split.max(most)), ids, -1)
