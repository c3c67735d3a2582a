"""The losses where devices divide the classes.

A device's labels and listed ids count from its own first class, as `cuda/losses/api.h` has them.
Every device finds each row's whole loss. The first keeps it and the others give 0, so that a
`psum` joins them and its transpose hands the cotangent to all.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_ops._core.checks import sum_type
from jax_ops._core.sharding import leading_spec, leave_to_compiler
from jax_ops._core.split import Split, on_shares
from jax_ops._losses.arguments import Factors, Operands, Options

Result = TypeVar("Result")

_FOREIGN_ID = np.iinfo(np.int32).max


def divided(compute: Callable[[Options, Operands], Result]) -> Callable[..., Result]:
    """For the losses from logits."""
    return lambda options, operands: (
        _divide(compute, options, operands) if options.split else compute(options, operands)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _divide(
    compute: Callable[[Options, Operands], Result], options: Options, operands: Operands
) -> Result:
    split = options.split.local()

    def of_share(share: Operands) -> Result:
        return split.sum(compute(options._replace(split=split), share))

    if options.split.is_local:
        return of_share(operands)
    by_class = jax.tree.map(lambda x: split.spec(x, -1), operands[:2])
    specs = Operands._make((*by_class, jax.tree.map(lambda _: PartitionSpec(), operands.factors)))
    return leave_to_compiler(
        lambda x: on_shares(of_share, split.names, x, specs, PartitionSpec()),
        operands,
        result_specs(options, leading_spec(operands.student, operands.student.ndim - 1)),
    )


def result_specs(
    options: Options, by_row: PartitionSpec
) -> PartitionSpec | tuple[PartitionSpec, ...]:
    spec = by_row if options.reduction == "none" else PartitionSpec()
    return (spec, by_row) if options.return_aux else spec


def localise(split: Split, factors: Factors, classes: int) -> Factors:
    """For a share of so many classes."""
    if not split:
        return factors

    def renumber(foreign: int, bad: int, index: jax.Array | None) -> jax.Array | None:
        if index is None:
            return None
        own = jnp.maximum(index, 0) - split.start(classes)
        elsewhere = jnp.where(index < split.whole(classes), foreign, bad)
        return jnp.where(index < 0, -1, jnp.where((own >= 0) & (own < classes), own, elsewhere))

    return factors._replace(
        labels=renumber(classes, classes + 1, factors.labels),
        teacher_ids=renumber(_FOREIGN_ID, classes, factors.teacher_ids),
    )


def is_bad_label(split: Split, labels: jax.Array, classes: int) -> jax.Array:
    return labels > classes if split else labels >= classes


def single_logits(split: Split, logits: jax.Array, factors: Factors) -> list[jax.Array | None]:
    """Those of the label and of the list, from whichever device has each. NaN for a bad index."""
    classes = logits.shape[-1]

    def pick(index: jax.Array, is_bad: jax.Array) -> jax.Array:
        own = jnp.take_along_axis(logits, index.clip(0, classes - 1), -1).astype(sum_type(logits))
        return jnp.where(is_bad, jnp.nan, jnp.where(index < classes, own, 0))

    labels, ids = factors.labels, factors.teacher_ids
    label = None if labels is None else pick(labels[..., None], labels[..., None] > classes)[..., 0]
    listed = None if ids is None else pick(ids, (ids >= classes) & (ids != _FOREIGN_ID))
    return split.sum([label, listed])
