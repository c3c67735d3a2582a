"""The gradients of a linear loss, summed from chunk to chunk."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ops._core.checks import sum_type
from jax_ops._core.sums import product
from jax_ops._losses import alignment
from jax_ops._losses.models import Model


def in_pieces(whole: jax.Array) -> list[jax.Array]:
    """The total of a head or a bias. A bulk and a tail have their classes first, as an embedding
    does: XLA would not join and transpose them in one pass.
    """
    pieces = alignment.cut(whole)
    return pieces if len(pieces) == 1 else [x.T for x in pieces]


def join(classes: int, total: Any) -> Any:
    """Undoes `in_pieces`, and any padding."""
    if not isinstance(total, list):
        return total
    return total[0][..., :classes] if len(total) == 1 else jnp.concatenate(total)[:classes].T


def add_chunk(
    totals: tuple[Any, ...],
    model: Model,
    logits_grads: tuple[jax.Array | None, jax.Array | None],
    index: jax.Array,
    needs_loop: bool,
    row_scale: jax.Array | None = None,
) -> tuple[Any, ...]:
    """Adds to the totals of one model: those of its hidden states, its head and its bias.

    `logits_grads` are of the bulk and any tail. Any `row_scale` multiplies them.
    """
    grads = [x.astype(model.head.dtype) for x in logits_grads if x is not None]
    if not grads:
        return totals
    (hidden_total, head_totals, bias_totals), dtype = totals, sum_type(model.head)
    multiply = functools.partial(jnp.einsum, preferred_element_type=dtype)

    def scaled(x: jax.Array) -> jax.Array:
        return x if row_scale is None else x * row_scale[:, None]

    if hidden_total is not None:
        pairs = zip(grads, alignment.cut(model.head), strict=True)
        rows = scaled(functools.reduce(jnp.add, (multiply("rv,dv->rd", *x) for x in pairs)))
        hidden_total = jax.lax.dynamic_update_index_in_dim(hidden_total, rows, index, 1)

    def add_head(grad: jax.Array, total: jax.Array) -> jax.Array:
        form = multiply if total.dtype == dtype else product
        return total + form("rd,rv->dv" if len(grads) == 1 else "rd,rv->vd", hidden, grad)

    if head_totals is not None:
        hidden = scaled(model.hidden).astype(model.hidden.dtype)
        add_bulk, (bulk, *tail) = functools.partial(add_head, grads[0]), head_totals
        bulk = _in_a_loop(add_bulk, bulk) if needs_loop else add_bulk(bulk)
        head_totals = [bulk, *map(add_head, grads[1:], tail)]
    if bias_totals is not None:
        bias_totals = jax.tree.map(lambda x, y: x + scaled(y).sum(0, dtype), bias_totals, grads)
    return hidden_total, head_totals, bias_totals


def _in_a_loop(update: Callable[[jax.Array], jax.Array], total: jax.Array) -> jax.Array:
    """`update(total)`. XLA adds to a total inside a product only if that is a loop's parameter."""
    with set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"}):
        return jax.lax.scan(lambda x, _: (update(x), None), total, length=1)[0]
