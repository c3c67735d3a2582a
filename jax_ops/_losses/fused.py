"""Cross-entropy from hidden states, by a kernel that makes the logits and never stores them."""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.buffers import Buffer
from jax_ops._core.primitive import Extents, Kernel, Types
from jax_ops._core.symbolic import is_static
from jax_ops._losses import alignment, linear_reference
from jax_ops._losses.arguments import Factors, LinearOperands, Operands, Options
from jax_ops._losses.kernels import Results, Seeds, run_kernel, term_types
from jax_ops._losses.models import Model
from jax_ops._losses.reference import Terms

# The largest logit is guessed so many nats above the label's. The kernel allows 38 either way.
_GUESSED_LOSS = 30


class _Inputs(NamedTuple):
    hidden: Annotated[jax.Array, Buffer("d")]
    embedding: Annotated[jax.Array, Buffer("vd", shared=True)]
    """XLA cancels the transpose of a tied head, and copies any other."""
    bias: Annotated[jax.Array | None, Buffer("v", shared=True)]
    factors: Factors
    seeds: Seeds
    guesses: Annotated[jax.Array | None, Buffer("")] = None


class _CutResults(Results):
    student_grad: Annotated[jax.Array | None, Buffer("b", optional=True)]


def _row_reference(options: Options, inputs: _Inputs, extents: Extents) -> Results:
    hidden, embedding, bias, factors, seeds, _guess = inputs
    logits = linear_reference.logits_of(Model(hidden[None], embedding.T, bias))[0]
    operands = Operands(logits, None, factors)
    results = run_kernel(options, operands, seeds, terms=True, gradients=["student"])
    if "b" in extents and results.student_grad is not None:
        bulk, tail = alignment.cut(results.student_grad)
        results = results._replace(student_grad=bulk, student_tail_grad=tail)
    return results._replace(grad_scale=jnp.ones(()))


_kernel, _cutting_kernel = (
    Kernel("jax_ops_linear_cross_entropy_v1", x, _row_reference) for x in (Results, _CutResults)
)


def _inputs(operands: LinearOperands, seeds: Seeds) -> _Inputs:
    hidden, head, bias = operands.models[0]
    rows = range(hidden.ndim - 1)
    by_row = jax.tree.map(lambda x: jnp.expand_dims(x, rows[x.ndim :]), (operands.factors, seeds))
    embedding, bias = jax.tree.map(lambda x: jnp.expand_dims(x, rows), (head.T, bias))
    return _Inputs(hidden, embedding, bias, *by_row)


def _guess_peaks(options: Options, chunk: LinearOperands) -> jax.Array:
    (hidden, head, bias), labels = chunk.models[0], chunk.factors.labels
    assert labels is not None
    logits = (hidden.astype(jnp.float32) * jnp.take(head.T, labels, 0, mode="clip")).sum(-1)
    logits += 0 if bias is None else jnp.take(bias, labels, mode="clip")
    cap = options.student_soft_cap
    logits = cap * jnp.tanh(logits / cap) if cap else logits
    return logits + _GUESSED_LOSS * chunk.factors.temperature


def _gradient_inputs(options: Options, chunk: LinearOperands, seeds: Seeds) -> _Inputs:
    return _inputs(chunk, seeds)._replace(guesses=_guess_peaks(options, chunk))


def _gradient_call(
    options: Options, operands: LinearOperands
) -> tuple[Kernel, Options, Types, Extents]:
    dtype, classes = operands.student_hidden.dtype, operands.student_head.shape[1]
    types = term_types(options, operands.factors, jnp.float32)
    types |= {"student_grad": dtype, "grad_scale": jnp.float32}
    if not alignment.is_odd(classes):
        return _kernel, options, types, {}
    # The kernel reads the whole embedding, and cuts only the gradient.
    extents = {"b": alignment.count_bulk(classes), "e": alignment.TAIL_CLASSES}
    types["student_tail_grad"] = dtype
    return _cutting_kernel, options._replace(padding=0), types, extents


def is_faster(options: Options, operands: LinearOperands) -> bool:
    """Than XLA's products with a pass over each chunk, on this machine's GPU."""
    *rows, width = operands.student_hidden.shape
    if operands.factors.hard_weight is not None or options.split or not is_static(*rows, width):
        return False
    if math.prod(rows) < 2 * width:  # A copy of the head would cost more than that pass.
        return False
    types = term_types(options, operands.factors, jnp.float32)
    return _kernel.wins_here(options, jax.eval_shape(_inputs, operands, Seeds()), types)


def row_terms(options: Options, operands: LinearOperands) -> Terms:
    types = term_types(options, operands.factors, jnp.float32)
    return _kernel(options._replace(implementation="cuda"), _inputs(operands, Seeds()), types).terms


def has_faster_gradient(options: Options, operands: LinearOperands, seeds: Seeds) -> bool:
    """The same for `run_chunk`, where `is_faster`. The operands must have been aligned."""
    inputs = jax.eval_shape(
        lambda x: _gradient_inputs(options, linear_reference.take_chunk(x, 0), Seeds()), operands
    )
    kernel, options, types, extents = _gradient_call(options, operands)
    return seeds.entropy_grad is None and kernel.wins_here(options, inputs, types, **extents)


def run_chunk(options: Options, chunk: LinearOperands, seeds: Seeds) -> Results:
    """The terms, and the logits' gradient: `student_grad` and any tail, times `grad_scale`."""
    kernel, options, types, extents = _gradient_call(options, chunk)
    inputs = _gradient_inputs(options, chunk, seeds)
    return kernel(options._replace(implementation="cuda"), inputs, types, **extents)
