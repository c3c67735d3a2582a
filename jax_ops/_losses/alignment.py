"""Odd vocabularies. Matrix products take several times as long on rows that are not whole 16-byte
pieces, so the logits get further classes of `-inf`.

A head is either padded, or cut into a bulk and a short tail, which alone is padded. The bulk of a
transposed embedding is a contiguous slice, which XLA hands to cuBLAS in place.
"""

import jax
import jax.numpy as jnp

from jax_ops._core.symbolic import is_static, resize
from jax_ops._losses.arguments import LinearOperands, Options
from jax_ops._losses.models import Model

TAIL_CLASSES = 64


def is_odd(classes: int) -> bool:
    return is_static(classes) and classes % 8 != 0


def count_bulk(classes: int) -> int:
    return classes - classes % TAIL_CLASSES


def align(options: Options, operands: LinearOperands, cuts: bool) -> tuple[Options, LinearOperands]:
    """With `cuts`, odd heads stay as they are, for `pieces`."""
    classes, factors = operands.student_head.shape[1], operands.factors
    if not is_odd(classes):
        return options, operands
    padding = -classes % TAIL_CLASSES
    # An index past the classes must keep its meaning: bad, or another device's.
    labels, ids = jax.tree.map(
        lambda x: jnp.where(x < classes, x, jnp.maximum(x, x.clip(max=classes + 1) + padding)),
        (factors.labels, factors.teacher_ids),
    )
    operands = operands._replace(factors=factors._replace(labels=labels, teacher_ids=ids))
    if not (cuts and count_bulk(classes)):
        models = [Model(x.hidden, *jax.tree.map(_pad, x[1:])) for x in operands.models]
        operands = operands.with_models(models)
    return options._replace(padding=padding), operands


def cut(x: jax.Array) -> list[jax.Array]:
    """Along the last axis: the bulk and the tail, or the whole if that is not odd."""
    if not is_odd(x.shape[-1]):
        return [x]
    bulk = count_bulk(x.shape[-1])
    return [x[..., :bulk], _pad(x[..., bulk:])]


def pieces(model: Model) -> list[Model]:
    heads = cut(model.head)
    biases = [None] * len(heads) if model.bias is None else cut(model.bias)
    return [Model(model.hidden, *pair) for pair in zip(heads, biases, strict=True)]


def _pad(x: jax.Array) -> jax.Array:
    return resize(x, x.shape[-1] + -x.shape[-1] % TAIL_CLASSES, axis=-1)
