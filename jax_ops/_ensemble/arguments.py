"""Checks the arguments, and puts them in one form for the kernels and the reference."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import checks
from jax_ops._core.buffers import Buffer, leaves_by_name
from jax_ops._core.implementation import Implementation, resolve
from jax_ops._core.symbolic import is_static


class Options(NamedTuple):
    normalize: bool
    signed: bool
    ordered: bool
    """Whether the segments that are not empty are known to lie in order, with no overlap."""
    implementation: Implementation
    symbolic: bool = False
    """Whether the number of logits or of models is."""


class Operands(NamedTuple):
    """All have the batch's rank. Those with a gradient have its whole shape."""

    logits: Annotated[jax.Array, Buffer("l")]
    lengths: Annotated[jax.Array, Buffer("m", shared=True)]
    offsets: Annotated[jax.Array | None, Buffer("m", shared=True)] = None
    weights: Annotated[jax.Array | None, Buffer("m", shared=True)] = None


def parse(
    logits: ArrayLike,
    lengths: ArrayLike,
    offsets: ArrayLike | None,
    implementation: Implementation,
    weights: jax.Array | None = None,
    normalize: bool = False,
    signed: bool = False,
) -> tuple[Options, Operands]:
    logits = checks.float_array("logits", logits)
    if weights is not None and jnp.result_type(logits, weights) == jnp.float64:
        logits = logits.astype(jnp.float64)
    operands = Operands(
        logits,
        checks.index_array("lengths", lengths),
        None if offsets is None else checks.index_array("offsets", offsets),
        None if weights is None else weights.astype(checks.sum_type(logits)),
    )
    batch = _check_shapes(operands)
    ordered = offsets is None
    if checks.is_concrete((lengths, offsets)) and is_static(logits.shape[-1]):
        ordered = _check_segments(logits.shape[-1], lengths, offsets)
    options = Options(
        checks.flag("normalize", normalize),
        checks.flag("signed", signed),
        ordered,
        resolve(implementation),
        not is_static(logits.shape[-1], operands.lengths.shape[-1]),
    )

    def align(x: jax.Array) -> jax.Array:
        if x.dtype == jnp.int32:
            return jnp.expand_dims(x, range(len(batch) + 1 - x.ndim))
        return checks.broadcast_widely(x, batch, 1, like=operands.logits)

    return options, jax.tree.map(align, operands)


def _check_shapes(operands: Operands) -> tuple[int, ...]:
    """Returns the batch shape."""
    shapes = {name: x.shape for name, x in leaves_by_name(operands).items()}
    for name, shape in shapes.items():
        if not shape:
            raise ValueError(f"{name} must have at least one axis, got a scalar")
        if name != "logits" and shape[-1] != operands.lengths.shape[-1]:
            raise ValueError(
                f"{name} must have one entry for each of the {operands.lengths.shape[-1]} "
                f"models in lengths, got shape {shape}"
            )
    return checks.broadcast_shapes(**{name: shape[:-1] for name, shape in shapes.items()})


def _check_segments(size: int, lengths: ArrayLike, offsets: ArrayLike | None) -> bool:
    """Returns whether they are ordered."""
    counts = np.maximum(np.asarray(lengths, np.int64), 0)
    starts = np.cumsum(counts, -1) - counts if offsets is None else np.asarray(offsets, np.int64)
    starts, counts = np.broadcast_arrays(starts, counts)
    outside = np.argwhere((counts > 0) & ((starts < 0) | (starts + counts > size)))
    if len(outside):
        first = tuple(outside[0])
        raise ValueError(
            f"{'lengths' if offsets is None else 'offsets and lengths'} must keep every segment "
            f"within the {size} logits, but model {first[-1]} covers "
            f"[{starts[first]}, {starts[first] + counts[first]})"
        )
    reached = np.maximum.accumulate(np.where(counts > 0, starts + counts, 0), -1)
    is_early = (counts[..., 1:] > 0) & (starts[..., 1:] < reached[..., :-1])
    return not is_early.any()
