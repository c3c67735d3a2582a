"""Keeps the query heads divided among more devices than there are key heads.

The compiler divides a kernel by its key heads, so each is repeated until every device has its own.
"""

import functools
import math

import jax
from jax.sharding import PartitionSpec

from jax_ops._core import checks
from jax_ops._core.sharding import (
    count_explicit_shards,
    free_auto_axes,
    gather_along,
    leading_spec,
    leave_to_compiler,
    mesh_axes,
    mesh_of,
    whole_along,
)
from jax_ops._core.split import Split
from jax_ops._core.symbolic import is_static


def beside_queries(
    query: jax.Array, key: jax.Array, value: jax.Array, split: Split
) -> list[jax.Array]:
    """The keys and the values, divided as the heads of `query [..., T, N, H]` are."""
    if key.size == 0:
        devices = 1
    elif mesh_axes(leading_spec(query, query.ndim)[-2]):
        devices = count_explicit_shards(query, -2)
    else:
        devices = _guess_auto_shards(query, key, split)
    copies = devices // math.gcd(devices, key.shape[-2]) if devices > 1 else 1
    return [_repeat(x, copies, query) for x in (key, value)]


def in_whole_groups(x: jax.Array, axis: int, kv_heads: int) -> jax.Array:
    """Gathers query heads that an Explicit mesh divides more finely than the key heads."""
    shards = count_explicit_shards(x, axis)
    return x if shards == 1 or kv_heads % shards == 0 else gather_along(x, [axis % x.ndim])


def _guess_auto_shards(query: jax.Array, key: jax.Array, split: Split) -> int:
    """An Auto mesh does not show what it divides.

    The heads get the mesh axes that the batch cannot use, or else the last of several, as in
    `("data", "model")`. A wrong guess costs copies, which may have no more rows than the queries.
    """
    if not is_static(*query.shape, *key.shape):
        return 1
    mesh, (*batch, queries, heads, _) = mesh_of(query), query.shape
    names = [name for name in free_auto_axes(mesh) if name not in split.names]
    sizes = [mesh.shape[name] for name in names if mesh.shape[name] > 1]
    sequences, spare = math.prod(batch), 1
    for size in sizes:
        if sequences % size:
            spare *= size
        else:
            sequences //= size
    if spare == 1 and len(sizes) > 1 and heads % sizes[-1] == 0:
        spare = sizes[-1]
    devices, (keys, kv_heads) = math.gcd(spare, heads), key.shape[-3:-1]
    return devices if keys * math.lcm(devices, kv_heads) <= queries * heads else 1


def _repeat(x: jax.Array, copies: int, query: jax.Array) -> jax.Array:
    *_, tokens, names = map(mesh_axes, leading_spec(query, query.ndim - 1))
    given = leading_spec(x, x.ndim)
    spec = given if tokens else whole_along(x, [x.ndim - 3])
    if names and x.size:
        others = [tuple(a for a in mesh_axes(entry) if a not in names) for entry in spec[:-2]]
        spec = spec.update(partitions=[*others, names, None])
    if spec == given and copies == 1:
        return x
    return _repeat_as(spec, copies, x, query)


# In an eager call `query` may be the only operand that lies on the devices.
@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _repeat_as(spec: PartitionSpec, copies: int, x: jax.Array, query: jax.Array) -> jax.Array:
    def repeat(arrays: list[jax.Array]) -> jax.Array:
        *rows, heads, size = x.shape
        single = arrays[0][..., None, :]
        wider = checks.broadcast_widely(single, (*rows, heads, copies), 1, like=single)
        return wider.reshape(*rows, heads * copies, size)

    return leave_to_compiler(repeat, [x, query], spec)
