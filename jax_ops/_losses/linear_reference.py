"""The losses from hidden states in plain `jax.numpy`, and the chunks that the kernels use too."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ops._core import propagation
from jax_ops._core.checks import sum_type
from jax_ops._core.sharding import (
    free_auto_axes,
    leading_spec,
    leave_to_compiler,
    mesh_axes,
    mesh_of,
    spec_for,
    vary_together,
)
from jax_ops._core.split import Split, on_shares
from jax_ops._core.sums import product
from jax_ops._core.symbolic import is_static, resize
from jax_ops._losses import reference as from_logits
from jax_ops._losses import shares
from jax_ops._losses.arguments import SCALARS, LinearOperands, Operands, Options
from jax_ops._losses.models import Model
from jax_ops._losses.reference import Loss, Terms


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Arranges rows as `[chunk size, chunks]`, padded with rows of weight 0.

    A chunk takes every n-th row and not a run of them, so that where devices share the rows they
    also share each chunk.
    """

    rows: tuple[int, ...]
    count: int

    @classmethod
    def of(cls, options: Options, operands: LinearOperands) -> "Chunks":
        rows = operands.student_hidden.shape[:-1]
        return cls(rows, jax.core.max_dim(1, -(-math.prod(rows) // (options.chunk_size or 1))))

    def join(self, x: jax.Array) -> jax.Array:
        return resize(x.reshape(x.shape[0] * self.count), math.prod(self.rows)).reshape(self.rows)

    def arrange(self, x: jax.Array) -> jax.Array:
        total, width = math.prod(self.rows), x.shape[len(self.rows) :]
        flat = jnp.broadcast_to(x, self.rows + width).reshape(total, *width)
        size = jax.core.max_dim(0, -(-total // self.count))
        return resize(flat, size * self.count).reshape(size, self.count, *width)


def map_rows(
    function: Callable[[jax.Array], jax.Array], operands: LinearOperands
) -> LinearOperands:
    """Applies `function` to the operands that have a value for each row."""
    by_row = {name: x for name, x in operands.factors._asdict().items() if name not in SCALARS}
    factors = operands.factors._replace(**jax.tree.map(function, by_row))
    models = [x._replace(hidden=function(x.hidden)) for x in operands.models]
    return operands._replace(factors=factors).with_models(models)


def take_chunk(operands: LinearOperands, index: jax.Array | int) -> LinearOperands:
    """Of arranged operands."""
    chunk = map_rows(lambda x: jax.lax.dynamic_index_in_dim(x, index, 1, keepdims=False), operands)
    # A row of weight 0 may hold NaN, which would otherwise reach the head's gradient.
    unread = chunk.factors.weights[:, None] == 0
    return chunk.with_models(
        [x._replace(hidden=jnp.where(unread, 0, x.hidden)) for x in chunk.models]
    )


def logits_of(model: Model) -> jax.Array:
    hidden, head, bias = model
    logits = product("rd,dv->rv", hidden, head.astype(hidden.dtype))
    # Broadcast before it is rounded, so that its gradient is summed in the sum type.
    return (
        logits
        if bias is None
        else logits + jnp.broadcast_to(bias, logits.shape).astype(logits.dtype)
    )


def row_terms(options: Options, operands: LinearOperands) -> Terms:
    """As `reference.row_terms`, for arranged operands."""
    # Widened outside the loop, so that the heads' gradients accumulate in the sum type.
    dtype = sum_type(operands.student_head)
    models = [x._replace(head=x.head.astype(dtype)) for x in operands.models]
    # And under `shard_map`, so that they are added up between the devices only once.
    operands = vary_together(operands.with_models(models))

    def rounded_logits(model: Model) -> jax.Array:
        """Some back ends would skip this rounding, and so give another loss than the rest."""
        digits = jnp.finfo(model.hidden.dtype).nmant
        return jax.lax.reduce_precision(logits_of(model), jnp.finfo(dtype).nexp, digits)

    @jax.checkpoint
    def chunk_terms(index: jax.Array) -> Terms:
        chunk = take_chunk(operands, index)
        logits = Operands.of(list(map(rounded_logits, chunk.models)), chunk.factors)
        return from_logits.row_terms(options, logits)

    chunks = operands.factors.weights.shape[1]
    return jax.tree.map(jnp.transpose, jax.lax.map(chunk_terms, jnp.arange(chunks)))


def divide_rows(options: Options, operands: LinearOperands) -> PartitionSpec:
    """The mesh axes over which each device should chunk its own rows.

    The compiler would add up the head's gradient between the devices once for every chunk. An Auto
    axis does not show what it divides, so it gets the first of the rows' axes that it can.
    Call this outside the operator's `jit`, whose cache does not know of a `vmap`.
    """
    hidden, mesh = operands.student_hidden, mesh_of(operands)
    rows, count = list(hidden.shape[:-1]), Chunks.of(options, operands).count
    if mesh.manual_axes or not is_static(*rows, count) or count == 1:
        return PartitionSpec()
    entries: list[tuple[str, ...]] = [()] * len(rows)
    given = [
        (name, [i]) for i, x in enumerate(leading_spec(hidden, len(rows))) for name in mesh_axes(x)
    ]
    for name, places in [*given, *((name, range(len(rows))) for name in free_auto_axes(mesh))]:
        size = mesh.shape[name]
        i = next((i for i in places if rows[i] % size == 0), None)
        if i is not None and size > 1 and name not in options.split.names:
            rows[i], entries[i] = rows[i] // size, (*entries[i], name)
    return PartitionSpec(*entries)


def in_chunks(
    loss: Callable[[Options, LinearOperands], Loss], options: Options, operands: LinearOperands
) -> Loss:
    """Runs a loss that takes settled and arranged operands, on each device's share of them."""
    split, row_spec = options.split, options.row_spec
    row_names = tuple(name for entry in row_spec for name in mesh_axes(entry))
    names = row_names + (() if split.is_local else split.names)
    is_guessed = any(name in mesh_of(operands).auto_axes for name in row_names)

    def of_share(share: LinearOperands) -> Loss:
        chunks = Chunks.of(options, share)
        factors = shares.localise(split.local(), share.factors, share.student_head.shape[1])
        arranged = map_rows(chunks.arrange, share._replace(factors=factors))
        result = split.local().sum(loss(options._replace(split=split.local()), arranged))
        return jax.tree.map(
            lambda x: chunks.join(x) if x.ndim else jax.lax.psum(x, row_names), result
        )

    def run(operands: LinearOperands) -> Loss:
        factors = from_logits.settle(options, operands.factors, operands.models[0].logits_shape)
        operands = operands._replace(factors=factors)
        if not names:
            return of_share(operands)
        specs = _specs(split, row_spec, operands), shares.result_specs(options, row_spec)
        if not is_guessed:
            return on_shares(of_share, names, operands, *specs)
        result = on_shares(of_share, names, map_rows(propagation.enter, operands), *specs)
        rows = operands.student_hidden.sum(-1)
        return jax.tree.map(lambda x: propagation.leave(x, rows) if x.ndim else x, result)

    by_row = leading_spec(operands.student_hidden, operands.student_hidden.ndim - 1)
    return leave_to_compiler(run, operands, shares.result_specs(options, by_row))


def _specs(split: Split, row_spec: PartitionSpec, operands: LinearOperands) -> LinearOperands:
    def spec(x: jax.Array) -> PartitionSpec:
        return spec_for(x.shape, row_spec)  # Rows may share a weight, or a scalar.

    models = [
        Model._make((spec(x.hidden), *jax.tree.map(lambda y: split.spec(y, -1), x[1:])))
        for x in operands.models
    ]
    return operands._replace(factors=jax.tree.map(spec, operands.factors)).with_models(models)


def _loss(options: Options, operands: LinearOperands) -> Loss:
    return from_logits.finish(options, operands.factors, row_terms(options, operands))


compute = jax.jit(functools.partial(in_chunks, _loss), static_argnums=0)
