"""Cross-entropy from hidden states where no gradient is due: one kernel, and no logits at all."""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.buffers import Buffer
from jax_ops._core.primitive import Extents, Kernel
from jax_ops._core.symbolic import is_static
from jax_ops._losses import linear_reference, reference
from jax_ops._losses.arguments import Factors, LinearOperands, Operands, Options
from jax_ops._losses.kernels import Results, term_types
from jax_ops._losses.models import Model
from jax_ops._losses.reference import Terms


class _Inputs(NamedTuple):
    hidden: Annotated[jax.Array, Buffer("d")]
    embedding: Annotated[jax.Array, Buffer("vd", shared=True)]
    """XLA cancels the transpose of a tied head, and copies any other."""
    bias: Annotated[jax.Array | None, Buffer("v", shared=True)]
    factors: Factors


def _row_reference(options: Options, inputs: _Inputs, _: Extents) -> Results:
    hidden, embedding, bias, factors = inputs
    hidden = jnp.where(factors.weights == 0, 0, hidden)
    logits = linear_reference.logits_of(Model(hidden[None], embedding.T, bias))[0]
    terms = reference.row_terms(options, Operands(logits, None, factors))
    return Results(None, terms.hard, *(terms.aux or ()))


_kernel = Kernel("jax_ops_linear_cross_entropy_v1", Results, _row_reference)


def _inputs(operands: LinearOperands) -> _Inputs:
    hidden, head, bias = operands.models[0]
    rows = range(hidden.ndim - 1)
    factors = jax.tree.map(lambda x: jnp.expand_dims(x, rows[x.ndim :]), operands.factors)
    embedding, bias = jax.tree.map(lambda x: jnp.expand_dims(x, rows), (head.T, bias))
    return _Inputs(hidden, embedding, bias, factors)


def is_faster(options: Options, operands: LinearOperands) -> bool:
    """Than XLA's products with a pass over each chunk, on this machine's GPU."""
    *rows, width = operands.student_hidden.shape
    if operands.factors.hard_weight is not None or options.split or not is_static(*rows, width):
        return False
    if math.prod(rows) < 2 * width:  # A copy of the head would cost more than that pass.
        return False
    types = term_types(options, operands.factors, jnp.float32)
    return _kernel.wins_here(options, jax.eval_shape(_inputs, operands), types)


def row_terms(options: Options, operands: LinearOperands) -> Terms:
    types = term_types(options, operands.factors, jnp.float32)
    return _kernel(options._replace(implementation="cuda"), _inputs(operands), types).terms
