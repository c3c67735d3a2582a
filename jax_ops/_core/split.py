"""An operator's long axis, divided among devices: a sequence, the classes or a pooled axis.

Each operator has a function of one device's share, with JAX's collectives in it. Inside the user's
`shard_map` that runs as it is. Anywhere else `on_shares` puts it in one, over those mesh axes
alone, so that the compiler still divides the batch and the heads.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._core.sharding import count_shards, mesh_axes, mesh_of
from jax_ops._core.symbolic import is_static

AxisName = str | Sequence[str] | None
Operands = TypeVar("Operands")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Split:
    """With no names it is false, and its collectives do nothing."""

    names: tuple[str, ...] = ()
    """Of the mesh axes, major first."""
    count: int = 1
    is_local: bool = False
    """The operands are one device's share already."""

    @classmethod
    def of(cls, axis_name: AxisName, x: jax.Array, axis: int) -> "Split":
        """As the caller names it, or else as the type of `x` has it on an Explicit mesh."""
        mesh = mesh_of(x)
        if axis_name is None:
            names = mesh_axes(jax.typeof(x).sharding.spec[axis])
        else:
            names = _parse_names(axis_name, mesh)
        count = count_shards(mesh, names)
        if names and names[0] in mesh.manual_axes:
            if not is_static(x.shape[axis]):
                raise ValueError(f"axis_name needs an axis of static size, got {x.shape[axis]}")
            return cls(names, count, is_local=True)
        is_divided = count > 1 and is_static(x.shape[axis]) and x.size != 0
        return cls(names, count) if is_divided else cls()

    def __bool__(self) -> bool:
        return bool(self.names)

    def local(self) -> "Split":
        return dataclasses.replace(self, is_local=bool(self))

    def whole(self, size: int) -> int:
        """The size of the whole axis, from an operand's."""
        return size * self.count if self.is_local else size

    def start(self, size: int) -> jax.Array | int:
        """The position on the whole axis at which an operand of this size starts."""
        return jax.lax.axis_index(self.names) * size if self.is_local else 0

    def divides(self, size: int) -> bool:
        return not self or self.is_local or (is_static(size) and size % self.count == 0)

    def check_divides(self, size: int, what: str) -> None:
        if not self.divides(size):
            raise ValueError(
                f"axis_name has {self.count} devices, which do not divide the {size} {what}"
            )

    def spec(self, x: jax.Array, axis: int) -> PartitionSpec:
        return PartitionSpec(*[None] * (axis % x.ndim), self.names or None)

    def sum(self, x: Result) -> Result:
        return jax.lax.psum(x, self.names) if self.is_local else x

    def max(self, x: jax.Array) -> jax.Array:
        """With no gradient."""
        x = jax.lax.stop_gradient(x)
        return jax.lax.pmax(x, self.names) if self.is_local else x

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        if not self.is_local:
            return x
        axis, size = axis % x.ndim, x.shape[axis]
        if jax.sharding.get_abstract_mesh().are_all_axes_manual:
            return jax.lax.all_gather(x, self.names, axis=axis, tiled=True)
        # The compiler would make an all-gather fetch the batch from the other mesh axes too.
        is_own = jnp.arange(self.count) == self.start(1)
        is_own = jnp.expand_dims(is_own, range(1, x.ndim - axis + 1))
        shares = jax.lax.pcast(
            self.sum(jnp.where(is_own, jnp.expand_dims(x, axis), 0)), self.names, to="varying"
        )
        return shares.reshape(*x.shape[:axis], self.whole(size), *x.shape[axis + 1 :])

    def on_first(self, tree: Result) -> Result:
        """Of a value that all devices have, shares whose `sum` it is."""
        if not self.is_local:
            return tree
        return jax.tree.map(lambda x: jnp.where(self.start(1) == 0, x, 0), tree)

    def with_halo(self, x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
        """The share, between so many elements of its neighbours. Zeros lie beyond the ends."""
        size = x.shape[axis]

        def edge(hops: int, start: int, end: int) -> jax.Array:
            return self._shift(jax.lax.slice_in_dim(x, start, end, axis=axis), hops)

        earlier = [
            edge(1 + i // size, max(size - before + i, 0), size) for i in range(0, before, size)
        ]
        later = [edge(-1 - i // size, 0, min(after - i, size)) for i in range(0, after, size)]
        return jnp.concatenate([*earlier[::-1], x, *later], axis)

    def _shift(self, x: jax.Array, hops: int) -> jax.Array:
        # `ppermute` numbers the devices in the mesh's order, whatever that of its names.
        mesh = jax.sharding.get_abstract_mesh()
        names = sorted(self.names, key=mesh.axis_names.index)
        numbers = np.arange(self.count).reshape([mesh.shape[name] for name in names])
        device = numbers.transpose([names.index(name) for name in self.names]).ravel().tolist()
        pairs = [(n, device[i + hops]) for i, n in enumerate(device) if 0 <= i + hops < self.count]
        return jax.lax.ppermute(x, tuple(names), pairs) if pairs else jnp.zeros_like(x)


def _parse_names(axis_name: AxisName, mesh: jax.sharding.AbstractMesh) -> tuple[str, ...]:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"axis_name must be a string or a tuple of them, got {axis_name!r}")
    if mesh.empty and names:
        raise ValueError(f"axis_name {axis_name!r} needs a mesh: use jax.set_mesh or jax.shard_map")
    if len(set(names).intersection(mesh.axis_names)) < len(names):
        raise ValueError(
            f"axis_name must name different axes of the mesh, {mesh.axis_names}, got {axis_name!r}"
        )
    if len({name in mesh.manual_axes for name in names}) > 1:
        raise ValueError(f"shard_map must divide all of axis_name or none, got {axis_name!r}")
    return tuple(map(str, names))


def on_shares(
    function: Callable[[Operands], Result],
    names: Sequence[str],
    operands: Operands,
    specs: object,
    result_specs: object,
) -> Result:
    """`shard_map` over the named axes, which are all that the specs speak of.

    Call it under `leave_to_compiler`: the other axes of an Explicit mesh must be Auto for it.
    """
    with jax.sharding.use_abstract_mesh(mesh_of(operands)):
        return jax.shard_map(
            function, in_specs=(specs,), out_specs=result_specs, axis_names=frozenset(names)
        )(operands)
