"""Helpers for Explicit meshes and `shard_map`, where a sharding is part of an array's type."""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

import jax
import jax.extend
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

Operands = TypeVar("Operands")
Result = TypeVar("Result")


def leave_to_compiler(
    function: Callable[[Operands], Result],
    operands: Operands,
    result_specs: PartitionSpec | Sequence[PartitionSpec],
) -> Result:
    """`function(operands)`, for a function that does not say how each of its steps is sharded."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(operands)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=result_specs
        )
        return automatic(operands)


def mesh_of(operands: object) -> jax.sharding.AbstractMesh:
    """That of `jax.set_mesh` or `shard_map`, or else the one that the operands lie on."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def free_auto_axes(mesh: jax.sharding.AbstractMesh) -> tuple[str, ...]:
    """The mesh's Auto axes, or none under a `vmap`, whose mapped axis they probably divide.

    JAX discourages this query because a cached trace can outlive its answer. Here either answer
    gives the same values, and a `vmap` that names mesh axes is never served from another's cache.
    """
    if mesh.auto_axes and jax.extend.core.unsafe_am_i_under_a_vmap_DO_NOT_USE():
        return ()
    return mesh.auto_axes


def count_shards(mesh: jax.sharding.AbstractMesh, names: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def count_possible_shards(x: jax.Array, axis: int) -> int:
    """Among how many devices the compiler may divide an axis, as far as tracing can tell."""
    mesh = mesh_of(x)
    return count_shards(mesh, mesh.auto_axes) * count_explicit_shards(x, axis)


def count_explicit_shards(x: jax.Array, axis: int) -> int:
    sharding = jax.typeof(x).sharding
    return count_shards(sharding.mesh, mesh_axes(sharding.spec[axis]))


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Of one entry in a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def leading_spec(x: jax.Array, rank: int) -> PartitionSpec:
    return PartitionSpec(*tuple(jax.typeof(x).sharding.spec)[:rank])


def spec_for(
    shape: tuple[int, ...], leading: Iterable[str | tuple[str, ...] | None]
) -> PartitionSpec:
    """Divides the first axes as `leading` does, but for those of size 1, which broadcast."""
    entries = itertools.chain(leading, itertools.repeat(None))
    return PartitionSpec(
        *(None if size == 1 else x for size, x in zip(shape, entries, strict=False))
    )


def whole_along(x: jax.Array, axes: Container[int]) -> PartitionSpec:
    spec = leading_spec(x, x.ndim)
    return spec.update(partitions=[None if i in axes else s for i, s in enumerate(spec)])


def gather_along(x: jax.Array, axes: Container[int]) -> jax.Array:
    return reshard(x, whole_along(x, axes))


def reshard(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """An array that is on no mesh suits any sharding already."""
    sharding = jax.typeof(x).sharding
    if sharding.mesh.empty or tuple(sharding.spec) == tuple(spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=spec))


def first_claims(*choices: Sequence[str | tuple[str, ...] | None]) -> PartitionSpec:
    """Each axis takes the first of its choices whose mesh axes no earlier axis has."""
    spec: list[str | tuple[str, ...] | None] = []
    for entries in choices:
        taken = {name for entry in spec for name in mesh_axes(entry)}
        spec.append(next((x for x in entries if x and taken.isdisjoint(mesh_axes(x))), None))
    return PartitionSpec(*spec)


def shard_alike(operands: Operands, rank: int) -> Operands:
    """Lets JAX combine arrays that share, or broadcast over, their first `rank` axes.

    The first array that is sharded has its way. Only the first of all keeps other axes divided.
    """
    arrays, tree = jax.tree.flatten(operands)
    first, *others = arrays
    leaders = [first] if any(leading_spec(first, first.ndim)) else others
    shared = next(filter(any, (leading_spec(x, rank) for x in leaders)), PartitionSpec())

    def follow(x: jax.Array) -> jax.Array:
        aval = jax.typeof(x)
        return reshard(x, aval.sharding.spec.update(partitions=spec_for(aval.shape, shared)))

    return jax.tree.unflatten(tree, [first, *map(follow, others)])


def broadcast_over_batch(
    x: jax.Array, batch: tuple[int, ...], core_rank: int, like: jax.Array
) -> jax.Array:
    """Gives `x` the batch axes, sharded as in `like`, so that its gradient is not gathered."""
    shape = batch + x.shape[x.ndim - core_rank :]
    spec = leading_spec(like, len(batch))
    if x.shape == shape or like.shape[: len(batch)] != batch or not any(spec):
        return jnp.broadcast_to(x, shape)
    # `x` keeps its own sharding of an axis, unless the batch has that axis or those mesh axes.
    mesh, own = jax.typeof(like).sharding.mesh, leading_spec(x, x.ndim)
    taken = {name for entry in spec for name in mesh_axes(entry)}
    given, new = [*spec, *[None] * core_rank], len(shape) - x.ndim
    kept = PartitionSpec(
        *(
            entry if entry == other or (not other and taken.isdisjoint(mesh_axes(entry))) else None
            for entry, other in zip(own, given[new:], strict=True)
        )
    )
    x = reshard(x, kept)
    spec = first_claims(*zip(given, [*[None] * new, *kept], strict=True))
    return jnp.broadcast_to(x, shape, out_sharding=NamedSharding(mesh, spec))


def shard_as(x: jax.Array, aval: ShapedArray) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if sharding.spec == aval.sharding.spec:
        return x
    return jax.sharding.reshard(x, aval.sharding.update(mesh=sharding.mesh))


def vary_together(operands: Operands) -> Operands:
    """Under `shard_map`, makes autodiff add the `psum` that a replicated operand needs."""
    union = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(operands)))

    def vary(x: jax.Array) -> jax.Array:
        missing = union - jax.typeof(x).mat.varying
        return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(vary, operands)
